"""The forward pass on the GPU."""

from __future__ import annotations

import numpy as np
from jax import Array

from jax_flash.cuda.kernel_call import KernelCall, new_ticket, planner
from jax_flash.cuda.launch import Result
from jax_flash.cuda.layout import Layout, sequence_params
from jax_flash.cuda.variant import Variant
from jax_flash.problem import Inputs, Outputs, Problem


def forward(problem: Problem, inputs: Inputs, for_backward: bool) -> Outputs:
    layout = Layout.of(inputs)
    sizes, dtype = layout.sizes, layout.query.dtype
    variant = Variant(problem, layout)
    call = KernelCall(variant, planner(variant).forward())

    out_is_rounded = problem.epilogue is None and problem.out_dtype == dtype
    shape = (*layout.query.shape[:-1], sizes.value_features)
    out = Result(shape, problem.out_dtype)
    rounded = Result(shape, dtype) if for_backward and not out_is_rounded else None
    remainder = Result(shape, dtype) if for_backward else None
    row_max, row_sum = (
        Result((*layout.batch.shape, sizes.heads, sizes.rows), np.float32) for _ in range(2)
    )
    outputs = {
        "out": out,
        "rounded": rounded,
        "remainder": remainder,
        "row_max": row_max,
        "row_sum": row_sum,
        "shape": sequence_params(sizes.rows, sizes.heads, sizes.value_features),
    }
    arrays = call.launch(
        "forward",
        call.row_order(new_ticket()),
        {"outputs": outputs},
        {"kOutIsRounded": out_is_rounded},
    )

    def unpadded(result: Result) -> Array:
        return arrays[result][..., : inputs.value.shape[-1]]

    return Outputs(
        unpadded(out),
        arrays[row_max],
        arrays[row_sum],
        unpadded(rounded) if rounded else None,
        unpadded(remainder) if remainder else None,
    )
