"""Flax's layers give the same results with our `attention_fn` as with their own."""

import functools
import itertools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from harness.layers import assert_matches, draw, random_mask, with_gradients

import jax_flash
from jax_flash import mods
from jax_flash.flax import attention_fn, make_attention_fn

# A test that names no backend must still run the kernels on a GPU.
pytestmark = pytest.mark.filterwarnings("error:jax_flash is using its slower XLA path")

BATCH, LENGTH, HEADS, WIDTH = 2, 21, 4, 64
X = draw(BATCH, LENGTH, WIDTH)
QKV = (draw(BATCH, LENGTH, HEADS, 16),) * 3
DISTANCE = np.arange(LENGTH) - np.arange(LENGTH)[:, None]


def settings(**changes):
    # A key's bias has a gradient of zero, and JAX's initializers take long to compile.
    seeds = itertools.count()
    return {
        "num_heads": HEADS,
        "use_bias": False,
        "kernel_init": lambda _, shape, dtype: jnp.asarray(draw(*shape, seed=next(seeds)) / 8),
        **changes,
    }


def linen_layer(function, **changes):
    return linen.MultiHeadAttention(attention_fn=function, **settings(**changes))


def linen_params():
    shapes = dict.fromkeys(["query", "key", "value"], (WIDTH, HEADS, 16)) | {
        "out": (HEADS, 16, WIDTH)
    }
    return {name: {"kernel": draw(*s, seed=i) / 8} for i, (name, s) in enumerate(shapes.items())}


def nnx_layer(function, **changes):
    changes = {"decode": False, "num_kv_heads": 2, **changes}
    return nnx.MultiHeadAttention(
        in_features=WIDTH, attention_fn=function, rngs=nnx.Rngs(0), **settings(**changes)
    )


@pytest.fixture
def stock_draws_our_mask(monkeypatch):
    def bernoulli(key, keep, shape):
        return jax_flash.dropout_mask(key, 1 - keep, shape)

    monkeypatch.setattr(jax.random, "bernoulli", bernoulli)


def test_linen_trains_with_a_float_mask_and_broadcast_dropout(backend, stock_draws_our_mask):
    memory, mask = draw(BATCH, 13, WIDTH), random_mask(BATCH, 1, LENGTH, 13).astype(np.float32)

    def train(function):
        layer = linen_layer(function, dropout_rate=0.25, deterministic=False)

        def apply(params, *inputs):
            rngs = {"dropout": jax.random.key(1)}
            return layer.apply({"params": params}, *inputs, mask=mask, rngs=rngs)

        return with_gradients(apply, linen_params(), X, memory)

    ours = train(make_attention_fn(implementation=backend))
    assert_matches(ours, train(linen.dot_product_attention))


def test_nnx_trains_with_grouped_heads_causality_and_dropout(backend, stock_draws_our_mask):
    def train(function):
        layer = nnx_layer(function, dropout_rate=0.25, broadcast_dropout=False, keep_rngs=False)

        def apply(layer, x):
            return layer(x, is_causal=True, deterministic=False, rngs=nnx.Rngs(dropout=1))

        return jax.tree.leaves(with_gradients(apply, layer, X))

    ours = train(make_attention_fn(implementation=backend))
    assert_matches(ours, train(nnx.dot_product_attention))


def test_linen_decodes_with_its_cache_and_a_mask_for_left_padding(backend):
    mask = (np.arange(LENGTH) >= np.array([[0], [3]]))[:, None, None]
    empty = np.zeros((BATCH, LENGTH, HEADS, 16), np.float32)

    def decode(function):
        layer = linen_layer(function, decode=True, dropout_rate=0.5, deterministic=True)

        def step(cache, x):
            variables = {"params": linen_params(), "cache": cache}
            out, state = layer.apply(variables, x[:, None], mask=mask, mutable="cache")
            return state["cache"], out

        cache = {"cached_key": empty, "cached_value": empty, "cache_index": np.int32(0)}
        return np.asarray(jax.lax.scan(step, cache, X.swapaxes(0, 1))[1])

    ours = decode(make_attention_fn(implementation=backend))
    assert_matches(ours[3:], decode(linen.dot_product_attention)[3:])
    # Padding sees no key.
    assert not ours[:3, 1].any()


def test_nnx_decodes_with_options_that_depend_on_the_position():
    slopes = mods.alibi_slopes(HEADS)
    layer = nnx_layer(
        make_attention_fn(is_causal=True, local_window_size=5, score_mod=mods.alibi(slopes)),
        decode=True,
    )
    layer.init_cache(X.shape)
    step = nnx.jit(lambda layer, x: layer(x))
    ours = np.concatenate([step(layer, X[:, i : i + 1]) for i in range(LENGTH)], axis=1)

    bias = (-slopes[:, None, None] * abs(DISTANCE)).astype(np.float32)
    stock = nnx_layer(functools.partial(nnx.dot_product_attention, bias=bias))
    assert_matches(ours, jax.jit(lambda x: stock(x, mask=(DISTANCE <= 0) & (DISTANCE >= -5)))(X))


def test_traced_options_join_the_layers_own_and_get_gradients():
    ids = np.arange(LENGTH) // np.array([[5], [8]])
    mask = (random_mask(BATCH, 1, LENGTH, LENGTH) | (DISTANCE == 0)).astype(np.float32)
    near = abs(DISTANCE) < 6

    def ours(layer, bias, x):
        # The route that the manual gives for arrays that change from call to call.
        layer = nnx.clone(layer, variables=False)
        layer.attention_fn = make_attention_fn(bias=bias, mask=near, segment_ids=ids)
        return layer(x, mask=mask)

    def stock(layer, bias, x):
        layer = nnx.clone(layer, variables=False)
        layer.attention_fn = functools.partial(nnx.dot_product_attention, bias=bias)
        return layer(x, mask=mask * near * (ids[:, None, :, None] == ids[:, None, None, :]))

    arguments = nnx_layer(attention_fn), draw(1, HEADS, LENGTH, LENGTH), X
    assert_matches(with_gradients(ours, *arguments), with_gradients(stock, *arguments))


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
@pytest.mark.promotes
def test_sown_weights_are_the_stock_ones_from_before_dropout():
    mask = random_mask(BATCH, 1, LENGTH, LENGTH)
    call = {"mask": mask, "sow_weights": True, "deterministic": False}

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def sown(for_linen, for_nnx, x):
        _, state = linen_layer(for_linen, dropout_rate=0.5).apply(
            {"params": linen_params()}, x, **call, rngs=rngs, mutable="intermediates"
        )
        layer = nnx_layer(for_nnx, dropout_rate=0.5)
        layer(x, **call, is_causal=True)
        return state, nnx.pop(layer, nnx.Intermediate)

    rngs = {"dropout": jax.random.key(0)}
    ours = sown(attention_fn, attention_fn, X)
    assert len(jax.tree.leaves(ours)) == 2
    assert_matches(ours, sown(linen.dot_product_attention, nnx.dot_product_attention, X))


@pytest.mark.parametrize(
    "dtypes, arguments",
    [
        (("float32",) * 3, {"dtype": jnp.bfloat16}),
        (("bfloat16", "float32", "float32"), {}),
        (("bfloat16",) * 3, {}),
        (("bfloat16",) * 3, {"force_fp32_for_softmax": True}),
    ],
)
@pytest.mark.promotes
def test_the_result_has_the_stock_dtype(dtypes, arguments):
    inputs = [jax.ShapeDtypeStruct((3, 2, LENGTH, HEADS, 16), dtype) for dtype in dtypes]
    ours, stock = (
        jax.eval_shape(functools.partial(function, **arguments), *inputs)
        for function in (attention_fn, linen.dot_product_attention)
    )
    assert ours == stock


@pytest.mark.parametrize(
    "of_layer, own, expected",
    [("highest", {}, "highest"), ("highest", {"precision": "default"}, "default")],
)
def test_precision_reaches_attention(monkeypatch, of_layer, own, expected):
    seen = {}
    monkeypatch.setattr(
        "jax_flash.flax.attention", lambda q, k, v, **given: seen.update(given) or q
    )
    layer = linen_layer(make_attention_fn(**own), precision=of_layer)
    jax.eval_shape(layer.apply, {"params": linen_params()}, X)
    assert seen["precision"] == expected


def test_custom_products_are_refused():
    layer = linen_layer(
        attention_fn,
        qk_attn_weights_einsum_cls=lambda: jnp.einsum,
        attn_weights_value_einsum_cls=lambda: jnp.einsum,
    )
    with pytest.raises(ValueError, match="cannot use .*qk_attn_weights_einsum"):
        jax.eval_shape(layer.apply, {"params": linen_params()}, X)


def test_positions_are_refused():
    with pytest.raises(ValueError, match="`input_positions` is for a position embedding"):
        attention_fn(*QKV, input_positions=np.arange(LENGTH))


def test_a_lone_query_of_unknown_position_is_refused():
    def run(**options):
        function = make_attention_fn(local_window_size=2, **options)
        return jax.eval_shape(function, QKV[0][:, :1], *QKV[1:], mask=np.ones((1, LENGTH)))

    with pytest.raises(ValueError, match="`local_window_size` needs the position"):
        run()
    assert run(q_offset=0).shape == (BATCH, 1, HEADS, 16)


@pytest.mark.parametrize("name", ["dropout_rate", "broadcast_dropout", "return_residual", "causal"])
def test_options_that_cannot_be_honoured_are_refused(name):
    with pytest.raises(TypeError, match=f"`{name}`"):
        make_attention_fn(**{name: True})


def test_a_function_survives_pickling():
    assert pickle.loads(pickle.dumps(make_attention_fn(softcap=30))).options == {"softcap": 30}


def test_the_frameworks_load_only_on_use():
    program = (
        "import sys; sys.modules.update(flax=None, equinox=None); import jax_flash; jax_flash.flax"
    )
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=jax_flash.__path__[0] + "/..",
        capture_output=True,
        text=True,
    )
    assert "in __getattr__" in result.stderr
    assert "ModuleNotFoundError: import of flax" in result.stderr
