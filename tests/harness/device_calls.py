"""Calls whose inputs are made on the device, being too large to come from NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from harness.calls import Call, bfloat16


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
