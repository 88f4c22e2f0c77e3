"""Appends keys or values to a paged cache."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_flash.arguments import as_array, check_counts
from jax_flash.ir.gather import gather
from jax_flash.ir.placement import spec_of
from jax_flash.paged.checks import FP8_DTYPES, check_pages, check_scale, check_table


def write_pages(
    pages: ArrayLike,
    new: ArrayLike,
    page_table: ArrayLike,
    positions: ArrayLike,
    scale: ArrayLike | None = None,
) -> Array:
    """Returns the cache with new keys or values in it. Under `jit`, donated pages change in place.

    A token is dropped if its position is negative or past the table, or if its table entry is not
    the index of a page. Numbers too large for fp8 pages saturate.

    Args:
        pages: (P, page_size, K, H).
        new: (..., T, K, H).
        page_table: (..., M), as for `paged_attention`.
        positions: (..., T), the position of each token; or one axis fewer, the position of each
            example's first token, which the others follow.
        scale: A scalar or (K,). What is stored is `new / scale`.
    """
    pages, new = check_pages("pages", pages), as_array("new", new)
    if new.ndim < 3 or new.shape[-2:] != pages.shape[2:]:
        raise ValueError(
            "`new` is (..., T, K, H) and `pages` (P, page_size, K, H), but their shapes are "
            f"{new.shape} and {pages.shape}. A single token needs an axis of T = 1."
        )
    if not jnp.issubdtype(new.dtype, jnp.floating):
        raise TypeError(f"`new` must hold floating-point numbers, not {new.dtype}.")
    tokens = new.shape[:-2]
    table = check_table(page_table, tokens[:-1], pages.shape[1])
    is_per_token = as_array("positions", positions).ndim >= len(tokens)
    positions = check_counts("positions", positions, tokens if is_per_token else tokens[:-1])
    if is_per_token and positions.shape[-1] != tokens[-1]:
        raise ValueError(
            f"`positions` of shape {positions.shape} would put all T = {tokens[-1]} tokens in one "
            "slot. Give each token's position, or drop the last axis to give the first token's."
        )
    return _write(pages, new, table, positions, check_scale("scale", scale, pages.shape[2]))


@jax.jit
def _write(pages: Array, new: Array, table: Array, positions: Array, scale: Array | None) -> Array:
    count, page_size, *_ = pages.shape
    rank, entries = new.ndim - 2, table.shape[-1]
    if positions.ndim < rank:
        # A sum that overflows is negative, and so dropped.
        steps = lax.broadcast_to_rank(lax.iota(np.int32, new.shape[-3]), positions.ndim + 1)
        positions = positions[..., None] + steps
    entry, slot = jnp.divmod(lax.broadcast_to_rank(positions, rank), page_size)
    page = gather(lax.broadcast_to_rank(table, rank)[..., None, :], entry.clip(0, entries - 1))
    # JAX drops an index past the end, but would wrap a negative one.
    page = jnp.where((entry >= 0) & (entry < entries) & (page >= 0), page, count)
    page = jnp.broadcast_to(page, new.shape[:-2])

    stored = new.astype(np.float64 if new.dtype == np.float64 else np.float32)
    if scale is not None:
        stored /= lax.broadcast_to_rank(scale.astype(stored.dtype)[..., None], new.ndim)
    if pages.dtype.name in FP8_DTYPES:
        limit = float(jnp.finfo(pages.dtype).max)
        stored = stored.clip(-limit, limit)
    is_explicit = any(axes for array in (pages, stored, page) for axes in spec_of(array))
    return pages.at[page, slot].set(
        stored.astype(pages.dtype),
        mode="drop",
        out_sharding=jax.typeof(pages).sharding if is_explicit else None,
    )
