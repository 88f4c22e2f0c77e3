"""How a draft refers to arrays.

A draft is an expression that has not been split between XLA and the kernel yet. It names arrays
by position, so it can key a cache. Besides a backend's operations it holds these nodes:

    example, head   the indices that a kernel does not know
    view            the element of an array whose axes are axes of the grid (detail: `View`)
    gather          the element at a computed flat index, in range on the grid (detail: `View`)
    call            a JAX function of scalars that only XLA can run (detail: `Call`)
    custom          (value, argument, slope, argument, slope, ...): a value with its own derivatives
    outside         its argument, which XLA must compute
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from jax_flash.ir.build import EXAMPLE, HEAD, convert, op, unwidened
from jax_flash.ir.expr import COLUMN, ROW, Expr, literal, literal_value, node

AnyArray = Array | np.ndarray

# A table up to this size may be transposed, so that each example or head has its own part.
_SMALL_TABLE = 2**16


@dataclasses.dataclass(frozen=True)
class Grid:
    """The points at which a draft is evaluated."""

    batch: tuple[int, ...]
    # The index and the size of each of the three axes after the batch axes.
    axes: tuple[Expr, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of_scores(cls, batch: Sequence[int], heads: int, queries: int, keys: int) -> Grid:
        return cls(tuple(batch), (HEAD, ROW, COLUMN), (heads, queries, keys))

    @classmethod
    def of_output(cls, batch: Sequence[int], heads: int, queries: int, features: int) -> Grid:
        return cls(tuple(batch), (ROW, HEAD, COLUMN), (queries, heads, features))

    def extent(self, index: Expr) -> float:
        """How many values an index takes; infinity for any other expression."""
        if index is EXAMPLE:
            return math.prod(self.batch)
        return self.sizes[self.axes.index(index)] if index in self.axes else math.inf


@dataclasses.dataclass(frozen=True)
class View:
    source: int
    # For each of the array's last axes: an index of the grid, a fixed position, or None for an
    # axis that a gather flattens. Any axes before these are batch axes.
    axes: tuple[Expr | int | None, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    function: Callable[..., Array]
    # The operation and the user's line, for the error if a kernel would have to run it.
    description: str


class Captures:
    """The arrays that the drafts of one call refer to."""

    def __init__(self) -> None:
        self.arrays: list[AnyArray] = []
        self._seen: dict[int, tuple[AnyArray, int]] = {}

    def add(self, array: AnyArray) -> int:
        if id(array) not in self._seen:
            # Holding the original keeps its id from being reused.
            self._seen[id(array)] = (array, len(self.arrays))
            dtype = jax.dtypes.canonicalize_dtype(array.dtype)
            self.arrays.append(array if isinstance(array, Array) else np.asarray(array, dtype))
        return self._seen[id(array)][1]

    def view(self, array: AnyArray, *axes: Expr) -> Expr:
        """An array that broadcasts to the batch axes followed by `axes`."""
        sizes = reversed(array.shape)
        own = [0 if size == 1 else axis for axis, size in zip(axes[::-1], sizes, strict=False)]
        return self._node("view", array, own[::-1])

    def element(self, array: AnyArray, indices: Sequence[Expr], grid: Grid) -> Expr:
        """`array[indices]`, for int32 indices that are in range at every point of the grid."""
        axes: list[Expr | int | None] = []
        for index, size in zip(indices, array.shape, strict=True):
            if size == 1 or grid.extent(index) == 1:
                axes.append(0)
            elif index.op == "literal":
                axes.append(int(literal_value(index).item()))
            else:
                axes.append(index if grid.extent(index) <= size and index not in axes else None)
        if None not in axes:
            return self._node("view", array, axes)

        flat, length = literal(0, np.int32), 1
        for position, (axis, size) in enumerate(zip(axes, array.shape, strict=True)):
            stays = axis in (EXAMPLE, HEAD) and (length == 1 or array.size <= _SMALL_TABLE)
            if stays or isinstance(axis, int):
                continue
            length *= size
            if length >= 2**31:
                raise ValueError(
                    f"A mod gathers from an array of shape {array.shape}, but computed indices "
                    "can reach only 2^31 - 1 elements. Pass the array as `bias` or `mask`."
                )
            flat = op("add", op("mul", flat, size), indices[position])
            axes[position] = None
        return self._node("gather", array, axes, flat)

    def _node(
        self, kind: str, array: AnyArray, axes: Sequence[Expr | int | None], *args: Expr
    ) -> Expr:
        source = self.add(array)
        return node(kind, self.arrays[source].dtype, *args, detail=View(source, tuple(axes)))


def outside(expr: Expr) -> Expr:
    """Makes sure that a backend gets this value as one operand."""
    return expr if expr.op == "view" else node("outside", expr.dtype, expr)


def clamped_index(index: Expr, last: int, grid: Grid) -> tuple[Expr, Expr]:
    """Returns an integer clamped to [0, last] as int32, and whether it was in that range."""
    if grid.extent(unwidened(index)) <= last + 1:
        return unwidened(index), literal(True, bool)
    clamped = op("min", op("max", index, 0), min(last, np.iinfo(index.dtype).max))
    start = convert(clamped, np.int32) if last else literal(0, np.int32)
    return start, op("eq", clamped, index)
