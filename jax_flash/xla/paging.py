"""Gathers one tile's keys or values from a paged cache."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jax_flash.problem import Problem
from jax_flash.xla.grid import Grid, indices
from jax_flash.xla.tiling import Span, Tile


def load(problem: Problem, grid: Grid, tile: Tile, slots: Array, real: Array | None) -> Array:
    """(*B, K, S, H), with zeros where a key is not `real` or lies before every row's window."""
    assert problem.paging is not None
    rank = slots.ndim - 1

    def along(span: Span, axis: int, length: int) -> Array:
        return span.start + indices(span.size, axis, rank) if length > 1 else indices(1, 0, rank)

    # One gather over all axes: slicing out the heads first would copy the cache.
    examples = [along(span, axis, slots.shape[axis]) for axis, span in enumerate(tile.batch)]
    slot = grid.value(problem.paging.slot).squeeze(-2)
    # On a CPU, XLA would otherwise move a widening of all fp8 slots out of the loop over tiles.
    slots, slot = lax.optimization_barrier((slots, slot))
    heads = along(tile.key_heads, -2, slots.shape[-2])
    block = slots.at[*examples, slot, heads].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
    if real is not None:
        block = jnp.where(real.mT, block, jnp.zeros((), block.dtype))
    if problem.band.lower is not None:
        in_reach = grid.column - tile.rows.start >= grid.value(problem.band.lower)
        block = jnp.where(in_reach.mT, block, jnp.zeros((), block.dtype))
    return block
