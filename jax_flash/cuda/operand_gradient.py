"""The gradients of the score function's operands: biases, temperatures and tables."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_flash.cuda import schedule
from jax_flash.cuda.device import target
from jax_flash.cuda.kernel_call import BackwardInputs, KernelCall
from jax_flash.cuda.launch import Result
from jax_flash.cuda.layout import Batch, ceil_div, round_up
from jax_flash.cuda.plan import planner
from jax_flash.cuda.tiling import Makes, Tiling
from jax_flash.cuda.variant import Variant
from jax_flash.ir.expr import Expr, operands_used


def table_in_passing(
    variant: Variant, tiling: Tiling, wanted: tuple[int, ...]
) -> tuple[Expr, Expr] | None:
    """The site of a table whose gradient this kernel makes besides its own, if there is one."""
    if tiling.family != "sm90" or Makes.KEYS not in tiling.makes or not variant.problem.score:
        return None
    sites = (site for site in variant.problem.score.partials if site[0].detail in wanted)
    return next(filter(variant.sums_with_keys, sites), None)


def operand_gradient(variant: Variant, inputs: BackwardInputs, position: int, like: Array) -> Array:
    assert variant.problem.score is not None
    terms = [
        _gradient_at(dataclasses.replace(variant, site=site), site[0], inputs, like)
        for site in variant.problem.score.partials
        if site[0].detail == position
    ]
    return sum(terms[1:], terms[0]).astype(like.dtype) if terms else jnp.zeros_like(like)


class _Box(NamedTuple):
    batch: tuple[int, ...]
    heads: int
    row_tiles: int
    column_tiles: int

    @property
    def slabs(self) -> int:
        return math.prod(self.batch) * self.heads

    @property
    def tiles(self) -> int:
        return self.row_tiles * self.column_tiles

    def without(self, kept: _Box) -> _Box:
        batch = tuple(whole // part for whole, part in zip(self.batch, kept.batch, strict=True))
        return _Box(batch, *(whole // part for whole, part in zip(self[1:], kept[1:], strict=True)))

    def params(self, batch: Batch) -> dict[str, Any]:
        return {
            "batch": batch.shape_params(self.batch),
            "examples": np.int32(math.prod(self.batch)),
            "heads": np.int32(self.heads),
            "row_tiles": np.int32(self.row_tiles),
            "column_tiles": np.int32(self.column_tiles),
        }


def _gradient_at(variant: Variant, site: Expr, inputs: BackwardInputs, like: Array) -> Array:
    """The kernel sums what would otherwise take more than linear memory, and XLA sums the rest."""
    layout, operand = variant.layout, variant.layout.score_operands[site.detail]
    sizes = layout.sizes
    call = KernelCall(variant, planner(variant).operand_gradient(), inputs)
    whole = _Box(layout.batch.shape, sizes.heads, call.row_tiles, call.column_tiles)
    if operand.entries or operand.is_pairwise:
        kept = _Box(*layout.extent(operands_used(site)), call.row_tiles, call.column_tiles)
        kind, rows, columns = "kTable" if operand.entries else "kPairs", sizes.rows, sizes.columns
        columns = round_up(columns, 8)
    elif operand.columns > 1:
        kept = whole._replace(row_tiles=1)
        kind, rows, columns = "kColumns", call.tiling.rows // 16, sizes.columns
    else:
        kept = whole._replace(column_tiles=1)
        kind, rows, columns = "kRows", sizes.rows, 1
    summed = whole.without(kept)
    steps = summed.slabs * summed.tiles
    run_length = schedule.run_length(target(), call.tiling, kept.slabs * kept.tiles, steps)
    runs = ceil_div(steps, run_length)

    is_final = kind == "kPairs" and runs == 1 and like.dtype.itemsize == 2
    dtype = like.dtype if is_final else np.dtype(np.float32)
    if operand.entries:
        result = Result(like.shape, dtype, zeroed=True)
    else:
        result = Result((runs, *kept.batch, kept.heads, rows, columns), dtype)
    problem = dataclasses.replace(variant.problem, out_dtype=dtype)
    call = dataclasses.replace(call, variant=variant.with_problem(problem))
    gradient = call.launch(
        "operand_gradient",
        schedule.Order.in_sections(runs * kept.slabs, kept.tiles, 1),
        {
            "sums": {
                "kept": kept.params(layout.batch),
                "summed": summed.params(layout.batch),
                "run_length": np.int32(run_length),
                "columns": np.int32(columns),
                "gradient": result,
            }
        },
        {"kGradientShape": f"GradientShape::{kind}"},
    )[result]
    if operand.entries:
        return gradient
    gradient = gradient[..., : sizes.columns]
    axes = [axis for axis, size in enumerate((1, *like.shape)) if gradient.shape[axis] != size]
    return (gradient.sum(axes) if axes else gradient).reshape(like.shape)
