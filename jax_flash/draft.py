"""Turns checked options into draft expressions, with no work on large arrays.

This runs at every call. The `Draft` holds no array, so it keys the cache of all later steps.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash import dropout
from jax_flash.arguments import INT32_MAX, Options
from jax_flash.ir.build import EXAMPLE, HEAD, clip, convert, op, select
from jax_flash.ir.captures import AnyArray, Captures, Grid, outside
from jax_flash.ir.expr import COLUMN, ROW, Expr, literal, node, walk
from jax_flash.ir.placement import varying_axes
from jax_flash.ir.trace import trace
from jax_flash.problem import Band, Problem, Segments

_ZERO = literal(0, np.int32)
# A factor in this range can be applied inside the softmax's exponent.
_MODERATE = (1e-20, 1e20)
# A cap so high that it changes no realistic score.
_NO_CAP = 2.0**60


@dataclasses.dataclass(frozen=True)
class DropoutDraft:
    key: int  # the position of the key's words among the arrays
    threshold: Expr
    boost: Expr
    is_shared: bool


@dataclasses.dataclass(frozen=True)
class Draft:
    # Its expressions are drafts. It lacks `score`, `epilogue` and `dropout`, which follow.
    problem: Problem
    score: Expr | None
    epilogue: Expr | None
    dropout: DropoutDraft | None
    # The positions of the first query and the first key.
    origins: tuple[Expr, Expr]
    input: Expr
    score_grid: Grid
    output_grid: Grid

    @property
    def is_cacheable(self) -> bool:
        """False if it holds Python functions, which would never equal those of another call."""
        roots = filter(None, (self.score, self.epilogue, self.problem.mask))
        return all(expr.op != "call" for expr in walk(*roots))


def make_draft(
    query: AnyArray,
    value: AnyArray,
    options: Options,
    *,
    origins: tuple[AnyArray, AnyArray] | None = None,
    unfolded_axes: frozenset[str] = frozenset(),
) -> tuple[Draft, list[AnyArray]]:
    """Returns the draft of a call whose arguments are checked, and the arrays that it refers to.

    For a call on chunks of longer sequences, `origins` are the int32 positions of the first query
    and the first key. Causality, windows, lengths, mods and dropout then see the whole sequences'
    positions. Shards along the manual `unfolded_axes` share one dropout key.
    """
    drafting = _Drafting(query, value, options, origins)
    scale, score = drafting.score()
    segments, same_high_bits, query_padding, key_padding = drafting.segments()
    masks = [mask for mask in (same_high_bits, *drafting.masks()) if mask is not None]
    problem = Problem(
        out_dtype=options.out_dtype,
        scale=scale,
        band=drafting.band(),
        segments=segments,
        mask=functools.reduce(functools.partial(op, "and"), masks) if masks else None,
        query_padding=query_padding,
        key_padding=key_padding,
        sink=None if options.sinks is None else outside(drafting.reals(options.sinks, HEAD)),
        precision=options.precision,
    )
    draft = Draft(
        problem,
        score,
        drafting.epilogue(),
        drafting.dropout(varying_axes(jax.typeof(query)) - unfolded_axes),
        (drafting.first_query, drafting.column_origin),
        drafting.input,
        drafting.score_grid,
        drafting.output_grid,
    )
    return draft, drafting.captures.arrays


class _Drafting:
    def __init__(
        self,
        query: AnyArray,
        value: AnyArray,
        options: Options,
        origins: tuple[AnyArray, AnyArray] | None,
    ) -> None:
        batch, (queries, heads, _) = query.shape[:-3] or (1,), query.shape[-3:]
        self.score_grid = Grid.of_scores(batch, heads, queries, value.shape[-3])
        self.output_grid = Grid.of_output(batch, heads, queries, value.shape[-1])
        is_double = jax.dtypes.canonicalize_dtype(query.dtype) == np.float64
        self.real = np.dtype(np.float64 if is_double else np.float32)
        self.input = node("input", self.real)
        self.options, self.captures = options, Captures()

        shifts = (options.q_offset, *(origins or (np.zeros((), np.int32),) * 2))
        self.offset, self.row_origin, self.column_origin = map(self._shift, shifts)
        self.first_query = op("add", self.offset, self.row_origin)
        self.varying = frozenset().union(*(varying_axes(jax.typeof(x)) for x in shifts))
        self.indices = (
            EXAMPLE,
            HEAD,
            op("add", ROW, self.first_query),
            op("add", COLUMN, self.column_origin),
        )

    def _shift(self, array: AnyArray) -> Expr:
        return _ZERO if isinstance(array, np.ndarray) and not array.any() else self.view(array)

    def view(self, array: AnyArray, *axes: Expr) -> Expr:
        return self.captures.view(array, *axes)

    def reals(self, array: AnyArray, *axes: Expr) -> Expr:
        if isinstance(array, np.ndarray) and array.dtype.name not in ("float16", "bfloat16"):
            with np.errstate(over="ignore"):
                array = np.asarray(array, self.real)
        return convert(self.view(array, *axes), self.real)

    def score(self) -> tuple[float, Expr | None]:
        """Returns `Problem.scale` and the draft of `Problem.score`."""
        scale, cap = self.options.scale, self.options.softcap
        is_last = self.options.bias is None and self.options.score_mod is None
        if cap is None:
            if is_last and _is_moderate(scale):
                return float(scale), None
            score = op("mul", self.input, self.reals(scale))
        elif isinstance(scale, np.ndarray) and _is_moderate(cap):
            factor = self.reals(np.asarray(float(scale) / float(cap)))
            squashed = op("tanh", op("mul", self.input, factor))
            if is_last:
                return float(cap), squashed
            score = op("mul", squashed, self.reals(cap))
        else:
            given = op("abs", self.reals(cap))
            height = outside(select(op("eq", given, 0), op("min", given, _NO_CAP), self._no_cap()))
            factor = op("div", self.reals(scale), height)
            score = op("mul", op("tanh", op("mul", self.input, factor)), height)
        if self.options.bias is not None:
            score = op("add", score, self.reals(self.options.bias, HEAD, ROW, COLUMN))
        if self.options.score_mod is not None:
            score = convert(
                self._trace("score_mod", self.score_grid, score, *self.indices), self.real
            )
        return 1.0, score

    def _no_cap(self) -> Expr:
        return literal(_NO_CAP, self.real)

    def masks(self) -> list[Expr]:
        masks = []
        if self.options.mask is not None:
            masks.append(self.view(self.options.mask, HEAD, ROW, COLUMN))
        if self.options.mask_mod is not None:
            masks.append(self._trace("mask_mod", self.score_grid, *self.indices))
        return masks

    def epilogue(self) -> Expr | None:
        if self.options.epilogue is None:
            return None
        row = op("add", ROW, self.row_origin)
        out = self._trace("epilogue", self.output_grid, self.input, EXAMPLE, HEAD, row, COLUMN)
        # The backend does the one rounding, and saturates where `astype` would give NaN.
        if out.op == "convert_element_type" and out.dtype == self.options.out_dtype:
            (out,) = out.args
        return convert(out, self.real)

    def _trace(self, name: str, grid: Grid, *args: Expr) -> Expr:
        function: Callable[..., Any] = getattr(self.options, name)

        def checked(*scalars: jax.Array) -> jax.Array:
            try:
                result = function(*scalars)
            except jax.errors.TracerArrayConversionError as error:
                error.add_note(f"To index a NumPy array in `{name}`, wrap it in `jnp.asarray`.")
                raise
            if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
                raise TypeError(f"`{name}` must return one scalar, not {type(result).__name__}.")
            result = jnp.asarray(result)
            if result.shape:
                raise ValueError(f"`{name}` must return a scalar, not the shape {result.shape}.")
            if (result.dtype == bool) != (name == "mask_mod") or result.dtype.kind == "c":
                wanted = "a boolean" if name == "mask_mod" else "a real number"
                raise TypeError(f"`{name}` must return {wanted}, not {result.dtype}.")
            return result

        return trace(checked, args, self.captures, grid, self.varying)[0]

    def band(self) -> Band:
        left, right = self.options.local_window_size
        shift = op("sub", self.row_origin, self.column_origin)

        def bound(size: AnyArray | None, sign: int) -> Expr | None:
            offset = self.options.q_offset
            if size is None:
                return None
            if isinstance(size, np.ndarray) and isinstance(offset, np.ndarray):
                total = (offset + sign * size.astype(np.int64)).clip(-INT32_MAX, INT32_MAX)
                return _saturating_add(self.view(np.asarray(total, np.int32)), shift)
            reach = op("mul", op("max", self.view(size), -INT32_MAX), sign)
            return _saturating_add(_saturating_add(self.offset, reach), shift)

        def length(lengths: AnyArray | None, origin: Expr) -> Expr | None:
            if lengths is None:
                return None
            return _saturating_add(self.view(lengths), op("neg", origin))

        upper = bound(right, 1)
        if self.options.is_causal:
            diagonal = _saturating_add(self.offset, shift)
            # Only a traced size can be negative, and so tighter than causality.
            is_looser = upper is None or isinstance(right, np.ndarray)
            upper = diagonal if upper is None or is_looser else op("min", upper, diagonal)
        return Band(
            bound(left, -1),
            upper,
            length(self.options.query_seq_lengths, self.row_origin),
            length(self.options.key_value_seq_lengths, self.column_origin),
        )

    def segments(self) -> tuple[Segments | None, Expr | None, Expr | None, Expr | None]:
        """Returns the segments, a mask for what int32 cannot tell apart, and both paddings."""
        if self.options.segment_ids is None:
            return None, None, None, None
        pad = self.options.pad_segment_id
        arrays = _narrowed([*self.options.segment_ids, *([] if pad is None else [pad])])
        views = [
            self.view(arrays[0], ROW),
            self.view(arrays[1], COLUMN),
            *map(self.view, arrays[2:]),
        ]
        low = [outside(convert(view, np.int32)) for view in views]
        high = [
            outside(convert(op("shift_right_arithmetic", convert(view, np.int64), 32), np.int32))
            for view in views
            if any(other.dtype.itemsize == 8 for other in views)
        ]

        def equal(first: int, second: int) -> Expr:
            same = op("eq", low[first], low[second])
            return op("and", same, op("eq", high[first], high[second])) if high else same

        paddings = (None, None) if pad is None else (equal(0, 2), equal(1, 2))
        return Segments(*low[:2]), op("eq", *high[:2]) if high else None, *paddings

    def dropout(self, folded_axes: frozenset[str]) -> DropoutDraft | None:
        key, rate = self.options.dropout_key, self.options.dropout_rate
        if key is None:
            return None
        is_shared = self.options.broadcast_dropout
        return DropoutDraft(
            self.captures.add(dropout.key_data(key, frozenset() if is_shared else folded_axes)),
            self.view(dropout.threshold(rate)),
            self.view(dropout.boost(rate, self.real)),
            is_shared,
        )


def _is_moderate(number: AnyArray) -> bool:
    return isinstance(number, np.ndarray) and _MODERATE[0] < float(number) < _MODERATE[1]


def _saturating_add(a: Expr, b: Expr) -> Expr:
    if _ZERO in (a, b):
        return op("add", a, b)
    room = (op("sub", -INT32_MAX - 1, op("min", a, 0)), op("sub", INT32_MAX, op("max", a, 0)))
    return op("add", a, clip(b, *room))


def _narrowed(ids: list[AnyArray]) -> list[AnyArray]:
    """Makes NumPy ids int32, relabelling them if they do not fit."""
    static = [array for array in ids if isinstance(array, np.ndarray)]
    if all(np.array_equal(array, array.astype(np.int32)) for array in static):
        return [np.asarray(x, np.int32) if isinstance(x, np.ndarray) else x for x in ids]
    if len(static) == len(ids):
        wide = [array.astype(np.int64) for array in static]
        labels = np.unique(np.concatenate([array.ravel() for array in wide]))
        return [np.asarray(np.searchsorted(labels, array), np.int32) for array in wide]
    if all(np.array_equal(x, x.astype(jax.dtypes.canonicalize_dtype(x.dtype))) for x in static):
        return ids
    if all(0 <= x.min() and x.max() < 2**32 for x in static) and any(
        x.dtype == np.uint32 for x in ids
    ):
        return [np.asarray(x, np.uint32) if isinstance(x, np.ndarray) else x for x in ids]
    raise ValueError(
        "`segment_ids` or `pad_segment_id` holds a value beyond 32 bits, which the JAX arrays "
        "among them cannot match unless `jax_enable_x64` is on."
    )
