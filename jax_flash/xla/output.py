"""From the normalised output to the arrays that a forward pass returns, and back."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_flash.problem import Inputs, Outputs, Problem, Saved, keeps_remainder, keeps_rounded
from jax_flash.xla.grid import Grid, indices
from jax_flash.xla.remainder import remainder_of, restore
from jax_flash.xla.scores import working_dtype


def output_grid(inputs: Inputs) -> Grid:
    rank = inputs.query.ndim
    rows, features = inputs.query.shape[-3], inputs.value.shape[-1]
    return Grid(inputs.output_operands, indices(rows, -3, rank), indices(features, -1, rank))


def saturation_limit(dtype: np.dtype) -> float | None:
    return float(jnp.finfo(dtype).max) if dtype.itemsize == 1 else None


def apply_epilogue(problem: Problem, inputs: Inputs, exact: Array) -> Array:
    return exact if problem.epilogue is None else output_grid(inputs).apply(problem.epilogue, exact)


def finish(
    problem: Problem,
    inputs: Inputs,
    exact: Array,
    row_max: Array,
    row_sum: Array,
    for_backward: bool,
) -> Outputs:
    dtype = inputs.query.dtype
    out = apply_epilogue(problem, inputs, exact)
    if (limit := saturation_limit(problem.out_dtype)) is not None:
        out = jnp.clip(out, -limit, limit)
    out = out.astype(problem.out_dtype)
    rounded = remainder = None
    if for_backward and keeps_rounded(problem, dtype):
        rounded = exact.astype(dtype)
    if for_backward and keeps_remainder(dtype):
        remainder = remainder_of(exact, dtype)
        # XLA must not drop the casts that the remainder makes up for.
        out, rounded = lax.optimization_barrier((out, rounded))
    return Outputs(out, row_max, row_sum, rounded, remainder)


def unrounded(saved: Saved) -> Array:
    if saved.remainder is None:
        return saved.rounded.astype(working_dtype(saved.rounded.dtype))
    return restore(saved.rounded, saved.remainder)
