"""What the planners of both kernel families decide for one kernel."""

from __future__ import annotations

import abc
import dataclasses
import enum
from typing import ClassVar, NamedTuple

from jax_flash.problem import Problem

Constant = bool | int | str

ROW_TERM_BYTES = 12


class Makes(enum.Flag):
    """What a kernel computes."""

    OUTPUT = enum.auto()
    QUERIES = enum.auto()
    KEYS = enum.auto()
    VALUES = enum.auto()
    OPERAND = enum.auto()


class Reach(enum.Enum):
    """Roughly which keys a query sees."""

    ALL = enum.auto()
    CAUSAL = enum.auto()
    MASKED = enum.auto()  # which tends to hide as much
    WINDOW = enum.auto()
    DOCUMENT = enum.auto()

    @classmethod
    def of(cls, problem: Problem) -> Reach:
        if problem.band.lower is not None:
            return cls.WINDOW
        if problem.segments is not None:
            return cls.DOCUMENT
        if problem.band.upper is not None:
            return cls.CAUSAL
        return cls.ALL if problem.mask is None else cls.MASKED

    @property
    def is_local(self) -> bool:
        return self in (Reach.WINDOW, Reach.DOCUMENT)


class Footprint(NamedTuple):
    """What it takes to stage an operand in shared memory."""

    position: int
    by_row: bool
    by_column: bool
    itemsize: int
    by_distance: bool = False

    @property
    def is_pairwise(self) -> bool:
        return self.by_row and self.by_column


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    """All that the small kernels around attention need to know."""

    # Of the score matrix: queries and keys.
    rows: int
    columns: int
    # The head dims in the products, multiples of 16.
    key_dim: int = 0
    value_dim: int = 0
    makes: Makes = Makes.OUTPUT
    # How many heads a tile holds of each query.
    pack: int = 1

    def constants(self) -> dict[str, Constant]:
        return {
            "kIsHopper": False,
            "kAddsTerms": False,
            "kTileRows": self.rows,
            "kTileColumns": self.columns,
            "kKeyDim": self.key_dim,
            "kValueDim": self.value_dim,
            "kPack": self.pack,
            "kMakesQueries": Makes.QUERIES in self.makes,
            "kMakesKeys": Makes.KEYS in self.makes,
            "kMakesValues": Makes.VALUES in self.makes,
        }

    def staged(self) -> dict[Footprint, int]:
        """The operands that pass through shared memory, and their offsets there."""
        return {}

    def wgmma_widths(self) -> set[int]:
        return set()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling(Tiles, abc.ABC):
    """An attention kernel holds a tile of queries or of keys, and streams the other past it."""

    # The kernels' folder.
    family: ClassVar[str]
    stream_stages: int = 2
    # A sum that is too wide for registers is cut into slices, each made by a block of its own.
    slices: int = 1

    @property
    def holds_keys(self) -> bool:
        return bool(self.makes & (Makes.KEYS | Makes.VALUES))

    @property
    def is_fused(self) -> bool:
        """Whether blocks that hold keys also sum the queries' gradient between them."""
        return self.holds_keys and Makes.QUERIES in self.makes

    @property
    def share_floats(self) -> int:
        """In one step's share of the queries' gradient."""
        return self.rows * self.key_dim

    @property
    @abc.abstractmethod
    def threads(self) -> int: ...

    @property
    @abc.abstractmethod
    def shared_bytes(self) -> int: ...

    def constants(self) -> dict[str, Constant]:
        return super().constants() | {
            "kSharedBytes": self.shared_bytes,
            "kStreamStages": self.stream_stages,
            "kSlices": self.slices,
        }
