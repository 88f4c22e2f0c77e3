"""float32 inputs, as TF32 and in full, and head dims above 256."""

import jax
import numpy as np
import pytest
from harness import check, float16, float32, normal, random_call
from harness.calls import check_forward
from harness.options import alibi, band, documents, dropout, gated, gpu

import jax_flash
from jax_flash.cuda.device import target

PRECISIONS = ["default", "highest"]
CAUSAL = band(offset=[90, 500], right=0, queries=[150, 100], keys=[221, 130])


@pytest.mark.parametrize(
    ("precision", "H", "Hv"),
    [
        ("default", 64, 64),
        ("highest", 64, 64),
        gpu("default", 128, 128),
        gpu("highest", 21, 100),
        gpu("default", 256, 256),
    ],
)
def test_float32(backend, precision, H, Hv):
    check(
        backend, random_call(2, 150, 221, 4, 2, H, Hv, dtype=float32, precision=precision, **CAUSAL)
    )


def test_tf32_with_every_option(backend):
    call = random_call(
        2, 150, 221, 4, 2, dtype=float32, precision="default", residual_cotangent=True,
        bias=normal(0, (4, 150, 221)), softcap=5.0, sinks=normal(1, 4), score_mod=alibi(4),
        segment_ids=(documents([50, 100], [149, 1]), documents([100, 121], [120, 101])),
        epilogue=gated((2, 150, 4, 64), float32), **CAUSAL, **dropout(),
    )  # fmt: skip
    check(backend, call)


def test_tf32_keeps_the_range_of_float32(backend):
    call = random_call(2, 150, 221, 4, 2, dtype=float32, precision="default", **CAUSAL)
    check(backend, call.replace(q=call.q * 1e8, k=call.k / 1e8, v=call.v * 1e10))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_float32_decoding(backend, precision):
    options = {"precision": precision, "key_value_seq_lengths": np.array([1500, 0, 77], np.int32)}
    check_forward(backend, random_call(3, 1, 1500, 8, 2, 128, dtype=float32, **options))


@pytest.mark.parametrize(
    ("argument", "setting", "dtype", "expected"),
    [
        (None, None, float32, "DEFAULT"),
        (None, "tensorfloat32", float32, "DEFAULT"),
        (None, "highest", float32, "HIGHEST"),
        (None, "float32", float32, "HIGHEST"),
        (None, "TF32_TF32_F32_X3", float32, "HIGHEST"),
        ("default", "highest", float32, "DEFAULT"),
        (jax.lax.Precision.HIGHEST, None, float32, "HIGHEST"),
        ("highest", None, float16, "DEFAULT"),
    ],
    ids=str,
)
def test_precision_follows_the_argument_and_then_the_setting(argument, setting, dtype, expected):
    x = np.zeros((1, 4, 1, 8), dtype)
    calls = [
        lambda: jax_flash.attention(x, x, x, precision=argument),
        lambda: jax_flash.paged_attention(x, x, x, [[0]], 4, precision=argument),
    ]
    with jax.default_matmul_precision(setting):
        for call in calls:
            assert f"precision=Precision.{expected}" in str(jax.make_jaxpr(call)())


@pytest.mark.parametrize(("H", "Hv"), [(320, 320), (512, 512), gpu(264, 64), gpu(64, 500)])
def test_wide_heads(backend, H, Hv):
    check(backend, random_call(2, 150, 221, N=2, K=1, H=H, Hv=Hv, **CAUSAL))


@pytest.mark.gpu
def test_wide_float32_heads(backend):
    if target().shared_bytes < 131 * 1024:
        pytest.skip("the backward pass's smallest tiles need 131 KB of shared memory")
    check(backend, random_call(1, 70, 90, H=512, dtype=float32, precision="default"))


@pytest.mark.parametrize(("T", "N"), [(1, 16), gpu(2, 128)])
def test_latent_attention_decoding(backend, T, N):
    lengths = np.array([300, 77] if N < 128 else [130], np.int32)
    options = band(offset=lengths - T, right=0, keys=lengths, B=len(lengths))
    check_forward(backend, random_call(len(lengths), T, lengths[0], N, 1, 576, 512, **options))
