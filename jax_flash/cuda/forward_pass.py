"""The forward pass on the GPU: one kernel, and a second if it split the keys."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jax_flash.cuda import schedule
from jax_flash.cuda.device import target
from jax_flash.cuda.kernel_call import KernelCall, call_params, int_params, launch_header
from jax_flash.cuda.launch import Result
from jax_flash.cuda.layout import Layout, ceil_div, sequence_params
from jax_flash.cuda.plan import planner
from jax_flash.cuda.tiling import Tiles
from jax_flash.cuda.variant import Variant
from jax_flash.problem import (
    Inputs,
    Outputs,
    Problem,
    keeps_remainder,
    keeps_rounded,
    remainder_type,
)

# A block of the merge takes this many features, and each of its warps eight splits at a time.
_MERGE_FEATURES = 128


def forward(problem: Problem, inputs: Inputs, for_backward: bool) -> Outputs:
    variant = Variant(problem, Layout.of(problem, inputs))
    call = KernelCall(variant, planner(variant).forward())
    results = _Results.of(variant, for_backward)
    is_ragged = problem.band.key_length is not None or problem.band.upper is not None
    splits = schedule.splits(target(), variant.layout.sizes, call.tiling, is_ragged)
    if call.is_hopper:
        arrays = call.launch("forward", call.row_order(), {"outputs": results.params(variant)})
    elif splits.number == 1:
        arrays = _launch_portable(call, splits, results)
    else:
        arrays = _split_and_merge(call, splits, results)

    out = arrays[results.out][..., : inputs.value.shape[-1]]
    pairs = remainder_type(out.shape).shape[-1]
    return Outputs(
        out,
        arrays[results.row_max],
        arrays[results.row_sum],
        arrays[results.rounded][..., : out.shape[-1]] if results.rounded else None,
        arrays[results.remainder][..., :pairs] if results.remainder else None,
    )


class _Results(NamedTuple):
    out: Result
    rounded: Result | None
    remainder: Result | None
    row_max: Result
    row_sum: Result

    @classmethod
    def of(cls, variant: Variant, for_backward: bool, leading: tuple[int, ...] = ()) -> _Results:
        sizes, dtype = variant.layout.sizes, variant.layout.query.dtype
        batch = (*leading, *variant.layout.batch.shape)
        shape = (*batch, sizes.rows, sizes.heads, sizes.value_features)
        remainder = remainder_type(shape)
        return cls(
            Result(shape, variant.problem.out_dtype),
            Result(shape, dtype)
            if for_backward and keeps_rounded(variant.problem, dtype)
            else None,
            Result(remainder.shape, remainder.dtype)
            if for_backward and keeps_remainder(dtype)
            else None,
            Result((*batch, sizes.heads, sizes.rows), np.float32),
            Result((*batch, sizes.heads, sizes.rows), np.float32),
        )

    def params(self, variant: Variant) -> dict[str, Any]:
        return {
            **self._asdict(),
            "shape": sequence_params(*self.out.shape[-3:]),
            "examples": np.int32(variant.layout.sizes.examples),
        }


def _launch_portable(
    call: KernelCall, splits: schedule.Splits, results: _Results
) -> dict[Result, Array]:
    params = {"outputs": results.params(call.variant), "splits": int_params(splits)}
    return call.launch("forward", call.row_order(splits.number), params)


def _split_and_merge(
    call: KernelCall, splits: schedule.Splits, results: _Results
) -> dict[Result, Array]:
    """The sink, the epilogue and the rounding wait for the merge."""
    variant, problem, sizes = call.variant, call.variant.problem, call.variant.layout.sizes
    first = variant.with_problem(
        dataclasses.replace(problem, out_dtype=np.dtype(np.float32), sink=None, epilogue=None)
    )
    partial = _Results.of(first, for_backward=False, leading=(splits.number,))
    arrays = _launch_portable(dataclasses.replace(call, variant=first), splits, partial)
    second = variant.with_problem(
        Problem(problem.out_dtype, problem.scale, sink=problem.sink, epilogue=problem.epilogue)
    )
    tokens = sizes.examples * sizes.rows * sizes.heads
    return launch_header(
        "common/merge_splits",
        second,
        Tiles(rows=1, columns=1),
        {
            "call": call_params(second),
            "split_out": arrays[partial.out],
            "split_max": arrays[partial.row_max],
            "split_sum": arrays[partial.row_sum],
            "splits": np.int32(splits.number),
            "outputs": results.params(second),
        },
        blocks=tokens * ceil_div(sizes.value_features, _MERGE_FEATURES),
        threads=32 if splits.number <= 8 else 256,
    )
