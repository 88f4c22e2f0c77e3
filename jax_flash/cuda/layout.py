"""A call's arrays as the kernels address them: sizes, batch strides and operands."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_flash.problem import Inputs, Problem

# The copy engine and the kernels' stores move 16 bytes at a time.
_PIECE_BYTES = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def pad_last_axis(array: Array, size: int) -> Array:
    """With zeros. Most arrays need none."""
    missing = size - array.shape[-1]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


def _whole_pieces(size: int, array: Array) -> int:
    return round_up(size, max(8, _PIECE_BYTES // array.dtype.itemsize))


@dataclasses.dataclass(frozen=True)
class Batch:
    """The batch axes. The kernels see as few as possible, since each costs a division."""

    shape: tuple[int, ...]
    # Runs of axes along which each array is either whole or broadcast.
    runs: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], arrays: Sequence[Array]) -> Batch:
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        runs = itertools.groupby(axes, lambda axis: [array.shape[axis] == 1 for array in arrays])
        return cls(shape, tuple(tuple(run) for _, run in runs) or ((),))

    def sizes(self, shape: Sequence[int]) -> list[int]:
        return [math.prod(shape[axis] for axis in run) for run in self.runs]

    def shape_params(self, shape: Sequence[int]) -> dict[str, Any]:
        return {"sizes": [np.int32(size) for size in self.sizes(shape)]}

    def stride_params(self, shape: Sequence[int]) -> dict[str, Any]:
        sizes = self.sizes(shape)
        strides = [math.prod(sizes[i + 1 :]) if size > 1 else 0 for i, size in enumerate(sizes)]
        return {"strides": [np.int32(stride) for stride in strides]}


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array that expressions read. Sizes are 1 where it is broadcast."""

    array: Array
    heads: int
    rows: int
    columns: int
    entries: int  # of a table, and 0 for any other operand
    rows_are_outer: bool  # (row, head) as in the output, rather than (head, row)

    @classmethod
    def of(cls, array: Array, batch_rank: int, *, of_output: bool) -> Operand:
        outer, inner, columns, *table = array.shape[batch_rank:]
        heads, rows = (inner, outer) if of_output else (outer, inner)
        if not of_output and not table:
            if rows > 1 and columns > 1:
                array = pad_last_axis(array, _whole_pieces(columns, array))
            elif array.dtype.itemsize < 4:
                # Vectors are staged a word at a time.
                is_float = jnp.issubdtype(array.dtype, jnp.floating)
                array = array.astype(np.float32 if is_float else np.int32)
        return cls(array, heads, rows, array.shape[batch_rank + 2], sum(table), of_output)

    @property
    def is_pairwise(self) -> bool:
        return self.rows > 1 and self.columns > 1

    def params(self, batch: Batch, *, used: bool) -> dict[str, Any]:
        width = self.entries or self.columns
        head_stride = width if self.rows_are_outer else self.rows * width
        row_stride = self.heads * width if self.rows_are_outer else width
        return {
            "data": self.array if used else None,
            "example_stride": np.int64(self.heads * self.rows * width),
            "head_stride": np.int64(head_stride if self.heads > 1 else 0),
            "row_stride": np.int64(row_stride),
            "batch": batch.stride_params(self.array.shape),
            "last_column": np.int32(self.columns - 1),
        }


@dataclasses.dataclass(frozen=True)
class Sizes:
    examples: int
    rows: int
    columns: int
    heads: int
    key_heads: int
    # The head dims in memory, multiples of 8.
    key_features: int
    value_features: int

    @classmethod
    def of(cls, problem: Problem, inputs: Inputs) -> Sizes:
        *batch_shape, rows, heads, key_features = inputs.query.shape
        columns, key_heads, value_features = inputs.value.shape[-3:]
        return cls(
            math.prod(batch_shape),
            rows,
            problem.paging.columns if problem.paging else columns,
            heads,
            key_heads,
            _whole_pieces(key_features, inputs.key),
            _whole_pieces(value_features, inputs.value),
        )

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def dims(self) -> tuple[int, int]:
        """The head dims in the matrix products."""
        return round_up(self.key_features, 16), round_up(self.value_features, 16)


@dataclasses.dataclass(frozen=True)
class Layout:
    query: Array
    key: Array
    value: Array
    score_operands: tuple[Operand, ...]
    output_operands: tuple[Operand, ...]
    batch: Batch
    sizes: Sizes

    @classmethod
    def of(cls, problem: Problem, inputs: Inputs) -> Layout:
        sizes, batch_shape = Sizes.of(problem, inputs), inputs.query.shape[:-3]
        rank = len(batch_shape)
        return cls(
            pad_last_axis(inputs.query, sizes.key_features),
            pad_last_axis(inputs.key, sizes.key_features),
            pad_last_axis(inputs.value, sizes.value_features),
            tuple(Operand.of(x, rank, of_output=False) for x in inputs.score_operands),
            tuple(Operand.of(x, rank, of_output=True) for x in inputs.output_operands),
            Batch.of(batch_shape, jax.tree.leaves(inputs)),
            sizes,
        )

    def extent(self, positions: set[int]) -> tuple[tuple[int, ...], int]:
        """The batch shape and the heads over which these score operands vary together."""
        operands = [self.score_operands[position] for position in positions]
        rank = len(self.batch.shape)
        shape = np.broadcast_shapes((1,) * rank, *(x.array.shape[:rank] for x in operands))
        return shape, max((x.heads for x in operands), default=1)


def sequence_params(length: int, heads: int, features: int) -> dict[str, Any]:
    return {"length": np.int32(length), "heads": np.int32(heads), "features": np.int32(features)}
