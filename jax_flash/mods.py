"""Ready-made values for `score_mod` and `mask_mod`, and ways to combine and see them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_flash.ir.placement import replicated

ScoreMod = Callable[[Array, Array, Array, Array, Array], ArrayLike]
MaskMod = Callable[[Array, Array, Array, Array], ArrayLike]


def alibi_slopes(heads: int) -> np.ndarray:
    """The slopes of the ALiBi paper, for any number of heads."""
    _check_positive(heads=heads)
    power = 2 ** int(math.log2(heads))
    steps = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return np.exp2(-8 * steps / power).astype(np.float32)


def alibi(slopes: ArrayLike) -> ScoreMod:
    """Subtracts `slope * |kv_idx - q_idx|`. `slopes` is (N,), or (examples, N)."""
    if np.ndim(slopes) not in (1, 2):
        raise ValueError("`slopes` must be (N,) or (examples, N), such as `alibi_slopes(N)`.")

    def score_mod(score: Array, b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        slope = _element(slopes, *(b, h)[-np.ndim(slopes) :]).astype(score.dtype)
        return score - slope * jnp.abs(kv_idx - q_idx).astype(score.dtype)

    return score_mod


def t5_bucket(
    distance: ArrayLike, buckets: int = 32, max_distance: int = 128, bidirectional: bool = True
) -> Array:
    """T5's bucket for `distance` = kv_idx - q_idx: exact when near, logarithmic when far."""
    side = buckets // 2 if bidirectional else buckets
    exact = side // 2
    if exact < 1 or max_distance <= exact:
        raise ValueError(
            f"{buckets} buckets and a `max_distance` of {max_distance} leave no room for both "
            "exact and logarithmic buckets."
        )
    distance = jnp.asarray(distance)
    reach = jnp.abs(distance) if bidirectional else jnp.maximum(-distance, 0)
    bucket = jnp.minimum(reach, exact)
    # Counting the edges passed gives the same bucket on every device; a float32 logarithm may not.
    for step in range(1, side - exact):
        edge = exact * (max_distance / exact) ** (step / (side - exact))
        bucket += (reach >= math.ceil(edge - 1e-9)).astype(bucket.dtype)
    return jnp.where(distance > 0, bucket + side, bucket) if bidirectional else bucket


def t5_bias(table: ArrayLike, *, max_distance: int = 128, bidirectional: bool = True) -> ScoreMod:
    """Adds `table[h, t5_bucket(kv_idx - q_idx)]`. `table` is (N, buckets), and gets a gradient."""
    if np.ndim(table) != 2:
        raise ValueError(f"`table` must be (N, buckets), but its shape is {np.shape(table)}.")

    def score_mod(score: Array, b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        bucket = t5_bucket(kv_idx - q_idx, np.shape(table)[1], max_distance, bidirectional)
        return score + _element(table, h, bucket).astype(score.dtype)

    return score_mod


def causal(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
    """For use in `or_masks`. On its own, `is_causal=True` is faster."""
    return kv_idx <= q_idx


def prefix_lm(prefix_length: ArrayLike) -> MaskMod:
    """Causal, except that every query sees the prefix. One length, or one for each example."""
    if np.ndim(prefix_length) > 1:
        raise ValueError("`prefix_length` must be a scalar or a vector with a length per example.")

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        length = _element(prefix_length, b) if np.ndim(prefix_length) else _operand(prefix_length)
        return (kv_idx < length) | (kv_idx <= q_idx)

    return mask_mod


def chunked(size: ArrayLike) -> MaskMod:
    """A query sees the keys in its own chunk of `size` positions."""
    _check_positive(size=size)
    return lambda b, h, q_idx, kv_idx: q_idx // size == kv_idx // size


def neighbourhood_2d(shape: tuple[int, int], window: int | tuple[int, int]) -> MaskMod:
    """Tokens are the pixels of a (height, width) image, row by row, and see a window of them.

    The window is centred on the query, and moves inwards at the borders to keep its size.
    """
    height, width = shape
    tall, wide = window if isinstance(window, tuple | list) else (window, window)
    _check_positive(height=height, width=width, window=min(tall, wide))

    def is_near(query: Array, key: Array, size: int, extent: int) -> Array:
        first = jnp.clip(query - size // 2, 0, max(extent - size, 0))
        return (first <= key) & (key < first + size)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        vertically = is_near(q_idx // width, kv_idx // width, tall, height)
        return vertically & is_near(q_idx % width, kv_idx % width, wide, width)

    return mask_mod


def and_masks(*masks: MaskMod) -> MaskMod:
    """A key is visible if all of the masks allow it."""
    return lambda *at: functools.reduce(operator.and_, (mask(*at) for mask in masks), True)


def or_masks(*masks: MaskMod) -> MaskMod:
    """A key is visible if any of the masks allows it."""
    return lambda *at: functools.reduce(operator.or_, (mask(*at) for mask in masks), False)


def chain_scores(*score_mods: ScoreMod) -> ScoreMod:
    """Applies the score mods from first to last."""

    def score_mod(score: Any, *at: Array) -> ArrayLike:
        for mod in score_mods:
            score = mod(score, *at)
        return score

    return score_mod


def dense_mask(
    mask_mod: MaskMod, queries: int, keys: int, *, b: int = 0, h: int = 0, q_offset: int = 0
) -> Array:
    """The (queries, keys) booleans of one example and head."""
    row = jax.vmap(functools.partial(mask_mod, jnp.int32(b), jnp.int32(h)), (None, 0))
    positions = jnp.arange(queries, dtype=np.int32) + q_offset
    return jnp.asarray(jax.vmap(row, (0, None))(positions, jnp.arange(keys, dtype=np.int32)))


def plot_mask(mask_mod: MaskMod, queries: int, keys: int, *, ax: Any = None, **where: int) -> Any:
    """Draws `dense_mask` with matplotlib, visible keys dark, and returns the axes."""
    from matplotlib import pyplot

    ax = pyplot.gca() if ax is None else ax
    ax.imshow(dense_mask(mask_mod, queries, keys, **where), cmap="Blues", vmin=0, vmax=1)
    ax.set(xlabel="key", ylabel="query")
    return ax


def _element(array: ArrayLike, *index: Array) -> Array:
    """An axis of one broadcasts. Too few heads give NaN, where plain indexing would reuse one."""
    # JAX 0.10 cannot index along Explicit axes. Tracing looks through this, so nothing is gathered.
    array = replicated(jnp.asarray(array))
    where = tuple(0 if size == 1 else i for i, size in zip(index, array.shape, strict=True))
    return array.at[where].get(mode="fill")


def _operand(scalar: ArrayLike) -> Array:
    """A Python number would be compiled into the kernel; an array's element is not."""
    return scalar if isinstance(scalar, Array) else jnp.asarray(np.full(1, scalar, np.int32))[0]


def _check_positive(**numbers: ArrayLike) -> None:
    for name, number in numbers.items():
        if not isinstance(number, Array) and not np.greater(number, 0):
            raise ValueError(f"`{name}` must be positive, got {number}.")
