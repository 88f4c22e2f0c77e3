"""Chooses tiles for the mma.sync kernels, for whatever shared memory the GPU has."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import ClassVar

from jax_flash.cuda.device import Target
from jax_flash.cuda.layout import Sizes, ceil_div, round_up
from jax_flash.cuda.tiling import ROW_TERM_BYTES, Constant, Makes, Tiling

MAX_KEY_DIM, MAX_VALUE_DIM = 576, 512
# Up to this many queries, a tile packs the heads of a group.
FEW_QUERIES = 32

_WIDEST_SLICE = 256
# What a thread can spend on matrix products, leaving the rest for addresses and mods.
_PRODUCT_REGISTERS = 192
# With up to 255 registers a thread, no more warps fit on a multiprocessor.
_MOST_WARPS = 8
_TILE_ALIGNMENT = 128
# 32 steps, and a few words before and after a kernel's tiles.
_STEP_LIST_BYTES = 32 * 48 + 2 * _TILE_ALIGNMENT
_RESERVED_BYTES_PER_BLOCK = 1024


_EVERYTHING = Makes.QUERIES | Makes.KEYS | Makes.VALUES


class DoesNotFit(ValueError):
    """Not even the smallest tiles fit in shared memory."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PortableTiling(Tiling):
    family: ClassVar[str] = "sm80"
    itemsize: int
    cache_itemsize: int
    warps: int
    # How many 16-row fragments of the held tile a warp owns.
    fragments: int
    # A step may take its queries in several passes, to spare registers.
    passes: int = 1
    # Two warps may hold the same keys. Each makes one pass, and half of the features of the sums.
    team: int = 1
    reads_keys_once: bool = False
    # Asking for more shared memory than is used keeps further blocks off a multiprocessor.
    least_shared_bytes: int = 0

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def held(self) -> int:
        return 16 * self.warps // self.team * self.fragments

    @property
    def streamed(self) -> int:
        return self.rows if self.holds_keys else self.columns

    @property
    def widens_tiles(self) -> bool:
        """An fp8 cache is converted in registers, unless many warps would each convert all."""
        return self.cache_itemsize < self.itemsize and self.held >= 64

    @property
    def shared_bytes(self) -> int:
        used = self._forward_bytes if self.makes == Makes.OUTPUT else self._backward_bytes
        return max(used + _STEP_LIST_BYTES, self.least_shared_bytes)

    @property
    def _backward_bytes(self) -> int:
        width = self.key_dim + self.value_dim
        terms = round_up(self.rows * ROW_TERM_BYTES, _TILE_ALIGNMENT)
        queries = self.rows * width * self.itemsize + terms
        keys = self.columns * width * self.itemsize
        held, streamed = (keys, queries) if self.holds_keys else (queries, keys)
        if self.makes == Makes.OPERAND:
            held, streamed = 0, queries + keys
        if self.is_fused:
            # The scores' cotangents, padded along either axis, and a team's weights.
            padding = 16 * (self.columns if self.itemsize == 2 else self.rows)
            held += self.team * self.rows * self.columns * self.itemsize + padding
        return held + streamed * self.stream_stages

    @property
    def _forward_bytes(self) -> int:
        keys = self.columns * (self.key_dim + self.value_dim // self.slices)
        held = self.held * self.key_dim + (keys if self.widens_tiles else 0)
        return held * self.itemsize + self.stream_stages * keys * self.cache_itemsize

    @property
    def registers(self) -> int:
        """A thread's sums and scores."""
        shares = self.slices * self.team
        key_sum, value_sum = self.key_dim // shares // 2, self.value_dim // shares // 2
        scores = self.streamed // self.passes // 2
        each = {
            Makes.OUTPUT: value_sum + scores,
            Makes.VALUES: value_sum + scores,
            Makes.KEYS: key_sum + 2 * scores,
            Makes.QUERIES: key_sum + 2 * scores,
            Makes.KEYS | Makes.VALUES: key_sum + value_sum + 2 * scores,
            Makes.OPERAND: 3 * scores,
        }[self.makes & ~Makes.QUERIES if self.is_fused else self.makes]
        # Weights in float32 take as many again as the scores, and are not freed as they are made.
        return self.fragments * (each + (scores if self.itemsize == 4 else 0))

    def resident_blocks(self, target: Target) -> int:
        reserved = _RESERVED_BYTES_PER_BLOCK
        by_memory = (target.shared_bytes + reserved) // (self.shared_bytes + reserved)
        return min(by_memory, _MOST_WARPS // self.warps)

    def constants(self) -> dict[str, Constant]:
        return super().constants() | {
            "kFragments": self.fragments,
            "kTeamWarps": self.team,
            "kWidensTiles": self.widens_tiles,
            "kRowsAtOnce": self.rows // self.passes,
            "kReadsKeysOnce": self.reads_keys_once,
        }


@dataclasses.dataclass(frozen=True)
class PortablePlanner:
    target: Target
    sizes: Sizes
    itemsize: int
    # Heads cannot share a tile if each skips tiles of its own.
    may_pack: bool
    has_fp8_cache: bool = False

    def forward(self) -> Tiling:
        if self.sizes.rows <= FEW_QUERIES:
            return self._evened(self._first_that_fits(self._decoding_tilings()))
        return self._cheapest(Makes.OUTPUT)

    def backward(self) -> list[Tiling]:
        together = sum(self.sizes.dims) // 2 + 48 <= _PRODUCT_REGISTERS
        if together and (fused := self._fused_tilings()):
            return [min(fused, key=self._cost)]
        parts = [Makes.KEYS | Makes.VALUES] if together else [Makes.VALUES, Makes.KEYS]
        return [self._cheapest(makes) for makes in (*parts, Makes.QUERIES)]

    def operand_gradient(self) -> Tiling:
        return self._cheapest(Makes.OPERAND)

    def _tiling(
        self, makes: Makes, warps: int, fragments: int, streamed: int, stages: int, team: int = 1
    ) -> PortableTiling:
        key_dim, value_dim = self.sizes.dims
        slices = 1
        if makes in (Makes.OUTPUT, Makes.VALUES):
            slices = ceil_div(value_dim, _WIDEST_SLICE)
            value_dim = round_up(value_dim, 16 * slices)
        elif makes in (Makes.KEYS, Makes.QUERIES):
            slices = ceil_div(key_dim, _WIDEST_SLICE)
            key_dim = round_up(key_dim, 16 * slices)
        elif makes == _EVERYTHING:
            # Each warp makes 16 rows of the queries' gradient, and a multiple of 16 columns.
            key_dim = round_up(key_dim, 16 * max(team, 16 * warps // streamed))
            value_dim = round_up(value_dim, 16 * team)
        held = 16 * warps // team * fragments
        rows, columns = (
            (streamed, held) if makes & (Makes.KEYS | Makes.VALUES) else (held, streamed)
        )
        return PortableTiling(
            makes=makes,
            rows=rows,
            columns=columns,
            key_dim=key_dim,
            value_dim=value_dim,
            stream_stages=stages,
            slices=slices,
            itemsize=self.itemsize,
            cache_itemsize=1 if self.has_fp8_cache else self.itemsize,
            warps=warps,
            fragments=fragments,
            team=team,
            passes=team,
        )

    def _fused_tilings(self) -> list[PortableTiling]:
        """Fewer than 128 keys a block would not pay for the traffic of the queries' sums."""
        shapes = itertools.product([(4, 2, 1), (8, 1, 1), (8, 2, 2)], (64, 32), (1, 2))
        tilings = (
            dataclasses.replace(
                self._tiling(_EVERYTHING, warps, fragments, streamed, 2, team), passes=passes
            )
            for (warps, fragments, team), streamed, passes in shapes
            if streamed // passes >= 32 and passes >= team
        )
        return [
            tiling
            for tiling in tilings
            if tiling.registers <= _PRODUCT_REGISTERS and tiling.resident_blocks(self.target)
        ]

    def _decoding_tilings(self) -> Iterator[PortableTiling]:
        """Small blocks, several to a multiprocessor, with many bytes in flight."""
        rows, group = self.sizes.rows, self.sizes.group if self.may_pack else 1
        row_bytes = sum(self.sizes.dims) * self.itemsize
        widest = 64 if row_bytes <= 256 else 32
        for most_warps, columns, stages in itertools.product((4, 2, 1), (widest, 16), (2, 1)):
            pack = max(x for x in range(1, min(group, 16 * most_warps) + 1) if group % x == 0)
            warps = next(x for x in (1, 2, 4) if 16 * x >= rows * pack or x == most_warps)
            tiling = self._tiling(Makes.OUTPUT, warps, 1, columns, stages)
            if stages > 1 or columns == 16:
                once = (
                    pack == self.sizes.group and rows * pack <= tiling.held and tiling.slices == 1
                )
                yield dataclasses.replace(
                    tiling, pack=pack, rows=tiling.held // pack, reads_keys_once=once
                )

    def _evened(self, tiling: PortableTiling) -> PortableTiling:
        """Gives each of a multiprocessor's four schedulers as many warps, lest some blocks lag."""
        blocks = tiling.resident_blocks(self.target) * tiling.warps // 4 * 4 // tiling.warps
        if not blocks:
            return tiling
        too_much = (self.target.shared_bytes + _RESERVED_BYTES_PER_BLOCK) // (blocks + 1)
        return dataclasses.replace(tiling, least_shared_bytes=too_much)

    def _first_that_fits(self, tilings: Iterable[PortableTiling]) -> PortableTiling:
        for tiling in tilings:
            if tiling.shared_bytes <= self.target.shared_bytes:
                return tiling
        raise DoesNotFit(
            f"head dims {self.sizes.key_features} and {self.sizes.value_features} with "
            f"{8 * self.itemsize} bits do not fit in {self.target.shared_bytes // 1024} KB "
            "of shared memory"
        )

    def _cheapest(self, makes: Makes) -> Tiling:
        shapes = itertools.product((4, 8, 2, 1), (2, 1), (128, 64, 48, 32, 16), (2, 1))
        tilings = (self._tiling(makes, *shape) for shape in shapes)
        possible = (x for x in tilings if x.registers <= _PRODUCT_REGISTERS and x.held <= 128)
        return self._first_that_fits(sorted(possible, key=self._cost))

    def _cost(self, tiling: PortableTiling) -> float:
        """A rough time for each score."""
        # Each fragment reads all of the streamed tile unless it shares the loads, and each step
        # has a barrier, and the held tile to read again. A team exchanges its scores.
        work = 1 + 0.6 / tiling.fragments + 16 / tiling.streamed + 16 / tiling.held
        work += 0.2 * (tiling.team - 1)
        blocks = max(1, tiling.resident_blocks(self.target))
        # A block that is alone has nothing to fill its barriers with.
        work *= 1.1 if blocks == 1 else 1
        warps = blocks * tiling.warps
        idle = (_MOST_WARPS / warps) ** 0.6 * (1.25 if tiling.stream_stages == 1 else 1)
        return work * idle
