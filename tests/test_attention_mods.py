"""Users' score and mask functions, and the gradients of the arrays that they capture."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, bfloat16, check, expect, float16, normal, random_call, run
from harness.calls import check_each
from harness.masks import real_tokens
from harness.options import alibi, band, documents, dropout, filled, gpu, prefix_lm, relative_table
from jax.tree_util import Partial

from jax_flash import mods

B, T, S, N = 2, 210, 330, 4


def temperature(score, b, h, q_idx, kv_idx, heat):
    return score * jnp.exp(heat)


def one_sided_terms(score, b, h, q_idx, kv_idx, per_query, per_key):
    return score * jax.nn.softplus(per_query[b, q_idx, h]) + per_key.cumsum(-1)[b, kv_idx]


def pair_table(score, b, h, q_idx, kv_idx, pairs):
    return score + pairs[q_idx, kv_idx].astype(score.dtype)


def token_types(score, b, h, q_idx, kv_idx, types, affinity):
    return score + affinity[types[b, q_idx], types[b, kv_idx]]


def nonlinear(score, b, h, q_idx, kv_idx):
    bent = jnp.where((q_idx + kv_idx) % 3 == 0, jax.nn.silu(score), jnp.sin(score))
    slope = (h - b).astype(score.dtype)
    return bent + jnp.log1p(jnp.abs(q_idx - kv_idx).astype(score.dtype)) * slope / 4


SCORE_MODS = {
    "temperature": Partial(temperature, heat=np.float32(0.3)),
    "one-sided terms": Partial(
        one_sided_terms, per_query=normal(0, (B, T, N)), per_key=normal(1, (B, S), deviation=0.1)
    ),
    "pair table": Partial(pair_table, pairs=normal(2, (T, S), bfloat16)),
    "token types": Partial(
        token_types,
        types=np.random.default_rng(3).integers(5, size=(B, S), dtype=np.int32),
        affinity=normal(4, (5, 5)),
    ),
    "nonlinear": nonlinear,
    "ignores the score": lambda score, b, h, q, kv: ((q - kv) % 7).astype(score.dtype) * 0.5,
    "masks by minus infinity": lambda score, b, h, q, kv: jnp.where(kv < q - 20, score, -jnp.inf),
}


@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_mods(backend, name):
    check(backend, random_call(B, T, S, N, K=2, score_mod=SCORE_MODS[name]))


@pytest.mark.parametrize(("H", "dtype"), [(64, float16), gpu(128, bfloat16)], ids=str)
def test_alibi_sees_the_offset(backend, H, dtype):
    options = band([120, -30], right=0, keys=[300, 330])
    check(backend, random_call(B, T, S, N, 2, H, dtype=dtype, score_mod=alibi(N), **options))


@pytest.mark.parametrize(("B", "T", "S"), [(1, 77, 1025), gpu(20, 200, 200), gpu(1, 900, 900)])
def test_learned_table(backend, B, T, S):
    check(backend, random_call(B, T, S, N, score_mod=relative_table(N)))


@pytest.mark.parametrize(
    ("H", "more"),
    [gpu(32, {"softcap": 3.0}), gpu(128, dropout()), gpu(256, {"scale": np.float32(0.05)})],
)
def test_each_distance_has_a_gradient_of_its_own(backend, H, more):
    def mod(score, b, h, q_idx, kv_idx, table):
        return score + table[h, q_idx - kv_idx + S] * 0.5

    options = band([120, -30], right=140, keys=[300, 330]) | more
    score_mod = Partial(mod, table=normal(0, (N, 2 * S + T)))
    check(backend, random_call(B, T, S, N, 2, H, score_mod=score_mod, **options))


def test_score_mod_follows_the_cap_and_the_bias(backend):
    options = {"softcap": 3.0, "bias": normal(0, (N, T, S)), "score_mod": SCORE_MODS["temperature"]}
    check(backend, random_call(B, T, S, N, K=2, **options))


def test_division_by_zero_past_the_end_does_no_harm(backend):
    def mod(score, b, h, q_idx, kv_idx, gain):
        room = jnp.minimum(77 - q_idx, 1025 - kv_idx)
        steps = (64 // room).astype(score.dtype)
        return score + gain * score / room.astype(score.dtype) + steps / 64

    check(backend, random_call(1, 77, 1025, score_mod=Partial(mod, gain=np.float32(0.5))))


def test_nan_that_a_mod_gives_at_hidden_keys_does_no_harm(backend):
    def mod(score, b, h, q_idx, kv_idx):
        return score / jnp.sqrt((1 + q_idx - kv_idx).astype(score.dtype))

    check(backend, random_call(1, 300, score_mod=mod, is_causal=True))


def test_decay_that_overflows_at_hidden_keys_leaves_its_rate_a_gradient(backend):
    def decay(distance_of):
        def mod(score, b, h, q_idx, kv_idx, rates):
            distance = distance_of(q_idx - kv_idx).astype(score.dtype)
            return score * jnp.exp(-rates[h] * distance) - rates[0] * jnp.log1p(distance)

        return Partial(mod, rates=np.float32([0.5, 2]))

    call = random_call(1, 100, is_causal=True, score_mod=decay(jnp.abs))
    assert_close(run(backend, call.replace(score_mod=decay(lambda x: x))), expect(call)[0])


def test_infinite_slopes_at_hidden_keys_leave_a_rate_its_gradient(backend):
    """After the diagonal the first root's slope is infinite, and the second's 0 times that."""

    def roots(least):
        def mod(score, b, h, q_idx, kv_idx, rates):
            distance = (q_idx - kv_idx).astype(score.dtype)
            shifted, clamped = jnp.maximum(distance, least - 1), jnp.maximum(distance + 1, least)
            return score - jnp.sqrt(rates[0] + shifted) / 4 - jnp.sqrt(rates[1] * clamped)

        return Partial(mod, rates=np.float32([1, 0.1]))

    call = random_call(1, 100, is_causal=True, score_mod=roots(1))
    assert_close(run(backend, call.replace(score_mod=roots(0))), expect(call)[0])
    seen = run(backend, call.replace(score_mod=roots(0), is_causal=False))
    assert not abs(seen["drates"][0]) < 1e30, "an infinite slope at a visible key must show"


def neighbourhood(b, h, q_idx, kv_idx):
    return (jnp.abs(q_idx // 24 - kv_idx // 24) <= 2) & (jnp.abs(q_idx % 24 - kv_idx % 24) <= 3)


def block_sparse(b, h, q_idx, kv_idx, blocks):
    return blocks[b, h, q_idx // 128, kv_idx // 128]


MASK_MODS = {
    "neighbourhood": neighbourhood,
    "by example and head": lambda b, h, q_idx, kv_idx: jnp.abs(q_idx - kv_idx) < 150 * h + 70 * b,
    "by query alone": lambda b, h, q_idx, kv_idx: q_idx % 300 < 100,
    "block sparse": Partial(block_sparse, blocks=normal(0, (2, 2, 5, 5)) > 0),
}


@pytest.mark.parametrize("name", MASK_MODS)
def test_mask_mods(backend, name):
    check(backend, random_call(2, 576, 601, N=2, K=1, mask_mod=MASK_MODS[name]))


@pytest.mark.parametrize("H", [64, gpu(128), gpu(256)])
def test_mask_mod_with_traced_prefixes_and_offsets(backend, H):
    call = random_call(2, 400, 1100, N=1, H=H)
    settings = [([0, 256], [0, 0]), ([1100, 129], [0, 700]), ([0, 1], [-400, -200])]
    calls = {
        str(setting): call.replace(mask_mod=prefix_lm(setting[0]), q_offset=np.int32(setting[1]))
        for setting in settings
    }
    check_each(backend, calls)


@pytest.mark.parametrize("H", [gpu(64), gpu(192)])
def test_narrow_tables_by_distance_for_each_example(backend, H):
    def score_mod(score, b, h, q_idx, kv_idx, table):
        return score + table[b, kv_idx - q_idx + T].astype(score.dtype)

    def mask_mod(b, h, q_idx, kv_idx, allowed):
        return allowed[h, kv_idx - q_idx + T]

    score_mod = Partial(score_mod, table=normal(0, (B, T + S), bfloat16))
    mask_mod = Partial(mask_mod, allowed=normal(1, (N, T + S)) > 0)
    check(backend, random_call(B, T, S, N, 1, H, score_mod=score_mod, mask_mod=mask_mod))


def test_b_is_the_flat_index_over_the_batch_axes(backend):
    check(backend, random_call((2, 3), 150, mask_mod=prefix_lm([0, 30, 60, 90, 120, 150])))


def test_ready_made_mods_together(backend):
    def score_mod(*arguments, table):
        return mods.t5_bias(table)(*arguments)

    score_mod = Partial(score_mod, table=normal(0, (N, 32)))
    mask_mod = mods.or_masks(mods.chunked(150), mods.prefix_lm(40))
    check(backend, random_call(B, 400, N=N, score_mod=score_mod, mask_mod=mask_mod, q_offset=20))


def test_nan_in_padding_stays_out_of_every_gradient(backend):
    ids = documents([20, 190], [200, 10]), documents([130, 200], [1, 329])
    options = band(queries=[170, T], keys=[S, 200]) | dropout()
    options |= {"segment_ids": ids, "pad_segment_id": 0, "score_mod": SCORE_MODS["one-sided terms"]}
    call = random_call(
        B, T, S, N, 2, scale=np.float32(0.1), softcap=4.0, sinks=normal(0, N), **options
    )
    dirty = filled(call, np.nan, *real_tokens(options, B, T, S))
    assert_close(run(backend, dirty), expect(call)[0])
