"""Meshes around the CUDA kernels, as far as one GPU, or none, can show."""

import functools
import os

import jax
import numpy as np
import pytest
from harness import assert_same_bits, bfloat16, normal
from jax import NamedSharding, P
from jax.sharding import Mesh
from sharding_harness import AUTO, EXPLICIT, assert_only_sums, collectives
from sharding_programs import (
    GPU_MESHES,
    WHOLE_QUERY,
    local_query,
    run_together,
    step,
    traced_for_gpus,
)

from jax_flash.cuda.launch import FFI_TARGET


def assert_kernels_see_shards(module, name, spelling):
    launches = [line for line in module.splitlines() if FFI_TARGET in line]
    assert sum(spelling(local_query(name)) in line for line in launches) >= 2
    if "rows" not in name:
        assert not any(spelling(WHOLE_QUERY) in line for line in launches)


@pytest.mark.parametrize("name", ["annotated", "explicit rows"])
def test_lowering_gives_the_kernels_local_shapes(name, monkeypatch):
    monkeypatch.setenv("JAX_FLASH_ARCH", "sm_90a")
    with traced_for_gpus(name, jax.devices("cpu")) as traced:
        module = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert_kernels_see_shards(module, name, lambda shape: f"<{'x'.join(map(str, shape))}xbf16>")


@pytest.mark.gpu
def test_meshes_compile_under_a_mock_topology(tmp_path):
    flags = f"{os.environ['XLA_FLAGS']} --xla_gpu_shard_autotuning=false"
    (modules,) = run_together(tmp_path, ["mock_topology"], XLA_FLAGS=flags)
    for name in GPU_MESHES:
        hlo = str(modules[name])
        assert_kernels_see_shards(hlo, name, lambda shape: f"bf16[{','.join(map(str, shape))}]")
        assert_only_sums(hlo)
        assert bool(collectives(hlo)) == ("rows" in name), name


INPUTS = tuple(normal(seed, (2, 200, 2, 64), bfloat16) for seed in range(3))
kernels = functools.partial(step, is_causal=True, implementation="cuda")


def assert_same(results, expected):
    names = ("out", "dq", "dk", "dv")
    assert_same_bits(
        *(dict(zip(names, jax.device_get(r), strict=True)) for r in (results, expected))
    )


@pytest.mark.gpu
def test_pmap_runs_the_kernels():
    results = jax.pmap(kernels, devices=jax.devices()[:1])(*(array[None] for array in INPUTS))
    assert_same([np.asarray(array)[0] for array in results], jax.jit(kernels)(*INPUTS))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "check_vma"), [(AUTO, False), (EXPLICIT, True)], ids=str)
def test_shard_map_runs_the_kernels(kind, check_vma):
    # With `broadcast_dropout`, shards fold nothing into the key.
    function = functools.partial(kernels, broadcast_dropout=True)
    mesh = Mesh(jax.devices()[:1], ("data",), (kind,))
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=check_vma
    )
    results = jax.jit(mapped)(*jax.device_put(INPUTS, NamedSharding(mesh, P("data"))))
    assert_same(results, jax.jit(function)(*INPUTS))


@pytest.mark.gpu
def test_exported_kernels_run():
    waiver = jax.export.DisabledSafetyCheck.custom_call(FFI_TARGET)
    exported = jax.export.export(jax.jit(kernels), disabled_checks=[waiver])(*INPUTS)
    assert_same(jax.jit(exported.call)(*INPUTS), jax.jit(kernels)(*INPUTS))
