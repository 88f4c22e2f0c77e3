"""What a program waits for before its first step. A first call needs a process of its own."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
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
        w, spawn = case.workload, multiprocessing.get_context("spawn")
        with (
            tempfile.TemporaryDirectory() as cache,
            ProcessPoolExecutor(1, spawn) as cold,
            ProcessPoolExecutor(1, spawn) as warm,
        ):
            wait([process.submit(_start_jax, w, cache) for process in (cold, warm)])
            first = [p.submit(_first_call, attention, w, lock).result() for p in (cold, warm)]
            return [*first, *cold.submit(_layers, attention, w).result()]

    with ThreadPoolExecutor() as pool:
        ours, peer = pool.map(in_turn, (case.ours, case.peer))
    return dict(zip(ROWS, zip(ours, peer, strict=True), strict=True))


def _inputs(w: Workload) -> Arrays:
    inputs = make_inputs(w)
    return inputs.learned | {"cotangent": inputs.cotangent}


def _start_jax(w: Workload, cache: str) -> None:
    """Any program pays for starting JAX and its compiler."""
    os.environ["JAX_FLASH_CACHE_DIR"] = cache
    jax.jit(jnp.sin).lower(_inputs(w)["query"]).compile()


def _first_call(attention: Attention, w: Workload, lock: Path) -> float:
    step, x = jax.jit(partial(training, attention, w)), _inputs(w)
    program, compiling = _timed(lambda: step.lower(x).compile())
    with turn(lock):
        x = jax.block_until_ready(jax.device_put(x))
        return compiling + _timed(lambda: jax.block_until_ready(program(x)))[1]


def _layers(attention: Attention, w: Workload) -> tuple[float, float]:
    """The kernels are compiled by now."""
    step, x = jax.jit(partial(training, attention, w, model=_unrolled_layers)), _inputs(w)
    lowered, lowering = _timed(lambda: step.lower(x))
    return lowering, _timed(lowered.compile)[1]


def _unrolled_layers(attention: Attention, w: Workload, x: Arrays) -> Array:
    query = x["query"]
    for _ in range(LAYERS):
        query += forward(attention, w, {**x, "query": query})
    return query


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start
