"""Runs the kernels of both families under compute-sanitizer: `python tests/sanitize.py [TOOL...]`.

Calls are first compiled and run with no sanitizer. Each tool then only loads and runs them, with
ordinary and with wild integers, and must find nothing and get the same bits.
"""

import argparse
import dataclasses
import functools
import itertools
import multiprocessing
import operator
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

# With this allocator the tools know each buffer's size. XLA's others round it up to megabytes.
os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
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
from jax_flash.cuda import compiler, device, launch

OURS = ["--kernel-name", "kns=jax_flash"]
TOOLS = {
    "racecheck": OURS,
    "memcheck": [*OURS, "--padding", "4096"],
    # It must see XLA's kernels too, or what they write would count as unwritten.
    # It misses stores through tensor maps, so it cannot judge the copies of results to the host.
    "initcheck": ["--check-api-memory-access", "no"],
    "synccheck": OURS,
}
# The sweep's first, and those that add the tilings of the commonest calls.
VARIANTS = [*range(16), 17, 20, 27, 30]
SEEDS, WILD_RUNS = 2, 2
# Each training variant also runs one of these sizes on so few multiprocessors that blocks take
# several items, and reuse every buffer. The backward pass reverses some heads of the second.
CROWDED_SIZES, FEW_MULTIPROCESSORS = [(2, 151, 269, 2, 1), (3, 151, 269, 2, 2)], 2

XLA_LOG = re.compile(r"E\d{4} |=== Source Location|external/xla")
# A clean run means little unless the same set-up finds faults.
FINDINGS = {"memcheck": "Invalid __global__ read", "initcheck": "Uninitialized __global__"}
COPY = """
struct Params { const float* source; float* copy; };
extern "C" __global__ void jax_flash_copy(Params p) { p.copy[threadIdx.x] = p.source[threadIdx.x]; }
"""


def compile_for_racecheck(source, name, arch):
    """See `kArrivingLanes` in sm90/barriers.cuh."""
    setting = "#define JAX_FLASH_RACECHECK\n" if "sm90" in name else ""
    return compiler.compile_kernel(setting + source, name, arch)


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
    is_crowded = variant.use == "training" and seed == 1
    call = variant.draw(seed, CROWDED_SIZES[variant.number // 2 % 2] if is_crowded else None)
    if variant.use == "pages":
        function, arguments = stage_paged("cuda", call)
    else:
        function, arguments = stage(attention_on("cuda"), call.replace(precision="default"))
    gpu = device.target()
    if is_crowded:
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


def build(folder, number, seed, for_racecheck):
    """Saves an executable with its arguments and their results, and returns the file."""
    random, variant = np.random.default_rng([number, seed]), Variant(number)
    compile_kernel = compile_for_racecheck if for_racecheck else compiler.compile_kernel
    with mock.patch.object(launch, "compile_kernel", compile_kernel):
        lowered, tame = lower(variant, seed)
    executable, runs = lowered.compile(), [tame]
    # Racecheck is by far the slowest, and wild integers mostly leave the kernels less to do.
    for _ in range(0 if for_racecheck else WILD_RUNS):
        runs.append(jax.tree.map(lambda x: wild(random, x) if x.dtype == np.int32 else x, tame))
    runs = [(arguments, repeatable_results(executable, arguments)) for arguments in runs]
    return save(folder / f"{number}.{seed}-{variant}{'-race' * for_racecheck}", executable, runs)


def build_faulty(folder):
    """Reads one element that was never written, and one past the end, of an intermediate array."""

    def copy(source, size, threads):
        params = {"source": source, "copy": launch.Result((size,), np.float32)}
        sizes = {"blocks": 1, "threads": threads, "shared_bytes": 0}
        return launch.launch(COPY, "jax_flash_copy", params, **sizes)[params["copy"]]

    def faulty(x):
        inner = copy(copy(x, 256, threads=256), 256, threads=255)
        return {"copy": copy(copy(inner, 512, threads=257), 256, threads=255)[:255]}

    x = np.zeros(256, np.float32)
    executable = jax.jit(with_every_buffer(faulty)).lower(x).compile()
    return save(folder / "faulty", executable, [((x,), repeatable_results(executable, (x,)))])


def save(path, executable, runs):
    path.write_bytes(pickle.dumps((serialize_executable.serialize(executable), runs)))
    return path


def replay(paths):
    launch.register_handler()
    for path in paths:
        print("running", path.name, flush=True)
        serialized, runs = pickle.loads(path.read_bytes())
        executable = serialize_executable.deserialize_and_load(*serialized)
        for arguments, expected in runs:
            assert_same_bits(repeatable_results(executable, arguments), expected)


def run_tool(tool, paths):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *TOOLS[tool]]
    command += ["--report-api-errors", "no", "--show-backtrace", "device", "--print-limit", "20"]
    command += ["--max-connections", "256", sys.executable, __file__, "--replay", *paths]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def is_clean(tool, paths):
    start = time.monotonic()
    done = run_tool(tool, paths)
    # After a fault, XLA logs an error for everything that it frees.
    lines = [line for line in done.stdout.splitlines() if line and not XLA_LOG.match(line)]
    report = "\n".join(["", *lines]) if done.returncode else lines[-1].strip("= ")
    print(f"{tool}, {len(paths)} calls, {time.monotonic() - start:.0f} s: {report}", flush=True)
    return done.returncode == 0


def finds_faults(tool, faulty):
    found = FINDINGS[tool] in run_tool(tool, [faulty]).stdout
    print(f"{tool} {'finds' if found else 'MISSES'} a planted fault", flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", default=list(TOOLS), help=", ".join(TOOLS))
    parser.add_argument("--variants", nargs="+", type=int, default=VARIANTS)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--lines", action="store_true", help="name source lines in the reports")
    parser.add_argument("--replay", nargs="+", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.replay:
        return replay(options.replay)
    if options.lines:
        compiler._FLAGS += ("--generate-line-info",)

    calls = list(itertools.product(range(SEEDS), options.variants))
    with tempfile.TemporaryDirectory() as folder:
        # JAX has not started in this process, so it may fork.
        with ProcessPoolExecutor(options.processes, multiprocessing.get_context("fork")) as pool:
            builds = {
                race: [pool.submit(build, Path(folder), n, seed, race) for seed, n in calls]
                for race in {tool == "racecheck" for tool in options.tools}
            }
            faulty = pool.submit(build_faulty, Path(folder))
        shards = max(1, min(options.processes // len(options.tools), len(calls)))
        jobs = [
            (is_clean, tool, [x.result() for x in builds[tool == "racecheck"][shard::shards]])
            for tool in options.tools
            for shard in range(shards)
        ]
        jobs += [(finds_faults, x, faulty.result()) for x in options.tools if x in FINDINGS]
        with ThreadPoolExecutor(options.processes) as pool:
            passed = list(pool.map(lambda job: operator.call(*job), jobs))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
