"""Our `MultiheadAttention` gives the same results as Equinox's."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.layers import assert_matches, draw, random_mask, with_gradients

import jax_flash
from jax_flash.equinox import MultiheadAttention

QUERIES, KEYS, HEADS = 21, 13, 4
SIZES = {"query_size": 24, "key_size": 10, "value_size": 12, "qk_size": 16, "vo_size": 8}
INPUTS = draw(QUERIES, 24), draw(KEYS, 10), draw(KEYS, 12)
KEY = np.array([0, 7], np.uint32)


def make(kind, seed=0, **settings):
    layer = eqx.filter_eval_shape(kind, HEADS, **SIZES, use_value_bias=True, **settings, key=KEY)

    def fill(x):
        is_weight = isinstance(x, jax.ShapeDtypeStruct)
        return jnp.asarray(draw(*x.shape, seed=seed) / 4) if is_weight else x

    return jax.tree.map(fill, layer)


def test_a_batch_trains_with_a_key_for_each_example_and_a_traced_rate(backend):
    stock = eqx.tree_at(lambda x: x.dropout.p, make(eqx.nn.MultiheadAttention), jnp.asarray(0.25))
    weights, rest = eqx.partition(stock, eqx.is_array)
    inputs = [draw(3, *x.shape) for x in INPUTS]
    masks = random_mask(3, HEADS, QUERIES, KEYS)
    keys = np.arange(6, dtype=np.uint32).reshape(3, 2)

    def ours(layer, *arguments, key):
        return MultiheadAttention.from_stock(layer)(*arguments, key=key, implementation=backend)

    def stock_with_our_mask(layer, *arguments, key):
        kept = jax_flash.dropout_mask(key, 0.25, (HEADS, QUERIES, KEYS))
        keys_of_heads = jax.random.split(key, HEADS)

        def dropout(x, key, inference):
            return jnp.where(kept[(keys_of_heads == key[None]).all(-1).argmax()], x / 0.75, 0)

        return eqx.tree_at(lambda x: x.dropout, layer, dropout)(*arguments, key=key)

    def train(call):
        def apply(weights, *inputs):
            layer = eqx.combine(weights, rest)
            return jax.vmap(lambda *x, key: call(layer, *x, key=key))(*inputs, masks, key=keys)

        return with_gradients(apply, weights, *inputs)

    assert_matches(train(ours), train(stock_with_our_mask))


def test_saved_weights_load_and_serve_with_a_hook_and_options(backend):
    stock, file = make(eqx.nn.MultiheadAttention, dropout_p=0.5), io.BytesIO()
    eqx.tree_serialise_leaves(file, stock)
    file.seek(0)
    layer = eqx.tree_deserialise_leaves(file, make(MultiheadAttention, seed=1))
    assert type(layer) is MultiheadAttention

    def hook(q, k, v):
        return q[..., ::-1], 2 * k, v

    def serve(layer, mask, **options):
        layer = eqx.nn.inference_mode(layer)
        return eqx.filter_jit(layer)(*INPUTS, mask, process_heads=hook, **options)

    mask = random_mask(QUERIES, KEYS).astype(np.float32)
    ours = serve(layer, mask, is_causal=True, implementation=backend)
    assert_matches(ours, serve(stock, np.tril(mask)))


@pytest.mark.parametrize(
    "settings, arguments, needs_key",
    [
        ({}, {}, False),
        ({"dropout_p": 0.5}, {}, True),
        ({"dropout_p": 0.5}, {"inference": True}, False),
        ({"dropout_p": 0.5}, {"deterministic": True}, False),
        ({"dropout_p": 0.5, "inference": True}, {}, False),
        ({"dropout_p": 0.5, "inference": True}, {"inference": False}, True),
    ],
)
@pytest.mark.filterwarnings("ignore:.*deterministic")
@pytest.mark.parametrize(
    "kind", [eqx.nn.MultiheadAttention, MultiheadAttention], ids=["stock", "ours"]
)
def test_dropout_is_on_when_the_stock_one_is(kind, settings, arguments, needs_key):
    def run():
        return eqx.filter_eval_shape(make(kind, **settings), *INPUTS, **arguments)

    if needs_key:
        with pytest.raises(RuntimeError, match="Dropout .* `?key"):
            run()
    else:
        assert run().shape == (QUERIES, 24)


@pytest.mark.promotes
def test_mixed_dtypes_are_promoted():
    layer = make(MultiheadAttention)
    narrow = jax.tree.map(lambda x: np.asarray(x, jnp.bfloat16) if eqx.is_array(x) else x, layer)
    query, key, value = INPUTS
    assert eqx.filter_eval_shape(narrow, query.astype(jnp.bfloat16), key, value).dtype == np.float32


def test_a_batch_without_vmap_is_refused():
    with pytest.raises(ValueError, match="jax.vmap"):
        make(MultiheadAttention)(*(x[None] for x in INPUTS))


def test_another_kind_of_dropout_is_refused():
    layer = eqx.tree_at(lambda x: x.dropout, make(MultiheadAttention), eqx.nn.Identity())
    with pytest.raises(TypeError, match="not Identity"):
        eqx.filter_eval_shape(layer, *INPUTS)
