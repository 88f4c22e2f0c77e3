"""Evaluates expressions, and their derivatives, on a block of the grid."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_flash.ir.evaluate import evaluate, evaluate_function
from jax_flash.ir.expr import Expr, Function


class Grid(NamedTuple):
    """The values of the leaves, as arrays that broadcast against each other."""

    operands: tuple[Array, ...]
    row: Array
    column: Array

    def evaluate(self, exprs: Sequence[Expr], argument: Array | None = None) -> list[Array]:
        return evaluate(exprs, functools.partial(self._leaf, argument))

    def apply(self, function: Function, argument: Array) -> Array:
        """The function's value, in the argument's shape and dtype."""
        return _like(argument, evaluate_function(function, functools.partial(self._leaf, argument)))

    def _leaf(self, argument: Array | None, expr: Expr, *index: Array) -> Array:
        if expr.op == "input":
            assert argument is not None
            return argument
        if expr.op in ("read", "lookup"):
            return _fetch(self.operands[expr.detail], *index)
        return self.row if expr.op == "row" else self.column

    def value(self, expr: Expr) -> Array:
        return self.evaluate([expr])[0]


def indices(size: int, axis: int, rank: int) -> Array:
    """Counts along `axis` of an array whose other axes have size 1."""
    axis %= rank
    return lax.broadcasted_iota(jnp.int32, [size if a == axis else 1 for a in range(rank)], axis)


def _fetch(operand: Array, index: Array | None = None) -> Array:
    if index is None:
        return operand
    index = lax.broadcast_to_rank(index, operand.ndim - 1)[..., None]
    return jnp.take_along_axis(operand, index, axis=-1, mode="promise_in_bounds")[..., 0]


def _fetch_like(argument: Array, index: Sequence[Array], operand: Array) -> Array:
    return _like(argument, _fetch(operand, *index))


def _like(argument: Array, value: Array) -> Array:
    return jnp.broadcast_to(jnp.asarray(value, argument.dtype), argument.shape)


def pull_back(
    function: Function,
    grid: Grid,
    argument: Array,
    cotangent: Array,
    wanted: Collection[int],
    live: Array | None = None,
) -> tuple[Array, dict[int, Array]]:
    """The gradients of the argument and of the wanted operands, all in the argument's dtype.

    Points that are not `live` give zero, even where a derivative is not finite.
    """

    def times_cotangent(derivative: Array) -> Array:
        product = cotangent * _like(argument, derivative)
        return product if live is None else jnp.where(live, product, 0)

    gradients = {i: jnp.zeros_like(grid.operands[i], argument.dtype) for i in wanted}
    for site, partial in function.partials:
        if site.detail in wanted:
            factor, *index = grid.evaluate([partial, *site.args], argument)
            fetch = functools.partial(_fetch_like, argument, index)
            _, transposed = jax.vjp(fetch, gradients[site.detail])
            gradients[site.detail] += transposed(times_cotangent(factor))[0]
    return times_cotangent(grid.evaluate([function.slope], argument)[0]), gradients
