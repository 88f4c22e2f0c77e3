"""Turns checked options into draft expressions, with no work on large arrays.

This runs at every call. The `Draft` holds no array, so it keys the cache of all later steps.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jax_flash import dropout
from jax_flash.arguments import INT32_MAX, Options
from jax_flash.ir.build import EXAMPLE, HEAD, clip, convert, op, select
from jax_flash.ir.captures import AnyArray, Captures, Grid, outside
from jax_flash.ir.dependence import linear_bias
from jax_flash.ir.expr import COLUMN, ROW, Expr, literal, node, walk
from jax_flash.ir.placement import varying_axes
from jax_flash.ir.trace import trace
from jax_flash.paging import Cache, PagingDraft
from jax_flash.problem import Band, Problem
from jax_flash.segments import draft_segments

_PARAMETERS = {
    "score_mod": "score, b, h, q_idx, kv_idx",
    "mask_mod": "b, h, q_idx, kv_idx",
    "epilogue": "out, b, h, q_idx, d_idx",
}
_ZERO = literal(0, np.int32)
_NO_SHIFT = np.zeros((), np.int32)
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
    # Its expressions are drafts. It lacks the four fields that follow.
    problem: Problem
    score: Expr | None
    epilogue: Expr | None
    dropout: DropoutDraft | None
    paging: PagingDraft | None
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
    cache: Cache | None = None,
) -> tuple[Draft, list[AnyArray]]:
    """Returns the draft of a call whose arguments are checked, and the arrays that it refers to.

    For a call on chunks of longer sequences, `origins` are the int32 positions of the first query
    and the first key. Causality, windows, lengths, mods and dropout then see the whole sequences'
    positions. Shards along the manual `unfolded_axes` share one dropout key.

    With a `cache`, the queries end where the keys do, whatever `q_offset` says.
    """
    drafting = _Drafting(query, value, options, origins, cache)
    scale, score = drafting.score()
    ids = draft_segments(options.segment_ids, options.pad_segment_id, drafting.captures)
    masks = [mask for mask in (ids.mask, *drafting.masks()) if mask is not None]
    problem = Problem(
        out_dtype=options.out_dtype,
        scale=scale,
        band=drafting.band(),
        segments=ids.segments,
        mask=functools.reduce(functools.partial(op, "and"), masks) if masks else None,
        query_padding=ids.query_padding,
        key_padding=ids.key_padding,
        sink=None if options.sinks is None else outside(drafting.reals(options.sinks, HEAD)),
        precision=options.precision,
    )
    draft = Draft(
        problem,
        score,
        drafting.epilogue(),
        drafting.dropout(varying_axes(jax.typeof(query)) - unfolded_axes),
        cache
        and PagingDraft(drafting.captures.add(cache.page_table), cache.pages, cache.page_size),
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
        cache: Cache | None,
    ) -> None:
        batch, (queries, heads, _) = query.shape[:-3] or (1,), query.shape[-3:]
        self.score_grid = Grid.of_scores(batch, heads, queries, value.shape[-3])
        self.output_grid = Grid.of_output(batch, heads, queries, value.shape[-1])
        is_double = jax.dtypes.canonicalize_dtype(query.dtype) == np.float64
        self.real = np.dtype(np.float64 if is_double else np.float32)
        self.input = node("input", self.real)
        self.options, self.cache, self.captures = options, cache, Captures()

        shifts = (options.q_offset, *(origins or (_NO_SHIFT, _NO_SHIFT)))
        self.offset, self.row_origin, self.column_origin = map(self._shift, shifts)
        if cache is not None:
            self.offset = self._offset_from_the_end(queries, value.shape[-3])
            lengths = options.query_seq_lengths, options.key_value_seq_lengths
            shifts = tuple(x for x in lengths if x is not None)
        self.first_query = _add(self.offset, self.row_origin)
        self.shifts = shifts
        self.indices = EXAMPLE, HEAD, _add(ROW, self.first_query), _add(COLUMN, self.column_origin)

    def _shift(self, array: AnyArray) -> Expr:
        return _ZERO if isinstance(array, np.ndarray) and not array.any() else self.view(array)

    def _offset_from_the_end(self, queries: int, keys: int) -> Expr:
        """An expression, since XLA would launch a kernel to compute it."""
        # As an array's element, a new number of queries compiles no new kernel.
        count = literal(1, np.int32) if queries == 1 else self.view(np.asarray(queries, np.int32))
        if self.options.query_seq_lengths is not None:
            count = clip(self.view(self.options.query_seq_lengths), 0, count)
        return op("sub", clip(self.view(self.options.key_value_seq_lengths), 0, keys), count)

    def _scaled_input(self, scale: AnyArray | None) -> Expr:
        return self.input if scale is None else op("mul", self.input, self.reals(scale, HEAD))

    def view(self, array: AnyArray, *axes: Expr) -> Expr:
        return self.captures.view(array, *axes)

    def reals(self, array: AnyArray, *axes: Expr) -> Expr:
        if isinstance(array, np.ndarray) and array.dtype.name not in ("float16", "bfloat16"):
            with np.errstate(over="ignore"):
                array = np.asarray(array, self.real)
        return convert(self.view(array, *axes), self.real)

    def score(self) -> tuple[float, Expr | None]:
        """Returns `Problem.scale` and the draft of `Problem.score`.

        The softmax applies `Problem.scale` for free, so a static factor goes there if it can.
        """
        scale, cap, bias = self.options.scale, self.options.softcap, self.options.bias
        product = self._scaled_input(self.cache.key_scale if self.cache else None)
        # The score before the bias and the mod is `factor * inner`.
        factor, inner = (scale, product) if cap is None else self._capped(product, scale, cap)
        if _is_moderate(factor) and bias is None and self.options.score_mod is None:
            return float(factor), None if inner is self.input else inner
        score = base = op("mul", inner, factor if isinstance(factor, Expr) else self.reals(factor))
        if bias is not None:
            score = op("add", score, self.reals(bias, HEAD, ROW, COLUMN))
        if self.options.score_mod is not None:
            score = self._trace("score_mod", self.score_grid, score, *self.indices)
            score = convert(score, self.real)
        if _is_moderate(factor) and (alibi := linear_bias(score, base)):
            slope = op("mul", alibi[0], self.reals(np.asarray(1 / float(factor))))
            return float(factor), op("add", inner, op("mul", slope, alibi[1]))
        return 1.0, score

    def _capped(
        self, product: Expr, scale: AnyArray, cap: AnyArray
    ) -> tuple[AnyArray | Expr, Expr]:
        height: AnyArray | Expr = cap
        if isinstance(scale, np.ndarray) and _is_moderate(cap):
            gain = self.reals(np.asarray(float(scale) / float(cap)))
        else:
            given = op("abs", self.reals(cap))
            bounded, no_cap = op("min", given, _NO_CAP), literal(_NO_CAP, self.real)
            height = outside(select(op("eq", given, 0), bounded, no_cap))
            gain = op("div", self.reals(scale), height)
        return height, op("tanh", op("mul", product, gain))

    def masks(self) -> list[Expr]:
        masks = []
        if self.options.mask is not None:
            masks.append(self.view(self.options.mask, HEAD, ROW, COLUMN))
        if self.options.mask_mod is not None:
            masks.append(self._trace("mask_mod", self.score_grid, *self.indices))
        return masks

    def epilogue(self) -> Expr | None:
        out = self._scaled_input(self.cache.value_scale if self.cache else None)
        if self.options.epilogue is None:
            return None if out is self.input else out
        row = _add(ROW, self.row_origin)
        out = self._trace("epilogue", self.output_grid, out, EXAMPLE, HEAD, row, COLUMN)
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
            except jax.errors.TracerBoolConversionError as error:
                error.add_note(
                    f"In `{name}`, write `jnp.where` for `if`; `&`, `|` and `~` for `and`, `or` "
                    "and `not`; and `(a <= x) & (x < b)` for `a <= x < b`."
                )
                raise
            except TypeError as error:
                error.add_note(f"`{name}` is called with the scalars ({_PARAMETERS[name]}).")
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

        varying = frozenset().union(*(varying_axes(jax.typeof(x)) for x in self.shifts))
        return trace(checked, args, self.captures, grid, varying)[0]

    def band(self) -> Band:
        left, right = self.options.local_window_size
        shift = self.row_origin
        if self.column_origin is not _ZERO:
            shift = op("sub", shift, self.column_origin)

        def bound(size: AnyArray | None, sign: int) -> Expr | None:
            offset = None if self.cache else self.options.q_offset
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
            is_looser = isinstance(right, np.ndarray)
            upper = diagonal if upper is None or is_looser else op("min", upper, diagonal)
        return Band(
            bound(left, -1),
            upper,
            length(self.options.query_seq_lengths, self.row_origin),
            length(self.options.key_value_seq_lengths, self.column_origin),
        )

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


def _is_moderate(number: AnyArray | Expr) -> TypeGuard[np.ndarray]:
    return isinstance(number, np.ndarray) and _MODERATE[0] < float(number) < _MODERATE[1]


def _add(a: Expr, b: Expr) -> Expr:
    """Most offsets are zero, and folding them in `op` would slow every eager call."""
    return a if b is _ZERO else op("add", a, b)


def _saturating_add(a: Expr, b: Expr) -> Expr:
    if _ZERO in (a, b):
        return _add(a, b)
    room = (op("sub", -INT32_MAX - 1, op("min", a, 0)), op("sub", INT32_MAX, op("max", a, 0)))
    return op("add", a, clip(b, *room))
