"""Any lengths, head dims, groups and batch axes, forward and backward."""

import jax
import numpy as np
import pytest
from harness import assert_close, bfloat16, check, expect, float16, random_call, run
from harness.calls import attention_on
from harness.options import band, gpu

MAIN_HEAD_DIMS = [64, gpu(128), gpu(256)]


@pytest.mark.parametrize(
    ("T", "S"),
    [
        (1, 1),
        (77, 197),
        (1025, 1025),
        (4096, 77),
        gpu(1, 1025),
        gpu(197, 1),
        gpu(64, 64),
        gpu(128, 128),
        gpu(63, 177),
        gpu(193, 65),
        gpu(127, 353),
        gpu(385, 129),
        gpu(384, 704),
    ],
)
@pytest.mark.parametrize("H", MAIN_HEAD_DIMS)
def test_lengths(backend, H, T, S):
    check(backend, random_call(1, T, S, N=2 if T * S < 10**6 else 1, H=H))


@pytest.mark.parametrize(
    ("H", "Hv"),
    [
        (1, 1),
        gpu(8, 8),
        (20, 20),
        gpu(32, 32),
        gpu(40, 40),
        gpu(72, 72),
        gpu(80, 80),
        gpu(96, 96),
        gpu(160, 160),
        gpu(192, 192),
        gpu(251, 251),
        (192, 128),
        gpu(128, 64),
        gpu(64, 128),
        gpu(256, 40),
        (33, 256),
    ],
)
def test_head_dims(backend, H, Hv):
    options = band(offset=[90, 500], right=0, queries=[330, 200], keys=[421, 300])
    check(backend, random_call(2, 330, 421, N=4, K=2, H=H, Hv=Hv, **options))


@pytest.mark.xla_only
def test_float64(backend):
    with jax.enable_x64(True):
        check(backend, random_call(1, 700, 1100, N=2, K=1, H=320, Hv=512, dtype=np.dtype(float)))


@pytest.mark.parametrize("H", MAIN_HEAD_DIMS)
def test_float16(backend, H):
    check(backend, random_call(2, 400, 400, N=2, K=1, H=H, dtype=float16, is_causal=True))


@pytest.mark.parametrize(("N", "K"), [gpu(3, 3), gpu(4, 2), (6, 2), gpu(7, 1), (16, 1), gpu(32, 4)])
@pytest.mark.parametrize("H", [64, gpu(128)])
def test_grouped_heads(backend, H, N, K):
    check(backend, random_call(2 if N < 16 else 1, 270, N=N, K=K, H=H, is_causal=True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("B", "T", "S", "N", "K", "is_causal"),
    [
        (133, 9, 9, 7, 7, False),
        (20, 3, 390, 16, 4, False),
        (20, 390, 3, 4, 2, False),
        (34, 140, 140, 6, 3, True),
        (13, 130, 260, 12, 3, False),
        (1, 2100, 2100, 1, 1, True),
    ],
)
@pytest.mark.parametrize("H", [64, 128, 256])
def test_more_work_than_the_gpu_holds_at_once(backend, H, B, T, S, N, K, is_causal):
    check(backend, random_call(B, T, S, N, K, H, is_causal=is_causal))


@pytest.mark.parametrize("batch", [(), (2, 3), gpu((2, 1, 2))], ids=str)
def test_batch_axes(backend, batch):
    lengths = np.random.default_rng(0).integers(1, 150, (3, *batch))
    options = band(lengths[0], 70, 0, lengths[1], lengths[2], B=batch)
    check(backend, random_call(batch, 150, N=4, K=2, **options))


@pytest.mark.parametrize(("B", "T", "S"), [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty_arrays(backend, B, T, S):
    call = random_call(B, T, S)
    results = run(backend, call)
    for name, like in {"out": call.q, "dq": call.q, "dk": call.k, "dv": call.v}.items():
        np.testing.assert_array_equal(results[name], np.zeros_like(like), name, strict=True)
    np.testing.assert_array_equal(results["residual"], np.full((B, T, 2), -np.inf))


@pytest.mark.parametrize("H", MAIN_HEAD_DIMS)
def test_gradient_through_the_residual(backend, H):
    options = band(offset=[-70, 40], right=0, queries=[300, 250])
    check(backend, random_call(2, 300, N=4, K=2, H=H, residual_cotangent=True, **options))


@pytest.mark.parametrize("is_causal", [False, gpu(True)])
@pytest.mark.parametrize("H", MAIN_HEAD_DIMS)
def test_forward_alone(backend, H, is_causal):
    call = random_call(2, 333, N=4, K=2, H=H, dtype=bfloat16, is_causal=is_causal)
    out = jax.jit(lambda *qkv: attention_on(backend)(*qkv, **call.options))(call.q, call.k, call.v)
    assert_close({"out": out}, {"out": expect(call)[0]["out"]})
