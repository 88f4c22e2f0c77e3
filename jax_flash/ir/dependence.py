"""What each node of a draft depends on, which decides where it is computed."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from jax_flash.ir.build import COMPARISONS, convert, op, replace, unwidened
from jax_flash.ir.expr import COLUMN, ROW, Expr, literal, literal_value, walk

PAIRWISE = frozenset({"row", "column"})
DISTANCE = convert(op("sub", COLUMN, ROW), np.float32)


def dependencies(*roots: Expr) -> dict[Expr, frozenset[str]]:
    """For each node, which of "input", "row" and "column" it varies with."""
    found: dict[Expr, frozenset[str]] = {}
    for expr in walk(*roots):
        leaves = expr.detail.axes if expr.op == "view" else [expr]
        own = {leaf.op for leaf in leaves if isinstance(leaf, Expr)} & {"input", *PAIRWISE}
        found[expr] = frozenset(own).union(*(found[arg] for arg in expr.args))
    return found


def coefficients(*roots: Expr) -> dict[Expr, tuple[int, int]]:
    """(r, c) for each node that is `r * row + c * column` plus something that neither changes."""
    found: dict[Expr, tuple[int, int]] = {ROW: (1, 0), COLUMN: (0, 1)}
    for expr, varies in dependencies(*roots).items():
        if not varies:
            found[expr] = (0, 0)
        elif expr.dtype.kind == "i" and expr.args and all(arg in found for arg in expr.args):
            weights = _weights(expr)
            if weights is not None:
                terms = list(zip(weights, (found[arg] for arg in expr.args), strict=True))
                found[expr] = (sum(w * r for w, (r, _) in terms), sum(w * c for w, (_, c) in terms))
    return found


def _weights(expr: Expr) -> tuple[int, ...] | None:
    if expr.op == "mul":
        first, second = (
            int(literal_value(x).item()) if x.op == "literal" else 0 for x in expr.args
        )
        return (second, first) if first or second else None
    if unwidened(expr) is not expr:
        return (1,)
    return {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(expr.op)


def functions_of_distance(*roots: Expr) -> set[Expr]:
    """The nodes that stay the same when the row and the column move together."""
    drift = {expr: r + c for expr, (r, c) in coefficients(*roots).items()}
    found: set[Expr] = set()
    for expr in walk(*roots):
        if expr.op in COMPARISONS and all(arg in drift for arg in expr.args):
            holds = drift[expr.args[0]] == drift[expr.args[1]] or found.issuperset(expr.args)
        else:
            holds = drift.get(expr) == 0 or (bool(expr.args) and found.issuperset(expr.args))
        if holds:
            found.add(expr)
    return found


def linear_bias(score: Expr, base: Expr) -> tuple[Expr, Expr] | None:
    """The slope and the distance, if `score` is `base + slope * distance` as in ALiBi."""
    if score.op not in ("add", "sub") or score.args[0] is not base or score.args[1].op != "mul":
        return None
    factors, varies = score.args[1].args, dependencies(score)
    for slope, distance in (factors, factors[::-1]):
        if distance.op == "convert_element_type" and not varies[slope]:
            if _direction(*distance.args) is not None:
                return op("neg", slope) if score.op == "sub" else slope, distance
    return None


def _direction(integer: Expr) -> int | None:
    """1 for `column - row` plus an offset, -1 for `row - column`. It looks through `abs`."""
    integer = integer.args[0] if integer.op == "abs" else integer
    return {(-1, 1): 1, (1, -1): -1}.get(coefficients(integer).get(integer, (0, 0)))


def with_float_distance(expr: Expr, offsets: Collection[Expr]) -> Expr:
    """Rewrites `float(kv_idx - q_idx)` and the like to use DISTANCE, which kernels get cheaply.

    It is exact for positions below 2^24. `offsets` are the leaves that shift the positions.
    """
    if expr.op != "convert_element_type" or expr.dtype != np.float32 or expr is DISTANCE:
        return expr
    (integer,) = expr.args
    direction, is_magnitude = _direction(integer), integer.op == "abs"
    if direction is None:
        return expr
    integer = integer.args[0] if is_magnitude else integer
    rest = replace(integer, dict.fromkeys((ROW, COLUMN), literal(0, np.int32)))
    for part in walk(rest, stop=offsets.__contains__):
        is_small = part.op == "literal" and abs(literal_value(part).item()) < 2**16
        if not (is_small or part in offsets or part.op in ("add", "sub", "neg")):
            return expr
    if rest is literal(0, rest.dtype) and (is_magnitude or direction > 0):
        signed = DISTANCE
    else:
        signed = op("add" if direction > 0 else "sub", convert(rest, np.float32), DISTANCE)
    return op("abs", signed) if is_magnitude else signed
