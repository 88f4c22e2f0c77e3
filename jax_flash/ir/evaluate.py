"""Evaluates expressions with JAX, on arrays that broadcast against each other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_flash.ir.expr import Expr, Function, literal_value, node, walk

Leaf = Callable[..., Array]

_SAME_NAME = """
    abs acos acosh add asin asinh atan atan2 atanh cbrt ceil clz cos cosh div eq erf erfc exp exp2
    expm1 floor ge gt is_finite le lgamma log log1p logistic lt max min mul ne neg population_count
    pow rem rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt
    stop_gradient sub tan tanh
"""
_PLAIN: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in _SAME_NAME.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
}
_CASTS = ("convert_element_type", "bitcast_convert_type")
_SUPPLIED = ("input", "row", "column", "read", "lookup")

# Every node that is not a leaf.
OPERATIONS = frozenset({*_PLAIN, *_CASTS, "round"})


def evaluate(exprs: Sequence[Expr], leaf: Leaf) -> list[Array]:
    """`leaf(expr)` supplies `input`, `row`, `column` and `read`, `leaf(expr, index)` a `lookup`.

    A result has only the axes that its leaves give it, so a literal is a scalar.
    """
    values: dict[Expr, Array] = {}
    for expr in walk(*exprs):
        args = [values[arg] for arg in expr.args]
        if expr.op == "literal":
            values[expr] = jnp.asarray(literal_value(expr), expr.dtype)
        elif expr.op not in OPERATIONS:
            values[expr] = jnp.asarray(leaf(expr, *args), expr.dtype)
        else:
            values[expr] = apply(expr, *args)
    return [values[expr] for expr in exprs]


def evaluate_function(function: Function, leaf: Leaf) -> Array:
    """Evaluates `function.value` such that JAX differentiates it by `slope` and `partials`.

    Differentiating the value's own operations would lose a user's `custom_jvp` rules.
    """
    inputs = (expr for expr in walk(function.value, function.slope) if expr.op == "input")
    derivatives = {next(inputs, node("input", function.value.dtype)): function.slope}
    derivatives.update(function.partials)
    roots = (function.value, *derivatives, *derivatives.values())
    leaves = [expr for expr in walk(*roots) if expr.op in _SUPPLIED]

    # The rules outlive this trace, so they must not close over `leaf` and its tracers.
    def at(arrays: Sequence[Array], *exprs: Expr) -> list[Array]:
        given = dict(zip(leaves, arrays, strict=True))
        return evaluate(exprs, lambda expr, *_: given[expr])

    @jax.custom_jvp
    def value(*arrays: Array) -> Array:
        return at(arrays, function.value)[0]

    @functools.partial(value.defjvp, symbolic_zeros=True)
    def value_jvp(arrays: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        out = value(*arrays)
        slopes = at(arrays, *derivatives.values())
        terms = (
            (slope * tangents[leaves.index(site)]).astype(out.dtype)
            for site, slope in zip(derivatives, slopes, strict=True)
            # A slope may be infinite, so a zero tangent must not meet it.
            if not isinstance(tangents[leaves.index(site)], SymbolicZero)
        )
        total = sum(terms, jnp.zeros_like(out))
        return out + jnp.zeros_like(total), total

    return value(*evaluate(leaves, leaf))


def apply(expr: Expr, *args: Array) -> Array:
    """Applies the operation at the root of `expr` to arrays."""
    if expr.op in _CASTS:
        return getattr(lax, expr.op)(*args, expr.dtype)
    if expr.op == "round":
        return lax.round(args[0], lax.RoundingMethod(expr.detail))
    return _PLAIN[expr.op](*jnp.broadcast_arrays(*args))
