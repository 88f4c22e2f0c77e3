"""Which mesh axes split which axes of a call, and what each device then does."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_flash.core.backends import Executor
from jax_flash.core.operation import Call, Layout

MeshAxes = tuple[str, ...]
# The position of a batch axis, or a name from `Layout`.
CallAxis = int | str
# Takes an `Executor` and the flat arguments of a call.
ShardFunction = Callable[..., list[Array]]


def call_axes(layout: Layout, batch_rank: int, rank: int) -> list[CallAxis | None]:
    named = [*range(batch_rank), *layout.value]
    return named + [None] * (rank - len(named))


def mesh_axes(spec: Iterable[Any], rank: int) -> list[MeshAxes]:
    """The mesh axes that split each axis of an array."""
    split = [(e,) if isinstance(e, str) else e if isinstance(e, tuple) else () for e in spec]
    return split + [()] * (rank - len(split))


@dataclasses.dataclass(frozen=True)
class Plan:
    mesh_shape: Mapping[str, int]
    batch_rank: int
    splits: Mapping[CallAxis, MeshAxes]

    @classmethod
    def choose(
        cls, mesh_shape: Mapping[str, int], query: Any, key: Any, specs: Sequence[Iterable[Any]]
    ) -> Plan:
        """Follows the specs of the query, and then of the key, wherever they split evenly."""
        batch_rank = query.ndim - 3
        sizes = dict(zip(call_axes(Layout.QUERY, batch_rank, query.ndim), query.shape, strict=True))

        def dividing(axes: MeshAxes, size: int) -> MeshAxes:
            while size % math.prod(mesh_shape[axis] for axis in axes):
                axes = axes[:-1]
            return axes if size > 1 else ()

        splits: dict[CallAxis, MeshAxes] = dict.fromkeys([*range(batch_rank), "rows", "heads"], ())
        for layout, spec in zip((Layout.QUERY, Layout.KEY), specs, strict=False):
            axes = call_axes(layout, batch_rank, query.ndim)
            for axis, split in zip(axes, mesh_axes(spec, query.ndim), strict=True):
                axis = "heads" if axis == "key_heads" else axis
                if axis is not None and not splits[axis]:
                    taken = {name for names in splits.values() for name in names}
                    splits[axis] = dividing(tuple(a for a in split if a not in taken), sizes[axis])
        key_heads = dividing(splits["heads"], key.shape[-2])
        if key_heads != splits["heads"] and len(specs) > 1:
            # Too few to go round. Splitting them further than they come would gather dK and dV.
            key_heads = key_heads[: len(mesh_axes(specs[1], key.ndim)[-2])]
        splits["key_heads"] = key_heads
        return cls(mesh_shape, batch_rank, splits)

    def _split(self, layout: Layout, shape: Sequence[int]) -> list[MeshAxes]:
        axes = call_axes(layout, self.batch_rank, len(shape))
        return [
            () if axis is None or size == 1 else self.splits[axis]
            for axis, size in zip(axes, shape, strict=True)
        ]

    def spec(self, layout: Layout, shape: Sequence[int]) -> PartitionSpec:
        return PartitionSpec(*(axes or None for axes in self._split(layout, shape)))

    def specs(
        self, call: Call, arrays: Sequence[Any]
    ) -> tuple[tuple[PartitionSpec, ...], list[PartitionSpec]]:
        """For the arguments and for the results."""
        arguments = zip(call.describe(arrays), arrays, strict=True)
        return (
            tuple(self.spec(argument.layout, array.shape) for argument, array in arguments),
            [self.spec(result.layout, result.shape) for result in call.results(arrays)],
        )

    def per_shard(self, call: Call, whole: Sequence[Any], run: ShardFunction) -> ShardFunction:
        """Wraps `run` into one device's part of a call on arrays shaped like `whole`."""
        results = call.results(whole)
        in_use = dict.fromkeys(name for names in self.splits.values() for name in names)

        def run_shard(executor: Executor, *arrays: Array) -> list[Array]:
            if rows := self.splits["rows"]:
                origin = lax.axis_index(rows) * arrays[0].shape[-3]
                if executor.origin is not None:
                    origin += executor.origin
                executor = dataclasses.replace(executor, origin=origin)
            parts = self._with_own_key_heads(call, run, executor, arrays)
            totals = []
            for part, result in zip(parts, results, strict=True):
                kept = {
                    name for names in self._split(result.layout, result.shape) for name in names
                }
                summed = tuple(name for name in in_use if name not in kept)
                totals.append(lax.psum(part, summed) if summed else part)
            return totals

        return run_shard

    def _with_own_key_heads(
        self, call: Call, run: ShardFunction, executor: Executor, arrays: Sequence[Array]
    ) -> list[Array]:
        """Where several devices hold the same key heads, each picks those of its query heads."""
        sharing = self.splits["heads"][len(self.splits["key_heads"]) :]
        heads, key_heads = arrays[0].shape[-2], arrays[1].shape[-2]
        if not sharing or key_heads == 1:
            return run(executor, *arrays)
        group = heads * math.prod(self.mesh_shape[axis] for axis in sharing) // key_heads
        local_heads = jnp.arange(0, heads, math.gcd(group, heads), dtype=jnp.int32)
        own = (lax.axis_index(sharing) * heads + local_heads) // group

        picked = [
            array[..., own, :] if argument.layout is Layout.KEY else array
            for array, argument in zip(arrays, call.describe(arrays), strict=True)
        ]
        # Unlike a scatter, this adds up repeated heads in a fixed order.
        selected = (own[:, None] == jnp.arange(key_heads, dtype=jnp.int32)[None])[..., None]
        return [
            jnp.where(lax.broadcast_to_rank(selected, part.ndim + 1), part[..., None, :], 0).sum(-3)
            if result.layout is Layout.KEY
            else part
            for part, result in zip(run(executor, *picked), call.results(arrays), strict=True)
        ]
