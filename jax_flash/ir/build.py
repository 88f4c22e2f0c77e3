"""Builds expressions, working out their dtypes and folding what is trivial."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jax_flash.ir.expr import COLUMN, ROW, Expr, is_float, literal, literal_value, node, walk

# Leaves that only drafts hold; a backend gets them as operands. EXAMPLE spans all batch axes.
EXAMPLE = node("example", np.int32)
HEAD = node("head", np.int32)
INDICES = (EXAMPLE, HEAD, ROW, COLUMN)

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def op(name: str, *operands: Expr | float, detail: Any = None) -> Expr:
    """An operation on operands of one dtype, which Python numbers adopt."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    args = [arg if isinstance(arg, Expr) else literal(arg, dtype) for arg in operands]
    if name in (*COMPARISONS, "is_finite"):
        dtype = np.dtype(bool)
    if name in _FOLDS and all(arg.op == "literal" for arg in args):
        with np.errstate(all="ignore"):
            return literal(_FOLDS[name](*map(literal_value, args)), dtype)
    return _simplified(name, args) or node(name, dtype, *args, detail=detail)


def _simplified(name: str, args: list[Expr]) -> Expr | None:
    first, last = args[0], args[-1]
    # Indexing tests every index for being negative.
    if name == "lt" and is_literal(last, 0) and unwidened(first) in INDICES:
        return literal(False, bool)
    if name == "mul" or (name == "and" and first.dtype == bool):
        neutral = 1
    elif name in ("add", "sub", "or") and not is_float(first):
        neutral = 0
    else:
        return None
    if is_literal(last, neutral):
        return first
    return last if name != "sub" and is_literal(first, neutral) else None


def is_literal(expr: Expr, value: float) -> bool:
    return expr.op == "literal" and literal_value(expr).item() == value


def select(which: Expr, *cases: Expr) -> Expr:
    """As `lax.select_n`: a boolean picks the second case if true."""
    if which.op == "literal":
        return cases[min(max(int(literal_value(which).item()), 0), len(cases) - 1)]
    return node("select_n", cases[0].dtype, which, *cases)


def clip(expr: Expr, lowest: Expr | float, highest: Expr | float) -> Expr:
    return op("min", op("max", expr, lowest), highest)


def convert(expr: Expr, dtype: DTypeLike) -> Expr:
    dtype = np.dtype(dtype)
    expr = unwidened(expr) if expr.dtype != dtype else expr
    if expr.dtype == dtype:
        return expr
    # NumPy does not saturate a float that becomes an integer.
    if expr.op == "literal" and not (is_float(expr) and dtype.kind in "iu"):
        with np.errstate(all="ignore"):
            return literal(literal_value(expr).astype(dtype), dtype)
    return node("convert_element_type", dtype, expr)


def unwidened(expr: Expr) -> Expr:
    """Looks through a conversion of an integer to a dtype that holds all its values."""
    if expr.op == "convert_element_type":
        (source,) = expr.args
        if {source.dtype.kind, expr.dtype.kind} <= set("iu") and np.can_cast(
            source.dtype, expr.dtype
        ):
            return source
    return expr


def rebuild(expr: Expr, *args: Expr) -> Expr:
    """The root of `expr` over other arguments."""
    if args == expr.args:
        return expr
    if expr.op == "select_n":
        return select(*args)
    if expr.op == "convert_element_type":
        return convert(args[0], expr.dtype)
    if expr.op in _FOLDS:
        return op(expr.op, *args)
    return node(expr.op, expr.dtype, *args, detail=expr.detail)


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Passes every node through `rule`, from the leaves up."""
    rebuilt: dict[Expr, Expr] = {}
    for expr in walk(root):
        rebuilt[expr] = rule(rebuild(expr, *(rebuilt[arg] for arg in expr.args)))
    return rebuilt[root]


def replace(root: Expr, leaves: Mapping[Expr, Expr]) -> Expr:
    """Replaces leaves, and folds what that makes trivial."""
    rebuilt: dict[Expr, Expr] = {}
    for expr in walk(root):
        rebuilt[expr] = leaves.get(expr) or rebuild(expr, *(rebuilt[arg] for arg in expr.args))
    return rebuilt[root]
