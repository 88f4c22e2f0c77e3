"""The backward pass on the GPU: the row terms, then the kernels that the plan lists."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jax_flash.cuda import plan
from jax_flash.cuda.device import target
from jax_flash.cuda.kernel_call import BackwardInputs, KernelCall, call_params, item_order, new_ticket, planner
from jax_flash.cuda.launch import Result, launch
from jax_flash.cuda.layout import Layout, ceil_div, pad_last_axis, round_up, sequence_params
from jax_flash.cuda.operand_gradient import operand_gradient
from jax_flash.cuda.plan import Makes
from jax_flash.cuda.variant import Variant
from jax_flash.problem import Cotangents, Gradients, Inputs, Problem, Saved

_ROW_TERM_THREADS = 256


def backward(
    problem: Problem, inputs: Inputs, saved: Saved, cotangents: Cotangents, wanted: tuple[int, ...]
) -> Gradients:
    layout = Layout.of(inputs._replace(output_operands=()))
    problem = dataclasses.replace(problem, out_dtype=layout.query.dtype, sink=None, epilogue=None)
    variant = Variant(problem, layout, is_backward=True)
    tilings = planner(variant).backward()
    prepared = _prepare(variant, tilings, saved, cotangents)

    made: dict[Makes, Array] = {}
    for tiling in tilings:
        call = KernelCall(variant, tiling, prepared.inputs)
        made |= _sum_over_queries(call, prepared) if tiling.holds_keys else _sum_over_keys(call)
    return Gradients(
        made[Makes.QUERIES][..., : inputs.query.shape[-1]],
        made[Makes.KEYS][..., : inputs.key.shape[-1]],
        made[Makes.VALUES][..., : inputs.value.shape[-1]],
        prepared.row_term,
        tuple(
            operand_gradient(variant, prepared.inputs, position, inputs.score_operands[position])
            for position in wanted
        ),
    )


class _Prepared(NamedTuple):
    inputs: BackwardInputs
    row_term: Array
    # For the fused kernel: the gradient, zero in rows that see nothing, and its ticket and turns.
    query_gradient: Array
    counters: Array


def _prepare(
    variant: Variant, tilings: list[plan.Tiling], saved: Saved, cotangents: Cotangents
) -> _Prepared:
    layout, first = variant.layout, tilings[0]
    sizes, heads = layout.sizes, layout.sizes.examples * layout.sizes.heads
    padded_rows = max(round_up(sizes.rows, rows) for rows in [128, *(x.rows for x in tilings)])
    assert saved.remainder is not None
    out_cotangent = pad_last_axis(cotangents.out)
    terms = Result((heads, padded_rows, 3), np.float32)
    row_term = Result(saved.row_max.shape, np.float32)
    query_gradient = Result(layout.query.shape, layout.query.dtype)
    counters = Result((1 + heads * ceil_div(sizes.rows, first.rows),), np.uint32)

    problem = variant.problem
    bare = Variant(Problem(problem.out_dtype, problem.scale, dropout=problem.dropout), layout)
    tiling = plan.Tiling(Makes.OUTPUT, 0, first.value_dim, 64 if first.value_dim > 64 else 128, 128)
    name = "jax_flash_row_terms"
    arrays = launch(
        bare.source("common/row_terms.cuh", name, tiling, _ROW_TERM_THREADS, {}),
        name,
        {
            "call": call_params(bare),
            "rounded": pad_last_axis(saved.rounded),
            "remainder": pad_last_axis(saved.remainder),
            "out_cotangent": out_cotangent,
            "row_max": saved.row_max,
            "denominator": saved.denominator,
            "residual_cotangent": cotangents.residual,
            "terms": terms,
            "row_term": row_term,
            "query_gradient": query_gradient,
            "counters": counters,
            "counter_count": np.int64(counters.shape[0]),
            "padded_rows": np.int32(padded_rows),
            "key_pieces": np.int32(sizes.key_features // 8),
            "value_pieces": np.int32(sizes.value_features // 8),
        },
        blocks=heads * ceil_div(padded_rows, tiling.rows),
        threads=_ROW_TERM_THREADS,
        shared_bytes=0,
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
    parts = plan.parts(target(), sizes, tiling)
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

    ticket, sums = new_ticket(), None
    if Makes.QUERIES in tiling.makes:
        ticket = Result(prepared.counters.shape, np.uint32, initial=prepared.counters)
        results[Makes.QUERIES] = Result(layout.query.shape, dtype, initial=prepared.query_gradient)
        tiles = sizes.examples * sizes.heads * call.row_tiles if call.column_tiles > 1 else 1
        sums = Result((tiles, tiling.share_bytes // 4), np.float32)

    units = sizes.examples * sizes.key_heads * count
    causal = call.variant.problem.band.upper is not None
    section = plan.backward_section(target(), sizes, tiling, units, causal)
    arrays = call.launch(
        "backward",
        item_order(ticket, units, call.column_tiles, section),
        {
            "parts": {name: np.int32(value) for name, value in parts._asdict().items()},
            "key_gradient": key_gradient(Makes.KEYS),
            "value_gradient": key_gradient(Makes.VALUES),
            "query_gradient": {
                "rounded": results.get(Makes.QUERIES),
                "sums": sums,
                "counters": ticket,
                "shape": sequence_params(sizes.rows, sizes.heads, sizes.key_features),
            },
        },
    )
    return {
        made: arrays[result] if result.dtype == dtype else arrays[result].sum(-2).astype(dtype)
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
    arrays = call.launch("query_gradient", call.row_order(new_ticket()), params)
    return {Makes.QUERIES: arrays[result]}
