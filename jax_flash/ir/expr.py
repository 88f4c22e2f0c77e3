"""Scalar expressions: the one form in which both backends receive every attention variant.

An expression is evaluated at each point of a grid of (example, head, row, column). Rows are
queries. Columns are keys, or output features in an epilogue. Its leaves are:

    input     the score, or the output in an epilogue
    row       the int32 index of the query along the query array
    column    the int32 index of the key or feature
    literal   a constant
    read      the element of an operand at this point of the grid
    lookup    the element of a table operand at a computed int32 index, which is in range

Every other node is named after the `jax.lax` primitive whose semantics it has. A `tanh` whose
detail is "coarse" may have a relative error of 2^-11.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """One node. Build it with `node`: equal expressions are then one object, cheap to compare."""

    op: str
    dtype: np.dtype
    args: tuple[Expr, ...]
    # A literal's bytes, the position of a read or lookup's operand, or an operation's parameter.
    detail: Any

    def __repr__(self) -> str:
        """Lists each node once, the same in every process."""
        names = {expr: f"%{number}" for number, expr in enumerate(walk(self))}
        return "; ".join(
            f"{name}:{expr.dtype}={expr.op}[{expr.detail!r}]"
            f"({','.join(map(names.__getitem__, expr.args))})"
            for expr, name in names.items()
        )


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()


def node(op: str, dtype: DTypeLike, *args: Expr, detail: Any = None) -> Expr:
    fields = (op, np.dtype(dtype), args, detail)
    with _interning:
        return _interned.setdefault(fields, Expr(*fields))


ROW = node("row", np.int32)
COLUMN = node("column", np.int32)


def literal(value: Any, dtype: DTypeLike) -> Expr:
    # Bytes tell 0.0 from -0.0 and make NaN equal to itself.
    return node("literal", dtype, detail=np.asarray(value, dtype).tobytes())


def literal_value(expr: Expr) -> np.generic:
    return np.frombuffer(expr.detail, expr.dtype)[0]


def is_float(expr: Expr) -> bool:
    return bool(jnp.issubdtype(expr.dtype, jnp.floating))


def read(operand: int, dtype: DTypeLike) -> Expr:
    return node("read", dtype, detail=operand)


def lookup(operand: int, dtype: DTypeLike, index: Expr) -> Expr:
    return node("lookup", dtype, index, detail=operand)


def walk(*roots: Expr, stop: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Yields each node once, after its arguments. A node where `stop` holds counts as a leaf."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            if stop is None or not stop(expr):
                stack.extend((arg, False) for arg in reversed(expr.args))


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    rebuilt: dict[Expr, Expr] = {}
    for expr in walk(root):
        args = (rebuilt[arg] for arg in expr.args)
        rebuilt[expr] = replacements.get(expr) or node(
            expr.op, expr.dtype, *args, detail=expr.detail
        )
    return rebuilt[root]


def operands_used(*roots: Expr) -> set[int]:
    return {expr.detail for expr in walk(*roots) if expr.op in ("read", "lookup")}


@dataclasses.dataclass(frozen=True)
class Function:
    """A function of the `input` leaf, with its derivatives."""

    value: Expr
    # d value / d input
    slope: Expr
    # (site, d value / d site) for each read or lookup of a float operand that carries a gradient.
    partials: tuple[tuple[Expr, Expr], ...] = ()
