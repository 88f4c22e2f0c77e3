"""Dropout as a product of words: one for each query and each key, drawn from the user's key."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_flash.arguments import check_counts, check_key, check_rate
from jax_flash.ir.captures import AnyArray
from jax_flash.ir.placement import in_mesh_order, vary, varying_axes


def dropout_mask(
    key: ArrayLike, rate: ArrayLike, shape: Sequence[int], q_offset: ArrayLike = 0
) -> Array:
    """Returns which weights `attention` keeps, as booleans of `shape` = (..., N, T, S).

    With `broadcast_dropout`, every example and head uses the mask of shape (1, T, S).
    """
    if len(shape) < 3:
        raise ValueError(f"`shape` must be (..., N, T, S), got {tuple(shape)}.")
    *streams, queries, keys = shape
    data = key_data(check_key("key", key))
    offset = jnp.asarray(check_counts("q_offset", q_offset, tuple(streams[:-1]) or (1,)))
    offset = offset if len(streams) > 1 else offset.reshape(())
    query_words = draw_words(data, (*streams, queries), offset[..., None, None])[0]
    key_words = draw_words(data, (*streams, keys))[1]
    return query_words[..., :, None] * key_words[..., None, :] >= threshold(
        check_rate("rate", rate)
    )


def key_data(key: AnyArray, folded_axes: frozenset[str] = frozenset()) -> AnyArray:
    """The words of a key, after folding in those manual axes over which it does not yet vary."""
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    for axis in in_mesh_order(folded_axes - varying_axes(jax.typeof(key))):
        key = jax.random.fold_in(key, lax.axis_index(axis))
    return jax.random.key_data(key) if is_typed else key


def draw_words(
    data: AnyArray, shape: tuple[int, ...], origin: Array | None = None, sharding: Any = None
) -> tuple[Array, Array]:
    """The query's and the key's word at each (..., head, index), with `origin` added to the index.

    Where queries and keys have the same positions, XLA merges the two calls into one kernel.
    """
    if sharding is not None:
        spec = (
            None if size == 1 else axes for size, axes in zip(shape, sharding.spec, strict=True)
        )
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*spec))
    *axes, index = (
        lax.broadcasted_iota(np.uint32, shape, axis, out_sharding=sharding)
        for axis in range(len(shape))
    )
    stream = axes[0]
    for position, size in zip(axes[1:], shape[1:], strict=False):
        stream = stream * np.uint32(size) + position
    if origin is not None:
        index += lax.broadcast_to_rank(origin.astype(np.uint32), index.ndim)
        # Threefry's loop on the CPU fails to lower if `vmap` batches its second counter alone.
        stream += index & np.uint32(0)
    operands = jnp.broadcast_arrays(data[0], data[1], stream, index)
    varying = frozenset().union(*(varying_axes(jax.typeof(x)) for x in operands))
    first, second = threefry2x32_p.bind(*(vary(x, varying) for x in operands))
    # Multiplying by an odd word permutes the odd words, so every row and column is uniform.
    return first | np.uint32(1), second | np.uint32(1)


def threshold(rate: AnyArray) -> AnyArray:
    """A weight is kept if the product of its words reaches this."""
    if isinstance(rate, np.ndarray):
        return np.asarray(min(round(float(rate.astype(np.float32)) * 2**32), 2**32 - 1), np.uint32)
    return jnp.round(lax.stop_gradient(rate).astype(np.float32) * 2.0**32).astype(np.uint32)


def boost(rate: AnyArray, dtype: np.dtype) -> AnyArray:
    """The factor for kept weights. It is 0 where a traced rate leaves nothing to keep."""
    if isinstance(rate, np.ndarray):
        share = 1 - rate.astype(dtype)
        return np.asarray(1 / share if share else 0, dtype)
    kept = 1 - jnp.maximum(lax.stop_gradient(rate).astype(dtype), 0)
    return jnp.where(kept > 0, 1 / kept, 0)
