"""What the tests run in processes of their own. Each program saves its results to a file."""

import contextlib
import functools
import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
from harness import bfloat16, normal, options
from jax import NamedSharding, P
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from sharding_harness import AUTO, EXPLICIT, make_mesh

import jax_flash

SPEC = P("data", None, "model")
INPUTS = tuple(normal(seed, (2, 12, 4, 6)) for seed in range(3))


def step(q, k, v, **settings):
    """The output and the gradients."""
    attention = functools.partial(jax_flash.attention, **options.dropout(), **settings)
    out, pull_back = jax.vjp(attention, q, k, v)
    return out, *pull_back(out)


def distributed(port, process):
    """Each of two processes has two devices. They split the queries, so dK and dV cross over."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        f"127.0.0.1:{port}", 2, int(process), coordinator_bind_address=f"127.0.0.1:{port}"
    )
    results = {}
    for kind in (AUTO, EXPLICIT):
        mesh = make_mesh(kind, shape=(2, 2))
        specs = P(None, "data", "model"), P(None, None, "model"), P(None, None, "model")
        placed = [
            jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)
            for x, spec in zip(INPUTS, specs, strict=True)
        ]
        arrays = jax.jit(functools.partial(step, is_causal=True))(*placed)
        results[kind.name] = multihost_utils.process_allgather(arrays, tiled=True)
    return results


def cached(folder, *variants):
    """For each route and variant, the result and whether the persistent cache served it."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Without this, an Auto mesh misses because of an address, and not because of its variant.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

    auto, explicit = (NamedSharding(make_mesh(k, shape=(2, 2)), SPEC) for k in (AUTO, EXPLICIT))
    routes = {
        "one device": (jax.devices()[0], None),
        "explicit": (explicit, None),
        "annotated": (auto, auto),
        "auto": (auto, None),
    }
    results = {}
    for variant in variants:
        for route, (sharding, annotation) in routes.items():
            placed = jax.device_put(INPUTS, sharding)
            function = functools.partial(step, is_causal=variant == "causal", sharding=annotation)
            lowered = jax.jit(function).lower(*placed)
            events.clear()
            compiled = lowered.compile()
            results[f"{route} {variant} hit"] = "/jax/compilation_cache/cache_hits" in events
            results[f"{route} {variant}"] = compiled(*placed)
    return results


def mock_topology():
    """Compiles for eight GPUs on one, and returns the HLO of each kind of mesh."""
    jax.config.update("jax_mock_gpu_topology", "1x8x1")
    modules = {}
    for name in GPU_MESHES:
        with traced_for_gpus(name, jax.devices()) as traced:
            modules[name] = traced.lower().compile().as_text()
    return modules


GPU_MESHES = {
    "auto": (AUTO, AUTO),
    "annotated": (AUTO, AUTO),
    "explicit": (EXPLICIT, EXPLICIT),
    "mixed": (EXPLICIT, AUTO),
    "partly manual": (AUTO, AUTO),
    "auto rows": (AUTO, AUTO),
    "explicit rows": (EXPLICIT, EXPLICIT),
}
WHOLE_QUERY = (4, 1024, 8, 64)


def local_query(name):
    return (2, 256, 8, 64) if "rows" in name else (2, 1024, 2, 64)


@contextlib.contextmanager
def traced_for_gpus(name, devices):
    mesh = Mesh(np.reshape(devices, (2, 4)), ("data", "model"), GPU_MESHES[name])
    specs = (P("data", "model"), P("data"), P("data")) if "rows" in name else (SPEC,) * 3
    annotation = SPEC if name == "annotated" else None
    function = functools.partial(step, is_causal=True, implementation="cuda", sharding=annotation)
    if name == "partly manual":
        function = jax.shard_map(
            function, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}
        )
    types = (
        jax.ShapeDtypeStruct(WHOLE_QUERY, bfloat16, sharding=NamedSharding(mesh, spec))
        for spec in specs
    )
    with jax.set_mesh(mesh):
        yield jax.jit(function).trace(*types)


def run_together(folder, *commands, **environment):
    """Runs a process for each command, and returns what they saved."""
    package = pathlib.Path(jax_flash.__file__).parents[1]
    search_path = os.pathsep.join(filter(None, [str(package), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path} | environment
    paths = [folder / f"{number}.npz" for number in range(len(commands))]
    with contextlib.ExitStack() as stack:
        processes = []
        for path, command in zip(paths, commands, strict=True):
            arguments = [sys.executable, __file__, path, *map(str, command)]
            processes.append(stack.enter_context(subprocess.Popen(arguments, env=environment)))
            stack.callback(processes[-1].kill)
        assert not any(process.wait(timeout=300) for process in processes)
    return [dict(np.load(path)) for path in paths]


if __name__ == "__main__":
    path, program, *arguments = sys.argv[1:]
    np.savez(path, **globals()[program](*arguments))
