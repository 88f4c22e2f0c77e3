"""What the core calls: the two passes, and whether the kernels can take a call."""

from __future__ import annotations

import math

import jax.numpy as jnp

from jax_flash.cuda.backward_pass import backward
from jax_flash.cuda.device import target
from jax_flash.cuda.forward_pass import forward
from jax_flash.cuda.plan import MAX_HEAD_DIM
from jax_flash.cuda.translate import why_untranslatable
from jax_flash.cuda.variant import FLOAT_FORMATS, FORMATS, mask_hooks
from jax_flash.problem import Inputs, Problem

__all__ = ["backward", "forward", "why_unsupported"]

# Sums of two positions, and counts of tiles, stay within 32 bits.
_MAX_LENGTH = 2**29
_MAX_TILES = 2**30
# Their descriptions must fit in a kernel's 4 KB of parameters.
_MAX_OPERANDS = 32


def why_unsupported(problem: Problem, inputs: Inputs) -> str | None:
    query, value = inputs.query, inputs.value
    operands = (*inputs.score_operands, *inputs.output_operands)
    length = max(query.shape[-3], value.shape[-3])
    heads = math.prod(query.shape[:-3]) * query.shape[-2]
    if (arch := target().arch) != "sm_90a":
        return f"the kernels need a Hopper GPU (sm_90a), and this one is {arch}"
    if query.dtype not in (jnp.float16, jnp.bfloat16):
        return f"the kernels take float16 and bfloat16, and the inputs are {query.dtype}"
    if (dim := max(query.shape[-1], value.shape[-1])) > MAX_HEAD_DIM:
        return f"the kernels take head dims up to {MAX_HEAD_DIM}, and this call has {dim}"
    if problem.out_dtype.name not in FLOAT_FORMATS:
        return f"the kernels cannot write {problem.out_dtype.name}"
    if length > _MAX_LENGTH or heads * (length // 16 + 1) > _MAX_TILES:
        return f"the kernels take {_MAX_LENGTH} tokens and {16 * _MAX_TILES} tokens times heads"
    if len(operands) > _MAX_OPERANDS:
        return f"the kernels take {_MAX_OPERANDS} arrays in mods, and this call has {len(operands)}"
    for operand in operands:
        if operand.dtype.name not in FORMATS:
            return f"the kernels cannot read an array of {operand.dtype.name}"
    exprs = list(mask_hooks(problem).values())
    for function in filter(None, [problem.score, problem.epilogue]):
        exprs += [function.value, function.slope, *(partial for _, partial in function.partials)]
    return why_untranslatable(*exprs)
