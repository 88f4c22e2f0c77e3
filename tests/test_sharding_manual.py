"""Calls inside `shard_map`, `pmap` and `vmap`, where the caller manages some axes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import normal, options
from jax import P
from sharding_harness import (
    AUTO,
    EXPLICIT,
    assert_matches,
    assert_only_sums,
    collectives,
    make_mesh,
    on_cpu,
    run_split,
)

import jax_flash

# q, k, v, a bias that the examples share, and sinks.
SHAPES = ((4, 12, 8, 6), (4, 10, 4, 6), (4, 10, 4, 6), (1, 8, 12, 10), (8,))
ARRAYS = tuple(normal(seed, shape) for seed, shape in enumerate(SHAPES))
BY_HEAD = P("data", None, "model")
SPECS = (BY_HEAD, BY_HEAD, BY_HEAD, P(None, "model"), P("model"))


def attend(q, k, v, bias, sinks, **settings):
    settings |= {"sinks": sinks, "is_causal": True, "return_residual": True}
    return jax_flash.attention(q, k, v, bias, **settings)


def with_gradients(function):
    def results(*arrays):
        outputs, pull_back = jax.vjp(function, *arrays)
        return outputs, pull_back(jax.tree.map(jnp.cos, outputs))

    return results


@functools.cache
def expected():
    return on_cpu(with_gradients(attend), *ARRAYS)


def on_mesh(mesh, function, arrays=ARRAYS, specs=SPECS):
    return run_split(mesh, function, arrays, specs)


def only(axis, spec):
    return P(*(entry if entry == axis else None for entry in spec))


@pytest.mark.parametrize(
    ("kind", "check_vma"), [(AUTO, True), (AUTO, False), (EXPLICIT, True)], ids=str
)
def test_shard_map_sums_a_shared_gradient_once(kind, check_vma):
    mapped = jax.shard_map(attend, in_specs=SPECS, out_specs=BY_HEAD, check_vma=check_vma)
    results, hlo = on_mesh(make_mesh(kind), with_gradients(mapped))
    assert_matches(results, expected())
    assert_only_sums(hlo)


@pytest.mark.parametrize("forward_mode", [False, True])
def test_gradient_inside_shard_map_with_the_result_as_a_scan_carry(forward_mode):
    def twice(q, *others):
        def layer(q, _):
            return jax.vmap(lambda q: attend(q, *others, forward_mode=forward_mode))(q[None])[0][
                0
            ], None

        return jax.lax.scan(layer, q, length=2)[0]

    mapped = jax.shard_map(with_gradients(twice), in_specs=SPECS, out_specs=(BY_HEAD, SPECS))
    results, hlo = on_mesh(make_mesh(AUTO), mapped)
    assert_matches(results, on_cpu(with_gradients(twice), *ARRAYS))
    assert_only_sums(hlo)


@pytest.mark.parametrize(
    ("kind", "manual", "settings"),
    [
        pytest.param(AUTO, "data", {}, id="auto-data"),
        pytest.param(AUTO, "model", {}, id="auto-model"),
        pytest.param(AUTO, "data", {"sharding": P(None, None, "model")}, id="annotated"),
        pytest.param(EXPLICIT, "data", {}, id="explicit-data"),
    ],
)
def test_partly_manual_mesh(kind, manual, settings):
    mapped = jax.shard_map(
        functools.partial(attend, **settings),
        in_specs=tuple(only(manual, spec) for spec in SPECS),
        out_specs=only(manual, BY_HEAD),
        axis_names={manual},
    )
    results, hlo = on_mesh(make_mesh(kind), with_gradients(mapped))
    assert_matches(results, expected())
    # Before 0.11, `shard_map` itself gathers the Explicit axes, whatever its body.
    if kind == AUTO or jax.__version_info__ >= (0, 11):
        assert_only_sums(hlo)


def test_pmap():
    def step(*arrays):
        outputs, (*own, bias, sinks) = with_gradients(attend)(*arrays)
        return outputs, (*own, *jax.lax.psum((bias, sinks), "data"))

    def by_device(array):
        return array.reshape(4, 1, *array.shape[1:])

    mapped = jax.pmap(step, "data", in_axes=(0, 0, 0, None, None), devices=jax.devices("cpu")[:4])
    outputs, (*own, bias, sinks) = jax.device_get(mapped(*map(by_device, ARRAYS[:3]), *ARRAYS[3:]))
    outputs, own = jax.tree.map(lambda array: array[:, 0], (outputs, own))
    assert_matches((outputs, (*own, bias[0], sinks[0])), expected())


@pytest.mark.parametrize(
    ("kind", "axis_name", "settings"),
    [
        pytest.param(AUTO, None, {}, id="auto"),
        pytest.param(AUTO, "data", {}, id="spmd-axis-name"),
        pytest.param(AUTO, None, {"sharding": P(None, "model")}, id="annotated"),
        pytest.param(AUTO, "data", {"sharding": P(None, "model")}, id="annotated-spmd-axis-name"),
        pytest.param(EXPLICIT, None, {}, id="explicit"),
    ],
)
def test_vmap_over_a_split_axis(kind, axis_name, settings):
    def mapped(q, k, v, bias, sinks):
        def one(q, k, v):
            return attend(q, k, v, bias[0], sinks, **settings)

        return jax.vmap(one, spmd_axis_name=axis_name)(q, k, v)

    results, hlo = on_mesh(make_mesh(kind), with_gradients(mapped))
    assert_matches(results, expected())
    assert_only_sums(hlo)


@pytest.mark.parametrize("check_vma", [False, True])
def test_vmap_with_spmd_axis_name_around_shard_map(check_vma):
    def mapped(q, k, v, bias, sinks):
        by_head = P(None, "model")
        inner = jax.shard_map(
            # JAX gives the gradient of an unbatched argument of a custom_vjp the wrong type here.
            functools.partial(attend, forward_mode=check_vma),
            in_specs=(by_head, by_head, by_head, P("model"), P("model")),
            out_specs=by_head,
            check_vma=check_vma,
        )
        axes = (0, 0, 0, None, None)
        return jax.vmap(inner, axes, spmd_axis_name="data")(q, k, v, bias[0], sinks)

    results, hlo = on_mesh(make_mesh(AUTO), with_gradients(mapped))
    assert_matches(results, expected())
    assert_only_sums(hlo)


IDENTITY = np.broadcast_to(np.eye(16, dtype=np.float32)[:, None], (2, 16, 4, 16))


def mask_of(v, key, **settings):
    """With equal scores and v the identity, the output shows the mask."""
    out = jax_flash.attention(0 * v, v, v, dropout_rate=0.5, dropout_key=key, **settings)
    return out.swapaxes(-3, -2) != 0


def masks_of_shards(check_vma=True, **settings):
    mapped = jax.shard_map(
        functools.partial(mask_of, **settings),
        in_specs=(BY_HEAD, P()),
        out_specs=P("data", "model"),
        check_vma=check_vma,
    )
    masks, hlo = on_mesh(make_mesh(AUTO), mapped, (IDENTITY, options.KEY), (BY_HEAD, P()))
    assert not collectives(hlo)
    return masks


def test_shards_fold_their_indices_into_the_dropout_key():
    masks = masks_of_shards()
    for data, model in np.ndindex(2, 4):
        key = jax.random.fold_in(jax.random.fold_in(options.KEY, data), model)
        wanted = jax_flash.dropout_mask(key, 0.5, (1, 16, 16))
        np.testing.assert_array_equal(masks[data, model], wanted[0])
    assert len({mask.tobytes() for mask in masks.reshape(8, -1)}) == 8


@pytest.mark.parametrize("settings", [{"broadcast_dropout": True}, {"check_vma": False}], ids=str)
def test_shards_that_use_the_key_as_given(settings):
    wanted = jax_flash.dropout_mask(options.KEY, 0.5, (1, 16, 16))
    np.testing.assert_array_equal(masks_of_shards(**settings), np.tile(wanted, (2, 4, 1, 1)))


def test_pmap_uses_each_device_key_as_given():
    keys = np.asarray(jax.random.split(options.KEY))
    masks = jax.pmap(mask_of, devices=jax.devices("cpu")[:2])(IDENTITY, keys)
    for mask, key in zip(np.asarray(masks), keys, strict=True):
        np.testing.assert_array_equal(mask, jax_flash.dropout_mask(key, 0.5, (4, 16, 16)))
