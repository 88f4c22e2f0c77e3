"""Plans the steps of a ring, and runs them.

At each step a device has a visitor, the keys and values of the device `shift` places before it,
and works on pairs of a chunk of its own queries and a chunk of the visitor's keys.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array, lax

from jax_flash.arguments import Options

Resident = TypeVar("Resident")
PyTree = Any


class Pair(NamedTuple):
    """Where two chunks start: in the local arrays, and in the whole sequences."""

    query_start: Any
    key_start: Any
    query_origin: Any
    key_origin: Any


class Leg(NamedTuple):
    """Consecutive steps that run the same code, and so form one loop."""

    # By how many places this step's visitor has just moved, and moves next. 0 at the two ends.
    arrives: int
    leaves: int
    pairs: np.ndarray  # (devices, steps, pairs of a step, fields of `Pair`)


def reach(options: Options) -> tuple[float, float]:
    """What is known at trace time of the least and greatest visible `key index - query index`."""
    offset = options.q_offset
    if not isinstance(offset, np.ndarray) or not offset.size:
        return -math.inf, math.inf
    left, right = (
        int(size.max()) if isinstance(size, np.ndarray) else math.inf
        for size in options.local_window_size
    )
    return int(offset.min()) - left, int(offset.max()) + (0 if options.is_causal else right)


def plan_legs(
    held: np.ndarray, queries: int, keys: int, bounds: tuple[float, float]
) -> tuple[Leg, ...]:
    """Takes `chunks_held`, the lengths of one chunk, and the `reach`.

    All devices run one program, so a step has as many pairs as its busiest device needs. The others
    fill up with empty pairs, whose tiles the backends skip. A step that none needs is left out.
    """
    devices, chunks = held.shape
    query_chunk, key_chunk = np.divmod(np.arange(chunks**2), chunks)
    steps = {}
    for shift in range(devices):
        rows = held[:, query_chunk] * queries
        columns = np.roll(held, shift, axis=0)[:, key_chunk] * keys
        distance = columns - rows
        is_empty = (distance + keys - 1 < bounds[0]) | (distance - queries + 1 > bounds[1])
        count = max((~is_empty).sum(axis=1).max(), shift == 0)
        if count:
            fields = np.broadcast_arrays(query_chunk * queries, key_chunk * keys, rows, columns)
            chosen = np.argsort(is_empty, axis=1, kind="stable")[:, :count, None]
            steps[shift] = np.take_along_axis(np.stack(fields, -1), chosen, 1).astype(np.int32)

    hops = [0, *np.diff(list(steps)).tolist(), 0]
    legs = itertools.groupby(
        zip(itertools.pairwise(hops), steps.values(), strict=True),
        lambda step: (step[0], step[1].shape),
    )
    return tuple(
        Leg(arrives, leaves, np.stack([pairs for _, pairs in leg], 1))
        for ((arrives, leaves), _), leg in legs
    )


@dataclasses.dataclass(frozen=True)
class Route:
    axes: tuple[str, ...]
    legs: tuple[Leg, ...]

    def circulate(
        self,
        work: Callable[[list[Pair], PyTree, Resident, PyTree], tuple[Resident, PyTree]],
        visitor: PyTree,
        resident: Resident,
        sums: PyTree = None,
    ) -> tuple[Resident, PyTree]:
        """Runs `resident, sums = work(pairs, visitor, resident, sums)` at each step.

        The sums belong to the visitor, and follow it one step behind. So both transfers of a step
        send what an earlier step left, and can run beside this one's work.
        """

        def step(leg: Leg, carry: PyTree, pairs: Array) -> tuple[PyTree, None]:
            visitor, resident, sums = carry
            next_visitor, sums = self._send(visitor, leg.leaves), self._send(sums, leg.arrives)
            return (next_visitor, *work([Pair(*p) for p in pairs], visitor, resident, sums)), None

        carry = visitor, resident, sums
        for leg in self.legs:
            pairs = lax.dynamic_index_in_dim(leg.pairs, lax.axis_index(self.axes), keepdims=False)
            if len(pairs) == 1:
                carry, _ = step(leg, carry, pairs[0])
            else:
                carry, _ = lax.scan(functools.partial(step, leg), carry, pairs)
        return carry[1:]

    def send_home(self, sums: PyTree) -> PyTree:
        """Returns what `circulate` left of the last visitor's sums to that visitor's device."""
        return self._send(sums, -sum(leg.arrives * leg.pairs.shape[1] for leg in self.legs))

    def _send(self, arrays: PyTree, places: int) -> PyTree:
        if not places:
            return arrays
        count = lax.axis_size(self.axes)
        moves = [(device, (device + places) % count) for device in range(count)]
        return jax.tree.map(lambda array: lax.ppermute(array, self.axes, moves), arrays)
