"""The values of a traced function, and where each element of an array among them comes from."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_flash.ir.build import op, select
from jax_flash.ir.captures import Grid, clamped_index
from jax_flash.ir.expr import Expr, literal, literal_value

Index = tuple[Expr, ...]

# Reductions and concatenations up to this size are written out element by element.
MOST_UNROLLED = 32


@dataclasses.dataclass(eq=False)
class Term:
    """A variable of a jaxpr in which nested calls are inlined."""

    aval: Any
    # Whether it depends on the function's arguments.
    varies: bool
    # It is result `position` of `equation` on `args`, unless it is an argument or a constant.
    equation: JaxprEqn | None = None
    args: tuple[Term, ...] = ()
    position: int = 0
    # The equation in the user's own function that led here.
    origin: JaxprEqn | None = None
    # Known for constants, and filled in when needed for other terms that do not vary.
    value: Any = None
    elements: dict[Index, Expr] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def is_number(self) -> bool:
        """False for random keys, which no expression can hold."""
        return not jax.dtypes.issubdtype(self.aval.dtype, jax.dtypes.extended)


def compute(term: Term, known: dict[Term, Any]) -> Any:
    """Runs the term's equations with JAX, down to constants and `known` terms."""
    if term.value is not None:
        return term.value
    if term not in known:
        known[term] = run(term, [compute(arg, known) for arg in term.args])
    return known[term]


def run(term: Term, args: Sequence[Any]) -> Any:
    assert term.equation is not None
    primitive = term.equation.primitive
    with term.equation.ctx.manager:
        result = primitive.bind(*args, **primitive.get_bind_params(term.equation.params))
    return result[term.position] if primitive.multiple_results else result


def fixed(*positions: int) -> Index:
    return tuple(literal(position, np.int32) for position in positions)


@dataclasses.dataclass
class Rearrangements:
    """Each method is named after a primitive that only moves elements, and finds one of them.

    It returns None for a form that it cannot express.
    """

    element: Callable[[Term, Index], Expr]
    grid: Grid

    def broadcast_in_dim(self, term: Term, index: Index, params: Any) -> Expr:
        return self.broadcast(term.args[0], [index[i] for i in params["broadcast_dimensions"]])

    def broadcast(self, term: Term, index: Sequence[Expr]) -> Expr:
        pairs = zip(index, term.shape, strict=False)
        return self.element(term, tuple(fixed(0)[0] if n == 1 else i for i, n in pairs))

    def reshape(self, term: Term, index: Index, params: Any) -> Expr | None:
        (source,) = term.args
        if params.get("dimensions") is not None and "new_sizes" in params:
            return None
        if [n for n in source.shape if n != 1] == [n for n in term.shape if n != 1]:
            kept = (i for i, n in zip(index, term.shape, strict=True) if n != 1)
            zero = fixed(0)[0]
            return self.element(source, tuple(zero if n == 1 else next(kept) for n in source.shape))
        if any(i.op != "literal" for i in index):
            return None
        flat = np.ravel_multi_index([literal_value(i).item() for i in index], term.shape)
        return self.element(source, fixed(*map(int, np.unravel_index(flat, source.shape))))

    squeeze = reshape

    def transpose(self, term: Term, index: Index, params: Any) -> Expr:
        inverse = np.argsort(params["permutation"])
        return self.element(term.args[0], tuple(index[i] for i in inverse))

    def slice(self, term: Term, index: Index, params: Any) -> Expr:
        steps = zip(index, params["strides"] or [1] * len(index), strict=True)
        scaled = [op("mul", i, step) for i, step in steps]
        return self._shifted(term.args[0], scaled, fixed(*params["start_indices"]))

    def dynamic_slice(self, term: Term, index: Index, params: Any) -> Expr:
        source, *starts = term.args
        clamped = [
            clamped_index(self.element(start, ()), whole - part, self.grid)[0]
            for start, whole, part in zip(starts, source.shape, term.shape, strict=True)
        ]
        return self._shifted(source, index, clamped)

    def gather(self, term: Term, index: Index, params: Any) -> Expr | None:
        source, indices = term.args
        numbers = params["dimension_numbers"]
        if numbers.operand_batching_dims:
            return None
        which = tuple(i for axis, i in enumerate(index) if axis not in numbers.offset_dims)
        offsets = (index[axis] for axis in numbers.offset_dims)
        starts = list(fixed(*[0] * len(source.shape)))
        within = [
            zero if axis in numbers.collapsed_slice_dims else next(offsets)
            for axis, zero in enumerate(starts)
        ]
        in_range = literal(True, bool)
        for component, axis in enumerate(numbers.start_index_map):
            start = self.element(indices, which + fixed(component))
            last = source.shape[axis] - params["slice_sizes"][axis]
            starts[axis], fits = clamped_index(start, last, self.grid)
            in_range = op("and", in_range, fits)
        found = self._shifted(source, within, starts)
        if params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
            return found
        return select(in_range, literal(params["fill_value"], found.dtype), found)

    def concatenate(self, term: Term, index: Index, params: Any) -> Expr | None:
        axis = params["dimension"]
        if term.shape[axis] > MOST_UNROLLED:
            return None
        cases = [
            self.element(part, index[:axis] + fixed(i) + index[axis + 1 :])
            for part in term.args
            for i in range(part.shape[axis])
        ]
        return select(index[axis], *cases)

    def stack(self, term: Term, index: Index, params: Any) -> Expr:
        axis = params["axis"]
        rest = index[:axis] + index[axis + 1 :]
        return select(index[axis], *(self.element(part, rest) for part in term.args))

    def unstack(self, term: Term, index: Index, params: Any) -> Expr:
        axis = params["axis"]
        return self.element(term.args[0], index[:axis] + fixed(term.position) + index[axis:])

    def _shifted(self, term: Term, index: Sequence[Expr], starts: Sequence[Expr]) -> Expr:
        return self.element(
            term, tuple(op("add", i, start) for i, start in zip(index, starts, strict=True))
        )


def along(shape: Sequence[int], axes: Sequence[int], rest: Index) -> list[Index] | None:
    """The indices that `rest` stands for once `axes` are reduced, unless there are too many."""
    sizes = [shape[axis] for axis in axes]
    if not 0 < math.prod(sizes) <= MOST_UNROLLED:
        return None
    indices = []
    for positions in np.ndindex(*sizes):
        reduced, others = dict(zip(axes, fixed(*positions), strict=True)), iter(rest)
        indices.append(tuple(reduced.get(axis) or next(others) for axis in range(len(shape))))
    return indices
