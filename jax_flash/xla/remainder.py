"""The eight bits of an output that follow its 16-bit rounding; see common/remainder.cuh."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def remainder_of(exact: Array, dtype: np.dtype) -> Array:
    exact = _unfolded(exact)
    # XLA may drop a cast to 16 bits and back, but never this.
    nearest = lax.reduce_precision(exact, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)
    steps = jnp.clip((_bits(exact) - _bits(nearest)) >> _shift(dtype), -128, 127)
    even = jnp.pad(steps, [(0, 0)] * (steps.ndim - 1) + [(0, steps.shape[-1] % 2)])
    return even.astype(np.int8).view(np.int16)


def restore(rounded: Array, remainder: Array) -> Array:
    nearest = _unfolded(rounded).astype(np.float32)
    steps = _signed_bytes(remainder)[..., : rounded.shape[-1]] << _shift(rounded.dtype)
    exact = lax.bitcast_convert_type(_bits(nearest) + steps, np.float32)
    return nearest + lax.stop_gradient(exact - nearest)


def _unfolded(array: Array) -> Array:
    """For a GPU, XLA scrambles a transposed constant when it folds a bitcast of it."""
    return lax.optimization_barrier(array)


def _signed_bytes(pairs: Array) -> Array:
    """XLA would see through a view, and read int8 after all."""
    twice = jnp.repeat(pairs.astype(np.int32), 2, axis=-1)
    to_the_top = np.resize(np.array([24, 16], np.int32), twice.shape[-1])
    return twice << lax.broadcast_to_rank(to_the_top, twice.ndim) >> 24


def _bits(array: Array) -> Array:
    return lax.bitcast_convert_type(array, np.int32)


def _shift(dtype: np.dtype) -> int:
    return int(jnp.finfo(np.float32).nmant - jnp.finfo(dtype).nmant) - 8
