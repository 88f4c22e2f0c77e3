"""Traces a scalar JAX function to a draft expression."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jax_flash.ir.build import clip, convert, op, select
from jax_flash.ir.captures import Call, Captures, Grid
from jax_flash.ir.evaluate import OPERATIONS
from jax_flash.ir.expr import Expr, literal, node
from jax_flash.ir.placement import vary, varying_axes
from jax_flash.ir.terms import MOST_UNROLLED, Index, Rearrangements, Term, along, compute, run

# Calls whose body means the same when inlined, and the parameter that holds it.
_INLINED = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr"}
_IDENTITIES = {"copy", "name", "pvary", "reshard", "sharding_constraint", "optimization_barrier"}
_RELABELLINGS = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
_REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul"}
_REDUCTIONS |= {f"reduce_{name}": name for name in ("max", "min", "and", "or", "xor")}


def trace(
    function: Callable[..., Any],
    args: Sequence[Expr],
    captures: Captures,
    grid: Grid,
    varying: frozenset[str] = frozenset(),
) -> list[Expr]:
    """Returns the function's results, all scalars. The arguments vary over these mesh axes."""
    scalars = [jax.ShapeDtypeStruct((), arg.dtype) for arg in args]
    # A fresh lambda, or JAX's cache would return what the function captured at an earlier call.
    jaxpr = jax.make_jaxpr(lambda *xs: function(*(vary(x, varying) for x in xs)))(*scalars)
    terms = [
        Term(aval, varies=True, elements={(): arg})
        for aval, arg in zip(jaxpr.in_avals, args, strict=True)
    ]
    tracing = _Tracing(captures, grid, keeps_rules=True)
    return [tracing.element(result, ()) for result in tracing.inline(jaxpr, terms, None)]


class _Tracing:
    def __init__(self, captures: Captures, grid: Grid, keeps_rules: bool) -> None:
        self.captures, self.grid, self.keeps_rules = captures, grid, keeps_rules

    def inline(self, closed: Any, args: Sequence[Term], origin: JaxprEqn | None) -> list[Term]:
        jaxpr, consts = (closed.jaxpr, closed.consts) if hasattr(closed, "consts") else (closed, ())
        terms = dict(zip(jaxpr.invars, args, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            terms[var] = Term(var.aval, varies=False, value=const)

        def term_of(atom: Any) -> Term:
            if not isinstance(atom, Literal):
                return terms[atom]
            term = Term(atom.aval, varies=False, value=atom.val)
            if not term.shape and not isinstance(atom.val, Array):
                term.elements[()] = literal(atom.val, term.aval.dtype)
            return term

        for equation in jaxpr.eqns:
            results = self._results(equation, tuple(map(term_of, equation.invars)), origin)
            terms.update(zip(equation.outvars, results, strict=True))
        return [term_of(atom) for atom in jaxpr.outvars]

    def _results(
        self, equation: JaxprEqn, args: tuple[Term, ...], origin: JaxprEqn | None
    ) -> list[Term]:
        name, origin = equation.primitive.name, origin or equation
        if name in _INLINED:
            return self.inline(equation.params[_INLINED[name]], args, origin)
        if name == "custom_jvp_call" and not self.keeps_rules:
            return self.inline(equation.params["call_jaxpr"], args, origin)
        varies = any(arg.varies for arg in args)
        results = [
            Term(var.aval, varies, equation, args, position, origin)
            for position, var in enumerate(equation.outvars)
        ]
        for result in results:
            # In the jaxpr's order, so that a long chain of operations does not recurse deeply.
            if varies and result.is_number and not result.shape:
                self.element(result, ())
        return results

    def element(self, term: Term, index: Index) -> Expr:
        if index not in term.elements:
            term.elements[index] = self._expressed(term, index) or self._opaque(term, index)
        return term.elements[index]

    def _expressed(self, term: Term, index: Index) -> Expr | None:
        if term.equation is None or not all(arg.is_number for arg in term.args):
            return None
        name, params = term.equation.primitive.name, term.equation.params
        if name in _IDENTITIES:
            return self.element(term.args[term.position], index)
        # Work on whole captured arrays is done once, by XLA, as the user wrote it.
        is_fixed = all(i.op == "literal" for i in index) and math.prod(term.shape) <= MOST_UNROLLED
        if not (term.varies or is_fixed or name in _RELABELLINGS):
            return None
        moves = Rearrangements(self.element, self.grid)
        if hasattr(Rearrangements, name):
            return getattr(moves, name)(term, index, params)
        if name == "iota":
            return convert(index[params["dimension"]], term.aval.dtype)
        if name == "custom_jvp_call":
            return self._custom(term)
        if name in _REDUCTIONS or name == "dot_general":
            return self._reduced(term, index) if term.varies else None
        if name not in OPERATIONS and name not in _EXPANSIONS:
            return None
        if any(arg.shape and len(arg.shape) != len(index) for arg in term.args):
            return None
        args = [moves.broadcast(arg, index) for arg in term.args]
        return _elementwise(name, params, term.aval.dtype, args)

    def _reduced(self, term: Term, index: Index) -> Expr | None:
        assert term.equation is not None
        name, params = term.equation.primitive.name, term.equation.params
        if name == "dot_general" and any(len(arg.shape) != 1 for arg in term.args):
            return None
        if name == "dot_general" and term.shape:
            return None
        indices = along(term.args[0].shape, params.get("axes", (0,)), index)
        if indices is None:
            return None
        factors = [
            [convert(self.element(arg, i), term.aval.dtype) for arg in term.args] for i in indices
        ]
        parts = [functools.reduce(functools.partial(op, "mul"), each) for each in factors]
        return functools.reduce(functools.partial(op, _REDUCTIONS.get(name, "add")), parts)

    def _custom(self, term: Term) -> Expr | None:
        """A `jax.custom_jvp` function of scalars: its body, and the slopes that its rule gives."""
        assert term.equation is not None
        first = term.equation.params["num_consts"]
        if term.shape or any(arg.shape for arg in term.args[first:]):
            return None
        body = self.inline(term.equation.params["call_jaxpr"], term.args, term.origin)
        value = self.element(body[term.position], ())
        floats = [
            position
            for position, arg in enumerate(term.args)
            if position >= first and jnp.issubdtype(arg.aval.dtype, jnp.floating)
        ]
        if not floats or not jnp.issubdtype(value.dtype, jnp.floating):
            return value

        def slopes(*args: Array) -> Any:
            typed = (
                vary(x, varying_axes(arg.aval)) for x, arg in zip(args, term.args, strict=True)
            )
            return jax.grad(lambda *xs: run(term, xs), floats, allow_int=True)(*typed)

        shapes = [jax.ShapeDtypeStruct(arg.shape, arg.aval.dtype) for arg in term.args]
        # A rule usually calls its own function, so following rules inside it would never end.
        plain = _Tracing(self.captures, self.grid, keeps_rules=False)
        results = plain.inline(jax.make_jaxpr(slopes)(*shapes), term.args, term.origin)
        pairs = zip((term.args[position] for position in floats), results, strict=True)
        parts = [plain.element(part, ()) for pair in pairs for part in pair]
        return node("custom", value.dtype, value, *parts)

    def _opaque(self, term: Term, index: Index) -> Expr:
        if not term.varies:
            term.value = compute(term, {})
            return self.captures.element(term.value, index, self.grid)

        scalars = _scalars_below(term)

        def function(*values: Array) -> Array:
            known = {
                scalar: vary(value, varying_axes(scalar.aval))
                for scalar, value in zip(scalars, values, strict=False)
            }
            return compute(term, known)[values[len(scalars) :]]

        args = [self.element(scalar, ()) for scalar in scalars]
        return node("call", term.aval.dtype, *args, *index, detail=Call(function, _describe(term)))


def _scalars_below(term: Term) -> list[Term]:
    """The nearest varying scalars from which a term can be computed."""
    seen: dict[Term, bool] = {}
    stack = list(term.args)
    while stack:
        below = stack.pop()
        if below.varies and below not in seen:
            seen[below] = below.is_number and not below.shape
            stack.extend(() if seen[below] else below.args)
    return [below for below, is_scalar in seen.items() if is_scalar]


def _describe(term: Term) -> str:
    assert term.equation is not None and term.origin is not None
    name = term.equation.primitive.name
    caller = term.origin.params.get("name", name)
    inside = f" (in `{caller}`)" if caller != name else ""
    return f"`{name}`{inside} at {source_info_util.summarize(term.origin.source_info)}"


def _integer_power(base: Expr, y: int) -> Expr:
    if y < 0:
        return op("div", 1, _integer_power(base, -y))
    if y == 0:
        return literal(1, base.dtype)
    half = _integer_power(base, y // 2)
    return op("mul", op("mul", half, half), base if y % 2 else 1)


_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "add_any": lambda _, a, b: op("add", a, b),
    "square": lambda _, x: op("mul", x, x),
    "one_minus_square": lambda _, x: op("sub", 1, op("mul", x, x)),
    "integer_pow": lambda params, x: _integer_power(x, params["y"]),
    "pow": lambda _, x, y: op("pow", x, convert(y, x.dtype)),
    "clamp": lambda _, lowest, x, highest: clip(x, lowest, highest),
    "select_n": lambda _, *args: select(*args),
    "round": lambda params, x: op("round", x, detail=int(params["rounding_method"])),
}


def _elementwise(name: str, params: Any, dtype: Any, args: list[Expr]) -> Expr | None:
    if name == "convert_element_type":
        return convert(args[0], dtype)
    if name == "bitcast_convert_type":
        return node(name, dtype, *args) if dtype.itemsize == args[0].dtype.itemsize else None
    result = _EXPANSIONS[name](params, *args) if name in _EXPANSIONS else op(name, *args)
    return result if result.dtype == dtype else None
