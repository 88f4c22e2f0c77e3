"""Attention that `jax.jvp` accepts. Its transpose is still the backend's backward pass."""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_flash.core import reverse_mode
from jax_flash.core.backends import Executor
from jax_flash.core.derivatives import Jvp
from jax_flash.core.operation import Operation, Placement, PyTree, describe_inputs
from jax_flash.core.passes import Forward, describe_saved
from jax_flash.core.primitive import bind
from jax_flash.core.reverse_mode import Request, Results, Wanted
from jax_flash.problem import Inputs, Problem, Saved


@dataclasses.dataclass(frozen=True)
class _Attention(Operation):
    """`(Inputs, Saved)` to `Results`. Only `pull_back` reads what was saved."""

    name = "attention"
    problem: Problem
    return_residual: bool

    def describe(self, arguments: tuple[Inputs, Saved]) -> PyTree:
        return describe_inputs(arguments[0]), describe_saved(arguments[1])

    def results(self, arguments: tuple[Inputs, Saved]) -> PyTree:
        outputs = Forward(self.problem, for_backward=False).results(arguments[0])
        return outputs.out, outputs.row_max if self.return_residual else None

    def run(self, executor: Executor, arguments: tuple[Inputs, Saved]) -> Results:
        outputs = executor.forward(self.problem, arguments[0], for_backward=False)
        request = Request(self.problem, Placement(), self.return_residual)
        return reverse_mode.results_of(request, arguments[0], outputs)

    def pull_back(
        self,
        placement: Placement,
        arguments: tuple[Inputs, Saved],
        perturbed: tuple[int, ...],
        cotangents: Results,
    ) -> list[Array]:
        inputs, saved = arguments
        arrays, tree = jax.tree.flatten(inputs)
        flags = jax.tree.unflatten(tree, [i in perturbed for i in range(len(arrays))])
        wanted = Wanted.from_flags(flags)
        request = Request(self.problem, placement, self.return_residual)
        gradients = reverse_mode.run_backward(request, inputs, saved, wanted, *cotangents)
        flat = jax.tree.leaves(gradients, is_leaf=lambda gradient: gradient is None)
        return [jnp.zeros_like(arrays[i]) if flat[i] is None else flat[i] for i in perturbed]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attend_in_forward_mode(request: Request, inputs: Inputs) -> Results:
    return reverse_mode.run_forward(request, inputs)


def _jvp_rule(
    request: Request, primals: tuple[Inputs], tangents: tuple[Inputs]
) -> tuple[Results, Results]:
    (inputs,) = primals
    results, saved = reverse_mode.run_forward_and_save(request, inputs)
    nonzero = {
        position: tangent
        for position, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    }
    operation = Jvp(_Attention(request.problem, request.return_residual), tuple(nonzero))
    return results, bind(operation, request.placement, ((inputs, saved), [*nonzero.values()]))


attend_in_forward_mode.defjvp(_jvp_rule, symbolic_zeros=True)
