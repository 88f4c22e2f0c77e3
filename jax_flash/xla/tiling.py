"""Cuts the (*B, N, T, S) grid of scores into tiles, and loops over them.

Nothing is padded. A last tile that would overhang moves back to overlap its neighbour, and the
rows or columns that it repeats count as padding.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_flash.problem import Inputs, Paging

Carry = TypeVar("Carry")
Index = Array | int

_ALIGNMENT = 16


@dataclasses.dataclass(frozen=True)
class Schedule:
    rows: int
    columns: int
    # A tile takes more heads and examples until it has this many scores.
    scores: int
    # Reverse mode needs loops of a fixed length.
    reversible: bool = False
    # Whether a float32 product may use fewer bits, such as TF32's.
    may_round_operands: bool = False

    def loop(
        self, steps: Index, limit: int, body: Callable[[Index, Carry], Carry], carry: Carry
    ) -> Carry:
        """Runs `body` for `steps` steps, which is at most `limit`."""
        if isinstance(steps, int) and steps == 1:
            return body(0, carry)
        if not self.reversible:
            return lax.fori_loop(np.int32(0), jnp.int32(steps), body, carry)

        def step(carry: Carry, index: Array) -> tuple[Carry, None]:
            if isinstance(steps, int):
                return body(index, carry), None
            return lax.cond(index < steps, body, lambda _, same: same, index, carry), None

        counter = jnp.arange(limit, dtype=jnp.int32)
        return lax.scan(jax.checkpoint(step, prevent_cse=False), carry, counter)[0]


# A CPU wants a tile that stays in its cache; an accelerator wants few, large operations.
CPU = Schedule(rows=512, columns=512, scores=2**20)
ACCELERATOR = Schedule(rows=1024, columns=1024, scores=2**24, may_round_operands=True)


class Span(NamedTuple):
    start: Index
    size: int
    # Indices below this one belong to the previous tile. None if tiles never overlap.
    first_new: Index | None = None


class Axis(NamedTuple):
    length: int
    tile: int

    @property
    def tiles(self) -> int:
        return -(-self.length // self.tile)

    def span(self, index: Index) -> Span:
        if self.tiles == 1:
            return Span(0, self.tile)
        start = index * self.tile
        if self.length % self.tile == 0:
            return Span(start, self.tile)
        return Span(jnp.minimum(start, self.length - self.tile), self.tile, start)


class Tile(NamedTuple):
    batch: tuple[Span, ...]
    heads: Span
    key_heads: Span
    rows: Span
    columns: Span

    @property
    def in_query(self) -> tuple[Span, ...]:
        return (*self.batch, self.rows, self.heads)

    @property
    def in_key(self) -> tuple[Span, ...]:
        return (*self.batch, self.columns, self.key_heads)

    @property
    def in_rows(self) -> tuple[Span, ...]:
        return (*self.batch, self.heads, self.rows)

    @property
    def in_scores(self) -> tuple[Span, ...]:
        return (*self.in_rows, self.columns)


class Tiling(NamedTuple):
    """A strip is the tiles that share their examples, heads and rows."""

    schedule: Schedule
    batch: tuple[Axis, ...]
    key_heads: Axis
    group: int
    rows: Axis
    columns: Axis

    def for_each_strip(self, body: Callable[[Tile, Carry], Carry], carry: Carry) -> Carry:
        """Gives `body` each strip's first tile."""
        axes = (*self.batch, self.key_heads, self.rows)
        strips = math.prod(axis.tiles for axis in axes)

        def step(index: Index, carry: Carry) -> Carry:
            # Going backwards lets a strip overwrite the rows that the next one repeats.
            rest = strips - 1 - index
            spans: list[Span] = []
            for axis in reversed(axes):
                spans.insert(0, axis.span(rest % axis.tiles))
                rest //= axis.tiles
            *batch, key_heads, rows = spans
            heads = Span(key_heads.start * self.group, key_heads.size * self.group)
            return body(Tile(tuple(batch), heads, key_heads, rows, self.columns.span(0)), carry)

        return self.schedule.loop(strips, strips, step, carry)


def choose_tiling(inputs: Inputs, schedule: Schedule, paging: Paging | None = None) -> Tiling:
    *batch, query_length, heads, _ = inputs.query.shape
    key_length, key_heads = inputs.key.shape[-3:-1]
    key_length = key_length if paging is None else paging.columns
    group = heads // key_heads
    rows = _even_tiles(
        query_length, min(schedule.rows, schedule.scores // schedule.columns // group)
    )
    # Few rows, as in decoding, leave room for more columns.
    widening = min(max(schedule.rows // (rows.tile * group), 1), 4)
    columns = _even_tiles(key_length, schedule.columns * widening)

    # Gathered keys take room too, and more of it than a few rows of scores.
    height = max(group * rows.tile, 0 if paging is None else inputs.key.shape[-1])
    room = schedule.scores // (height * columns.tile)
    outer: list[Axis] = []
    for length in (key_heads, *reversed(batch)):
        tile = max(d for d in range(1, min(length, max(room, 1)) + 1) if length % d == 0)
        outer.insert(0, Axis(length, tile))
        room //= tile
    return Tiling(schedule, tuple(outer[:-1]), outer[-1], group, rows, columns)


def _even_tiles(length: int, largest: int) -> Axis:
    tiles = -(-length // max(largest, _ALIGNMENT))
    return Axis(length, min(length, -(-length // (tiles * _ALIGNMENT)) * _ALIGNMENT))


def _window(array: Array, spans: Sequence[Span]) -> tuple[list[Index], list[int]]:
    starts: list[Index] = [0] * array.ndim
    sizes = list(array.shape)
    for axis, span in enumerate(spans):
        if sizes[axis] > span.size:
            starts[axis], sizes[axis] = span.start, span.size
    return [jnp.int32(start) for start in starts], sizes


def cut(array: Array, spans: Sequence[Span]) -> Array:
    """The block at `spans` along the leading axes. An axis of size 1 broadcasts."""
    starts, sizes = _window(array, spans)
    if tuple(sizes) == array.shape:
        return array
    return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)


def paste(array: Array, spans: Sequence[Span], block: Array) -> Array:
    block = block.astype(array.dtype)
    if block.shape == array.shape:
        return block
    starts, _ = _window(array, spans)
    return lax.dynamic_update_slice(array, block, starts, allow_negative_indices=False)


def accumulate(array: Array, spans: Sequence[Span], block: Array) -> Array:
    return paste(array, spans, cut(array, spans) + block)
