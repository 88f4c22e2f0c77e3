"""What a backend is given: the static description of a call, and its arrays.

Shapes use `*B` for the batch axes (one or more), T and S for the query and key lengths, N and K
for the query and key heads, and H and Hv for the head dims. `X|1` means X, or 1 to broadcast.

A backend is a module with these two functions. It sees one device's arrays, none of them empty,
and is never differentiated in reverse mode or batched:

    forward(problem, inputs, for_backward) -> Outputs
    backward(problem, inputs, saved, cotangents, wanted) -> Gradients
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jax_flash.ir.expr import Expr, Function


@dataclasses.dataclass(frozen=True)
class Band:
    """A key is in the band if `lower <= column - row <= upper` and both are within their lengths.

    Each bound is None, or an int32 expression that depends on the example alone and may have any
    value. Rows and columns past a length are padding.
    """

    lower: Expr | None = None
    upper: Expr | None = None
    query_length: Expr | None = None
    key_length: Expr | None = None


@dataclasses.dataclass(frozen=True)
class Dropout:
    keep: Expr
    # The factor for kept weights, float32, which depends on the example alone.
    boost: Expr


@dataclasses.dataclass(frozen=True)
class Segments:
    """A query sees the keys with its own id. Both are reads of int32 operands."""

    query_id: Expr
    key_id: Expr


@dataclasses.dataclass(frozen=True)
class Paging:
    """The keys and values of all examples lie scattered along one axis of slots. Forward only."""

    # An int32 expression of (example, column), in range whatever the column and the tables hold.
    slot: Expr
    # S, which the arrays' shapes then do not tell.
    columns: int


@dataclasses.dataclass(frozen=True)
class Problem:
    """The weights are the softmax, over the visible keys, of `scale * score(q.k)`.

    It holds no sizes, so it describes a shard or a batch of calls as well as the call itself.
    """

    out_dtype: np.dtype
    # Positive and finite. Any other scale, and one that precedes a mod, is a part of `score`.
    scale: float = 1.0
    score: Function | None = None
    # A key is visible if `band`, `segments` and `mask` allow it and neither side is padding.
    band: Band = Band()
    segments: Segments | None = None
    mask: Expr | None = None
    # Padding besides the band's: booleans of (example, row) and of (example, column).
    # What q, k, v or the output's cotangent hold in padding, NaN included, changes nothing.
    query_padding: Expr | None = None
    key_padding: Expr | None = None
    # A read of a float operand of (example, head): a logit that joins each row's denominator.
    sink: Expr | None = None
    dropout: Dropout | None = None
    # Reads `Inputs.output_operands`; every expression above reads `Inputs.score_operands`.
    epilogue: Function | None = None
    paging: Paging | None = None
    # The backward pass gets a `Saved` over more keys than these, so a row with a maximum may see
    # none of them.
    has_other_keys: bool = False
    # For float32 inputs.
    precision: jax.lax.Precision = jax.lax.Precision.DEFAULT


class Inputs(NamedTuple):
    """Every array has as many batch axes as the query.

    A table is an operand with one more axis, which `lookup` indexes, and with one row and one
    column. Unless it is a table or varies by both row and column, an operand is int32, uint32 or
    float32 (or 64 bits wide, which only the XLA backend takes).

    With paging, keys and values have slots in place of S, and may both be of one fp8 dtype, which
    a backend widens to the query's as it reads them.
    """

    query: Array  # (*B, T, N, H)
    key: Array  # (*B|1, S, K, H)
    value: Array  # (*B|1, S, K, Hv)
    score_operands: tuple[Array, ...] = ()  # (*B|1, N|1, T|1, S|1)
    output_operands: tuple[Array, ...] = ()  # (*B|1, T|1, N|1, Hv|1)


class Outputs(NamedTuple):
    """With x = score(q.k), a key's weight is `exp(scale * (x - row_max)) / row_sum`, sink aside.

    `row_max` may lag behind the true maximum by a factor of 256 in that weight. A row with no
    visible key has a `row_max` of -inf and a `row_sum` of 0.
    """

    out: Array  # (*B, T, N, Hv), out_dtype
    row_max: Array  # (*B, N, T), float32 (float64 for float64 inputs)
    row_sum: Array  # (*B, N, T), likewise, before dropout and without the sink
    # Only for the backward pass: the output before the epilogue, in the query's dtype.
    rounded: Array | None = None  # None unless `keeps_rounded`
    remainder: Array | None = None  # its next eight bits; None unless `keeps_remainder`


def keeps_rounded(problem: Problem, query_dtype: np.dtype) -> bool:
    """Whether `Outputs.rounded` differs from `out`."""
    return problem.epilogue is not None or problem.out_dtype != query_dtype


def keeps_remainder(query_dtype: np.dtype) -> bool:
    return query_dtype.itemsize == 2


def remainder_type(out_shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    """Two features to an element: on a GPU, an int8 input slows XLA's fused sums fivefold."""
    return jax.ShapeDtypeStruct((*out_shape[:-1], -(-out_shape[-1] // 2)), np.int16)


class Saved(NamedTuple):
    """What the backward pass keeps of `Outputs`."""

    rounded: Array
    remainder: Array | None
    row_max: Array
    # `row_sum` plus the sink's term. It may be infinite.
    denominator: Array


class Cotangents(NamedTuple):
    out: Array  # of the output before the epilogue, in the query's dtype
    residual: Array | None  # (*B, N, T), of the log-sum-exp
    # (*B, N, T), float32: `out` dotted with the output, if that is known. It only saves work.
    row_term: Array | None = None


class Gradients(NamedTuple):
    query: Array
    key: Array  # with the query's batch axes
    value: Array  # likewise
    # (*B, N, T), float32: the output dotted with its cotangent; 0 in a row with no visible key.
    row_term: Array
    # For the positions in `wanted`, through `score` alone, in each operand's shape and dtype.
    score_operands: tuple[Array, ...] = ()
