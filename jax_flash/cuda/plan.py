"""Chooses tiles, buffers and schedules, by rules on the problem.

Each kernel has a list of tilings from the fastest down, and takes the first that fits in shared
memory beside the operands that it stages there.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from jax_flash.cuda.device import Target
from jax_flash.cuda.layout import Sizes, ceil_div, round_up

MAX_HEAD_DIM = 256

_L2_BYTES = 28 << 20
_ROW_TERM_BYTES = 12
_TRANSPOSER_BYTES_PER_WARPGROUP = 4096
_QUEUE_AND_BARRIER_BYTES = 896
# What a consumer thread can spend on matrix products, leaving the rest for addresses and mods.
_PRODUCT_REGISTERS = 208


class Makes(enum.Flag):
    """What a kernel computes."""

    OUTPUT = enum.auto()
    QUERIES = enum.auto()
    KEYS = enum.auto()
    VALUES = enum.auto()
    OPERAND = enum.auto()


class Footprint(NamedTuple):
    """What it takes to stage an operand."""

    by_row: bool
    by_column: bool
    itemsize: int


@dataclasses.dataclass(frozen=True)
class Tiling:
    makes: Makes
    # The head dims in the products, multiples of 16.
    key_dim: int
    value_dim: int
    rows: int
    columns: int
    # Buffers for the tiles that an item holds, for those that stream past, and so on.
    held_stages: int = 1
    stream_stages: int = 2
    operand_stages: int = 2
    share_stages: int = 0
    borrows_transposers: bool = False
    # Pairwise operands that do not fit are read from global memory, which is slow.
    stages_pairs: bool = True
    tuning: int = 0

    @property
    def holds_keys(self) -> bool:
        return bool(self.makes & (Makes.KEYS | Makes.VALUES))

    @property
    def warpgroups(self) -> int:
        return (self.columns if self.holds_keys else self.rows) // 64

    def stage(self, operands: Mapping[int, Footprint]) -> tuple[dict[int, int], int]:
        """The offset of each staged operand, tiles first for their alignment, and a stage's size."""
        tiles = {
            position: _tile_bytes(self.rows, self.columns, operand.itemsize)
            for position, operand in operands.items()
            if operand.by_row and operand.by_column and self.stages_pairs
        }
        vectors = {
            position: 4 * (self.rows if by_row else self.columns if by_column else 4)
            for position, (by_row, by_column, _) in operands.items()
            if not (by_row and by_column)
        }
        *offsets, size = itertools.accumulate((tiles | vectors).values(), initial=0)
        return dict(zip(tiles | vectors, offsets, strict=True)), round_up(size, 1024 if tiles else 16)

    def shared_bytes(self, operands: Mapping[int, Footprint]) -> int:
        queries = _tile_bytes(self.rows, self.key_dim)
        if self.makes != Makes.OUTPUT:
            queries += _tile_bytes(self.rows, self.value_dim) + self.rows * _ROW_TERM_BYTES
        keys = _tile_bytes(self.columns, self.key_dim)
        if self.makes != Makes.VALUES:
            keys += _tile_bytes(self.columns, self.value_dim)
        held, streamed = (keys, queries) if self.holds_keys else (queries, keys)
        total = held * self.held_stages + streamed * self.stream_stages
        total += self.stage(operands)[1] * self.operand_stages + _QUEUE_AND_BARRIER_BYTES
        if self.share_stages:
            total += _tile_bytes(self.columns, self.rows) + self.share_stages * self.share_bytes
        elif self.holds_keys and any(x.by_row and x.by_column for x in operands.values()):
            total += 1024  # aligns the operands' tiles
        if not self.borrows_transposers:
            total += self.warpgroups * _TRANSPOSER_BYTES_PER_WARPGROUP
        return round_up(total, 1024)

    @property
    def share_bytes(self) -> int:
        """Of one step's float32 share of the queries' gradient."""
        return 128 * min(self.key_dim, 64) * 4


def _tile_bytes(rows: int, columns: int, itemsize: int = 2) -> int:
    return rows * round_up(columns * itemsize, 128)


@dataclasses.dataclass(frozen=True)
class Planner:
    target: Target
    sizes: Sizes
    operands: Mapping[int, Footprint]
    # Whether no mod or dropout needs registers, and no window or mask favours small tiles.
    is_plain: bool

    @property
    def dims(self) -> tuple[int, int]:
        return round_up(self.sizes.key_features, 16), round_up(self.sizes.value_features, 16)

    def forward(self) -> Tiling:
        key_dim, value_dim = self.dims

        def tilings() -> Iterator[Tiling]:
            # Narrow heads spend longer in the softmax than in the products, so a third warpgroup
            # pays unless its rows are mostly past the end.
            wasted = round_up(self.sizes.rows, 192) / round_up(self.sizes.rows, 128)
            if max(self.dims) <= 64:
                if wasted < 1.1 and self.is_plain:
                    yield Tiling(Makes.OUTPUT, *self.dims, 192, 128, 2, 2)
                    yield Tiling(Makes.OUTPUT, *self.dims, 192, 128, 1, 2)
                yield Tiling(Makes.OUTPUT, *self.dims, 128, 128, 2, 3)
            for columns in (128, 96, 80, 64, 32):
                if value_dim // 2 + columns * 3 // 4 <= 192:
                    tiling = Tiling(Makes.OUTPUT, key_dim, value_dim, 128, columns)
                    yield dataclasses.replace(tiling, held_stages=2)
                    yield tiling
                    if columns >= 64:
                        yield dataclasses.replace(tiling, borrows_transposers=True)

        return self._choose(tilings())

    def backward(self) -> list[Tiling]:
        """One kernel for all three gradients if they fit in registers, and else two or three."""
        if fused := self._first_that_fits(self._fused_tilings()):
            return [fused]
        both = self._first_that_fits(self._separate_tilings(Makes.KEYS | Makes.VALUES, least=48))
        parts = [Makes.QUERIES] if both else [Makes.VALUES, Makes.KEYS, Makes.QUERIES]
        return [*filter(None, [both]), *(self._choose(self._separate_tilings(x)) for x in parts)]

    def operand_gradient(self) -> Tiling:
        return self._choose(
            Tiling(Makes.OPERAND, *self.dims, 128, columns, held_stages)
            for held_stages, columns in itertools.product((2, 1), (128, 64, 32))
        )

    def _fused_tilings(self) -> Iterator[Tiling]:
        key_dim, value_dim = self.dims
        if max(self.dims) > 128:
            return
        # The two warpgroups split a tile of the queries' gradient by rows or by 64-column chunks.
        rows, key_dim = (128, key_dim) if max(self.dims) <= 64 else (64, max(key_dim, 80))
        everything = Makes.QUERIES | Makes.KEYS | Makes.VALUES
        for operands, held, shares in itertools.product((2, 1), repeat=3):
            yield Tiling(everything, key_dim, value_dim, rows, 128, held, 2, operands, shares)

    def _separate_tilings(self, makes: Makes, least: int = 16) -> Iterator[Tiling]:
        key_dim, value_dim = self.dims
        sums = key_dim * bool(makes & ~Makes.VALUES) + value_dim * bool(makes & Makes.VALUES)
        for streamed in (96, 64, 48, 32, 16):
            if streamed >= least and sums // 2 + streamed <= _PRODUCT_REGISTERS:
                shape = (128, streamed) if makes == Makes.QUERIES else (streamed, 128)
                for borrows in (False, True):
                    yield Tiling(makes, *self.dims, *shape, borrows_transposers=borrows)

    def _first_that_fits(self, tilings: Iterable[Tiling]) -> Tiling | None:
        room = self.target.shared_bytes
        return next((x for x in tilings if x.shared_bytes(self.operands) <= room), None)

    def _choose(self, tilings: Iterable[Tiling]) -> Tiling:
        staged = list(tilings)
        unstaged = [dataclasses.replace(x, stages_pairs=False) for x in staged]
        if tiling := self._first_that_fits(staged + unstaged):
            return tiling
        raise ValueError(f"The mods read too many arrays ({len(self.operands)}) for one kernel.")


class Parts(NamedTuple):
    """How the queries that meet one tile of keys are shared out among blocks."""

    of_heads: int
    of_rows: int
    row_tiles: int  # in each part


def parts(target: Target, sizes: Sizes, tiling: Tiling) -> Parts:
    """One part, unless that would leave much of the GPU idle."""
    items = sizes.examples * sizes.key_heads * ceil_div(sizes.columns, tiling.columns)
    divisors = [count for count in range(1, sizes.group + 1) if sizes.group % count == 0]
    of_heads = next((x for x in divisors if items * x >= 1.5 * target.multiprocessors), sizes.group)
    row_tiles = ceil_div(sizes.rows, tiling.rows)
    # Fewer than four steps would not pay for their partial sums.
    of_rows = max(1, min(target.multiprocessors // (items * of_heads), row_tiles // 4))
    each = ceil_div(row_tiles, of_rows)
    return Parts(of_heads, ceil_div(row_tiles, each), each)


def section(target: Target, units: int, tiles: int, least: int = 1) -> int:
    """How many units run interleaved: two items a block, so that short ones can fill the tail."""
    wanted = max(least, ceil_div(2 * target.multiprocessors, tiles))
    return ceil_div(units, max(1, units // wanted))


def backward_section(target: Target, sizes: Sizes, tiling: Tiling, units: int, causal: bool) -> int:
    """A block waits less for its turn at the queries' gradient if the one before it started long
    ago, but what that one left behind should still be in L2."""
    step_bytes = 2 * tiling.rows * (tiling.key_dim + tiling.value_dim) + tiling.share_bytes
    steps = sizes.group * sizes.rows / tiling.rows / (2 if causal else 1)
    least = min(max(int(_L2_BYTES / (steps * step_bytes)), 8), 32)
    return section(target, units, ceil_div(sizes.columns, tiling.columns), least)


def run_length(target: Target, items: int, steps: int) -> int:
    """How many of its `steps` each item of an operand's gradient sums, for about three waves."""
    runs = max(1, min(3 * target.multiprocessors // items, steps // 4))
    return ceil_div(steps, runs)
