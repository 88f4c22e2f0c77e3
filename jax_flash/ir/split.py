"""Splits drafts into operands, which XLA computes, and the expressions that a backend gets."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_flash.ir.build import COMPARISONS, EXAMPLE, HEAD, convert, op, rebuild
from jax_flash.ir.dependence import PAIRWISE, dependencies, functions_of_distance
from jax_flash.ir.differentiate import derivatives
from jax_flash.ir.expr import COLUMN, ROW, Expr, Function, is_float, literal, lookup, read, walk
from jax_flash.ir.outside import Outside

# About one instruction each, so cheaper in the kernel than an operand's load and XLA's launch.
_CHEAP = {
    *("input", "row", "column", "literal", "example", "head", "view", "custom", "stop_gradient"),
    *("add", "sub", "mul", "neg", "abs", "sign", "max", "min", "select_n", *COMPARISONS),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("convert_element_type", "bitcast_convert_type", "is_finite"),
}


class Splitter:
    """Collects the operands of all the drafts on one grid.

    `real` is the dtype in which the backend computes. Unless it is float64, no operand has 64 bits.
    """

    def __init__(self, outside: Outside, real: np.dtype) -> None:
        self.operands: list[Array] = []
        self._outside, self._real = outside, real
        self._lowered: dict[Expr, Expr] = {}
        self._tables: dict[object, list[int]] = {}
        # Each draft node that became an operand's element, and the read or lookup of it.
        self._sites: dict[Expr, Expr] = {}

    def operand(self, array: Array) -> Expr:
        self.operands.append(array)
        return read(len(self.operands) - 1, array.dtype)

    def expression(self, draft: Expr) -> Expr:
        return self._lower([draft], hoists=True)[0]

    def function(self, draft: Expr, leaf: Expr, hoists: bool) -> Function:
        """Unless it `hoists`, XLA gets only what the kernel cannot do."""
        (value,) = self._lower([draft], hoists)
        slopes = derivatives(draft, {leaf, *self._sites})
        slope = slopes.pop(leaf, literal(0, draft.dtype))
        slope, *terms = self._lower([slope, *slopes.values()], hoists=False)
        partials: dict[Expr, Expr] = {}
        for site, term in zip(map(self._sites.__getitem__, slopes), terms, strict=True):
            partials[site] = op("add", partials[site], term) if site in partials else term
        return Function(value, slope, tuple(partials.items()))

    def _lower(self, roots: Sequence[Expr], hoists: bool) -> list[Expr]:
        varies, lowered = dependencies(*roots), self._lowered
        cuts = self._cuts(varies, functions_of_distance(*roots), hoists)
        for expr in walk(*roots, stop=lambda expr: expr in lowered or expr in cuts):
            if expr in lowered:
                continue
            if expr in cuts:
                by_distance = varies[expr] == PAIRWISE and expr.op != "view"
                lowered[expr] = self._by_distance(expr) if by_distance else self._read(expr)
            elif expr.op == "gather":
                lowered[expr] = self._gather(expr)
            elif expr.op == "custom":
                lowered[expr] = lowered[expr.args[0]]
            elif expr.op == "call":
                raise NotImplementedError(
                    f"{expr.detail.description} cannot run inside the attention kernel. Any JAX "
                    "operation may depend on b, h and one of the other two indices, or on their "
                    "difference. What depends on both, or on the first argument of a score_mod or "
                    "an epilogue, is limited to elementwise operations and indexing."
                )
            else:
                lowered[expr] = rebuild(expr, *(lowered[arg] for arg in expr.args))
        return [lowered[root] for root in roots]

    def _cuts(
        self, varies: dict[Expr, frozenset[str]], of_distance: set[Expr], hoists: bool
    ) -> set[Expr]:
        """The nodes that may become operands: arrays, and all that varies like its costly parts."""
        cuts = {EXAMPLE, HEAD}
        costs: dict[Expr, frozenset[str]] = {}
        constants: set[Expr] = set()
        for expr, axes in varies.items():
            if expr in self._lowered or "input" in axes:
                continue
            if expr.op in ("view", "gather", "call", "outside") or expr in cuts:
                pass
            elif not axes and constants.issuperset(expr.args):
                constants.add(expr)
                continue
            parts = [costs[arg] for arg in expr.args if arg in costs]
            if _is_costly(expr, axes, hoists):
                parts.append(axes)
            if parts:
                costs[expr] = frozenset().union(*parts)
            fits = axes != PAIRWISE or expr in of_distance
            if expr.op == "view" or (fits and costs.get(expr) == axes):
                cuts.add(expr)
        return cuts

    def _read(self, expr: Expr) -> Expr:
        array = self._outside.array(expr)
        grid = self._outside.grid
        is_line = any(array.shape[grid.axes.index(axis) - 3] == 1 for axis in (ROW, COLUMN))
        return self._join(expr, self._add(_as_words(array) if is_line else array), read)

    def _gather(self, expr: Expr) -> Expr:
        if expr.detail not in self._tables:
            self._tables[expr.detail] = self._add(self._outside.table(expr.detail))
        positions = self._tables[expr.detail]
        last = literal(self.operands[positions[0]].shape[-1] - 1, np.uint32)
        return self._look_up(expr, positions, self._lowered[expr.args[0]], last)

    def _by_distance(self, expr: Expr) -> Expr:
        table = _as_words(self._outside.table_by_distance(expr))
        # The sizes are operands, so that a new length compiles no new kernel.
        shape = (1,) * (table.ndim - 1)
        middle = max(self._outside.grid.extent(ROW), 1) - 1
        middle_read = self.operand(jnp.asarray(np.full(shape, middle, np.int32)))
        last = self.operand(jnp.asarray(np.full(shape, table.shape[-1] - 1, np.uint32)))
        index = op("add", op("sub", COLUMN, ROW), middle_read)
        return self._look_up(expr, self._add(table), index, last)

    def _look_up(self, expr: Expr, positions: list[int], index: Expr, last: Expr) -> Expr:
        # Kernels evaluate past the ends of the grid too, where an index may be anything.
        safe = convert(op("min", convert(index, np.uint32), last), np.int32)
        return self._join(expr, positions, lambda position, dtype: lookup(position, dtype, safe))

    def _add(self, array: Array) -> list[int]:
        """Adds an array as one operand, or as two 32-bit parts."""
        parts = [array]
        if array.dtype.itemsize == 8 and self._real != np.float64:
            if array.dtype == np.float64:
                high = array.astype(np.float32)
                # A conversion there and back would do, but XLA removes it.
                low = lax.stop_gradient(array - lax.reduce_precision(array, 8, 23))
                parts = [high, jnp.where(jnp.isfinite(low), low, 0).astype(np.float32)]
            else:
                parts = [(array >> 32).astype(np.uint32), array.astype(np.uint32)]
        return [self.operand(part).detail for part in parts]

    def _join(self, expr: Expr, positions: list[int], access: Callable[..., Expr]) -> Expr:
        sites = [access(position, self.operands[position].dtype) for position in positions]
        self._sites[expr] = sites[0]
        high, *low = (convert(site, expr.dtype) for site in sites)
        if not low:
            return high
        return op("add", high if is_float(expr) else op("shift_left", high, 32), *low)


def _as_words(array: Array) -> Array:
    """Kernels copy vectors and diagonals to shared memory a word at a time."""
    wide = np.float32 if jnp.issubdtype(array.dtype, jnp.floating) else np.int32
    return array.astype(wide) if array.dtype.itemsize < 4 else array


def _is_costly(expr: Expr, axes: frozenset[str], hoists: bool) -> bool:
    if expr.op == "view":
        # XLA has to widen it anyway, and can do what follows in the same kernel.
        return axes != PAIRWISE and expr.dtype.itemsize != 4
    if expr.op in ("gather", "call", "outside"):
        return True
    if expr.op in ("div", "rem", "floor", "ceil", "round") and axes == PAIRWISE:
        return False
    return hoists and expr.op not in _CHEAP
