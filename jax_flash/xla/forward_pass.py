"""The forward pass: an online softmax along each strip of tiles."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_flash.problem import Inputs, Outputs, Problem
from jax_flash.xla import scores, sinks, visibility
from jax_flash.xla.output import finish
from jax_flash.xla.tiling import CPU, Schedule, Tile, Tiling, choose_tiling, paste


class Rows(NamedTuple):
    weighted_values: Array
    row_max: Array
    row_sum: Array


def forward(
    problem: Problem, inputs: Inputs, for_backward: bool, schedule: Schedule = CPU
) -> Outputs:
    tiling = choose_tiling(inputs, schedule, problem.paging)
    *batch, length, heads, _ = inputs.query.shape
    dtype = scores.working_dtype(inputs.query.dtype)

    def add_strip(strip: Tile, whole: Rows) -> Rows:
        rows = _reduce_strip(problem, inputs, tiling, strip)
        return Rows(
            paste(whole.weighted_values, strip.in_query, rows.weighted_values.swapaxes(-3, -2)),
            paste(whole.row_max, strip.in_rows, rows.row_max[..., 0]),
            paste(whole.row_sum, strip.in_rows, rows.row_sum[..., 0]),
        )

    by_row = jnp.zeros((*batch, heads, length), dtype)
    by_feature = jnp.zeros((*batch, length, heads, inputs.value.shape[-1]), dtype)
    rows = tiling.for_each_strip(add_strip, Rows(by_feature, by_row, by_row))
    return normalise(problem, inputs, rows, for_backward)


def normalise(problem: Problem, inputs: Inputs, rows: Rows, for_backward: bool) -> Outputs:
    """Ends a forward pass whose rows have met all their keys."""
    weighted_values, row_max, row_sum = rows
    factor = sinks.reciprocal(sinks.denominator(problem, inputs, row_max, row_sum)).mT[..., None]
    exact = jnp.where(factor == 0, 0, weighted_values * factor)
    return finish(problem, inputs, exact, row_max, row_sum, for_backward)


def _reduce_strip(problem: Problem, inputs: Inputs, tiling: Tiling, strip: Tile) -> Rows:
    real = visibility.real_rows(problem, visibility.score_grid(inputs, strip), strip)
    query = scores.load(inputs.query, strip.in_query, real)

    def add_tile(tile: Tile, rows: Rows) -> Rows:
        block = scores.compute_scores(problem, inputs, tile, query)
        tile_max = lax.stop_gradient(block.masked).max(-1, keepdims=True)
        row_max = jnp.maximum(rows.row_max, tile_max)
        decay = scores.relative_weights(problem.scale, rows.row_max, row_max)
        weights = scores.relative_weights(problem.scale, block.masked, row_max)
        kept = scores.drop(problem, block.grid, weights)
        return Rows(
            decay * rows.weighted_values + scores.per_query(problem, kept, block.value),
            row_max,
            decay * rows.row_sum + weights.sum(-1, keepdims=True),
        )

    zeros = jnp.zeros((*query.shape[:-1], 1), query.dtype)
    no_values = jnp.zeros((*query.shape[:-1], inputs.value.shape[-1]), query.dtype)
    empty = Rows(no_values, jnp.full_like(zeros, -jnp.inf), zeros)
    return visibility.for_each_tile(problem, inputs, tiling, strip, add_tile, empty)
