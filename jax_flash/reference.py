"""The specification in code: attention as dense arrays and plain JAX, in quadratic memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_flash.dropout import dropout_mask

_INT32 = np.iinfo(np.int32)


def reference_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | Sequence[ArrayLike | None] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    q_offset: ArrayLike = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    pad_segment_id: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: ArrayLike = 0.0,
    dropout_key: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    epilogue: Callable[..., ArrayLike] | None = None,
    out_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    sharding: Any = None,
    forward_mode: bool = False,
    return_weights: bool = False,
) -> Any:
    """Computes what `attention` does from the same arguments, through a (..., N, T, S) array.

    It works in float32 (float64 for float64 inputs), at full precision unless `precision` asks
    for less, and rounds once. `implementation`, `sharding` and `forward_mode` choose how
    `attention` runs, not what it returns, so they have no effect here.

    Returns the output; or a tuple of the output, the residual if `return_residual`, and the
    (..., N, T, S) weights after dropout if `return_weights`.
    """
    query, key, value = jnp.asarray(query), jnp.asarray(key), jnp.asarray(value)
    *batch, length, heads, head_dim = query.shape
    grid = (*batch, heads, length, key.shape[-3])
    real = np.dtype(np.float64 if query.dtype == np.float64 else np.float32)
    out_dtype = np.dtype(query.dtype if out_dtype is None else out_dtype)
    precision = lax.Precision.HIGHEST if precision is None else precision

    def on_grid(array: ArrayLike) -> Array:
        return _broadcast(array, grid)

    def per_example(number: ArrayLike) -> Array:
        return on_grid(_broadcast(_to_int32(number), batch)[..., None, None, None])

    example, head, row, column = _indices(grid)
    offset = per_example(q_offset)
    position = row + offset

    visible = jnp.ones(grid, bool)
    query_is_real = jnp.ones(query.shape[:-2], bool)
    key_is_real = jnp.ones(key.shape[:-2], bool)
    if query_seq_lengths is not None:
        query_is_real &= _within(query_seq_lengths, query_is_real.shape)
    if key_value_seq_lengths is not None:
        key_is_real &= _within(key_value_seq_lengths, key_is_real.shape)
    if segment_ids is not None:
        pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        query_ids = _broadcast(pair[0], query_is_real.shape)
        key_ids = _broadcast(pair[1], key_is_real.shape)
        visible &= query_ids[..., None, :, None] == key_ids[..., None, None, :]
        if pad_segment_id is not None:
            query_is_real &= query_ids != pad_segment_id
            key_is_real &= key_ids != pad_segment_id
    visible &= query_is_real[..., None, :, None] & key_is_real[..., None, None, :]
    if is_causal:
        visible &= column - row <= offset
    if local_window_size is not None:
        window: Any = local_window_size
        left, right = window if isinstance(window, Sequence) else (window, window)
        if left is not None:
            visible &= column - row >= _saturating_add(offset, -per_example(left))
        if right is not None:
            visible &= column - row <= _saturating_add(offset, per_example(right))
    if mask is not None:
        visible &= on_grid(mask)
    if mask_mod is not None:
        visible &= _at_each_point(mask_mod, example, head, position, column)

    def by_query_head(array: Array, is_real: Array) -> Array:
        array = jnp.where(is_real[..., None, None], array.astype(real), 0)
        return jnp.repeat(array, heads // array.shape[-2], axis=-2)

    query = by_query_head(query, query_is_real)
    key = by_query_head(key, key_is_real)
    value = by_query_head(value, key_is_real)

    scores = jnp.einsum("...tnh,...snh->...nts", query, key, precision=precision)
    scores *= jnp.asarray(1 / math.sqrt(head_dim) if scale is None else scale, real)
    if softcap is not None:
        cap = jnp.asarray(softcap, real)
        is_capped = (cap != 0) & jnp.isfinite(cap)
        cap = jnp.where(is_capped, cap, 1)
        scores = jnp.where(is_capped, cap * jnp.tanh(scores / cap), scores)
    if bias is not None:
        scores += on_grid(jnp.asarray(bias, real))
    if score_mod is not None:
        # The `where` keeps a mod's infinite slope at a hidden key out of the gradients.
        scores = jnp.where(visible, scores, 1)
        scores = _at_each_point(score_mod, scores, example, head, position, column).astype(real)
    scores = jnp.where(visible, scores, -jnp.inf)

    sink = jnp.asarray(-jnp.inf if sinks is None else sinks, real)[..., None, None]
    weights, residual = _softmax(scores, _broadcast(sink, (*grid[:-1], 1)))
    if dropout_key is not None:
        keep = _keep(dropout_key, dropout_rate, grid, _to_int32(q_offset), broadcast_dropout)
        weights = jnp.where(keep, weights / (1 - jnp.asarray(dropout_rate, real)), 0)

    out = jnp.einsum("...nts,...snh->...nth", weights, value, precision=precision)
    out = jnp.where(query_is_real[..., None, :, None], out, 0)
    if epilogue is not None:
        out = _at_each_point(epilogue, out, *_indices(out.shape)).astype(real)
    if out_dtype.itemsize == 1:
        largest = float(jnp.finfo(out_dtype).max)
        out = jnp.clip(out, -largest, largest)

    results = [out.swapaxes(-3, -2).astype(out_dtype)]
    if return_residual:
        results.append(residual.swapaxes(-2, -1))
    if return_weights:
        results.append(weights)
    return tuple(results) if len(results) > 1 else results[0]


def _softmax(scores: Array, sink: Array) -> tuple[Array, Array]:
    """Returns the weights and the log-sum-exp: zeros and -inf where every logit is -inf."""
    logits = jnp.concatenate([scores, sink], axis=-1)
    peak = lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    is_empty = (logits == -jnp.inf).all(axis=-1, keepdims=True)
    terms = jnp.exp(jnp.where(is_empty, -jnp.inf, logits - peak))
    total = jnp.where(is_empty, 1, terms.sum(axis=-1, keepdims=True))
    return terms[..., :-1] / total, (peak + jnp.log(total))[..., 0]


def _keep(
    key: ArrayLike, rate: ArrayLike, grid: tuple[int, ...], q_offset: Array, is_shared: bool
) -> Array:
    offsets = _broadcast(q_offset, grid[:-3])
    if not is_shared:
        return dropout_mask(key, rate, grid, offsets)
    first_head = (1, *grid[-2:])
    masks = lax.map(lambda offset: dropout_mask(key, rate, first_head, offset), offsets.ravel())
    return masks.reshape(*offsets.shape, *first_head)


def _at_each_point(function: Callable[..., ArrayLike], *arguments: Array) -> Array:
    for _ in range(arguments[0].ndim):
        function = jax.vmap(function)
    return jnp.asarray(function(*arguments))


def _indices(shape: tuple[int, ...]) -> list[Array]:
    """The flat index over the batch axes, then the index along each of the last three axes."""
    flat = (math.prod(shape[:-3]), *shape[-3:])
    return [lax.broadcasted_iota(np.int32, flat, axis).reshape(shape) for axis in range(4)]


def _broadcast(array: ArrayLike, shape: Sequence[int]) -> Array:
    """Also drops a leading axis of one, as `jax.nn` does for a call with no batch axis."""
    array = jnp.asarray(array)
    if array.ndim > len(shape):
        array = array.squeeze(0)
    return jnp.broadcast_to(array, shape)


def _within(lengths: ArrayLike, shape: tuple[int, ...]) -> Array:
    index = lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
    return index < _broadcast(_to_int32(lengths), shape[:-1])[..., None]


def _to_int32(number: Any) -> Array:
    if isinstance(number, int):
        return jnp.int32(min(max(number, -_INT32.max), _INT32.max))
    array = number if isinstance(number, Array) else np.asarray(number)
    own = np.iinfo(array.dtype)
    limits = np.array([max(own.min, -_INT32.max), min(own.max, _INT32.max)], array.dtype)
    return jnp.asarray(array.clip(*limits).astype(np.int32))


def _saturating_add(a: Array, b: Array) -> Array:
    return a + jnp.clip(b, _INT32.min - jnp.minimum(a, 0), _INT32.max - jnp.maximum(a, 0))
