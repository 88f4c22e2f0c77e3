"""Which scores of a tile are visible, and which tiles of a strip have any."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import jax.numpy as jnp
from jax import Array, lax

from jax_flash.ir.expr import Expr
from jax_flash.problem import Inputs, Problem
from jax_flash.xla.grid import Grid, indices
from jax_flash.xla.tiling import Carry, Index, Span, Tile, Tiling, cut


def score_grid(inputs: Inputs, tile: Tile) -> Grid:
    rank = inputs.query.ndim
    return Grid(
        tuple(cut(operand, tile.in_scores) for operand in inputs.score_operands),
        tile.rows.start + indices(tile.rows.size, -2, rank),
        tile.columns.start + indices(tile.columns.size, -1, rank),
    )


def real_rows(problem: Problem, grid: Grid, tile: Tile) -> Array | None:
    """(*B|1, 1, T, 1), false in padding. Here and below, None stands for all true."""
    return _real(grid, grid.row, tile.rows, problem.band.query_length, problem.query_padding)


def real_columns(problem: Problem, grid: Grid, tile: Tile) -> Array | None:
    return _real(grid, grid.column, tile.columns, problem.band.key_length, problem.key_padding)


def _real(
    grid: Grid, index: Array, span: Span, length: Expr | None, padding: Expr | None
) -> Array | None:
    return _all(
        [
            None if span.first_new is None else index >= span.first_new,
            None if length is None else index < grid.value(length),
            None if padding is None else ~grid.value(padding) & jnp.ones(index.shape, bool),
        ]
    )


def visible(problem: Problem, grid: Grid, tile: Tile) -> Array | None:
    band, segments = problem.band, problem.segments
    conditions = [real_rows(problem, grid, tile), real_columns(problem, grid, tile)]
    if band.lower is not None:
        conditions.append(grid.column - grid.row >= grid.value(band.lower))
    if band.upper is not None:
        conditions.append(grid.column - grid.row <= grid.value(band.upper))
    if segments is not None:
        conditions.append(grid.value(segments.query_id) == grid.value(segments.key_id))
    if problem.mask is not None:
        conditions.append(grid.value(problem.mask))
    return _all(conditions)


def _all(conditions: Iterable[Array | None]) -> Array | None:
    present = [condition for condition in conditions if condition is not None]
    return functools.reduce(jnp.logical_and, present) if present else None


def for_each_tile(
    problem: Problem,
    inputs: Inputs,
    tiling: Tiling,
    strip: Tile,
    body: Callable[[Tile, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Runs `body` on the strip's tiles from left to right, skipping the empty ones."""
    limit = tiling.columns.tiles
    if limit == 1:
        return body(strip, carry)

    def tile_at(index: Index) -> Tile:
        return strip._replace(columns=tiling.columns.span(index))

    first, count = _tiles_in_band(problem, score_grid(inputs, strip), tiling, strip)
    irregular = (problem.segments, problem.mask, problem.query_padding, problem.key_padding)
    if all(condition is None for condition in irregular):
        return tiling.schedule.loop(count, limit, lambda i, c: body(tile_at(first + i), c), carry)

    # Listing the tiles first keeps the large carry out of a conditional, where XLA would copy it.
    constants = lax.stop_gradient(inputs)

    def append_if_occupied(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        listed, found = state
        tile = tile_at(first + step)
        occupied = jnp.any(jnp.asarray(visible(problem, score_grid(constants, tile), tile)))
        listed = lax.dynamic_update_index_in_dim(listed, first + step, found, 0)
        return listed, found + occupied.astype(jnp.int32)

    nothing = jnp.zeros(limit, jnp.int32), jnp.int32(0)
    listed, found = lax.fori_loop(jnp.int32(0), jnp.int32(count), append_if_occupied, nothing)
    return tiling.schedule.loop(found, limit, lambda i, c: body(tile_at(listed[i]), c), carry)


def _tiles_in_band(
    problem: Problem, grid: Grid, tiling: Tiling, strip: Tile
) -> tuple[Index, Index]:
    """The first tile, and the number of tiles, that cover the band of every example in a strip."""
    band, columns = problem.band, tiling.columns
    if all(bound is None for bound in vars(band).values()):
        return 0, columns.tiles
    reach = tiling.rows.length + columns.length

    def bound(expr: Expr | None, default: int) -> Array:
        # Clipping changes no comparison, and keeps the sums below from overflowing.
        return jnp.int32(default) if expr is None else jnp.clip(grid.value(expr), -reach, reach)

    row_stop = jnp.minimum(strip.rows.start + strip.rows.size, bound(band.query_length, reach))
    start = jnp.maximum(strip.rows.start + bound(band.lower, -reach), 0)
    stop = jnp.minimum(row_stop + bound(band.upper, reach), bound(band.key_length, reach))
    stop = jnp.minimum(stop, columns.length)
    occupied = (start < stop) & (strip.rows.start < row_stop)
    first = jnp.where(occupied, start, columns.length).min() // columns.tile
    last = (jnp.where(occupied, stop, 0).max() - 1) // columns.tile
    return first, jnp.maximum(last + 1 - first, 0)
