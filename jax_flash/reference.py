"""The specification in code: attention as dense arrays and plain JAX, in quadratic memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_flash.arguments import Options, check_inputs, check_options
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
    arguments = locals()
    query, key, value = check_inputs(query, key, value)
    options = Options(**{field.name: arguments[field.name] for field in fields(Options)})
    options = check_options(options, query, key)
    precision = lax.Precision.HIGHEST if precision is None else precision
    has_batch = query.ndim > 3
    inputs = (jnp.asarray(x if has_batch else x[None]) for x in (query, key, value))
    out, residual, weights = (
        x if has_batch else x[0] for x in _attend(options, precision, *inputs)
    )
    extras = [residual] * return_residual + [weights] * return_weights
    return (out, *extras) if extras else out


def _attend(
    options: Options, precision: lax.PrecisionLike, query: Array, key: Array, value: Array
) -> tuple[Array, Array, Array]:
    *batch, queries, heads, _ = query.shape
    grid = (*batch, heads, queries, key.shape[-3])
    real = np.dtype(np.float64 if query.dtype == np.float64 else np.float32)
    query_is_real = _is_real(options, options.query_seq_lengths, 0, query.shape[:-2])
    key_is_real = _is_real(options, options.key_value_seq_lengths, 1, key.shape[:-2])
    visible = _visible(options, grid)
    visible &= query_is_real[..., None, :, None] & key_is_real[..., None, None, :]

    def by_query_head(array: Array, is_real: Array) -> Array:
        array = jnp.where(is_real[..., None, None], array.astype(real), 0)
        return jnp.repeat(array, heads // max(array.shape[-2], 1), axis=-2)

    query = by_query_head(query, query_is_real)
    key, value = by_query_head(key, key_is_real), by_query_head(value, key_is_real)
    products = jnp.einsum("...tnh,...snh->...nts", query, key, precision=precision)
    sinks = jnp.asarray(-jnp.inf if options.sinks is None else options.sinks, real)
    weights, residual = _softmax(_scores(options, products, visible), sinks)
    if options.dropout_key is not None:
        boosted = weights / (1 - jnp.asarray(options.dropout_rate, real))
        weights = jnp.where(_kept(options, grid), boosted, 0)

    out = jnp.einsum("...nts,...snh->...nth", weights, value, precision=precision)
    out = jnp.where(query_is_real[..., None, :, None], out, 0)
    if options.epilogue is not None:
        out = _at_each_point(options.epilogue, out, *_indices(out.shape)).astype(real)
    if np.dtype(options.out_dtype).itemsize == 1:
        largest = float(jnp.finfo(options.out_dtype).max)
        out = jnp.clip(out, -largest, largest)
    return out.swapaxes(-3, -2).astype(options.out_dtype), residual.swapaxes(-2, -1), weights


def _is_real(options: Options, lengths: Array | None, side: int, shape: tuple[int, ...]) -> Array:
    """Which queries (side 0) or keys (side 1) are not padding."""
    is_real = jnp.ones(shape, bool)
    if lengths is not None:
        index = lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
        is_real &= index < jnp.broadcast_to(lengths[..., None], shape)
    if options.pad_segment_id is not None:
        is_padding = _are_same_ids(options.segment_ids[side], options.pad_segment_id)
        is_real &= ~jnp.broadcast_to(is_padding, shape)
    return is_real


def _are_same_ids(first: Array, second: Array) -> Array:
    """Ids of any integer dtypes and ranks may meet, whatever JAX's settings."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return first == second


def _visible(options: Options, grid: tuple[int, ...]) -> Array:
    """Padding aside."""
    example, head, row, column = _indices(grid)
    offset = _per_example(options.q_offset, grid)
    left, right = options.local_window_size
    visible = jnp.ones(grid, bool)
    if options.is_causal:
        visible &= column - row <= offset
    if left is not None:
        visible &= column - row >= _saturating_add(offset, -_per_example(left, grid))
    if right is not None:
        visible &= column - row <= _saturating_add(offset, _per_example(right, grid))
    if options.segment_ids is not None:
        query_ids, key_ids = (x.reshape(x.shape or 1) for x in options.segment_ids)
        is_same = _are_same_ids(query_ids[..., None, :, None], key_ids[..., None, None, :])
        visible &= jnp.broadcast_to(is_same, grid)
    if options.mask is not None:
        visible &= jnp.broadcast_to(options.mask, grid)
    if options.mask_mod is not None:
        visible &= _at_each_point(options.mask_mod, example, head, row + offset, column)
    return visible


def _scores(options: Options, products: Array, visible: Array) -> Array:
    grid, real = products.shape, products.dtype
    scores = products * jnp.asarray(options.scale, real)
    if options.softcap is not None:
        cap = jnp.asarray(options.softcap, real)
        is_capped = (cap != 0) & jnp.isfinite(cap)
        # Under a higher cap, which changes no score either, the quotient would underflow.
        cap = jnp.where(is_capped, jnp.minimum(jnp.abs(cap), 2.0**60), 1)
        scores = jnp.where(is_capped, cap * jnp.tanh(scores / cap), scores)
    if options.bias is not None:
        scores += jnp.broadcast_to(jnp.asarray(options.bias, real), grid)
    if options.score_mod is not None:
        example, head, row, column = _indices(grid)
        position = row + _per_example(options.q_offset, grid)
        # This keeps a mod's infinite slope at a hidden key out of the gradients.
        scores = jnp.where(visible, scores, 1)
        scores = _at_each_point(options.score_mod, scores, example, head, position, column)
    return jnp.where(visible, scores.astype(real), -jnp.inf)


def _softmax(scores: Array, sinks: Array) -> tuple[Array, Array]:
    """Returns the weights and the log-sum-exp: zeros and -inf where every logit is -inf."""
    sinks = jnp.broadcast_to(sinks[..., None, None], (*scores.shape[:-1], 1))
    logits = jnp.concatenate([scores, sinks], axis=-1)
    peak = lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    is_empty = (logits == -jnp.inf).all(axis=-1, keepdims=True)
    terms = jnp.exp(jnp.where(is_empty, -jnp.inf, logits - peak))
    total = jnp.where(is_empty, 1, terms.sum(axis=-1, keepdims=True))
    return terms[..., :-1] / total, (peak + jnp.log(total))[..., 0]


def _kept(options: Options, grid: tuple[int, ...]) -> Array:
    mask = functools.partial(dropout_mask, options.dropout_key, options.dropout_rate)
    if not options.broadcast_dropout:
        return mask(grid, options.q_offset)
    offsets = jnp.broadcast_to(options.q_offset, grid[:-3])
    return _at_each_point(functools.partial(mask, (1, *grid[-2:])), offsets)


def _at_each_point(function: Callable[..., ArrayLike], *arguments: Array) -> Array:
    for _ in range(arguments[0].ndim):
        function = jax.vmap(function)
    return jnp.asarray(function(*arguments))


def _indices(shape: tuple[int, ...]) -> list[Array]:
    """The flat index over the batch axes, then the index along each of the last three axes."""
    flat = (math.prod(shape[:-3]), *shape[-3:])
    return [lax.broadcasted_iota(np.int32, flat, axis).reshape(shape) for axis in range(4)]


def _per_example(numbers: Array, grid: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(numbers[..., None, None, None], grid)


def _saturating_add(a: Array, b: Array) -> Array:
    return a + jnp.clip(b, _INT32.min - jnp.minimum(a, 0), _INT32.max - jnp.maximum(a, 0))
