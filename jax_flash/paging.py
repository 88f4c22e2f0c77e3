"""Where the keys of a paged cache lie, as a draft and as the expression that a backend gets."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from jax_flash.ir.build import convert, op
from jax_flash.ir.captures import AnyArray, View
from jax_flash.ir.expr import COLUMN, lookup
from jax_flash.ir.outside import Outside
from jax_flash.ir.split import Splitter
from jax_flash.problem import Paging


class Cache(NamedTuple):
    """What a paged call adds to its checked options."""

    page_table: AnyArray  # int32
    pages: int
    page_size: int
    # Each is a scalar, or has an entry for each query head.
    key_scale: AnyArray | None
    value_scale: AnyArray | None


@dataclasses.dataclass(frozen=True)
class PagingDraft:
    table: int  # the position of the page table among the arrays
    pages: int
    page_size: int


def describe_paging(draft: PagingDraft, outside: Outside, scores: Splitter) -> Paging:
    """The backend reads the table itself, so that XLA launches nothing to find the slots."""
    table = outside.table(View(draft.table, (None,)))
    entries = table.shape[-1]
    # Without a sign, division by a literal is cheap, and one minimum clamps both ends.
    column = convert(COLUMN, np.uint32)
    entry = op("min", op("div", column, draft.page_size), entries - 1)
    named = lookup(scores.operand(table).detail, np.int32, convert(entry, np.int32))
    page = op("min", convert(named, np.uint32), draft.pages - 1)
    slot = op("add", op("mul", page, draft.page_size), op("rem", column, draft.page_size))
    return Paging(convert(slot, np.int32), entries * draft.page_size)
