"""Sizes of real models, and beyond 32-bit offsets and CUDA's grids, with inputs made on the GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import Call, assert_close, assert_same_bits, bfloat16, expect
from harness.calls import attention_on, stage
from harness.options import documents


@functools.partial(jax.jit, static_argnums=1)
def noise(seed, shape):
    """Uniform in [-2, 2), from a hash that XLA fuses: `jax.random` would need as much again."""
    state = jnp.uint32(seed)
    for axis in range(len(shape)):
        state = (state + jax.lax.broadcasted_iota(np.uint32, shape, axis)) * np.uint32(0x9E3779B1)
        state = (state ^ state >> 15) * np.uint32(0x85EBCA6B)
        state ^= state >> 13
    return ((state >> 24).astype(np.float32) / 64 - 2).astype(bfloat16)


def device_call(B, T, S, N, K, H, **options):
    shapes = [(B, T, N, H), (B, S, K, H), (B, S, K, H), (B, T, N, H)]
    q, k, v, cotangent = (noise(seed << 24, shape) for seed, shape in enumerate(shapes))
    return Call(q, k, v, options, cotangent)


def pick(arrays, where):
    return jax.device_get(jax.jit(lambda arrays: jax.tree.map(lambda x: x[where], arrays))(arrays))


def check_part(backend, call, where):
    """`where` picks examples or heads, which must equal themselves run alone."""
    __tracebackhide__ = True
    function, arguments = stage(attention_on(backend), call)
    results = pick(jax.jit(function)(*arguments), where)
    part = call.replace(
        **pick(call.differentiable() | {"out_cotangent": call.out_cotangent}, where)
    )
    assert_close(results, expect(part)[0])


@pytest.mark.large
@pytest.mark.parametrize(
    ("B", "T", "S", "N", "K", "H"),
    [(8300, 1, 1, 16, 16, 128), (8300, 128, 3, 16, 1, 128), (8300, 2, 128, 16, 16, 128)],
    ids=["one token", "q over 4 GiB", "k and v over 4 GiB"],
)
def test_32_bit_offsets(backend, B, T, S, N, K, H):
    check_part(backend, device_call(B, T, S, N, K, H), np.array([0, 4096, 8192, B - 1]))


@pytest.mark.large
def test_bias_over_4_gib(backend):
    B, T, N = 1152, 1024, 2
    call = device_call(B, T, T, N, N, 64, bias=noise(99, (B, N, T, T)))
    check_part(backend, call, np.s_[-1:])


@pytest.mark.large
@pytest.mark.parametrize(("B", "N"), [(70_000, 1), (1, 70_000)])
def test_more_examples_or_heads_than_a_grid_axis_holds(backend, B, N):
    call = device_call(B, 3, 5, N, N, 64)
    check_part(backend, call, np.s_[-5000:] if B > N else np.s_[:, :, -5000:])


@pytest.mark.large
def test_131072_tokens_with_new_documents_at_every_step(backend):
    T = 131_072
    call = device_call(1, T, T, 2, 1, 128, is_causal=True, segment_ids=documents([T]))
    function = jax.jit(stage(attention_on(backend), call)[0])
    arrays = {name: getattr(call, name) for name in ("q", "k", "v", "out_cotangent")}
    for last in (700, 333):
        ids = documents([T - 60_000 - last, 60_000, last])
        _, arguments = stage(None, call.replace(segment_ids=ids))
        results = function(*arguments)
        assert_same_bits(jax.device_get(function(*arguments)), jax.device_get(results))
        alone = Call(options={"is_causal": True}, **pick(arrays, np.s_[:, -last:]))
        assert_close(pick(results, np.s_[:, -last:]), expect(alone)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("H", [64, 128, 256])
def test_a_training_step_that_fills_the_gpu_many_times(backend, H, is_causal):
    call = device_call(4, 2048, 2048, 16, 16, H, is_causal=is_causal)
    check_part(backend, call, np.s_[2:3, :, 11:12])
