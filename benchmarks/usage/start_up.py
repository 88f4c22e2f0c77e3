"""What a program waits for before its first step. Each figure needs a process of its own."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.turns import turn
from benchmarks.usage.cases import Attention, Case, forward, training
from benchmarks.workloads import Arrays, Workload, make_inputs

LAYERS = 32
ROWS = (
    "First call, cold",
    "First call, from the disk cache",
    f"Tracing and lowering {LAYERS} layers",
    f"Compiling {LAYERS} layers",
)


def measure(case: Case, lock: Path) -> dict[str, tuple[float, float]]:
    """Our seconds and the peer's, for each of `ROWS`."""

    def in_turn(attention: Attention) -> list[float]:
        with tempfile.TemporaryDirectory() as cache:
            run = partial(_in_a_new_process, _start, attention, case.workload, cache, lock)
            cold, *layers = run(True)
            return [cold, *run(False), *layers]

    with ThreadPoolExecutor() as pool:
        ours, peer = pool.map(in_turn, (case.ours, case.peer))
    return dict(zip(ROWS, zip(ours, peer, strict=True), strict=True))


def _in_a_new_process(function: Callable[..., list[float]], *arguments: Any) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _start(attention: Attention, w: Workload, cache: str, lock: Path, layers: bool) -> list[float]:
    os.environ["JAX_FLASH_CACHE_DIR"] = cache
    inputs = make_inputs(w)
    # Any program pays for starting JAX and its compiler.
    with turn(lock):
        x = jax.device_put(inputs.learned | {"cotangent": inputs.cotangent})
    jax.jit(jnp.sin).lower(x["query"]).compile()

    program, compiling = _timed(lambda: jax.jit(partial(training, attention, w)).lower(x).compile())
    with turn(lock):
        _, running = _timed(lambda: jax.block_until_ready(program(x)))
    if not layers:
        return [compiling + running]
    lowered, lowering = _timed(
        lambda: jax.jit(partial(training, attention, w, model=_unrolled_layers)).lower(x)
    )
    return [compiling + running, lowering, _timed(lowered.compile)[1]]


def _unrolled_layers(attention: Attention, w: Workload, x: Arrays) -> Array:
    query = x["query"]
    for _ in range(LAYERS):
        query += forward(attention, w, {**x, "query": query})
    return query


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start
