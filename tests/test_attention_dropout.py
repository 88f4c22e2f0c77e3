"""Dropout under the exact mask, which `harness.masks` computes from its definition."""

import hashlib

import jax
import numpy as np
import pytest
from harness import assert_same_bits, check, float16, float32, random_call, run
from harness.calls import attention_on, check_each, run_each
from harness.masks import keep_mask, threefry
from harness.options import KEY, band, dropout, gpu

import jax_flash


def test_the_tests_own_threefry_gives_the_published_answer():
    key, counter = [0x13198A2E, 0x03707344], np.array([[0x243F6A88], [0x85A308D3]], np.uint32)
    assert np.ravel(threefry(key, *counter)).tolist() == [0xC4923A9C, 0x483DF7A0]


@pytest.mark.parametrize(
    ("rate", "q_offset", "digest"), [(0.1, 0, "a7bb3a609753769e"), (0.5, 1000, "620c1938dda02d94")]
)
def test_a_key_gives_the_same_mask_in_every_release(rate, q_offset, digest):
    shape = (2, 3, 50, 70)
    for mask in (
        keep_mask(KEY, rate, shape, q_offset),
        jax_flash.dropout_mask(KEY, rate, shape, q_offset),
    ):
        assert hashlib.sha256(np.packbits(mask)).hexdigest()[:16] == digest


@pytest.mark.parametrize("H", [64, gpu(128), gpu(256)])
def test_rates_and_keys(backend, H):
    call = random_call(2, 300, 370, N=4, K=2, H=H)
    rates = enumerate([0.0, 0.1, 0.5, 0.97])
    check_each(backend, {rate: call.replace(**dropout(rate, KEY + i)) for i, rate in rates})


@pytest.mark.parametrize("H", [64, gpu(72), gpu(128)])
def test_with_offsets_windows_and_lengths(backend, H):
    options = band([200, -60], 300, 0, [700, 555], [900, 400]) | dropout()
    check(backend, random_call(2, 700, 900, 2, 1, H, residual_cotangent=True, **options))


@pytest.mark.parametrize(
    "dtype", [float16, pytest.param(float32, marks=pytest.mark.xla_only)], ids=str
)
def test_static_rate_and_several_batch_axes(backend, dtype):
    options = {"dropout_rate": 0.9, "dropout_key": KEY, "is_causal": True}
    check(backend, random_call((2, 2), 200, N=3, dtype=dtype, **options))


def test_broadcast_over_examples_and_heads(backend):
    options = band([0, 37], right=0) | dropout()
    check(backend, random_call(2, 200, N=4, K=2, broadcast_dropout=True, **options))


@pytest.mark.gpu
def test_many_heads(backend):
    check(backend, random_call(20, 130, N=12, K=4, **dropout()))


def test_identity_values_show_the_mask(backend):
    call = random_call(2, 200, 64, N=2)
    eye = np.broadcast_to(np.eye(64)[:, None], call.v.shape).astype(call.v.dtype)
    call = call.replace(q=0 * call.q, k=0 * call.k, v=eye)
    keys = [KEY, KEY + 1]
    runs = run_each(backend, [call.replace(**dropout(0.5, key)) for key in keys])
    masks = np.array([results["out"].swapaxes(1, 2) != 0 for results in runs])
    for key, mask in zip(keys, masks, strict=True):
        np.testing.assert_array_equal(mask, jax_flash.dropout_mask(key, 0.5, mask.shape))
    heads = masks.reshape(8, -1)
    agreement = (heads[:, None] == heads).mean(-1)[np.triu_indices(8, 1)]
    assert np.abs(agreement - 0.5).max() < 0.03


@pytest.mark.gpu
def test_equal_heads_differ_at_length_65536(backend):
    """A counter of head * T * S + row * S + column would wrap onto the first head's."""
    call = random_call(1, 65536, N=1)
    q = np.repeat(call.q, 2, axis=2)
    function = jax.jit(lambda *qkv: attention_on(backend)(*qkv, **dropout()))
    out = np.asarray(function(q, call.k, call.v))
    assert (out[0, :, 0] != out[0, :, 1]).any(-1).all()


def test_a_chunk_of_queries_drops_what_the_whole_sequence_does():
    whole = jax_flash.dropout_mask(KEY, 0.3, (2, 2, 40, 40))
    chunk = jax_flash.dropout_mask(KEY, 0.3, (2, 2, 10, 33), q_offset=25)
    np.testing.assert_array_equal(chunk, whole[:, :, 25:35, :33])


def test_typed_and_legacy_keys_agree(backend):
    call = random_call(2, 200, 64, dropout_rate=np.float32(0.25))
    typed, legacy = jax.random.key(7), jax.random.PRNGKey(7)
    results = check(backend, call.replace(dropout_key=np.asarray(legacy)))
    assert_same_bits(run(backend, call.replace(dropout_key=typed)), results)
