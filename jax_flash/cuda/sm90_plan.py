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
from jax_flash.cuda.tiling import ROW_TERM_BYTES, Constant, Footprint, Makes, Tiling

MAX_HEAD_DIM = 256

_TRANSPOSER_BYTES_PER_WARPGROUP = 4096
_QUEUE_AND_BARRIER_BYTES = 896
# What a consumer thread can spend on matrix products, leaving the rest for addresses and mods.
_FORWARD_REGISTERS, _BACKWARD_REGISTERS = 192, 208


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperTiling(Tiling):
    family: ClassVar[str] = "sm90"
    operands: tuple[Footprint, ...]
    held_stages: int = 1
    operand_stages: int = 2
    share_stages: int = 0
    borrows_transposers: bool = False

    @property
    def warpgroups(self) -> int:
        return (self.columns if self.holds_keys else self.rows) // 64

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def share_floats(self) -> int:
        return 128 * min(self.key_dim, 64)

    @property
    def shared_bytes(self) -> int:
        queries = _tile_bytes(self.rows, self.key_dim)
        if self.makes != Makes.OUTPUT:
            queries += _tile_bytes(self.rows, self.value_dim) + self.rows * ROW_TERM_BYTES
        keys = _tile_bytes(self.columns, self.key_dim)
        if self.makes != Makes.VALUES:
            keys += _tile_bytes(self.columns, self.value_dim)
        held, streamed = (keys, queries) if self.holds_keys else (queries, keys)
        total = held * self.held_stages + streamed * self.stream_stages
        total += self._operand_stage_bytes * self.operand_stages + _QUEUE_AND_BARRIER_BYTES
        if self.is_fused:
            total += (
                _tile_bytes(self.columns, self.rows) + self.share_stages * self.share_floats * 4
            )
        elif self.holds_keys and self._operand_tiles:
            total += 1024  # aligns them
        if not self.borrows_transposers:
            total += self.warpgroups * _TRANSPOSER_BYTES_PER_WARPGROUP
        return round_up(total, 1024)

    def staged(self) -> dict[Footprint, int]:
        # Tiles come first, for their alignment.
        operands = sorted(self.operands, key=lambda operand: not operand.is_pairwise)
        offsets = itertools.accumulate(map(self._staged_bytes, operands), initial=0)
        return dict(zip(operands, offsets, strict=False))

    def wgmma_widths(self) -> set[int]:
        streamed = self.rows if self.holds_keys else self.columns
        return {streamed, self.key_dim, self.value_dim, min(self.key_dim, 64)}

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
            "kShareStages": self.share_stages,
            "kOperandStages": self.operand_stages if self.operands else 0,
            "kOperandStageBytes": self._operand_stage_bytes,
            "kOperandTiles": self._operand_tiles,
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
    # A window or short documents would leave most of a tall tile hidden.
    favours_short_tiles: bool

    def forward(self) -> Tiling:
        return self._choose(self._forward_tilings())

    def backward(self) -> list[Tiling]:
        """One kernel for all three gradients if they fit in registers, and else two or three."""
        if fused := self._first_that_fits(self._fused_tilings()):
            return [fused]
        both = self._first_that_fits(self._separate_tilings(Makes.KEYS | Makes.VALUES, least=48))
        parts = [Makes.QUERIES] if both else [Makes.VALUES, Makes.KEYS, Makes.QUERIES]
        return [*filter(None, [both]), *(self._choose(self._separate_tilings(x)) for x in parts)]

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
            if padding < 1.2 and not self.favours_short_tiles:
                yield self._tiling(Makes.OUTPUT, 192, 128, held_stages=2)
                yield self._tiling(Makes.OUTPUT, 192, 128)
            yield self._tiling(Makes.OUTPUT, 128, 128, held_stages=2, stream_stages=3)
        for columns in (128, 96, 80, 64, 32):
            if self.sizes.dims[1] // 2 + columns * 3 // 4 <= _FORWARD_REGISTERS:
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
        for operands, held, shares in itertools.product((2, 1), repeat=3):
            yield self._tiling(
                Makes.QUERIES | Makes.KEYS | Makes.VALUES,
                rows,
                128,
                key_dim=key_dim,
                held_stages=held,
                operand_stages=operands,
                share_stages=shares,
            )

    def _separate_tilings(self, makes: Makes, least: int = 16) -> Iterator[HopperTiling]:
        key_dim, value_dim = self.sizes.dims
        sums = key_dim * bool(makes & ~Makes.VALUES) + value_dim * bool(makes & Makes.VALUES)
        for streamed in (96, 64, 48, 32, 16):
            if streamed >= least and sums // 2 + streamed <= _BACKWARD_REGISTERS:
                shape = (128, streamed) if makes == Makes.QUERIES else (streamed, 128)
                for borrows in (False, True):
                    yield self._tiling(makes, *shape, borrows_transposers=borrows)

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
