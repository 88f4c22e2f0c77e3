"""Packed sequences equal separate calls, and merged parts equal one call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_flash import attention, merge_attention, mods, reference_attention, varlen_attention


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_same_values_and_gradients(actual, expected, *args):
    def results(function, *args):
        values, pull_back = jax.vjp(function, *args)
        return values, pull_back(jax.tree.map(lambda x: normal(9, *x.shape), values))

    with jax.default_device(jax.devices("cpu")[0]):
        found = [jax.jit(functools.partial(results, f))(*args) for f in (actual, expected)]
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 1e-5, False), *found)


def real(integer):
    return jnp.asarray(integer, np.float32)


def in_sequence(sequence, mod, position=0):
    return lambda *args: mod(*args[:position], sequence, *args[position + 1 :])


PACKINGS = {
    "self": ([0, 7, 8, 8, 20], [0, 7, 8, 8, 20]),
    "cross": ([0, 3, 3, 12, 14, 20], [0, 9, 11, 15, 15, 23]),
}
PACKED_OPTIONS = {
    "causal": {"is_causal": True},
    "window": {"local_window_size": (2, 1), "softcap": 2.0},
    "mods": {
        "score_mod": lambda s, b, h, q, kv: s * real(b + 1) - real((h + 1) * abs(q - 2 * kv)) / 8,
        "mask_mod": lambda b, h, q, kv: (kv < b) | (kv <= q),
        "epilogue": lambda out, b, h, q, d: out * real(b + q + d) / 16,
    },
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("name", PACKED_OPTIONS)
def test_packed_sequences_equal_separate_calls(packing, name):
    (rows, columns), options = PACKINGS[packing], PACKED_OPTIONS[name]

    def packed(q, k, v):
        bounds = [jnp.asarray(x) if packing == "cross" else x for x in (rows, columns)]
        return varlen_attention(q, k, v, *bounds, **options)

    def separate(q, k, v):
        out = jnp.zeros_like(q)
        for b in range(len(rows) - 1):
            queries, keys = slice(*rows[b : b + 2]), slice(*columns[b : b + 2])
            own = {
                n: in_sequence(b, x, int(n != "mask_mod")) if callable(x) else x
                for n, x in options.items()
            }
            if len(q[queries]) and len(k[keys]):
                offset = len(k[keys]) - len(q[queries])
                part = reference_attention(q[queries], k[keys], v[keys], q_offset=offset, **own)
                out = out.at[queries].set(part)
        return out

    q, k, v = normal(0, 22, 4, 8), normal(1, 25, 2, 8), normal(2, 25, 2, 8)
    q[rows[-1] :] = k[columns[-1] :] = v[columns[-1] :] = np.nan
    assert_same_values_and_gradients(packed, separate, q, k, v)


def test_packed_sequences_on_each_backend(backend):
    q, k, v = (jnp.asarray(normal(seed, 200, 2, 64), jnp.float16) for seed in range(3))
    options = {"is_causal": True, "score_mod": mods.alibi([0.1, 0.2])}
    out = varlen_attention(q, k, v, [0, 50, 200], [0, 130, 200], implementation=backend, **options)
    first = reference_attention(q[:50], k[:130], v[:130], q_offset=80, **options)
    second = reference_attention(q[50:], k[130:], v[130:], q_offset=-80, **options)
    np.testing.assert_allclose(out, np.concatenate([first, second]), 2e-3, 2e-3)


@pytest.mark.parametrize(
    ("named", "bounds", "options"),
    [
        ("cu_seqlens_q", ([0.0, 4], [0, 4]), {}),
        ("cu_seqlens_k", ([0, 2, 4], [0, 3, 1]), {}),
        ("cu_seqlens_k", ([0, 2, 4], jnp.array([0, 3, 1])), {}),
        ("cu_seqlens_k.*4 packed tokens", ([0, 2, 4], [0, 3, 5]), {}),
        ("equally many", ([0, 2, 4], [0, 4]), {}),
        ("q_offset", ([0, 4], [0, 4]), {"q_offset": 1}),
    ],
)
def test_packing_mistakes(named, bounds, options):
    with pytest.raises((TypeError, ValueError), match=named):
        varlen_attention(*[normal(0, 4, 1, 8)] * 3, *bounds, **options)


@pytest.mark.parametrize("has_sinks", [False, True])
def test_merged_parts_equal_one_call(has_sinks):
    # The first two queries see no key at all, and the next few none in the later parts.
    def finite(out, residual):
        return out, jnp.where(residual == -jnp.inf, -99, residual)

    def in_parts(q, k, v, sinks):
        parts = [
            attention(
                q, k[:, n : n + 4], v[:, n : n + 4],
                is_causal=True, q_offset=-2 - n, return_residual=True,
            )
            for n in (0, 4, 8)
        ]  # fmt: skip
        return finite(*merge_attention(*zip(*parts, strict=True), sinks if has_sinks else None))

    def at_once(q, k, v, sinks):
        options = {"is_causal": True, "q_offset": -2, "sinks": sinks if has_sinks else None}
        return finite(*reference_attention(q, k, v, return_residual=True, **options))

    args = [normal(seed, 2, 12, 3, 8) for seed in range(3)]
    assert_same_values_and_gradients(in_parts, at_once, *args, normal(3, 3))


def test_merging_ignores_what_an_empty_part_holds():
    outs = jnp.asarray([[[[1.5, 2]]], [[[np.nan, np.inf]]]], jnp.bfloat16)
    residuals = np.float32([[[-3e4]], [[-np.inf]]])
    (out, residual), pull_back = jax.vjp(merge_attention, outs, residuals)
    assert (out.dtype, out.tolist(), residual.item()) == (jnp.bfloat16, [[[1.5, 2]]], -3e4)
    d_outs, d_residuals = pull_back((jnp.ones_like(out), jnp.ones_like(residual)))
    assert (d_outs.ravel().tolist(), d_residuals.ravel().tolist()) == ([1, 1, 0, 0], [1, 0])


def test_merging_mismatched_parts_raises():
    with pytest.raises(ValueError, match="residuals"):
        merge_attention([normal(0, 5, 2, 8)], [normal(0, 2, 5)])
