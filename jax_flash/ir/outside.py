"""Computes the parts of a draft that stay outside the kernel, as arrays on the grid."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_flash.ir.build import EXAMPLE
from jax_flash.ir.captures import AnyArray, Grid, View
from jax_flash.ir.evaluate import Leaf, evaluate
from jax_flash.ir.expr import COLUMN, ROW, Expr, is_float, walk
from jax_flash.ir.gather import gather
from jax_flash.ir.placement import sharded, spec_of

_SOURCES = ("view", "gather", "call")
# Their slopes are finite whatever their arguments are.
_LINEAR = ("add", "sub", "neg", "select_n", "convert_element_type", "literal", "outside")


@dataclasses.dataclass
class Outside:
    grid: Grid
    arrays: Sequence[AnyArray]
    # How the grid is split over Explicit axes. Every array made here follows it.
    mesh: Any
    spec: tuple[Any, ...]

    def array(self, expr: Expr) -> Array:
        """The values of an expression, with an axis of one wherever they do not vary."""
        return self._evaluate(expr, {})

    def table(self, view: View) -> Array:
        """What a gather reads: the grid's axes, then the flattened rest."""
        array = jnp.asarray(self.arrays[view.source])
        first = array.ndim - len(view.axes)
        axes = (*[EXAMPLE] * first, *view.axes)
        starts = [axis if isinstance(axis, int) else 0 for axis in axes]
        sizes = [*array.shape[:first], *map(self._size, view.axes, array.shape[first:])]
        kept = zip(spec_of(array), axes, sizes, array.shape, strict=True)
        spec = [
            split if axis is not None and n == whole else None for split, axis, n, whole in kept
        ]
        array = sharded(array, jax.typeof(array).sharding.mesh, spec)
        array = lax.slice(array, starts, np.add(starts, sizes).tolist())

        moved = [i for i, axis in enumerate(axes) if not isinstance(axis, int)]
        array = lax.squeeze(array, [i for i in range(array.ndim) if i not in moved])
        order = (EXAMPLE, *self.grid.axes, None)
        array = array.transpose(
            sorted(range(len(moved)), key=lambda i: order.index(axes[moved[i]]))
        )

        batch = self.grid.batch if EXAMPLE in view.axes else sizes[:first]
        inner = [
            math.prod(n for n, axis in zip(sizes, axes, strict=True) if axis is wanted)
            for wanted in order[1:]
        ]
        shape = (*[1] * (len(self.grid.batch) - len(batch)), *batch, *inner)
        return sharded(array.reshape(shape), self.mesh, (*self.spec, None))

    def table_by_distance(self, expr: Expr) -> Array:
        """An expression of `column - row`, as a table whose first entry is for 1 - rows."""
        rows, columns = (max(int(self.grid.extent(index)), 1) for index in (ROW, COLUMN))
        distance = self._along_last_axis(lax.iota(np.int32, rows + columns - 1) - (rows - 1))
        indices = {ROW: jnp.maximum(-distance, 0), COLUMN: jnp.maximum(distance, 0)}
        values = self._evaluate(expr, indices)
        return jnp.expand_dims(jnp.broadcast_arrays(values, distance)[0], -2)

    def _size(self, axis: Expr | int | None, whole: int) -> int:
        if axis is None:
            return whole
        return 1 if isinstance(axis, int) else int(self.grid.extent(axis))

    def _along_last_axis(self, array: Array) -> Array:
        return lax.broadcast_to_rank(array, len(self.spec))

    def _evaluate(self, root: Expr, indices: Mapping[Expr, Array]) -> Array:
        if any(self.spec) and any(expr.op == "call" for expr in walk(root)):
            # Not every operation can be mapped along Explicit axes, so each device computes it all.
            whole = dataclasses.replace(self, spec=(None,) * len(self.spec))
            return sharded(whole._evaluate(root, indices), self.mesh, self.spec)

        def compute(expr: Expr, *args: Array) -> Array:
            if expr.op == "view":
                return self.table(expr.detail).squeeze(-1)
            if expr.op == "gather":
                return gather(self.table(expr.detail), self._along_last_axis(*args))
            if expr.op == "call":
                return _at_each_point(expr.detail.function, *map(self._along_last_axis, args))
            if expr.op == "custom":
                return _with_slopes(*jnp.broadcast_arrays(*args))
            if expr.op == "outside":
                return args[0]
            return indices[expr] if expr in indices else self._index(expr)

        return self._along_last_axis(_evaluate_with_finite_gradients(root, compute))

    def _index(self, index: Expr) -> Array:
        extent = int(self.grid.extent(index))
        batch = self.grid.batch if index is EXAMPLE else [1] * len(self.grid.batch)
        shape = (*batch, *(extent if axis is index else 1 for axis in self.grid.axes))
        # XLA folds work on a constant, whereas an iota costs a kernel; long ones are not worth it.
        values = (jnp if index in (ROW, COLUMN) else np).arange(extent, dtype=np.int32)
        return sharded(jnp.asarray(values.reshape(shape)), self.mesh, self.spec)


def _evaluate_with_finite_gradients(root: Expr, compute: Leaf) -> Array:
    """Keeps the zero cotangent of a hidden key from meeting a slope that would make NaN of it.

    A decay overflows there, and a root is steep. A point whose value is not finite, or whose slope
    is NaN, adds nothing to the gradients, and an infinite slope counts as the largest number.
    """
    sources: dict[Expr, Array] = {}

    def recorded(expr: Expr, *args: Array) -> Array:
        array = compute(expr, *args)
        if expr.op in _SOURCES:
            sources[expr] = array
        return array

    (value,) = evaluate([root], recorded)
    floats = {expr.op for expr in walk(root, stop=sources.__contains__) if is_float(expr)}
    if not is_float(root) or floats.isdisjoint(_SOURCES) or floats <= {*_SOURCES, *_LINEAR}:
        return value

    def with_floats(arrays: list[Array]) -> Array:
        given = sources | dict(zip(filter(is_float, sources), arrays, strict=True))
        return evaluate([root], lambda x, *args: given[x] if x in given else compute(x, *args))[0]

    arrays = [jnp.broadcast_arrays(sources[x], value)[0] for x in filter(is_float, sources)]
    (slopes,) = jax.vjp(with_floats, lax.stop_gradient(arrays))[1](jnp.ones_like(value))
    guarded, steep = [], []
    for array, slope in zip(arrays, slopes, strict=True):
        is_smooth = jnp.isfinite(value) & jnp.isfinite(slope)
        guarded.append(jnp.where(is_smooth, array, lax.stop_gradient(array)))
        steep += [
            array,
            jnp.where(jnp.isfinite(value) & jnp.isinf(slope), jnp.nan_to_num(slope), 0),
        ]
    # Only their tangents are used, so a forward pass computes nothing twice.
    return _with_slopes(value, with_floats(guarded), jnp.ones_like(value), *steep)


def _at_each_point(function: Callable[..., Array], *args: Array) -> Array:
    """Maps a function over the axes of the first argument, broadcasting the arguments."""

    def over(axes: int, *args: Array) -> Array:
        if not axes:
            return function(*args)
        mapped = [None if arg.shape[0] == 1 else 0 for arg in args]
        args = tuple(arg.squeeze(0) if arg.shape[0] == 1 else arg for arg in args)
        if 0 not in mapped:
            return over(axes - 1, *args)[None]
        return jax.vmap(lambda *inner: over(axes - 1, *inner), mapped)(*args)

    return over(args[0].ndim, *args)


@jax.custom_jvp
def _with_slopes(value: Array, *arguments_and_slopes: Array) -> Array:
    return value


@_with_slopes.defjvp
def _with_slopes_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    value = _with_slopes(*primals)
    pairs = zip(tangents[1::2], primals[2::2], strict=True)
    terms = [(tangent * slope).astype(value.dtype) for tangent, slope in pairs]
    return value, sum(terms, jnp.zeros_like(value))
