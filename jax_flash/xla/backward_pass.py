"""The backward pass: rebuilds each tile's weights and adds up its gradients in a fixed order."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_flash.problem import Cotangents, Gradients, Inputs, Problem, Saved
from jax_flash.xla import scores, sinks, visibility
from jax_flash.xla.grid import pull_back
from jax_flash.xla.output import unrounded
from jax_flash.xla.tiling import CPU, Schedule, Span, Tile, accumulate, choose_tiling, cut, paste


class _Sums(NamedTuple):
    query: Array
    key: Array  # (*B, K, H, S), as the products come
    value: Array  # likewise
    operands: dict[int, Array]


class _Strip(NamedTuple):
    query: Array
    row_max: Array
    # The weights are not divided by the row's denominator. This includes it, and the scale.
    factor: Array
    out_cotangent: Array
    # What the softmax subtracts from the cotangent of each of the row's weights.
    offset: Array
    transposed_query: Array
    transposed_out_cotangent: Array  # divided by the denominator


def backward(
    problem: Problem,
    inputs: Inputs,
    saved: Saved,
    cotangents: Cotangents,
    wanted: tuple[int, ...],
    schedule: Schedule = CPU,
) -> Gradients:
    # The forward pass's tiles, so that the products come out with the same bits.
    tiling = choose_tiling(inputs, schedule)
    dtype = scores.working_dtype(inputs.query.dtype)
    # XLA's maximum may pass over NaN, which the sum still shows.
    sees_keys = (saved.row_max != -jnp.inf) | jnp.isnan(saved.denominator)
    out_cotangent = jnp.where(sees_keys.mT[..., None], cotangents.out, 0)
    multiplied = _as_multiplied(problem, schedule, out_cotangent)
    row_term = (unrounded(saved) * multiplied.astype(dtype)).sum(-1).mT
    offset = row_term
    if cotangents.residual is not None:
        offset -= jnp.where(sees_keys, cotangents.residual, 0)
    by_row = (saved.row_max, sinks.reciprocal(saved.denominator), offset)

    def add_strip(first: Tile, sums: _Sums) -> _Sums:
        real = cut(sees_keys, first.in_rows)[..., None]
        row_max, normaliser, offset = (cut(array, first.in_rows)[..., None] for array in by_row)
        query = scores.load(inputs.query, first.in_query, real)
        cotangent = scores.load(multiplied, first.in_query)
        normalised = scores.load(out_cotangent, first.in_query) * normaliser
        transposed = (scores.transposed(x, first.key_heads.size) for x in (query, normalised))
        strip = _Strip(query, row_max, problem.scale * normaliser, cotangent, offset, *transposed)
        added = visibility.for_each_tile(
            problem,
            inputs,
            tiling,
            first,
            lambda tile, sums: _add_tile(problem, inputs, strip, tile, sums),
            sums._replace(query=jnp.zeros_like(strip.query)),
        )
        query = jnp.where(real, added.query, 0).swapaxes(-3, -2)
        return added._replace(query=paste(sums.query, first.in_query, query))

    batch, (length, key_heads) = inputs.query.shape[:-3], inputs.key.shape[-3:-1]
    zeros = _Sums(
        jnp.zeros_like(inputs.query),
        jnp.zeros((*batch, key_heads, inputs.key.shape[-1], length), dtype),
        jnp.zeros((*batch, key_heads, inputs.value.shape[-1], length), dtype),
        {i: jnp.zeros(inputs.score_operands[i].shape, dtype) for i in wanted},
    )
    sums = tiling.for_each_strip(add_strip, zeros)
    return Gradients(
        sums.query,
        jnp.moveaxis(sums.key, -1, -3).astype(inputs.key.dtype),
        jnp.moveaxis(sums.value, -1, -3).astype(inputs.value.dtype),
        row_term,
        tuple(sums.operands[i].astype(inputs.score_operands[i].dtype) for i in wanted),
    )


def _as_multiplied(problem: Problem, schedule: Schedule, cotangent: Array) -> Array:
    """The row term must cancel what the products make of the cotangent, so it needs their rounding.

    Otherwise an offset in the values and the keys ruins the queries' gradient.
    """
    if cotangent.dtype != jnp.float32 or not schedule.may_round_operands:
        return cotangent
    identity = jnp.eye(cotangent.shape[-1], dtype=cotangent.dtype)
    return jnp.einsum("...x,xy->...y", cotangent, identity, precision=problem.precision)


def _add_tile(problem: Problem, inputs: Inputs, strip: _Strip, tile: Tile, sums: _Sums) -> _Sums:
    block = scores.compute_scores(problem, inputs, tile, strip.query)
    weights = scores.relative_weights(problem.scale, block.masked, strip.row_max)
    kept = scores.drop(problem, block.grid, weights)
    kept_cotangent = scores.per_pair(problem, strip.out_cotangent, block.value)
    cotangent = strip.factor * (kept * kept_cotangent - weights * strip.offset)

    operands = sums.operands
    if problem.score is not None:
        live = block.masked != -jnp.inf
        cotangent, parts = pull_back(
            problem.score, block.grid, block.products, cotangent, operands.keys(), live
        )
        operands = {i: accumulate(operands[i], tile.in_scores, parts[i]) for i in operands}

    def add_per_key(total: Array, left: Array, weights: Array) -> Array:
        spans = (*tile.batch, tile.key_heads, Span(0, total.shape[-2]), tile.columns)
        return accumulate(total, spans, scores.per_key(problem, left, weights))

    return _Sums(
        sums.query + scores.per_query(problem, cotangent, block.key),
        add_per_key(sums.key, strip.transposed_query, cotangent),
        add_per_key(sums.value, strip.transposed_out_cotangent, kept),
        operands,
    )
