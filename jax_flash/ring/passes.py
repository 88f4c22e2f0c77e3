"""The two passes around the ring, as a `jax.custom_vjp`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_flash.core import reverse_mode, statistics
from jax_flash.core.derivatives import has_tangent
from jax_flash.core.reverse_mode import Request, Results, Wanted
from jax_flash.problem import Cotangents, Inputs, Outputs, Saved
from jax_flash.ring.pairs import Description, Shard
from jax_flash.ring.route import Route
from jax_flash.ring.steps import BackwardStep, ForwardStep, KeySums
from jax_flash.xla.forward_pass import normalise


@dataclasses.dataclass(frozen=True, eq=False)
class Ring:
    request: Request
    description: Description
    route: Route


def _forward(ring: Ring, shard: Shard, for_backward: bool) -> Outputs:
    step = ForwardStep(ring.description, ring.request.placement, shard)
    rows, _ = ring.route.circulate(step, shard.visitor, step.start())
    return normalise(ring.request.problem, shard.inputs, rows, for_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend_around(ring: Ring, shard: Shard) -> Results:
    return reverse_mode.results_of(ring.request, shard.inputs, _forward(ring, shard, False))


def _forward_rule(ring: Ring, primals: Shard) -> tuple[Results, tuple[Shard, Saved, Shard]]:
    shard, flags = custom_vjp_primal_tree_values(primals), reverse_mode.pack_flags(primals)
    outputs = reverse_mode.name_outputs(_forward(ring, shard, True))
    saved = statistics.save(ring.request.problem, shard.inputs, outputs)
    return reverse_mode.results_of(ring.request, shard.inputs, outputs), (shard, saved, flags)


def _backward_rule(ring: Ring, kept: tuple[Shard, Saved, Any], given: Results) -> tuple[Shard]:
    shard, saved, flags = kept
    request, problem, inputs = ring.request, ring.request.problem, shard.inputs
    flags = reverse_mode.unpack_flags(flags)
    perturbed = Wanted.from_flags(flags.inputs).score
    out, residual = (None if isinstance(c, SymbolicZero) else c for c in given)
    if out is None:
        out = jnp.zeros_like(saved.rounded)
    else:
        out = reverse_mode.epilogue_backward(request, inputs, saved, out, frozenset())[0].out

    step = BackwardStep(
        ring.description,
        request.placement,
        shard,
        saved,
        Cotangents(out, residual),
        reverse_mode.differentiable_operands(problem.score, perturbed),
        tuple(
            position
            for position, array in enumerate(shard.captured)
            if flags.captured[position] and has_tangent(array)
        ),
    )
    resident, sums = ring.route.circulate(step, shard.visitor, *step.start())
    # The sums are complete, so rounding them first loses nothing and halves this last transfer.
    sums = ring.route.send_home(KeySums(*(x.astype(inputs.key.dtype) for x in sums)))

    operands: list[Any] = [None] * len(inputs.score_operands)
    if problem.sink is not None and problem.sink.detail in perturbed:
        operands[problem.sink.detail] = statistics.sink_gradient(
            problem, inputs, saved, resident.row_term, residual
        )
    captured: list[Any] = [None] * len(shard.captured)
    for position, total in resident.captured.items():
        captured[position] = total.astype(shard.captured[position].dtype)
    query = resident.query.astype(inputs.query.dtype)
    gradients = Inputs(query, sums.key, sums.value, tuple(operands))
    return (Shard(gradients, None, None, tuple(captured)),)


attend_around.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
