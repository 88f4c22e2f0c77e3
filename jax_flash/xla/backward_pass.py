"""The backward pass: rebuilds each tile's weights and adds up its gradients in a fixed order."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_flash.problem import Cotangents, Gradients, Inputs, Problem, Saved
from jax_flash.xla import scores, sinks, visibility
from jax_flash.xla.grid import pull_back
from jax_flash.xla.output import unrounded
from jax_flash.xla.tiling import CPU, Schedule, Tile, accumulate, choose_tiling, cut, paste


class _Sums(NamedTuple):
    query: Array
    key: Array
    value: Array
    operands: dict[int, Array]


class _Strip(NamedTuple):
    query: Array
    out_cotangent: Array
    row_max: Array
    normaliser: Array
    # What the softmax subtracts from the cotangent of each of the row's weights.
    offset: Array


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
    row_term = (unrounded(saved) * out_cotangent.astype(dtype)).sum(-1).mT
    offset = row_term
    if cotangents.residual is not None:
        offset -= jnp.where(sees_keys, cotangents.residual, 0)
    by_row = (saved.row_max, sinks.reciprocal(saved.denominator), offset)

    def add_strip(first: Tile, sums: _Sums) -> _Sums:
        real = cut(sees_keys, first.in_rows)[..., None]
        strip = _Strip(
            scores.load(inputs.query, first.in_query, real),
            scores.load(out_cotangent, first.in_query),
            *(cut(array, first.in_rows)[..., None] for array in by_row),
        )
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

    batch = inputs.query.shape[:-3]
    zeros = _Sums(
        jnp.zeros_like(inputs.query),
        jnp.zeros((*batch, *inputs.key.shape[-3:]), dtype),
        jnp.zeros((*batch, *inputs.value.shape[-3:]), dtype),
        {i: jnp.zeros(inputs.score_operands[i].shape, dtype) for i in wanted},
    )
    sums = tiling.for_each_strip(add_strip, zeros)
    return Gradients(
        sums.query,
        sums.key.astype(inputs.key.dtype),
        sums.value.astype(inputs.value.dtype),
        row_term,
        tuple(sums.operands[i].astype(inputs.score_operands[i].dtype) for i in wanted),
    )


def _add_tile(problem: Problem, inputs: Inputs, strip: _Strip, tile: Tile, sums: _Sums) -> _Sums:
    block = scores.compute_scores(problem, inputs, tile, strip.query)
    weights = scores.relative_weights(problem.scale, block.masked, strip.row_max) * strip.normaliser
    kept = scores.drop(problem, block.grid, weights)
    kept_cotangent = scores.per_query(problem, strip.out_cotangent, block.value.mT)
    cotangent = problem.scale * (kept * kept_cotangent - weights * strip.offset)

    operands = sums.operands
    if problem.score is not None:
        live = block.masked != -jnp.inf
        cotangent, parts = pull_back(
            problem.score, block.grid, block.products, cotangent, operands.keys(), live
        )
        operands = {i: accumulate(operands[i], tile.in_scores, parts[i]) for i in operands}

    key_heads = tile.key_heads.size
    key_part = scores.per_key(problem, cotangent, strip.query, key_heads)
    value_part = scores.per_key(problem, kept, strip.out_cotangent, key_heads)
    return _Sums(
        sums.query + scores.per_query(problem, cotangent, block.key),
        accumulate(sums.key, tile.in_key, key_part),
        accumulate(sums.value, tile.in_key, value_part),
        operands,
    )
