"""The derivatives of any operation, by differentiating its XLA form on each device.

They are operations too, so they batch, shard and differentiate again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_flash.core.backends import Executor
from jax_flash.core.operation import Argument, Operation, PyTree, Result


def has_tangent(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def _without_integers(results: PyTree) -> PyTree:
    return jax.tree.map(lambda result: result if has_tangent(result) else None, results)


@dataclasses.dataclass(frozen=True)
class _Derivative(Operation):
    inner: Operation
    # Positions among the leaves of the inner operation's arguments.
    perturbed: tuple[int, ...]

    def _describe_inner(self, arguments: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten(self.inner.describe(arguments))
        for position in self.perturbed:
            leaves[position] = Argument(leaves[position].layout)
        return jax.tree.unflatten(tree, leaves)

    def _select(self, arguments: PyTree) -> list[Any]:
        leaves = jax.tree.leaves(arguments)
        return [leaves[position] for position in self.perturbed]

    def _function(self, executor: Executor, arguments: PyTree) -> Callable[..., PyTree]:
        """The inner operation as a function of the perturbed arrays alone."""
        executor = dataclasses.replace(executor, differentiated=True)

        def function(*arrays: jax.Array) -> PyTree:
            leaves, tree = jax.tree.flatten(arguments)
            for position, array in zip(self.perturbed, arrays, strict=True):
                leaves[position] = array
            return _without_integers(self.inner.run(executor, jax.tree.unflatten(tree, leaves)))

        return function


class Jvp(_Derivative):
    """`(arguments, a list of tangents)` to the tangents of the results."""

    name = "jvp"

    def describe(self, arguments: PyTree) -> PyTree:
        inner = self._describe_inner(arguments[0])
        return inner, self._select(inner)

    def results(self, arguments: PyTree) -> PyTree:
        return _without_integers(self.inner.results(arguments[0]))

    def run(self, executor: Executor, arguments: PyTree) -> PyTree:
        primals, tangents = arguments
        return jax.jvp(self._function(executor, primals), self._select(primals), tangents)[1]


class Vjp(_Derivative):
    """`(arguments, the cotangents of the results)` to a list of gradients."""

    name = "vjp"

    def describe(self, arguments: PyTree) -> PyTree:
        results = _without_integers(self.inner.results(arguments[0]))
        cotangents = jax.tree.map(lambda result: Argument(result.layout), results)
        return self._describe_inner(arguments[0]), cotangents

    def results(self, arguments: PyTree) -> PyTree:
        roles, arrays = self._select(self.inner.describe(arguments[0])), self._select(arguments[0])
        return [Result(r.layout, a.shape, a.dtype) for r, a in zip(roles, arrays, strict=True)]

    def run(self, executor: Executor, arguments: PyTree) -> PyTree:
        primals, cotangents = arguments
        function = self._function(dataclasses.replace(executor, reversed=True), primals)
        return list(jax.vjp(function, *self._select(primals))[1](cotangents))
