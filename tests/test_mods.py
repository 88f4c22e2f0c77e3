"""The ready-made mods, against their definitions in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_flash
from jax_flash import mods

QUERY, KEY = np.indices((12, 12))


def added(score_mod, b=0, h=0):
    return jnp.vectorize(score_mod)(np.float32(0), b, h, QUERY, KEY)


def test_alibi_slopes():
    np.testing.assert_allclose(mods.alibi_slopes(8), 0.5 ** np.arange(1, 9))
    np.testing.assert_allclose(mods.alibi_slopes(6), 0.5 ** np.array([2, 4, 6, 8, 1, 3]))


def test_alibi_by_head_and_by_example():
    slopes = np.array([[1, 2], [3, 4]], np.float32)
    np.testing.assert_array_equal(added(mods.alibi(slopes[0]), h=1), -2 * abs(KEY - QUERY))
    np.testing.assert_array_equal(added(mods.alibi(slopes), b=1), -3 * abs(KEY - QUERY))


def test_too_few_slopes_do_not_pass_unnoticed():
    x = np.ones((4, 3, 8), np.float32)
    out = jax_flash.attention(x, x, x, score_mod=mods.alibi([1, 2.0]), implementation="xla")
    np.testing.assert_array_equal(np.isnan(out).all((0, 2)), [False, False, True])


@pytest.mark.parametrize(
    ("buckets", "limit", "bidirectional"), [(32, 128, True), (32, 128, False), (20, 77, True)]
)
def test_t5_buckets(buckets, limit, bidirectional):
    distance = np.arange(-300, 300)
    side = buckets // 2 if bidirectional else buckets
    reach, exact = abs(distance) if bidirectional else np.maximum(-distance, 0), side // 2
    far = np.log(np.maximum(reach, 1) / exact) / np.log(limit / exact) * (side - exact)
    expected = np.where(reach < exact, reach, np.minimum(exact + (far + 1e-9) // 1, side - 1))
    expected += side * (bidirectional & (distance > 0))
    np.testing.assert_array_equal(mods.t5_bucket(distance, buckets, limit, bidirectional), expected)


def test_t5_bias():
    table = np.arange(64, dtype=np.float32).reshape(2, 32)
    np.testing.assert_array_equal(added(mods.t5_bias(table), h=1), 32 + mods.t5_bucket(KEY - QUERY))


@pytest.mark.parametrize(
    ("mask_mod", "expected"),
    [
        (mods.prefix_lm(5), (KEY < 5) | (KEY <= QUERY)),
        (mods.prefix_lm([9, 3]), (KEY < 3) | (KEY <= QUERY)),
        (mods.chunked(5), QUERY // 5 == KEY // 5),
        (mods.and_masks(mods.causal, mods.chunked(4)), (KEY <= QUERY) & (QUERY // 4 == KEY // 4)),
        (mods.or_masks(mods.causal, mods.chunked(4)), KEY // 4 <= QUERY // 4),
        (mods.and_masks(), KEY >= 0),
        (mods.or_masks(), KEY < 0),
    ],
)
def test_masks(mask_mod, expected):
    np.testing.assert_array_equal(mods.dense_mask(mask_mod, 12, 12, b=1), expected)


def test_a_neighbourhood_keeps_its_size_at_the_borders():
    mask = np.reshape(mods.dense_mask(mods.neighbourhood_2d((5, 6), (3, 5)), 30, 30), (5, 6, 5, 6))
    assert (mask.sum((2, 3)) == 15).all()
    assert mask[0, 0, :3, :5].all() and mask[2, 3, 1:4, 1:].all() and mask[4, 5, 2:, 1:].all()


def test_chained_score_mods_run_in_order():
    chain = mods.chain_scores(lambda s, *_: s + 1, lambda s, *_: s * 3)
    np.testing.assert_array_equal(added(chain), np.full((12, 12), 3))


def test_plot_mask():
    figure = pytest.importorskip("matplotlib.figure")
    ax = mods.plot_mask(mods.causal, 12, 12, ax=figure.Figure().subplots(), q_offset=2)
    np.testing.assert_array_equal(ax.images[0].get_array(), KEY <= QUERY + 2)


@pytest.mark.parametrize(
    ("named", "make"),
    [
        ("slopes", lambda: mods.alibi(8)),
        ("table", lambda: mods.t5_bias(np.zeros(32))),
        ("size", lambda: mods.chunked(0)),
        ("window", lambda: mods.neighbourhood_2d((4, 4), 0)),
    ],
)
def test_mistakes(named, make):
    with pytest.raises(ValueError, match=named):
        make()


def loss_with_every_kind_of_operand(x, slopes, table, prefix, offset, weights):
    def score_mod(score, b, h, q, kv):
        ordered = jnp.sort(weights * kv.astype(weights.dtype))
        heat = jax.nn.softplus(weights[(q + b) % 5]) + ordered[h] / 9
        return mods.chain_scores(mods.alibi(slopes), mods.t5_bias(table))(score * heat, b, h, q, kv)

    options = {"score_mod": score_mod, "mask_mod": mods.prefix_lm(prefix), "q_offset": offset}
    return jnp.sin(jax_flash.attention(x, x, x, **options)).sum()


def test_captured_arrays_may_be_split_like_the_query():
    draw = np.random.default_rng(0)
    shapes = [(2, 8, 4, 4), 4, (4, 32), 200]
    x, slopes, table, weights = (draw.random(shape, np.float32) for shape in shapes)
    args = (x, slopes, table, np.int32([2, 5]), np.int32([0, 3]), weights)
    gradients = jax.jit(jax.value_and_grad(loss_with_every_kind_of_operand, (0, 1, 2, 5)))
    devices = jax.devices("cpu")
    expected = gradients(*jax.device_put(args, devices[0]))
    mesh = jax.make_mesh((2, 2, 2), ("b", "t", "n"), devices=devices)
    specs = (P("b", "t", "n"), P("n"), P("n"), P("b"), P("b"), P())
    with jax.set_mesh(mesh):
        actual = gradients(*jax.device_put(args, tuple(NamedSharding(mesh, s) for s in specs)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), actual, expected)


def test_captured_arrays_may_vary_inside_shard_map():
    draw = np.random.default_rng(0)
    shapes = [(2, 8, 2, 4), 2, (2, 32), 200]
    x, slopes, table, weights = (draw.random(shape, np.float32) for shape in shapes)
    args = (x, slopes, table, np.int32([2, 5]), np.int32([0, 3]), weights)
    mesh = jax.make_mesh(
        (2,), ("b",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )

    def by_shard(*args):
        specs = (P("b"), P(), P(), P("b"), P("b"), P())
        return jax.shard_map(summed, mesh=mesh, in_specs=specs, out_specs=P())(*args)

    def summed(*args):
        return jax.lax.psum(loss_with_every_kind_of_operand(*args), "b")

    def by_example(x, slopes, table, prefix, offset, weights):
        def one(x, prefix, offset):
            return loss_with_every_kind_of_operand(x[None], slopes, table, prefix, offset, weights)

        return jax.vmap(one)(x, prefix, offset).sum()

    with jax.default_device(jax.devices("cpu")[0]):
        actual, expected = (
            jax.jit(jax.value_and_grad(f, (0, 1, 2, 5)))(*args) for f in (by_shard, by_example)
        )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), actual, expected)


def test_calls_that_share_a_trace_each_get_their_own_gradients():
    x = np.random.default_rng(0).random((6, 2, 4), np.float32)

    def loss(attention, cap, scale):
        first = attention(x, x, x, softcap=cap, scale=jnp.float32(0.5))
        return jnp.sin(first + attention(x, x, x, softcap=jnp.float32(2), scale=scale)).sum()

    with jax.default_device(jax.devices("cpu")[0]):
        actual, expected = (
            jax.grad(loss, (1, 2))(attention, jnp.float32(1), jnp.float32(3))
            for attention in (jax_flash.attention, jax_flash.reference_attention)
        )
    np.testing.assert_allclose(actual, expected, 1e-4)
