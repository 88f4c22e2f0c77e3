"""Several processes: `jax.distributed`, the persistent cache and `jax.export`."""

import contextlib
import functools
import socket

import jax
import numpy as np
import pytest
from jax import NamedSharding
from sharding_harness import AUTO, EXPLICIT, assert_matches, collectives, compile_and_run, make_mesh
from sharding_programs import INPUTS, SPEC, run_together, step


@functools.cache
def expected(is_causal):
    placed = jax.device_put(INPUTS, jax.devices("cpu")[0])
    return np.stack(compile_and_run(functools.partial(step, is_causal=is_causal), *placed)[0])


def test_two_processes_match_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for results in run_together(tmp_path, ("distributed", port, 0), ("distributed", port, 1)):
        assert_matches(results, dict.fromkeys(["Auto", "Explicit"], expected(True)))


def test_persistent_cache_serves_only_the_same_variant(tmp_path):
    run_together(tmp_path, ("cached", tmp_path / "cache", "causal"))
    (results,) = run_together(tmp_path, ("cached", tmp_path / "cache", "causal", "full"))
    for route in ("one device", "explicit", "annotated", "auto"):
        assert results[f"{route} causal hit"], route
        assert not results[f"{route} full hit"], route
        assert_matches(results[f"{route} causal"], expected(True))
        assert_matches(results[f"{route} full"], expected(False))


@pytest.mark.parametrize(
    "kind", [None, EXPLICIT, AUTO], ids=["one-device", "explicit", "annotated"]
)
def test_export(kind):
    where = NamedSharding(make_mesh(kind), SPEC) if kind else jax.devices("cpu")[0]
    placed = jax.device_put(INPUTS, where)
    function = functools.partial(step, is_causal=True, sharding=where if kind == AUTO else None)
    exported = jax.export.export(jax.jit(function), platforms=["cpu"])(*placed)
    with jax.set_mesh(where.mesh) if kind else contextlib.nullcontext():
        results, hlo = compile_and_run(exported.call, *placed)
    assert_matches(np.stack(results), expected(True))
    assert not collectives(hlo)


def test_export_on_an_auto_mesh_asks_for_the_annotation():
    placed = jax.device_put(INPUTS, NamedSharding(make_mesh(AUTO), SPEC))
    with pytest.raises(ValueError, match="`sharding`"):
        jax.export.export(jax.jit(step), platforms=["cpu"])(*placed)
