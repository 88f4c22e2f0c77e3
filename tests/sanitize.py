"""Runs the kernels of both families under compute-sanitizer: `python tests/sanitize.py [TOOL...]`.

Calls are first compiled and run with no sanitizer. Each tool then only loads and runs them, with
ordinary and with wild integers, and must find nothing and get the same bits.
"""

import argparse
import dataclasses
import functools
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

# Every buffer is an allocation of its own, whose bounds and contents the tools can follow.
os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer="
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import numpy as np
from harness import assert_same_bits
from harness.calls import attention_on, stage
from harness.draws import Variant, wild
from harness.paged import stage_paged
from jax.experimental import serialize_executable
from jax.extend import core

from jax_flash.core.backends import Executor
from jax_flash.cuda import compiler, device
from jax_flash.cuda.launch import register_handler

OURS = ["--kernel-name", "kns=jax_flash"]
TOOLS = {
    "racecheck": OURS,
    "memcheck": [*OURS, "--padding", "4096"],
    # It must see XLA's kernels too, or what they write would count as unwritten.
    "initcheck": [],
    "synccheck": OURS,
}
VARIANTS, SEEDS = 16, 2
# On so few, the blocks of a small call each take several items.
FEW_MULTIPROCESSORS = 6


def with_every_buffer(function):
    """Also returns what each kernel reads and writes, which XLA would else pack into one arena."""

    def evaluate(closed, arguments, buffers):
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.constvars + jaxpr.invars, closed.consts + arguments, strict=True))

        def read(atoms):
            return [x.val if isinstance(x, core.Literal) else values[x] for x in atoms]

        for equation in jaxpr.eqns:
            results = apply(equation, read(equation.invars), buffers)
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def apply(equation, operands, buffers):
        primitive, params = equation.primitive, equation.params
        if primitive.name.startswith("jax_flash_"):
            call = params["call"]
            run = functools.partial(call.operation.run, Executor("cuda", "cuda"))
            return evaluate(jax.make_jaxpr(run)(call.tree.unflatten(operands)), operands, buffers)
        if inner := params.get("jaxpr") or params.get("call_jaxpr"):
            return evaluate(inner, operands, buffers)
        results = primitive.bind(*operands, **params)
        if primitive.name == "ffi_call":
            buffers.update({id(x): x for x in [*operands, *results]})
            for overwritten, _ in params["input_output_aliases"]:
                del buffers[id(operands[overwritten])]
        return results if primitive.multiple_results else [results]

    def exposed(*arguments):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        buffers = {}
        results = evaluate(closed, jax.tree.leaves(arguments), buffers)
        assert buffers, "no kernel was found"
        for array in [*results, *jax.tree.leaves(arguments)]:
            buffers.pop(id(array), None)
        return jax.tree.structure(shapes).unflatten(results), list(buffers.values())

    return exposed


def lower(variant, seed):
    call = variant.draw(seed)
    if variant.use == "pages":
        function, arguments = stage_paged("cuda", call)
    else:
        function, arguments = stage(attention_on("cuda"), call.replace(precision="default"))
    gpu = device.target()
    if variant.use == "training" and seed % 2:
        gpu = dataclasses.replace(gpu, multiprocessors=FEW_MULTIPROCESSORS)
    family = {"JAX_FLASH_KERNELS": "sm80"} if variant.family == "sm80" else {}
    with mock.patch.dict(os.environ, family), mock.patch.object(device, "_local", lambda: gpu):
        traced = jax.jit(with_every_buffer(function)).trace(*arguments)
        return traced.lower(lowering_platforms=("cuda",)), arguments


def repeatable_results(executable, arguments):
    results = jax.device_get(executable(*jax.device_put(arguments))[0])
    results.pop("dtable", None)
    # A wild page table may lead to slots that hold NaN.
    return {name: x.view(f"u{x.itemsize}") for name, x in results.items()}


def build(folder, number):
    random, variant = np.random.default_rng(number), Variant(number)
    paths = [folder / f"{number}.{seed}-{variant}" for seed in range(SEEDS)]
    for seed, path in enumerate(paths):
        lowered, tame = lower(variant, seed)
        executable, runs = lowered.compile(), [tame]
        if any(x.dtype == np.int32 for x in jax.tree.leaves(tame)):
            runs.append(jax.tree.map(lambda x: wild(random, x) if x.dtype == np.int32 else x, tame))
        runs = [(arguments, repeatable_results(executable, arguments)) for arguments in runs]
        path.write_bytes(pickle.dumps((serialize_executable.serialize(executable), runs)))
    return paths


def replay(paths):
    register_handler()
    for path in paths:
        print("running", path.name, flush=True)
        serialized, runs = pickle.loads(path.read_bytes())
        executable = serialize_executable.deserialize_and_load(*serialized)
        for arguments, expected in runs:
            assert_same_bits(repeatable_results(executable, arguments), expected)


def is_clean(tool, paths):
    start = time.monotonic()
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *TOOLS[tool]]
    command += ["--report-api-errors", "no", "--show-backtrace", "device", "--print-limit", "20"]
    command += [sys.executable, __file__, "--replay", *paths]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    report = done.stdout if done.returncode else done.stdout.splitlines()[-1].strip("= ")
    print(f"{tool}, {len(paths)} calls, {time.monotonic() - start:.0f} s: {report}", flush=True)
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", default=list(TOOLS), help=", ".join(TOOLS))
    parser.add_argument("--variants", nargs="+", type=int, default=range(VARIANTS))
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--lines", action="store_true", help="name source lines in the reports")
    parser.add_argument("--replay", nargs="+", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.replay:
        return replay(options.replay)
    if options.lines:
        compiler._FLAGS += ("--generate-line-info",)

    with tempfile.TemporaryDirectory() as folder:
        # JAX has not started in this process, so it may fork.
        with ProcessPoolExecutor(options.processes, multiprocessing.get_context("fork")) as pool:
            paths = sum(pool.map(functools.partial(build, Path(folder)), options.variants), [])
        shards = max(1, min(options.processes // len(options.tools), len(options.variants)))
        jobs = [(tool, paths[i::shards]) for tool in options.tools for i in range(shards)]
        with ThreadPoolExecutor(options.processes) as pool:
            clean = list(pool.map(lambda job: is_clean(*job), jobs))
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
