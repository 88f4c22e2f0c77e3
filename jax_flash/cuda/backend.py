"""What the core calls: the two passes, and whether the kernels can take a call."""

from __future__ import annotations

import jax

from jax_flash.cuda import sm80_plan
from jax_flash.cuda.backward_pass import backward
from jax_flash.cuda.device import target
from jax_flash.cuda.forward_pass import forward
from jax_flash.cuda.layout import Sizes, ceil_div
from jax_flash.cuda.source import FLOAT_FORMATS, FORMATS
from jax_flash.cuda.translate import why_untranslatable
from jax_flash.ir.expr import walk
from jax_flash.problem import Inputs, Problem

__all__ = ["backward", "forward", "why_unsupported"]

# Sums of two positions, and counts of tiles, stay within 32 bits.
_MAX_LENGTH = 2**29
_MAX_TILES = 2**30
# So do the bytes of one token's heads.
_MAX_HEADS = 2**20
# Their descriptions must fit in a kernel's 4 KB of parameters.
_MAX_OPERANDS = 32


def why_unsupported(
    problem: Problem, inputs: Inputs, wanted: tuple[int, ...] | None = None
) -> str | None:
    """For the forward pass, or for a backward pass with these operands' gradients `wanted`."""
    return (
        _why_not_this_gpu()
        or _why_not_these_types(problem, inputs)
        or _why_not_these_sizes(problem, inputs, is_backward=wanted is not None)
        or _why_not_these_gradients(problem, wanted or ())
    )


def _why_not_these_gradients(problem: Problem, wanted: tuple[int, ...]) -> str | None:
    for site, _ in problem.score.partials if problem.score else ():
        # A table's terms are summed in registers, long before the scores could place them.
        if site.detail in wanted and any(expr.op == "input" for expr in walk(site)):
            return "the kernels have no gradient for an array that a mod indexes by the score"
    return None


def _why_not_this_gpu() -> str | None:
    if target().capability < 80:
        return f"the kernels need an Ampere GPU (sm_80) or later, and this one is {target().arch}"
    return None


def _why_not_these_types(problem: Problem, inputs: Inputs) -> str | None:
    if inputs.query.dtype.name not in ("float16", "bfloat16", "float32"):
        return f"the kernels take float16, bfloat16 and float32, not {inputs.query.dtype}"
    if problem.out_dtype.name not in FLOAT_FORMATS:
        return f"the kernels cannot write {problem.out_dtype.name}"
    for array in jax.tree.leaves(inputs):
        if array.dtype.name not in FORMATS:
            return f"the kernels cannot read an array of {array.dtype.name}"
    exprs = [problem.mask] if problem.mask else []
    for function in filter(None, [problem.score, problem.epilogue]):
        exprs += [function.value, function.slope, *(partial for _, partial in function.partials)]
    return why_untranslatable(*exprs)


def _why_not_these_sizes(problem: Problem, inputs: Inputs, is_backward: bool) -> str | None:
    sizes = Sizes.of(problem, inputs)
    if sizes.key_features > sm80_plan.MAX_KEY_DIM or sizes.value_features > sm80_plan.MAX_VALUE_DIM:
        return (
            f"the kernels take head dims up to {sm80_plan.MAX_KEY_DIM} for keys and "
            f"{sm80_plan.MAX_VALUE_DIM} for values, not {inputs.key.shape[-1]} and "
            f"{inputs.value.shape[-1]}"
        )
    length = max(sizes.rows, sizes.columns)
    if length > _MAX_LENGTH:
        return f"the kernels take 2^29 tokens in a sequence, not {length}"
    if sizes.heads > _MAX_HEADS:
        return f"the kernels take 2^20 heads, not {sizes.heads}"
    if sizes.examples * sizes.heads * ceil_div(length, 16) > _MAX_TILES:
        return (
            "the kernels take 2^34 for examples x heads x tokens, with tokens rounded up to 16, "
            f"not {sizes.examples} x {sizes.heads} x {length}"
        )
    if (operands := len(inputs.score_operands) + len(inputs.output_operands)) > _MAX_OPERANDS:
        return f"the kernels take {_MAX_OPERANDS} arrays in options and mods, not {operands}"
    # Whatever Hopper's own kernels take, these can too.
    planner = sm80_plan.PortablePlanner(target(), sizes, inputs.query.dtype.itemsize, False)
    try:
        (planner.backward if is_backward else planner.forward)()
    except sm80_plan.DoesNotFit as error:
        return str(error)
    return None
