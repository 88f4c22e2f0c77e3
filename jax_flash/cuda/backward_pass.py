"""The backward pass on the GPU: the row terms, then the kernels that the plan lists."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jax_flash.cuda import schedule
from jax_flash.cuda.device import target
from jax_flash.cuda.kernel_call import (
    BackwardInputs,
    KernelCall,
    call_params,
    int_params,
    launch_header,
    tensor_map,
)
from jax_flash.cuda.launch import Result
from jax_flash.cuda.layout import Layout, ceil_div, pad_last_axis, round_up, sequence_params
from jax_flash.cuda.operand_gradient import operand_gradient, table_in_passing
from jax_flash.cuda.plan import planner
from jax_flash.cuda.tiling import Makes, Reach, Tiles, Tiling
from jax_flash.cuda.variant import Variant
from jax_flash.problem import Cotangents, Gradients, Inputs, Problem, Saved

_ROW_TERM_THREADS = 256


def backward(
    problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents, wanted: tuple[int, ...]
) -> Gradients:
    layout = Layout.of(problem, inputs._replace(output_operands=()))
    problem = dataclasses.replace(problem, out_dtype=layout.query.dtype, sink=None, epilogue=None)
    variant = Variant(problem, layout, is_backward=True)
    tilings = planner(variant).backward()
    prepared = _prepare(variant, tilings, saved, cotangents)

    made: dict[Makes, Array] = {}
    tables: dict[int, Array] = {}
    for tiling in tilings:
        site = table_in_passing(variant, tiling, wanted)
        call = KernelCall(dataclasses.replace(variant, site=site), tiling, prepared.inputs)
        made |= _sum_over_queries(call, prepared) if tiling.holds_keys else _sum_over_keys(call)
        if site:
            tables[site[0].detail] = made[Makes.OPERAND]
    return Gradients(
        made[Makes.QUERIES][..., : inputs.query.shape[-1]],
        made[Makes.KEYS][..., : inputs.key.shape[-1]],
        made[Makes.VALUES][..., : inputs.value.shape[-1]],
        prepared.row_term,
        tuple(
            tables[i]
            if i in tables
            else operand_gradient(variant, prepared.inputs, i, inputs.score_operands[i])
            for i in wanted
        ),
    )


class _Prepared(NamedTuple):
    inputs: BackwardInputs
    row_term: Array
    # For the fused kernel: the gradient, zero in rows that see nothing, and its ticket and turns.
    query_gradient: Array
    counters: Array


def _prepare(
    variant: Variant, tilings: list[Tiling], saved: Saved, cotangents: Cotangents
) -> _Prepared:
    layout, first = variant.layout, tilings[0]
    sizes, heads = layout.sizes, layout.sizes.examples * layout.sizes.heads
    padded_rows = max(round_up(sizes.rows, rows) for rows in [128, *(x.rows for x in tilings)])
    rounded = pad_last_axis(saved.rounded, sizes.value_features)
    out_cotangent = pad_last_axis(cotangents.out, sizes.value_features)
    remainder = jax.tree.map(lambda x: pad_last_axis(x, sizes.value_features // 2), saved.remainder)
    terms = Result((heads, padded_rows, 3), np.float32)
    row_term = Result(saved.row_max.shape, np.float32)
    query_gradient = Result(layout.query.shape, layout.query.dtype)
    counters = Result((1 + heads * ceil_div(sizes.rows, first.rows),), np.uint32)

    problem = variant.problem
    # Only dropout's boost matters here, so most variants share one kernel.
    bare = Variant(
        Problem(
            problem.out_dtype, problem.scale, dropout=problem.dropout, precision=problem.precision
        ),
        layout if problem.dropout else dataclasses.replace(layout, score_operands=()),
    )
    value_dim = sizes.dims[1]
    tiles = Tiles(rows=64 if value_dim > 64 else 128, columns=1, value_dim=value_dim)
    pieces = layout.query.dtype.itemsize / 16
    arrays = launch_header(
        "common/row_terms",
        bare,
        tiles,
        {
            "call": call_params(bare),
            "rounded": rounded,
            "remainder": remainder,
            "out_cotangent": out_cotangent,
            "row_max": saved.row_max,
            "denominator": saved.denominator,
            "residual_cotangent": cotangents.residual,
            "known_term": cotangents.row_term,
            "terms": terms,
            "row_term": row_term,
            "query_gradient": query_gradient,
            "counters": counters,
            "counter_count": np.int64(counters.shape[0]),
            "padded_rows": np.int32(padded_rows),
            "key_pieces": np.int32(sizes.key_features * pieces),
            "value_pieces": np.int32(sizes.value_features * pieces),
            "has_other_keys": np.int32(problem.has_other_keys),
        },
        {"kTermIsKnown": cotangents.row_term is not None},
        blocks=heads * ceil_div(padded_rows, tiles.rows),
        threads=_ROW_TERM_THREADS,
    )
    return _Prepared(
        BackwardInputs(out_cotangent, arrays[terms]),
        arrays[row_term],
        arrays[query_gradient],
        arrays[counters],
    )


def _sum_over_queries(call: KernelCall, prepared: _Prepared) -> dict[Makes, Array]:
    layout, tiling = call.variant.layout, call.tiling
    sizes, dtype = layout.sizes, layout.query.dtype
    reach = Reach.of(call.variant.problem)
    parts = schedule.parts(target(), sizes, tiling, reach)
    count = parts.of_heads * parts.of_rows
    features = {Makes.KEYS: sizes.key_features, Makes.VALUES: sizes.value_features}
    leading = (*layout.batch.shape, sizes.columns, sizes.key_heads)
    results = {
        made: Result((*leading, width), dtype)
        if count == 1
        else Result((*leading, count, width), np.float32)
        for made, width in features.items()
        if made in tiling.makes
    }

    def key_gradient(made: Makes) -> dict[str, Any]:
        shape = sequence_params(sizes.columns, sizes.key_heads * count, features[made])
        return {"data": results.get(made), "shape": shape}

    ticket = sums = None
    if tiling.is_fused:
        ticket = Result(prepared.counters.shape, np.uint32, initial=prepared.counters)
        results[Makes.QUERIES] = Result(layout.query.shape, dtype, initial=prepared.query_gradient)
        tiles = sizes.examples * sizes.heads * call.row_tiles if call.column_tiles > 1 else 1
        sums = Result((tiles, tiling.share_floats), np.float32)

    if site := call.variant.site:
        table = layout.score_operands[site[0].detail].array
        results[Makes.OPERAND] = Result(table.shape, table.dtype, zeroed=True)

    params: dict[str, Any] = {
        "parts": int_params(parts),
        "key_gradient": key_gradient(Makes.KEYS),
        "value_gradient": key_gradient(Makes.VALUES),
        "query_gradient": {
            "rounded": results.get(Makes.QUERIES),
            "sums": sums,
            "counters": ticket,
            "shape": sequence_params(sizes.rows, sizes.heads, sizes.key_features),
        },
    }
    if call.is_hopper:
        sent = results if tiling.is_fused and count == 1 else {}
        params["table_gradient"] = results.get(Makes.OPERAND)
        params["maps"] = {
            "query": tensor_map(results.get(Makes.QUERIES), (1, 16, 1)),
            "key": tensor_map(sent.get(Makes.KEYS), (1, tiling.columns, 1)),
            "value": tensor_map(sent.get(Makes.VALUES), (1, tiling.columns, 1)),
        }
    name = "wide_backward" if call.is_hopper and not tiling.is_fused else "backward"
    order = schedule.backward_order(target(), sizes, tiling, reach, parts)
    arrays = call.launch(name, order, params, None, ticket)
    return {
        made: arrays[result]
        if count == 1 or made not in features
        else arrays[result].sum(-2).astype(dtype)
        for made, result in results.items()
    }


def _sum_over_keys(call: KernelCall) -> dict[Makes, Array]:
    layout = call.variant.layout
    sizes = layout.sizes
    result = Result(layout.query.shape, layout.query.dtype)
    params = {
        "query_gradient": result,
        "shape": sequence_params(sizes.rows, sizes.heads, sizes.key_features),
    }
    arrays = call.launch("query_gradient", call.row_order(), params)
    return {Makes.QUERIES: arrays[result]}
