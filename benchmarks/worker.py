"""Runs a peer in a process of its own.

All peers then compile at once, JAX and PyTorch do not compete for CUPTI, and a crash or a hang
costs one peer's cells rather than the run.
"""

from __future__ import annotations

import collections
import dataclasses
import importlib
import multiprocessing
import os
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from benchmarks import check
from benchmarks.peers import OURS, PEERS, Peer
from benchmarks.workloads import Workload, make_inputs

REPEATS = 10

_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
# Matrix products go to cuBLAS, which needs no tuning. CUDA graphs would not change kernel times.
XLA_FLAGS = (
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false --xla_gpu_enable_command_buffer="
)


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
    def __init__(self, peer: Peer, todo: Sequence[Workload], method: Method) -> None:
        """Starts to compile in the background."""
        self.peer, self.todo, self._timeout = peer, todo, method.timeout
        self._failure: str | None = None
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, peer.name, todo, method))
        self._process.start()
        self._deadline = time.monotonic() + self._timeout
        theirs.close()

    def wait_until_compiled(self) -> str | None:
        """Returns a description of the device and the framework."""
        return self._receive()

    def measure(self, w: Workload) -> dict[str, Measurement]:
        self._deadline = time.monotonic() + self._timeout
        found = self._receive(request=w)
        return found or dict.fromkeys(self.peer.passes_of(w), Measurement(failure=self._failure))

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _receive(self, request: Workload | None = None) -> Any:
        if self._failure:
            return None
        try:
            if request:
                self._pipe.send(request)
            if self._pipe.poll(max(0, self._deadline - time.monotonic())):
                return self._pipe.recv()
            self._failure = f"its process was stopped after {self._timeout:g} s with no answer"
        except (EOFError, OSError):
            self._failure = "its process died; see the error output"
        self.stop()
        return None


def _serve(pipe: Connection, peer_name: str, todo: Sequence[Workload], method: Method) -> None:
    (peer,) = (peer for peer in (OURS, *PEERS) if peer.name == peer_name)
    os.dup2(2, 1)  # Standard output is for the table.
    os.environ.update(_ENVIRONMENT | peer.environment)
    if any(w.sm80 for w in todo):
        os.environ["JAX_FLASH_KERNELS"] = "sm80"
    os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    module = importlib.import_module(f"benchmarks.{peer.framework}_peers")
    runner = module.Runner(getattr(module, peer.function), {w: peer.passes_of(w) for w in todo})
    method = dataclasses.replace(method, wall_time=method.wall_time or not runner.on_gpu)
    pipe.send(f"{runner.description}, {'wall' if method.wall_time else 'kernel'} time")
    while True:
        w = pipe.recv()
        pipe.send(_measure(runner, w, peer.passes_of(w), method))
        runner.release_memory()


def _measure(
    runner: Any, w: Workload, passes: Sequence[str], method: Method
) -> dict[str, Measurement]:
    inputs, call_with, found = make_inputs(w), None, {}
    for name in passes:
        try:
            call_with, error = call_with or runner.bind(w, inputs), None
            if method.checked:
                call = call_with(name, check.sampled_cotangent(w, inputs.cotangent))
                results = runner.to_host(runner.run(call))
                error = check.check(w, inputs, results, runner.dropout_mask(w))
            timing = _time(runner, call_with(name, inputs.cotangent), method.wall_time)
            found[name] = dataclasses.replace(timing, relative_error=error)
        except Exception as failure:
            found[name] = Measurement(failure=f"{type(failure).__name__}: {failure}")
    return found


def _time(runner: Any, call: Any, wall_time: bool) -> Measurement:
    start = time.perf_counter()
    runner.run(call)
    warm_up = time.perf_counter() - start
    if wall_time:
        start = time.perf_counter()
        for _ in range(REPEATS):
            runner.run(call)
        return Measurement(1e6 * (time.perf_counter() - start) / REPEATS)
    # Long calls reach the power limit, the sooner for what ran before, so all start from rest.
    time.sleep(min(0.05 + 60 * warm_up, 0.5))
    by_kernel: dict[str, float] = collections.defaultdict(float)
    for kernel, microseconds in runner.kernel_times(call, REPEATS):
        by_kernel[kernel] += microseconds / REPEATS
    if not by_kernel:
        raise RuntimeError("the profiler saw no kernels")
    return Measurement(sum(by_kernel.values()), dict(by_kernel))
