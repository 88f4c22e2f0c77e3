"""Times jax_flash beside `jax.nn.dot_product_attention` in the ways that programs call them.

A time is wall time for each of a run of calls, the median of five runs that alternate with the
peer's. Extra memory is what XLA sets aside beyond a compiled program's arguments and results.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import check, jax_peers
from benchmarks.report import table_header, table_line
from benchmarks.turns import add_lock_option, turn
from benchmarks.usage import start_up
from benchmarks.usage.cases import GROUPS, USUAL, XLA, Case, training
from benchmarks.worker import UNTUNED_PRODUCTS

RUNS = 5
RUN_SECONDS = 0.05
START_UP = "start-up"
# XLA aborts if it records cuDNN's dropout in a CUDA graph.
XLA_FLAGS = f"{UNTUNED_PRODUCTS} --xla_gpu_enable_command_buffer=-CUDNN"


class Comparison:
    def __init__(self, case: Case, pool: ThreadPoolExecutor) -> None:
        """Starts to compile in the background. An eager case then finds its kernels compiled."""
        self.case = case

        def compile_later(function: Callable[..., Any], argument: Any) -> Future[Any]:
            return pool.submit(lambda: jax.jit(function).lower(argument).compile())

        def draw(seed: Any) -> Any:
            return case.draw(case.workload, jax.random.key(seed, impl="rbg"))

        self._functions = [partial(case.run, f, case.workload) for f in (case.ours, case.peer)]
        self._programs = [compile_later(f, jax.eval_shape(draw, 0)) for f in self._functions]
        self._draw = compile_later(draw, 0)

    def cells(self, lock: Path) -> list[str]:
        programs = [program.result() for program in self._programs]
        functions = self._functions if self.case.is_eager else programs
        with turn(lock):
            inputs = self._draw.result()(0)
            calls = [partial(function, inputs) for function in functions]
            ours, peer = (_first_values(call()) for call in calls)
            times = _alternately(calls)
        if not (error := np.linalg.norm(ours - peer) / np.linalg.norm(peer)) <= check.TOLERANCE:
            raise check.WrongResult(f"{self.case.name}: the results differ by {error:.3g}")
        memory = (f"{p.memory_analysis().temp_size_in_bytes / 1e6:,.0f}" for p in programs)
        return [
            self.case.name,
            "XLA" if self.case.peer in (XLA, jax_peers.unfused) else "cuDNN",
            *(f"{1e6 * seconds:,.0f}" for seconds in times),
            f"{times[1] / times[0]:.2f}",
            "" if self.case.is_eager else " / ".join(memory),
        ]


def _first_values(results: Any) -> np.ndarray:
    return np.asarray(jax.tree.leaves(results)[0]).ravel()[: 2**20].astype(np.float32)


def _alternately(calls: Sequence[Callable[[], Any]]) -> list[float]:
    def seconds(call: Callable[[], Any], count: int) -> float:
        # Untimed, so that what the other program left to do is not charged to this one.
        jax.block_until_ready(call())
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) / count

    count = 1 + int(RUN_SECONDS / min(seconds(call, 1) for call in calls))
    runs = [[seconds(call, count) for call in calls] for _ in range(RUNS)]
    return [statistics.median(times) for times in zip(*runs, strict=True)]


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.usage", description=__doc__)
    parser.add_argument("groups", nargs="+", choices=[*GROUPS, START_UP])
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="the cases with this in their name"
    )
    parser.add_argument("--tiny", action="store_true", help="shrink the shapes, to try it on a CPU")
    add_lock_option(parser)
    arguments = parser.parse_args(words)

    def sized(case: Case) -> Case:
        return case.tiny() if arguments.tiny else case

    cases = [
        c for name in arguments.groups for c in GROUPS.get(name, ()) if arguments.only in c.name
    ]
    device = jax.devices()[0]
    print(f"{device.device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}, wall time.")
    if START_UP in arguments.groups:
        rows = start_up.measure(sized(Case(START_UP, USUAL, training)), arguments.lock)
        print(table_header(["Training, seconds", "jax_flash", "jax.nn"]))
        for name, times in rows.items():
            print(table_line([name, *(f"{seconds:.2f}" for seconds in times)]), flush=True)
    if cases:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            comparisons = [Comparison(sized(case), pool) for case in cases]
        print(
            table_header(["Case", "Peer", "Ours, µs", "Peer, µs", "Ratio", "Extra MB, ours / peer"])
        )
        for comparison in comparisons:
            print(table_line(comparison.cells(arguments.lock)), flush=True)


if __name__ == "__main__":
    os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    main()
