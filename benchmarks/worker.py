"""Runs a peer in a process of its own.

All peers then compile and check their results at once, JAX and PyTorch do not compete for CUPTI,
and a crash or a hang costs one peer's cells rather than the run.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import faulthandler
import importlib
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import check
from benchmarks.peers import OURS, PEERS, Peer
from benchmarks.turns import turn
from benchmarks.workloads import Workload, make_inputs

REPEATS = 10
# Ten calls this long can reach the power limit, at a moment that varies. They get more rounds.
LONG_CALL_MICROSECONDS, LONG_CALL_ROUNDS = 4000, 5

_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
# Matrix products go to cuBLAS, which needs no tuning.
UNTUNED_PRODUCTS = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
# CUDA graphs would not change kernel times.
XLA_FLAGS = f"{UNTUNED_PRODUCTS} --xla_gpu_enable_command_buffer="


@dataclasses.dataclass(frozen=True)
class Method:
    checked: bool
    wall_time: bool
    timeout: float


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One pass of one peer on one workload. It has a time or a failure."""

    microseconds: float | None = None
    by_kernel: dict[str, float] = dataclasses.field(default_factory=dict)
    relative_error: float | None = None
    failure: str | None = None


class Worker:
    def __init__(self, peer: Peer, todo: Sequence[Workload], method: Method, lock: Path) -> None:
        """Starts to compile in the background."""
        self.peer, self.todo = peer, todo
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, peer.name, todo, method, lock))
        self._process.start()
        theirs.close()

    def wait_until_compiled(self) -> str | None:
        """Returns a description of the device and the framework."""
        return self._receive()

    def start_measuring(self) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(None)

    def result(self, w: Workload) -> dict[str, Measurement]:
        """Call it for each of `todo` in order."""
        died = Measurement(failure="its process died or timed out; see the error output")
        return self._receive() or dict.fromkeys(self.peer.passes_of(w), died)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _receive(self) -> Any:
        with contextlib.suppress(EOFError, OSError):
            return self._pipe.recv()


@contextlib.contextmanager
def _exit_after(seconds: float) -> Iterator[None]:
    """Ends a process that hangs, even inside the driver, and so frees the lock."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _serve(
    pipe: Connection, peer_name: str, todo: Sequence[Workload], method: Method, lock: Path
) -> None:
    (peer,) = (peer for peer in (OURS, *PEERS) if peer.name == peer_name)
    os.dup2(2, 1)  # Standard output is for the table.
    os.environ.update(_ENVIRONMENT | peer.environment)
    if any(w.sm80 for w in todo):
        os.environ["JAX_FLASH_KERNELS"] = "sm80"
    os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    with _exit_after(method.timeout):
        module = importlib.import_module(f"benchmarks.{peer.framework}_peers")
        runner = module.Runner(getattr(module, peer.function), {w: peer.passes_of(w) for w in todo})
    method = dataclasses.replace(method, wall_time=method.wall_time or not runner.on_gpu)
    if not method.wall_time:
        runner.start_profiler()
    pipe.send(f"{runner.description}, {'wall' if method.wall_time else 'kernel'} time")
    pipe.recv()
    for w in todo:
        pipe.send(_measure(runner, w, peer.passes_of(w), method, lock))
    # A process that ends would tear its context down during another's timing.
    pipe.recv()


def _measure(
    runner: Any, w: Workload, passes: Sequence[str], method: Method, lock: Path
) -> dict[str, Measurement]:
    inputs = make_inputs(w)
    sparse = check.sampled_cotangent(w, inputs.cotangent)
    found, samples, call_with, keep = {}, {}, None, None

    @contextlib.contextmanager
    def noting_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            found[name] = Measurement(failure=f"{type(failure).__name__}: {failure}")

    with turn(lock), _exit_after(method.timeout):
        for name in passes:
            with noting_failure(name):
                call_with = call_with or runner.bind(w, inputs)
                found[name] = _time(runner, call_with(name, inputs.cotangent), method.wall_time)
                rested = time.monotonic() + _seconds_of_rest(found[name].microseconds or 0)
                if method.checked:
                    samples[name] = runner.sample(w, name, call_with(name, sparse))
                    keep = runner.dropout_mask(w)
                time.sleep(runner.on_gpu * max(rested - time.monotonic(), 0))
        call_with = None
        runner.release_memory()
    for name, sample in samples.items():
        with noting_failure(name):
            error = check.check(w, inputs, sample, keep)
            found[name] = dataclasses.replace(found[name], relative_error=error)
    return found


def _seconds_of_rest(microseconds: float) -> float:
    """Long calls reach the power limit the sooner for what ran before."""
    return min(60e-6 * microseconds, 0.5)


def _time(runner: Any, call: Any, wall_time: bool) -> Measurement:
    if wall_time:
        runner.run(call)
        start = time.perf_counter()
        for _ in range(REPEATS):
            runner.run(call)
        return Measurement(1e6 * (time.perf_counter() - start) / REPEATS)
    times = runner.kernel_times(call, REPEATS)
    if not times:
        raise RuntimeError("the profiler saw no kernels")
    each = sum(microseconds for _, microseconds in times) / REPEATS
    rounds = LONG_CALL_ROUNDS if each > LONG_CALL_MICROSECONDS else 1
    for _ in range(rounds - 1):
        time.sleep(_seconds_of_rest(each))
        times += runner.kernel_times(call, REPEATS)
    by_kernel: dict[str, float] = collections.defaultdict(float)
    for kernel, microseconds in times:
        by_kernel[kernel] += microseconds / (rounds * REPEATS)
    return Measurement(sum(by_kernel.values()), dict(by_kernel))
