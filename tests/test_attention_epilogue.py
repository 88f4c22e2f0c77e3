"""Elementwise functions of the output, and its dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_close,
    bfloat16,
    check,
    expect,
    float16,
    float32,
    normal,
    random_call,
    run,
)
from harness.calls import attention_on
from harness.options import band, dropout, gated, gpu
from jax.tree_util import Partial

B, T, N = 2, 210, 4


def arithmetic(out, b, h, q_idx, d_idx, shift, gain, skip):
    return (out + shift[d_idx]) * gain[h] / 3 - skip[b, q_idx, h, d_idx].astype(out.dtype)


def clamp(out, b, h, q_idx, d_idx, ceiling):
    return jnp.minimum(jnp.maximum(out, -0.25), ceiling[h, d_idx])


EPILOGUES = {
    "arithmetic": Partial(
        arithmetic, shift=normal(0, 64), gain=normal(1, N), skip=normal(2, (B, T, N, 64), bfloat16)
    ),
    "minimum and maximum": Partial(clamp, ceiling=np.abs(normal(3, (N, 64), deviation=0.3))),
    "relu": lambda out, *_: jax.nn.relu(out),
    "relu6": lambda out, *_: jax.nn.relu6(20 * out),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(backend, name):
    check(backend, random_call(B, T, N=N, K=2, is_causal=True, epilogue=EPILOGUES[name]))


@pytest.mark.parametrize(("H", "Hv"), [(64, 20), gpu(128, 128), gpu(256, 256)])
def test_gate(backend, H, Hv):
    gate = gated((B, T, N, Hv), bfloat16)
    check(backend, random_call(B, T, 300, N, 2, H, Hv, epilogue=gate, residual_cotangent=True))


def test_empty_rows_pass_through_it_and_its_index_leaves_the_offset_out(backend):
    def epilogue(out, b, h, q_idx, d_idx):
        return out + ((b + 2 * h + q_idx + 3 * d_idx) % 5).astype(out.dtype) / 4

    options = band([-150, 40], right=0, queries=[210, 30]) | dropout()
    check(backend, random_call(B, T, N=N, epilogue=epilogue, sinks=normal(0, N), **options))


def test_it_sees_the_output_before_rounding(backend):
    """The mean of 256 and 258 is not a bfloat16."""
    call = random_call(1, 2, epilogue=lambda out, *_: out - 256)
    v = np.broadcast_to(np.array([256, 258], bfloat16)[:, None, None], call.v.shape)
    assert (run(backend, call.replace(q=0 * call.q, v=v))["out"] == 1).all()


@pytest.mark.parametrize(
    ("H", "out_dtype"), [(72, float32), gpu(256, float32), (64, float16)], ids=str
)
def test_out_dtype(backend, H, out_dtype):
    check(backend, random_call(B, T, N=N, H=H, out_dtype=out_dtype))


@pytest.mark.parametrize(("H", "out_dtype"), [(128, jnp.float8_e4m3fn), (40, jnp.float8_e5m2)])
def test_scaling_to_fp8_saturates(backend, H, out_dtype):
    largest = float(jnp.finfo(out_dtype).max)
    epilogue = Partial(lambda out, *_, gain: out * gain, gain=np.float32(4 * largest))
    call = random_call(B, T, N=N, H=H, epilogue=epilogue, out_dtype=out_dtype)
    out = check(backend, call)["out"].astype(float32)
    assert (out.min(), out.max()) == (-largest, largest)


def test_forward_alone(backend):
    call = random_call(B, T, 300, N, 2, 128, epilogue=gated((B, T, N, 128), bfloat16))
    function = jax.jit(lambda *qkv, epilogue: attention_on(backend)(*qkv, epilogue=epilogue))
    out = function(call.q, call.k, call.v, **call.options)
    assert_close({"out": out}, {"out": expect(call)[0]["out"]})
