"""Under `jit`, a call runs on local shards with no wrapper, and gives the one-device result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import normal, options
from harness.calls import stage
from jax import NamedSharding, P
from sharding_harness import (
    AUTO,
    CALLS,
    EXPLICIT,
    assert_matches,
    assert_only_sums,
    collectives,
    compile_and_run,
    make_mesh,
    on_one_device,
    run_on_mesh,
    shardings_for,
)

import jax_flash

auto_and_explicit = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])


@pytest.mark.parametrize(
    ("kinds", "split"),
    [
        pytest.param((AUTO,), {"batch": "data", "heads": "model"}, id="auto-batch-heads"),
        pytest.param((AUTO,), {"heads": "data", "rows": "model"}, id="auto-heads-rows"),
        pytest.param((EXPLICIT,), {"batch": "data", "heads": "model"}, id="explicit-batch-heads"),
        pytest.param((EXPLICIT,), {"batch": "data", "rows": "model"}, id="explicit-batch-rows"),
        pytest.param((EXPLICIT, AUTO), {"rows": "data", "heads": "model"}, id="mixed-rows-heads"),
    ],
)
def test_every_option_runs_on_local_shards(kinds, split):
    results, hlo = run_on_mesh("every option", make_mesh(*kinds), **split)
    assert_matches(results, on_one_device("every option"))
    assert_only_sums(hlo)


@pytest.mark.parametrize("kinds", [(AUTO,), (EXPLICIT,), (AUTO, EXPLICIT)], ids=str)
def test_plain_call_needs_no_collective_and_no_mesh_context(kinds):
    split = {"batch": "data", "heads": "model"}
    results, hlo = run_on_mesh("causal", make_mesh(*kinds), set_mesh=False, **split)
    assert_matches(results, on_one_device("causal"))
    assert not collectives(hlo)


@pytest.mark.parametrize("kinds", [(EXPLICIT, AUTO), (AUTO, EXPLICIT)], ids=["major", "minor"])
def test_rows_split_by_an_explicit_and_an_auto_axis(kinds):
    rows = ("data", "model") if kinds[0] == EXPLICIT else ("model", "data")
    results, hlo = run_on_mesh("causal", make_mesh(*kinds), rows=rows)
    assert_matches(results, on_one_device("causal"))
    assert_only_sums(hlo)


@auto_and_explicit
@pytest.mark.parametrize("name", ["one key head", "two key heads", "three key heads"])
def test_fewer_key_heads_than_devices(kind, name):
    results, hlo = run_on_mesh(name, make_mesh(kind), batch="data", heads="model")
    assert_matches(results, on_one_device(name))
    assert_only_sums(hlo)


@auto_and_explicit
def test_heads_split_by_two_axes_of_a_permuted_mesh(kind):
    mesh = make_mesh(kind, shape=(2, 2, 2), names=tuple("abc"), order=[3, 1, 4, 0, 5, 7, 2, 6])
    results, hlo = run_on_mesh("two key heads", mesh, heads=("c", "a"), rows="b")
    assert_matches(results, on_one_device("two key heads"))
    assert_only_sums(hlo)


def test_six_devices():
    results, hlo = run_on_mesh("causal", make_mesh(AUTO, shape=(3, 2)), rows="data", heads="model")
    assert_matches(results, on_one_device("causal"))
    assert_only_sums(hlo)


@auto_and_explicit
def test_keys_split_by_length_are_gathered(kind):
    split = {"batch": "data", "rows": "model", "keys": "model"}
    results, hlo = run_on_mesh("causal", make_mesh(kind), **split)
    assert_matches(results, on_one_device("causal"))
    assert collectives(hlo)["all-gather"]


def constrained(sharding, query_too):
    def attention(q, k, v, **settings):
        q = jax.lax.with_sharding_constraint(q, sharding) if query_too else q
        out, residual = jax_flash.attention(q, k, v, **settings)
        return out if query_too else jax.lax.with_sharding_constraint(out, sharding), residual

    return attention


def test_uneven_split():
    mesh = make_mesh(AUTO)
    attention = constrained(NamedSharding(mesh, P("data", None, "model")), query_too=True)
    assert_matches(run_on_mesh("odd sizes", mesh, attention)[0], on_one_device("odd sizes"))


@pytest.mark.parametrize("spec", [P(), P(None, "model")], ids=["replicated", "by-length"])
def test_cotangent_sharded_unlike_the_query(spec):
    mesh = make_mesh(AUTO)
    attention = constrained(NamedSharding(mesh, spec), query_too=False)
    results, _ = run_on_mesh("shared bias", mesh, attention, batch="data", heads="model")
    assert_matches(results, on_one_device("shared bias"))


def test_split_that_only_a_constraint_inside_jit_names():
    sharding = NamedSharding(make_mesh(AUTO), P("data", None, "model"))
    function, arguments = stage(constrained(sharding, query_too=True), CALLS["causal"]())
    results, hlo = compile_and_run(function, *arguments)
    assert_matches(results, on_one_device("causal"))
    assert "f32[2,2,24,20]" in hlo
    assert "f32[4,8,24,20]" not in hlo


def test_split_reaches_the_call_through_a_model():
    def loss(x, weights, key):
        def layer(x, key):
            q, k, v = (jnp.einsum("bte,enh->btnh", x, w) for w in weights)
            out = jax_flash.attention(q, k, v, is_causal=True, dropout_rate=0.2, dropout_key=key)
            return jnp.einsum("btnh,enh->bte", out, weights[0]), None

        layer = jax.checkpoint(layer, policy=jax_flash.checkpoint_policy)
        return jnp.sin(jax.lax.scan(layer, x, jax.random.split(key))[0]).sum()

    x, weights = normal(0, (4, 16, 6)), [normal(n, (6, n, 4), deviation=0.3) for n in (8, 4, 4)]
    mesh, step = make_mesh(AUTO), jax.grad(loss, (0, 1))
    specs = (P("data"), P(None, "model"), P())
    arguments = x, weights, options.KEY
    placed = jax.device_put(arguments, tuple(NamedSharding(mesh, spec) for spec in specs))
    results, hlo = compile_and_run(step, *placed)
    assert_matches(
        results, compile_and_run(step, *jax.device_put(arguments, mesh.devices[0, 0]))[0]
    )
    assert_only_sums(hlo)


@auto_and_explicit
def test_eager(kind):
    function, arguments = stage(jax_flash.attention, CALLS["shared bias"]())
    shardings = shardings_for(make_mesh(kind), arguments, batch="data", heads="model")
    results = function(*jax.device_put(arguments, shardings))
    assert_matches(jax.device_get(results), on_one_device("shared bias"))
    assert results["out"].addressable_shards[0].data.shape == (2, 24, 2, 6)


@pytest.mark.parametrize("named", [False, True], ids=["spec", "named-sharding"])
def test_annotation_needs_no_compiler_callback(named):
    mesh, spec = make_mesh(AUTO), P("data", "model") if named else P("data", None, "model")
    attention = functools.partial(
        jax_flash.attention, sharding=NamedSharding(mesh, spec) if named else spec
    )
    split = {"batch": "data", "rows" if named else "heads": "model"}
    results, hlo = run_on_mesh("shared bias", mesh, attention, set_mesh=not named, **split)
    assert_matches(results, on_one_device("shared bias"))
    assert_only_sums(hlo)


def test_wrong_annotation_costs_only_transfers():
    attention = functools.partial(jax_flash.attention, sharding=P("model", "data"))
    results, _ = run_on_mesh("causal", make_mesh(AUTO), attention, batch="data", heads="model")
    assert_matches(results, on_one_device("causal"))


def test_bad_annotations_are_named():
    q = np.zeros((2, 4, 2, 4), np.float32)
    with pytest.raises(ValueError, match="names no mesh"):
        jax_flash.attention(q, q, q, sharding=P("data"))
    with jax.set_mesh(make_mesh(AUTO)), pytest.raises(ValueError, match="tensor"):
        jax_flash.attention(q, q, q, sharding=P("tensor"))


@auto_and_explicit
def test_dropout_equals_dropout_mask(kind):
    """With equal scores and v the identity, the output shows the mask."""
    mesh, key = make_mesh(kind, shape=(2, 2, 2), names=tuple("abc")), jax.random.key(5)
    v = np.broadcast_to(np.eye(16, dtype=np.float32)[:, None], (2, 16, 4, 16))
    q = jax.device_put(0 * v, NamedSharding(mesh, P("a", "b", "c")))
    v = jax.device_put(v, NamedSharding(mesh, P("a", None, "c")))
    attention = functools.partial(jax_flash.attention, dropout_rate=0.5, dropout_key=key)
    out, hlo = compile_and_run(attention, q, v, v)
    mask = jax_flash.dropout_mask(key, 0.5, (2, 4, 16, 16))
    np.testing.assert_array_equal(out.swapaxes(1, 2) != 0, mask)
    assert not collectives(hlo)
