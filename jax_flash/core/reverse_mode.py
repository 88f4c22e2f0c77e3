"""Attention as a `jax.custom_vjp` over the forward and backward primitives."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_flash.core import statistics
from jax_flash.core.operation import Placement
from jax_flash.core.passes import Backward, EpilogueBackward, Forward
from jax_flash.core.primitive import bind
from jax_flash.ir.expr import Function
from jax_flash.problem import Cotangents, Inputs, Outputs, Problem, Saved
from jax_flash.xla.output import saturation_limit

OUTPUT_NAME = "jax_flash_output"
RESIDUAL_NAME = "jax_flash_residual"

# For `jax.checkpoint`: keeps what the backward pass needs, so that it runs no forward pass.
checkpoint_policy = jax.checkpoint_policies.save_only_these_names(OUTPUT_NAME, RESIDUAL_NAME)

# The output and, if asked for, the log-sum-exp as (*B, N, T).
Results = tuple[Array, Array | None]


class Request(NamedTuple):
    problem: Problem
    placement: Placement
    return_residual: bool


class Wanted(NamedTuple):
    """The positions of the perturbed score operands and output operands."""

    score: frozenset[int]
    output: frozenset[int]

    @classmethod
    def from_flags(cls, perturbed: Inputs) -> Wanted:
        def positions(flags: Iterable[Any]) -> frozenset[int]:
            return frozenset(position for position, flag in enumerate(flags) if flag)

        return cls(positions(perturbed.score_operands), positions(perturbed.output_operands))


def pack_flags(primals: Any) -> Any:
    """Which of a forward rule's arguments are perturbed, as a residual.

    JAX keeps one residual structure for all uses of a traced call, whatever each perturbs, so the
    flags cannot be static. They travel in the shapes of empty arrays.
    """
    return jax.tree.map(lambda primal: np.zeros((0, int(primal.perturbed)), bool), primals)


def unpack_flags(flags: Any) -> Any:
    return jax.tree.map(lambda flag: bool(flag.shape[-1]), flags)


def name_outputs(outputs: Outputs) -> Outputs:
    names = (OUTPUT_NAME, RESIDUAL_NAME, RESIDUAL_NAME, OUTPUT_NAME, OUTPUT_NAME)
    return Outputs(*map(checkpoint_name, outputs, names))


def results_of(request: Request, inputs: Inputs, outputs: Outputs) -> Results:
    if not request.return_residual:
        return outputs.out, None
    residual = statistics.log_sum_exp(request.problem, inputs, outputs.row_max, outputs.row_sum)
    return outputs.out, residual


def run_forward(request: Request, inputs: Inputs) -> Results:
    outputs = bind(Forward(request.problem, for_backward=False), request.placement, inputs)
    return results_of(request, inputs, outputs)


def run_forward_and_save(request: Request, inputs: Inputs) -> tuple[Results, Saved]:
    outputs = bind(Forward(request.problem, for_backward=True), request.placement, inputs)
    outputs = name_outputs(outputs)
    return results_of(request, inputs, outputs), statistics.save(request.problem, inputs, outputs)


def differentiable_operands(
    function: Function | None, perturbed: frozenset[int]
) -> tuple[int, ...]:
    sites = () if function is None else function.partials
    return tuple(sorted(perturbed & {site.detail for site, _ in sites}))


def epilogue_backward(
    request: Request, inputs: Inputs, saved: Saved, cotangent: Array, perturbed: frozenset[int]
) -> tuple[Cotangents, dict[int, Array]]:
    """The cotangents but for the residual's, and the gradients of output operands by position."""
    problem = request.problem
    if problem.epilogue is None and saturation_limit(problem.out_dtype) is None:
        return Cotangents(cotangent.astype(inputs.query.dtype), None), {}
    wanted = differentiable_operands(problem.epilogue, perturbed)
    operation = EpilogueBackward(problem, wanted)
    cotangents, gradients = bind(operation, request.placement, (inputs, saved, cotangent))
    return cotangents, dict(zip(wanted, gradients, strict=True))


def run_backward(
    request: Request,
    inputs: Inputs,
    saved: Saved,
    wanted: Wanted,
    out_cotangent: Array | None,
    residual_cotangent: Array | None,
) -> Inputs:
    """The gradients of the inputs. None stands for zero, in the cotangents too."""
    problem = request.problem
    of_output: dict[int, Array] = {}
    if out_cotangent is None:
        cotangents = Cotangents(jnp.zeros_like(saved.rounded), None)
    else:
        cotangents, of_output = epilogue_backward(
            request, inputs, saved, out_cotangent, wanted.output
        )

    positions = differentiable_operands(problem.score, wanted.score)
    arguments = inputs, saved, cotangents._replace(residual=residual_cotangent)
    gradients = bind(Backward(problem, positions), request.placement, arguments)
    of_score = dict(zip(positions, gradients.score_operands, strict=True))
    if problem.sink is not None and (sink := problem.sink.detail) in wanted.score:
        part = statistics.sink_gradient(
            problem, inputs, saved, gradients.row_term, residual_cotangent
        )
        of_score[sink] = of_score[sink] + part if sink in of_score else part

    def by_position(found: dict[int, Array], operands: tuple[Array, ...]) -> tuple[Any, ...]:
        return tuple(map(found.get, range(len(operands))))

    return Inputs(
        gradients.query,
        statistics.sum_like(inputs.key, gradients.key),
        statistics.sum_like(inputs.value, gradients.value),
        by_position(of_score, inputs.score_operands),
        by_position(of_output, inputs.output_operands),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend_in_reverse_mode(request: Request, inputs: Inputs) -> Results:
    return run_forward(request, inputs)


def _forward_rule(request: Request, primals: Inputs) -> tuple[Results, tuple[Inputs, Saved, Any]]:
    inputs, flags = custom_vjp_primal_tree_values(primals), pack_flags(primals)
    results, saved = run_forward_and_save(request, inputs)
    return results, (inputs, saved, flags)


def _backward_rule(
    request: Request, kept: tuple[Inputs, Saved, Any], cotangents: Results
) -> tuple[Inputs]:
    inputs, saved, flags = kept
    wanted = Wanted.from_flags(unpack_flags(flags))
    out, residual = (None if isinstance(c, SymbolicZero) else c for c in cotangents)
    return (run_backward(request, inputs, saved, wanted, out, residual),)


attend_in_reverse_mode.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
