"""What an array's type says about the mesh, in `shard_map` and under Explicit axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec


def varying_axes(aval: Any) -> frozenset[str]:
    return aval.manual_axis_type.varying


def in_mesh_order(axes: frozenset[str]) -> tuple[str, ...]:
    return tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in axes)


def vary(array: Array, axes: frozenset[str]) -> Array:
    """Marks an array as varying over these manual axes too."""
    missing = axes - varying_axes(jax.typeof(array))
    return jax.lax.pcast(array, in_mesh_order(missing), to="varying") if missing else array


def spec_of(array: Array) -> tuple[Any, ...]:
    """The Explicit mesh axes of each of the array's axes."""
    return (*jax.typeof(array).sharding.spec, *[None] * array.ndim)[: array.ndim]


def sharded(array: Array, mesh: Any, spec: Sequence[Any]) -> Array:
    """Splits the array over Explicit axes as `spec` says, except along axes of size one."""
    spec = tuple(None if n == 1 else axes for axes, n in zip(spec, array.shape, strict=True))
    if spec == spec_of(array):
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*spec)))


def replicated(array: Array) -> Array:
    return sharded(array, jax.typeof(array).sharding.mesh, [None] * array.ndim)
