"""Chooses tiles and buffers for the Hopper kernels.

Each kernel has a list of tilings from the fastest down, and takes the first that fits in shared
memory beside the operands that it stages there.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from jax_flash.cuda.device import Target
from jax_flash.cuda.layout import Sizes, round_up
from jax_flash.cuda.tiling import ROW_TERM_BYTES, Constant, Footprint, Makes, Reach, Tiling

MAX_HEAD_DIM = 256

_TRANSPOSER_BYTES_PER_WARPGROUP = 4096
_QUEUE_AND_BARRIER_BYTES = 896
_ADDEND_BYTES_PER_ROW = 32
# What a consumer thread can spend on matrix products, leaving the rest for addresses and mods.
_FORWARD_REGISTERS, _BACKWARD_REGISTERS = 192, 208


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperTiling(Tiling):
    family: ClassVar[str] = "sm90"
    operands: tuple[Footprint, ...]
    held_stages: int = 1
    operand_stages: int = 2
    parcel_stages: int = 0
    borrows_transposers: bool = False
    adds_terms: bool = False  # see addends.cuh

    @property
    def warpgroups(self) -> int:
        return 2 if self.holds_keys else self.rows // 64

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def share_columns(self) -> list[int]:
        """Of each warpgroup's 64 rows of the queries' gradient; see outbox.cuh."""
        second = self.key_dim - (0 if self.rows == 128 else 64)
        return [min(max(columns, 32), 64) for columns in (self.key_dim, second)]

    @property
    def share_floats(self) -> int:
        return 64 * sum(self.share_columns)

    @property
    def shared_bytes(self) -> int:
        queries = _tile_bytes(self.rows, self.key_dim)
        if self.makes != Makes.OUTPUT:
            queries += _tile_bytes(self.rows, self.value_dim) + self.rows * ROW_TERM_BYTES
        keys = _tile_bytes(self.columns, self.key_dim)
        values = _tile_bytes(self.columns, self.value_dim)
        if self.holds_keys:
            total = keys * self.held_stages + values + queries * self.stream_stages
            total += self.adds_terms * _ADDEND_BYTES_PER_ROW * self.rows * (self.stream_stages + 1)
        else:
            total = queries * self.held_stages + (keys + values) * self.stream_stages
        total += self._operand_stage_bytes * self.operand_stages + _QUEUE_AND_BARRIER_BYTES
        if self.is_fused:
            parcel = max(4 * self.share_floats, keys, values)
            total += _tile_bytes(self.columns, self.rows) + parcel * self.parcel_stages
        elif self.holds_keys:
            # The factors, and what aligns the operands after the kernel's unused members.
            total += 4 * self.rows * self.columns + 1024 * (2 if self._operand_tiles else 1)
        if not self.borrows_transposers and not self.is_fused:
            total += self.warpgroups * _TRANSPOSER_BYTES_PER_WARPGROUP
        return round_up(total, 1024)

    def staged(self) -> dict[Footprint, int]:
        # Tiles come first, for their alignment.
        operands = sorted(self.operands, key=lambda operand: not operand.is_pairwise)
        offsets = itertools.accumulate(map(self._staged_bytes, operands), initial=0)
        return dict(zip(operands, offsets, strict=False))

    def wgmma_widths(self) -> set[int]:
        streamed = self.rows if self.holds_keys else self.columns
        return {streamed, self.key_dim, self.value_dim, *self.share_columns}

    def constants(self) -> dict[str, Constant]:
        # Between them they hold all of the registers that the block starts with.
        forward_registers = {2: (40, 232), 3: (32, 160)}[self.warpgroups]
        producer, consumer = (24, 240) if self.holds_keys else forward_registers
        return super().constants() | {
            "kIsHopper": True,
            "kWarpgroups": self.warpgroups,
            "kProducerRegisters": producer,
            "kConsumerRegisters": consumer,
            "kHeldStages": self.held_stages,
            "kParcelStages": self.parcel_stages,
            "kOperandStages": self.operand_stages if self.operands else 0,
            "kOperandStageBytes": self._operand_stage_bytes,
            "kOperandTiles": self._operand_tiles,
            "kAddsTerms": self.adds_terms,
            "kBorrowsTransposers": self.borrows_transposers,
        }

    @property
    def _operand_tiles(self) -> int:
        return sum(operand.is_pairwise for operand in self.operands)

    @property
    def _operand_stage_bytes(self) -> int:
        size = sum(map(self._staged_bytes, self.operands))
        return round_up(size, 1024 if self._operand_tiles else 16)

    def _staged_bytes(self, operand: Footprint) -> int:
        if operand.is_pairwise:
            return _tile_bytes(self.rows, self.columns, operand.itemsize)
        if operand.by_distance:
            return 4 * (self.rows + self.columns)
        return 4 * (self.rows if operand.by_row else self.columns if operand.by_column else 4)


def _tile_bytes(rows: int, columns: int, itemsize: int = 2) -> int:
    return rows * round_up(columns * itemsize, 128)


@dataclasses.dataclass(frozen=True)
class HopperPlanner:
    target: Target
    sizes: Sizes
    operands: tuple[Footprint, ...]
    reach: Reach
    has_plain_scores: bool = True  # no score function and no dropout

    def forward(self) -> Tiling:
        return self._choose(self._forward_tilings())

    def backward(self) -> list[Tiling]:
        """One kernel for all three gradients if they fit, and else two."""
        if fused := self._first_that_fits(self._fused_tilings()):
            return [fused]
        return [self._choose(self._wide_tilings()), self._choose(self._query_gradient_tilings())]

    def operand_gradient(self) -> Tiling:
        return self._choose(
            self._tiling(Makes.OPERAND, 128, columns, held_stages=held_stages)
            for held_stages, columns in itertools.product((2, 1), (128, 64, 32))
        )

    def _tiling(self, makes: Makes, rows: int, columns: int, **more: Any) -> HopperTiling:
        key_dim, value_dim = self.sizes.dims
        more = {"key_dim": key_dim, "value_dim": value_dim, **more}
        return HopperTiling(makes=makes, rows=rows, columns=columns, operands=self.operands, **more)

    def _forward_tilings(self) -> Iterator[HopperTiling]:
        if max(self.sizes.dims) <= 64:
            # Narrow heads spend longer in the softmax than in the products, so a third warpgroup
            # pays unless many of its rows are wasted.
            padding = round_up(self.sizes.rows, 192) / round_up(self.sizes.rows, 128)
            is_mostly_edge = self.reach != Reach.ALL and self.sizes.rows < 1024
            if padding < 1.2 and not self.reach.is_local and not is_mostly_edge:
                yield self._tiling(Makes.OUTPUT, 192, 128, held_stages=2)
                yield self._tiling(Makes.OUTPUT, 192, 128)
            yield self._tiling(Makes.OUTPUT, 128, 128, held_stages=2, stream_stages=3)
        value_dim = self.sizes.dims[1]
        widths = [
            x for x in (128, 96, 80, 64, 32) if (2 * value_dim + 3 * x) / 4 <= _FORWARD_REGISTERS
        ]
        if self.sizes.columns <= 512:
            # Short items gain more from a second buffer of queries than from wide tiles.
            yield from (
                self._tiling(Makes.OUTPUT, 128, x, held_stages=2) for x in widths if x >= 64
            )
        for columns in widths:
            yield self._tiling(Makes.OUTPUT, 128, columns, held_stages=2)
            yield self._tiling(Makes.OUTPUT, 128, columns)
            if columns >= 64:
                yield self._tiling(Makes.OUTPUT, 128, columns, borrows_transposers=True)

    def _fused_tilings(self) -> Iterator[HopperTiling]:
        key_dim, widest = self.sizes.dims[0], max(self.sizes.dims)
        if widest > 128:
            return
        # The two warpgroups split a tile of the queries' gradient by rows or by 64-column chunks.
        rows, key_dim = (128, key_dim) if widest <= 64 else (64, max(key_dim, 80))
        adding = (self.has_plain_scores, False)
        for parcels, operands, held, adds_terms in itertools.product(*[(2, 1)] * 3, adding):
            yield self._tiling(
                Makes.QUERIES | Makes.KEYS | Makes.VALUES,
                rows,
                128,
                key_dim=key_dim,
                held_stages=held,
                operand_stages=operands,
                parcel_stages=parcels,
                adds_terms=adds_terms,
            )

    def _wide_tilings(self) -> Iterator[HopperTiling]:
        for rows in self._streamed(max(self.sizes.dims)):
            for operands in (2, 1):
                yield self._tiling(Makes.KEYS | Makes.VALUES, rows, 64, operand_stages=operands)

    def _query_gradient_tilings(self) -> Iterator[HopperTiling]:
        for columns in self._streamed(self.sizes.dims[0]):
            for borrows in (False, True):
                yield self._tiling(Makes.QUERIES, 128, columns, borrows_transposers=borrows)

    @staticmethod
    def _streamed(sum_dim: int) -> list[int]:
        """How many positions a step may take, with two products beside a sum of this width."""
        return [x for x in (96, 64, 48, 32, 16) if sum_dim // 2 + x <= _BACKWARD_REGISTERS]

    def _first_that_fits(self, tilings: Iterable[HopperTiling]) -> Tiling | None:
        return next((x for x in tilings if x.shared_bytes <= self.target.shared_bytes), None)

    def _choose(self, tilings: Iterable[HopperTiling]) -> Tiling:
        """Operands that do not fit are read from global memory, which is slow."""
        vectors = tuple(operand for operand in self.operands if not operand.is_pairwise)
        listed = list(tilings)
        tiling = self._first_that_fits(
            dataclasses.replace(tiling, operands=operands)
            for operands in (self.operands, vectors, ())
            for tiling in listed
        )
        assert tiling is not None, "every list has a tiling that fits with no operand"
        return tiling
