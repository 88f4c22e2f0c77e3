"""Attention over a paged cache, whose unused slots hold NaN and unused table entries no page."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_close,
    assert_same_bits,
    bfloat16,
    expect,
    float16,
    float32,
    normal,
    random_call,
)
from harness.options import INT_MAX, INT_MIN, alibi, gated, gpu, relative_table
from harness.paged import E4M3, E5M2, check_paged, paginate, run_paged, stage_paged

import jax_flash

FREE_IF_SIZE_AND_DTYPE_STAY = """
    reshape squeeze slice broadcast_in_dim convert_element_type reverse_mode_only
""".split()
S = 768
LENGTHS = [S, 1, 0, 257]


def decoding(T=1, **changes):
    return random_call(**{"B": len(LENGTHS), "T": T, "S": S, "N": 4, "K": 2} | changes)


@pytest.mark.parametrize(
    ("page_size", "T", "H"), [(1, 1, 64), (16, 1, 128), (48, 1, 64), (256, 1, 64), (48, 5, 40)]
)
def test_page_sizes(backend, page_size, T, H):
    call = decoding(T, H=H)
    edges = [page_size, page_size + 1, S - 1, 2 * page_size - 1]
    check_paged(backend, paginate(call, page_size, LENGTHS), paginate(call, page_size, edges))


@pytest.mark.parametrize("T", [3, 150])
def test_queries_are_the_last_positions(backend, T):
    counts = {"some": [T, 1, 2, T // 2], "none or too many": [0, INT_MAX, T + 1, INT_MIN]}
    calls = [decoding(T, query_seq_lengths=np.array(x, np.int32)) for x in counts.values()]
    check_paged(backend, *(paginate(call, 16, [S, 400, 1, 257]) for call in calls))


def test_positions_by_hand(backend):
    """With q = 0 and v[j] = j, a row's output is the mean position of the keys that it sees."""
    values = np.broadcast_to(
        np.array([[4, 5], [9, 9], [0, 1], [2, 3]])[..., None, None], (4, 2, 1, 8)
    )
    pages, query = values.astype(float16), np.zeros((2, 1, 8), float16)
    out = jax_flash.paged_attention(query, pages, pages, [2, 3, 0], 5, implementation=backend)
    np.testing.assert_array_equal(out[:, 0, 0], [1.5, 2])


def test_one_long_example(backend):
    call = random_call(1, 1, 9600, N=4, K=1)
    check_paged(backend, *(paginate(call, 16, [length]) for length in (9600, 4097, 3)))


@pytest.mark.parametrize(("T", "left"), [(1, 100), (4, 0), gpu(150, 70)])
def test_pages_before_the_window_may_hold_anything(backend, T, left):
    call = random_call(4, T, 2400, N=4, K=2, local_window_size=(np.int32(left), None))
    check_paged(backend, paginate(call, 16, [2400, 1, 90, 1301]))


def every_option(T):
    return decoding(
        T,
        scale=0.2,
        softcap=3.0,
        sinks=normal(0, 4),
        local_window_size=(300, 0),
        bias=normal(1, (4, T, S)),
        mask=normal(2, (len(LENGTHS), 1, T, S)) < 1,
        score_mod=relative_table(4),
        mask_mod=lambda b, h, q_idx, kv_idx: (b + h + q_idx + kv_idx) % 5 != 0,
        epilogue=gated((len(LENGTHS), T, 4, 64), bfloat16),
        out_dtype=float32,
    )


def test_soft_cap_and_sinks(backend):
    check_paged(backend, paginate(decoding(softcap=2.0, sinks=normal(0, 4)), 16, LENGTHS))


def test_mods_see_positions_in_the_sequence(backend):
    check_paged(backend, paginate(decoding(2, score_mod=alibi(4)), 16, LENGTHS))


def test_every_option_with_an_fp8_cache(backend):
    scales = {"key_scale": np.float32([0.02, -0.3]), "value_scale": np.float32([0.5, 0.02])}
    check_paged(backend, paginate(every_option(3), 48, LENGTHS, fp8=E4M3, **scales))


@pytest.mark.parametrize(
    ("fp8", "dtype", "T", "H", "scales"),
    [
        (E4M3, bfloat16, 1, 128, {"key_scale": np.float32(0.02), "value_scale": np.float32(0.05)}),
        (E5M2, bfloat16, 4, 64, {"key_scale": np.float32([3, 1e-3]), "value_scale": 0.25}),
        (E5M2, float16, 1, 64, {"key_scale": 0.1, "value_scale": np.float32([1e-4, 2])}),
        (E4M3, float16, 70, 72, {}),
        (E4M3, float32, 1, 64, {"key_scale": 0.5}),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else str(x),
)
def test_fp8_cache(backend, fp8, dtype, T, H, scales):
    check_paged(backend, paginate(decoding(T, H=H, dtype=dtype), 16, LENGTHS, fp8=fp8, **scales))


def test_float32_cache(backend):
    check_paged(backend, paginate(decoding(2, dtype=float32), 16, LENGTHS))


def test_latent_attention(backend):
    check_paged(backend, paginate(random_call(2, 1, 384, 16, 1, 576, 512), 64, [384, 77]))


def test_unused_slots_and_entries_change_no_bit(backend):
    dirty = [paginate(decoding(H=128), 16, LENGTHS, filler=x) for x in (np.nan, np.inf, 0)]
    dirty[-1].page_table[(dirty[-1].page_table < 0) | (dirty[-1].page_table >= 2**30)] = 0
    *others, clean = run_paged(backend, *dirty)
    for results in others:
        assert_same_bits(results, clean)


@pytest.mark.parametrize(("page_size", "T", "H"), [(16, 1, 128), (48, 5, 40)])
def test_lengths_clamp_to_the_table(backend, page_size, T, H):
    check_paged(backend, paginate(decoding(T, H=H), page_size, [INT_MAX, INT_MIN, -1, S + 1]))


def test_bad_entries_read_only_the_cache_and_spoil_only_their_example(backend):
    paged = paginate(decoding(H=128), 16, [S] * 4, filler=0)
    paged.page_table[1:] = np.resize([-1, INT_MIN, INT_MAX, len(paged.key_pages), 2**28], S // 16)
    paged.value_pages[..., 0] = 1
    (results,) = run_paged(backend, paged)
    # Whichever slots were read, a mean of their values has a 1 there.
    np.testing.assert_allclose(results["out"][..., 0].astype(float32), 1, atol=2**-7)
    expected = expect(paged.dense, gradients=False)[0]["residual"]
    first = expected._replace(value=expected.value[0], bound=expected.bound[0])
    assert_close({"residual": results["residual"][0]}, {"residual": first})


@pytest.mark.parametrize("batch", [(), (2, 2)], ids=str)
def test_batch_axes(backend, batch):
    lengths = np.resize([S - 3, 5, 0, 300], batch)
    check_paged(backend, paginate(decoding(2, B=batch), 16, lengths))


@pytest.mark.parametrize("shares_the_cache", [True, False])
def test_vmap(backend, shares_the_cache):
    paged = paginate(decoding(2), 16, LENGTHS)
    function, ((query, *cache, table), traced) = stage_paged(backend, paged)
    if not shares_the_cache:
        # Each example gets its own cache, whose pages are in another order.
        cache = [np.stack([np.roll(x, b, axis=0) for b in range(len(query))]) for x in cache]
        table = (table + np.arange(len(query), dtype=np.int32)[:, None]) % cache[0].shape[1]
    axis = None if shares_the_cache else 0
    results = jax.jit(jax.vmap(function, ((0, axis, axis, 0), 0)))((query, *cache, table), traced)
    assert_close(results, expect(paged.dense, gradients=False)[0])


@pytest.mark.xla_only
@pytest.mark.parametrize(("B", "T"), [(0, 1), (2, 0)])
def test_no_queries(backend, B, T):
    pages, table = np.ones((3, 4, 1, 8), float32), np.zeros((B, 2), np.int32)
    query = np.ones((B, T, 2, 8), float32)
    out = jax_flash.paged_attention(query, pages, pages, table, 5, implementation=backend)
    assert out.shape == query.shape


@pytest.mark.parametrize("fp8", [None, E4M3], ids=str)
def test_the_cache_is_never_copied(backend, fp8):
    query = jax.ShapeDtypeStruct((4, 1, 8, 128), bfloat16)
    pages = jax.ShapeDtypeStruct((2**15, 16, 2, 128), fp8 or bfloat16)
    table, lengths = np.zeros((4, 2**12), np.int32), np.zeros(4, np.int32)
    function = jax.jit(lambda *arrays: jax_flash.paged_attention(*arrays, implementation=backend))
    memory = function.lower(query, pages, pages, table, lengths).compile().memory_analysis()
    assert memory.temp_size_in_bytes < pages.size * pages.dtype.itemsize / 2


def equations(jaxpr):
    for equation in jaxpr.eqns:
        inner = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
        yield from equations(inner.jaxpr) if inner else [equation]


@pytest.mark.parametrize("T", [1, 4])
@pytest.mark.parametrize("is_paged", [False, True])
def test_a_decoding_step_computes_nothing_outside_the_kernel(is_paged, T):
    paged = paginate(decoding(T), 16, LENGTHS, fp8=E4M3)

    def step(query, key_pages, value_pages, table, lengths, scale):
        options = {"local_window_size": (100, 0), "softcap": 30.0, "query_seq_lengths": lengths}
        if is_paged:
            options |= {"key_scale": scale, "value_scale": scale}
            return jax_flash.paged_attention(
                query, key_pages, value_pages, table, lengths, **options
            )
        keys = jnp.broadcast_to(query, query.shape)
        options |= {"key_value_seq_lengths": lengths, "q_offset": lengths, "is_causal": True}
        return jax_flash.attention(query, keys, keys, **options)

    jaxpr = jax.make_jaxpr(step)(*paged.arrays, np.int32(LENGTHS), np.float32(1))
    *others, call = equations(jaxpr.jaxpr)
    assert call.primitive.name == "jax_flash_forward"
    for equation in others:
        (before,), (after,) = (
            [x.aval for x in side] for side in (equation.invars, equation.outvars)
        )
        assert equation.primitive.name in FREE_IF_SIZE_AND_DTYPE_STAY
        assert (before.size, before.dtype) == (after.size, after.dtype)


SMALL = {
    "query": np.zeros((2, 1, 4, 8), float32),
    "key_pages": np.zeros((5, 3, 2, 8), float32),
    "value_pages": np.zeros((5, 3, 2, 8), float32),
    "page_table": np.zeros((2, 2), np.int32),
    "key_value_seq_lengths": np.array([4, 6]),
}


@pytest.mark.parametrize("name", ["query", "key_pages", "value_pages", "sinks"])
def test_gradients_are_refused(name):
    def loss(x):
        return jax_flash.paged_attention(**SMALL | {name: x}).sum()

    point = SMALL.get(name, np.zeros(4, float32))
    for differentiated in (jax.grad(loss), jax.grad(jax.jit(loss)), jax.jacfwd(loss)):
        with pytest.raises(NotImplementedError, match="`paged_attention` has no gradient"):
            jax.eval_shape(differentiated, point)
    assert not jax.grad(lambda x: loss(jax.lax.stop_gradient(x)))(point).any()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("query", np.zeros((2, 1, 3, 8), float32), "K divides N"),
        ("query", np.zeros((2, 1, 4, 9), float32), r"\(2, 1, 4, 9\)"),
        ("query", np.zeros((2, 1, 4, 8), bfloat16), "bfloat16, float32 and float32"),
        ("key_pages", np.zeros((15, 2, 8), float32), "`key_pages` must be"),
        ("key_pages", np.zeros((0, 3, 2, 8), float32), "no empty axis"),
        ("key_pages", np.zeros((5, 3, 2, 8), E4M3), "one fp8 dtype"),
        ("value_pages", np.zeros((5, 3, 2, 8), np.int8), "`value_pages` must hold"),
        ("value_pages", np.zeros((5, 4, 2, 8), float32), r"\(5, 4, 2, 8\)"),
        ("page_table", np.zeros((3, 2), np.int32), r"`page_table`.*\(2,\)"),
        ("page_table", np.zeros((2, 2)), "`page_table` must hold integers"),
        ("key_value_seq_lengths", None, "`key_value_seq_lengths` is needed"),
        ("key_value_seq_lengths", [1, 2, 3], "`key_value_seq_lengths` must broadcast"),
        ("key_scale", np.ones(4), "`key_scale`.*2 key heads"),
        ("implementation", "triton", "`implementation`"),
    ],
)
def test_bad_arguments(name, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_flash.paged_attention(**SMALL | {name: value})
