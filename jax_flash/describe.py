"""Turns a draft and its arrays into what a backend is given."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jax_flash.draft import Draft, DropoutDraft
from jax_flash.dropout import draw_words
from jax_flash.ir.build import op, rewrite
from jax_flash.ir.captures import AnyArray
from jax_flash.ir.dependence import with_float_distance
from jax_flash.ir.expr import Expr, Function, walk
from jax_flash.ir.outside import Outside
from jax_flash.ir.placement import spec_of
from jax_flash.ir.split import Splitter
from jax_flash.paging import describe_paging
from jax_flash.problem import Band, Dropout, Inputs, Problem, Segments


def describe(
    draft: Draft, arrays: Sequence[AnyArray], query: Array, key: Array, value: Array
) -> tuple[Problem, Inputs]:
    """Takes inputs that have at least one batch axis."""
    mesh = jax.typeof(query).sharding.mesh
    *batch, rows, heads, _ = spec_of(query)
    outside = Outside(draft.score_grid, arrays, mesh, (*batch, heads, rows, None))
    scores = Splitter(outside, draft.input.dtype)
    output = Splitter(
        Outside(draft.output_grid, arrays, mesh, (*batch, rows, heads, None)), draft.input.dtype
    )
    offsets = set(walk(*draft.origins))

    def tuned(expr: Expr) -> Expr:
        return rewrite(expr, lambda part: with_float_distance(part, offsets))

    def lowered(expr: Expr | None) -> Expr | None:
        return expr and scores.expression(tuned(expr))

    problem, segments = draft.problem, draft.problem.segments
    score = dropout = epilogue = paging = None
    if draft.score is not None:
        score = scores.function(tuned(draft.score), draft.input, hoists=True)
        score = _with_coarse_tanh(score) if query.dtype.itemsize == 2 else score
    if draft.dropout is not None:
        dropout = _dropout(draft.dropout, draft.origins, outside, scores)
    if draft.epilogue is not None:
        epilogue = output.function(draft.epilogue, draft.input, hoists=False)
    if draft.paging is not None:
        paging = describe_paging(draft.paging, outside, scores)
    problem = dataclasses.replace(
        problem,
        score=score,
        band=Band(*map(lowered, vars(problem.band).values())),
        segments=segments and Segments(*map(scores.expression, vars(segments).values())),
        query_padding=lowered(problem.query_padding),
        key_padding=lowered(problem.key_padding),
        mask=lowered(problem.mask),
        sink=lowered(problem.sink),
        dropout=dropout,
        epilogue=epilogue,
        paging=paging,
    )
    return problem, Inputs(query, key, value, tuple(scores.operands), tuple(output.operands))


def _with_coarse_tanh(function: Function) -> Function:
    """Scores from 16-bit inputs need no more than the GPU's single instruction for tanh."""

    def coarse(root: Expr) -> Expr:
        return rewrite(
            root, lambda x: op("tanh", *x.args, detail="coarse") if x.op == "tanh" else x
        )

    partials = tuple((coarse(site), coarse(partial)) for site, partial in function.partials)
    return Function(coarse(function.value), coarse(function.slope), partials)


def _dropout(
    draft: DropoutDraft, origins: tuple[Expr, Expr], outside: Outside, scores: Splitter
) -> Dropout:
    heads, queries, keys = outside.grid.sizes
    streams = (*outside.grid.batch, heads)
    *stream_spec, row_spec, _ = outside.spec

    def words(length: int, origin: Expr, spec: object) -> tuple[Array, Array]:
        sharding = NamedSharding(outside.mesh, PartitionSpec(*stream_spec, spec))
        return draw_words(
            outside.arrays[draft.key],
            (*([1] * len(streams) if draft.is_shared else streams), length),
            None if origin.op == "literal" else outside.array(origin).squeeze(-1),
            sharding if any(outside.spec) else None,
        )

    query_word = scores.operand(words(queries, origins[0], row_spec)[0][..., :, np.newaxis])
    key_word = scores.operand(words(keys, origins[1], None)[1][..., np.newaxis, :])
    keep = op("ge", op("mul", query_word, key_word), scores.expression(draft.threshold))
    return Dropout(keep, scores.expression(draft.boost))
