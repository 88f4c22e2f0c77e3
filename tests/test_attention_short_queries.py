"""A few queries against many keys, for which the kernels split the keys and pack the heads."""

import numpy as np
import pytest
from harness import (
    assert_same_bits,
    bfloat16,
    check,
    float16,
    float32,
    normal,
    random_call,
)
from harness.calls import check_forward, dq_error_with_offset, run_each
from harness.masks import real_tokens
from harness.options import band, dropout, filled, gated, gpu, prefix_lm, relative_table


def ragged(T, lengths, **changes):
    """Each example's queries are its last positions."""
    offsets = np.array(lengths) - T
    return band(**{"offset": offsets, "right": 0, "keys": lengths, "B": len(lengths)} | changes)


@pytest.mark.parametrize(
    ("T", "group", "K", "H"),
    [
        (1, 1, 3, 64),
        (1, 4, 2, 128),
        (1, 7, 2, 64),
        gpu(1, 16, 1, 256),
        (1, 128, 1, 64),
        (2, 7, 1, 64),
        gpu(3, 128, 1, 64),
        gpu(4, 4, 2, 128),
        (5, 16, 1, 64),
        gpu(16, 1, 2, 64),
        gpu(17, 7, 1, 64),
        (32, 4, 1, 64),
    ],
)
def test_ragged_lengths(backend, T, group, K, H):
    S = 2500 if group < 16 else 700
    lengths = [S, 0, 1, S // 2 + 7] if group < 128 else [S, 65]
    check_forward(backend, random_call(len(lengths), T, S, K * group, K, H, **ragged(T, lengths)))


@pytest.mark.parametrize(("B", "S", "K"), [(1, 33000, 1), gpu(150, 300, 2)])
def test_far_fewer_and_far_more_examples_than_multiprocessors(backend, B, S, K):
    check_forward(backend, random_call(B, 1, S, 2 * K, K, dtype=float16))


def test_window_and_query_lengths(backend):
    lengths = [2500, 900, 3, 1400]
    options = ragged(2, lengths, left=600, queries=[2, 1, 2, 0])
    check_forward(backend, random_call(4, 2, 2500, 7, 1, **options))


def test_maximum_in_any_part_of_the_keys(backend):
    call = random_call(4, 1, 2500, 3, 3, **ragged(1, [2500] * 4))
    call.q[..., 0], call.k[..., 0] = 8, -100
    call.k[np.arange(4), [0, 1000, 2047, 2499], :, 0] = [[20], [-95], [100], [0]]
    check_forward(backend, call)


def test_padding_changes_no_bit(backend):
    options = ragged(1, [2500, 0, 1, 1257])
    call = random_call(4, 1, 2500, 8, 2, 128, **options)
    calls = [filled(call, filler, *real_tokens(options, 4, 1, 2500)) for filler in (np.nan, 0)]
    assert_same_bits(*run_each(backend, calls, gradients=False))


B, S, N, K = 2, 1300, 6, 2


def sparse_mask(T):
    """The first head sees nothing, and the second only the last keys."""
    mask = normal(0, (B, N, T, S)) < 0
    mask[:, 0], mask[:, 1, :, :-40] = False, False
    return mask


def segments(T):
    keys = np.repeat([[0, 1, 2, 1], [1, 1, 0, 2]], S // 4, axis=1).astype(np.int32)
    return {
        "segment_ids": (np.resize([1, 0, 2], (B, T)).astype(np.int32), keys),
        "pad_segment_id": 2,
    }


OPTIONS = {
    "bias": lambda T: {"bias": normal(0, (N, T, S), bfloat16), "softcap": 4.0},
    "mask": lambda T: {"mask": sparse_mask(T), "sinks": normal(1, N, deviation=6)},
    "dropout": lambda T: dropout() | ragged(T, [S, 700]),
    "segments": segments,
    "mods": lambda T: {
        "score_mod": relative_table(N),
        "mask_mod": prefix_lm([900, 10]),
        "q_offset": 500,
    },
    "epilogue": lambda T: {"epilogue": gated((B, T, N, 64), bfloat16), "out_dtype": float32},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("T", [1, 7])
def test_each_option(backend, T, name):
    check_forward(backend, random_call(B, T, S, N, K, **OPTIONS[name](T)))


@pytest.mark.parametrize("T", [1, gpu(7)])
def test_gradients_with_every_option(backend, T):
    options = {key: x for make in OPTIONS.values() for key, x in make(T).items()}
    check(backend, random_call(B, T, S, N, K, residual_cotangent=True, **options))


def test_gradients_use_an_unrounded_output(backend):
    call = random_call(1, 4, 2048, N=4, K=1, H=128)
    assert dq_error_with_offset(backend, call, 8) < 0.12
