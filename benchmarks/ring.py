"""Estimates the local length from which ring attention hides its transfers.

It times the work of one step on one GPU, and sets that against the bytes that a step sends.
"""

from __future__ import annotations

import argparse
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.jax_peers import Runner
from benchmarks.report import table_header, table_line
from benchmarks.worker import XLA_FLAGS
from jax_flash.arguments import Options, check_options
from jax_flash.core.operation import Placement
from jax_flash.problem import Cotangents, Saved
from jax_flash.ring.layout import chunks_held
from jax_flash.ring.pairs import describe_pairs
from jax_flash.ring.route import Pair, plan_legs, reach
from jax_flash.ring.steps import BackwardStep, ForwardStep

HEADS, KEY_HEADS, DIM = 32, (8, 32), 128
LENGTHS = 1024, 2048, 4096, 16384, 49152
PASSES = "forward", "backward"
REPEATS = 3
# The middle steps of the second of four devices: one visitor precedes it, and one follows it.
DEVICES, DEVICE, STEPS = 4, 1, 2


class Link(NamedTuple):
    name: str
    gpus: int
    gigabytes_a_second: int  # in one direction


LINKS = Link("NVLink", 8, 450), Link("InfiniBand", 64, 50)


class Case(NamedTuple):
    key_heads: int
    length: int

    def sent_bytes(self, name: str) -> int:
        """K and V in bfloat16 and, in the backward pass, their gradients in float32."""
        return 2 * self.length * self.key_heads * DIM * (2 if name == "forward" else 2 + 4)

    def transfer_time(self, name: str, link: Link) -> float:
        return self.sent_bytes(name) / link.gigabytes_a_second / 1e3


# Microseconds, by case and pass.
Times = Mapping[tuple[Case, str], float]


def make_arguments(case: Case, implementation: str | None, seed: Array) -> dict[str, Any]:
    """For each pass, the arrays that stay as they are, and the sums that a step adds to."""
    shape = (1, case.length, HEADS, DIM)
    query = jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)
    key, value = (jnp.roll(query[:, :, : case.key_heads], shift, -1) for shift in (1, 2))
    by_row = jnp.zeros((1, HEADS, case.length), np.float32)
    # Roughly the statistics of such scores over a whole ring.
    saved = Saved(query / 64, query / 2**15, by_row, by_row + DEVICES * case.length)
    arrays = query, key, value, saved, jnp.roll(query, 3, -1)
    forward, backward = (_step(name, implementation, *arrays)[0].start() for name in PASSES)
    return {"forward": (arrays, (forward, None)), "backward": (arrays, backward)}


def _step(name: str, implementation: str | None, *arrays: Any) -> tuple[Any, np.ndarray]:
    query, key, value, saved, cotangent = arrays
    options = check_options(Options(is_causal=True), query, key)
    description, shard = describe_pairs(query, key, value, options, chunks=2)
    held = chunks_held("zigzag", DEVICES)
    _, middle, _ = plan_legs(held, description.queries, description.keys, reach(options))
    common = description, Placement(implementation), shard
    backward = BackwardStep(*common, saved, Cotangents(cotangent, None))
    return ForwardStep(*common) if name == "forward" else backward, middle.pairs[DEVICE]


def run_steps(name: str, implementation: str | None, arrays: Any, sums: Any) -> Any:
    """The loop of a ring, without its transfers."""
    step, pairs = _step(name, implementation, *arrays)

    def body(sums: Any, pairs: Any) -> tuple[Any, None]:
        return step([Pair(*pair) for pair in pairs], step.shard.visitor, *sums), None

    return lax.scan(body, sums, pairs, length=STEPS)[0]


def measure(cases: list[Case], on_gpu: bool) -> Times:
    # As an argument, the seed keeps XLA from drawing the inputs while it compiles.
    implementation, seed = "cuda" if on_gpu else None, np.int32(0)

    def compile_later(function: Callable[..., Any], *types: Any) -> Any:
        return pool.submit(lambda: jax.jit(function).lower(*types).compile())

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        makers, programs = {}, {}
        for case in cases:
            make = functools.partial(make_arguments, case, implementation)
            makers[case], types = compile_later(make, seed), jax.eval_shape(make, seed)
            for name in PASSES:
                run = functools.partial(run_steps, name, implementation)
                programs[case, name] = compile_later(run, *types[name])

    times = {}
    for case in cases:
        arguments = jax.block_until_ready(makers[case].result()(seed))
        for name in PASSES:
            call = functools.partial(programs[case, name].result(), *arguments[name])
            times[case, name] = _time(call, on_gpu) / (REPEATS * STEPS)
    return times


def _time(call: functools.partial[Any], on_gpu: bool) -> float:
    if on_gpu:
        return sum(microseconds for _, microseconds in Runner.kernel_times(call, REPEATS))
    start = time.perf_counter()
    jax.block_until_ready([call() for _ in range(REPEATS)])
    return 1e6 * (time.perf_counter() - start)


def break_even(ratios: Mapping[int, float], gpus: int) -> str:
    """The length from which work over transfer stays above 1, and the whole sequence's."""
    lengths = sorted(ratios)
    exposed = [length for length in lengths if ratios[length] < 1]
    if not exposed:
        return f"at most {lengths[0]:,} ({gpus * lengths[0]:,})"
    if (short := exposed[-1]) == lengths[-1]:
        return f"above {short:,} ({gpus * short:,})"
    long = lengths[lengths.index(short) + 1]
    # A straight line between the two neighbours, in logarithms.
    share = math.log(ratios[short]) / math.log(ratios[short] / ratios[long])
    length = int(float(f"{short * (long / short) ** share:.2g}"))
    return f"{length:,} ({gpus * length:,})"


def report(times: Times) -> Iterator[str]:
    cases = sorted({case for case, _ in times})

    def both(value: Callable[..., float], *args: Any, digits: int = 0) -> str:
        return " / ".join(f"{value(name, *args):,.{digits}f}" for name in PASSES)

    yield "One step, forward / backward. The work is measured; the transfers are calculated."
    links = (f"{link.name} at {link.gigabytes_a_second} GB/s, µs" for link in LINKS)
    yield table_header(["Heads", "Local length", "Work, µs", "Sent, MB", *links])
    for case in cases:
        work = both(lambda name, case: times[case, name], case)
        sent = both(lambda name, case: case.sent_bytes(name) / 1e6, case, digits=1)
        transfers = (both(case.transfer_time, link) for link in LINKS)
        yield table_line([f"{HEADS}/{case.key_heads}", f"{case.length:,}", work, sent, *transfers])

    yield "\nEstimated tokens on each GPU (and in all) from which the transfers are hidden."
    yield table_header(["Heads", "Ring", *(name.capitalize() for name in PASSES)])
    for key_heads in KEY_HEADS:
        own = [case for case in cases if case.key_heads == key_heads]
        for link in LINKS:
            ratios = (
                {c.length: times[c, p] / c.transfer_time(p, link) for c in own} for p in PASSES
            )
            lengths = (break_even(ratio, link.gpus) for ratio in ratios)
            yield table_line([f"{HEADS}/{key_heads}", f"{link.gpus} GPUs, {link.name}", *lengths])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ring", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny lengths, to try it on a CPU")
    options = parser.parse_args(arguments)
    device = jax.devices()[0]
    on_gpu = device.platform == "gpu"
    if not on_gpu and not options.tiny:
        parser.error("this needs a GPU; --tiny runs without one")
    cases = [Case(k, length) for k in KEY_HEADS for length in ((8,) if options.tiny else LENGTHS)]
    times = measure(cases, on_gpu)
    print(f"{device.device_kind}, JAX {jax.__version__}, {'kernel' if on_gpu else 'wall'} time.")
    print(*report(times), sep="\n")


if __name__ == "__main__":
    os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    main()
