"""Splits a call along Auto mesh axes, as the compiler decides, through `custom_partitioning`."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_flash.core.backends import Executor
from jax_flash.core.operation import Call, Layout
from jax_flash.core.sharding.plan import MeshAxes, Plan, ShardFunction, call_axes
from jax_flash.core.sharding.tracing import mesh_of


def devices_in(context: mlir.ModuleContext, mesh: AbstractMesh) -> np.ndarray | None:
    """All devices of the computation, or None if there is no Auto split for us to follow."""
    axes = context.axis_context
    devices: Any
    if isinstance(axes, mlir.SPMDAxisContext):
        devices = axes.mesh.devices if isinstance(axes.mesh, Mesh) else None
    else:
        devices = getattr(axes, "device_assignment", None)
    # Without the devices, or without Shardy, the compiler gathers what it cannot split itself.
    if devices is None or not jax.config.values.get("jax_use_shardy_partitioner", True):
        return None
    managed = math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.auto_axes)
    if np.size(devices) == managed:
        return None
    if context.lowering_parameters.for_export:
        raise ValueError(
            "To export attention on a mesh with Auto axes, pass the query's sharding as `sharding`."
        )
    return np.asarray(devices)


def run_partitioned(
    call: Call, devices: np.ndarray, executor: Executor, *arrays: Array
) -> list[Array]:
    mesh = mesh_of([jax.typeof(array) for array in arrays])
    count = len(arrays)
    scalars, executor_tree = jax.tree.flatten(executor)

    def run_flat(run: ShardFunction, *flat: Array) -> list[Array]:
        return run(jax.tree.unflatten(executor_tree, flat[count:]), *flat[:count])

    def partition(_: Mesh, operands: Sequence[Any], results: Any) -> Any:
        every_device, group = _prime_meshes(mesh, devices)
        whole = operands[:count]
        specs = [_spec_of(operand, group) for operand in whole[:2]]
        plan = Plan.choose(group.shape, whole[0], whole[1], specs)
        in_specs, out_specs = plan.specs(call, whole)

        def run_shard(*flat: Array) -> list[Array]:
            # This is traced while compiling, under whatever mesh the caller has set.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return run_flat(plan.per_shard(call, whole, call.run), *flat)

        in_specs += (PartitionSpec(),) * len(scalars)
        return (
            every_device,
            run_shard,
            [NamedSharding(group, spec) for spec in out_specs],
            tuple(NamedSharding(group, spec) for spec in in_specs),
        )

    # `custom_partitioning` refuses a function that holds constants, and `jit` hides them.
    function = custom_partitioning(jax.jit(lambda *flat: run_flat(call.run, *flat)))
    function.def_partition(
        partition,
        decode_shardings=False,
        sharding_rule=lambda *_: _sharding_rule(call, mesh, arrays, len(scalars)),
    )
    # What `partition` builds is not in the module, so it would not be in a cache's key.
    with set_xla_metadata(jax_flash=_fingerprint(call)):
        return function(*arrays, *scalars)


def _prime_meshes(mesh: AbstractMesh, devices: np.ndarray) -> tuple[Mesh, Mesh]:
    """A mesh of all devices, for collectives, and one of a manual group, for shardings.

    Axes of prime size can express a split by part of a mesh axis, or with no mesh at all.
    """
    shape = {"devices": devices.size} if mesh.empty else mesh.shape
    sizes, in_group = {}, {}
    for axis, size in shape.items():
        for position, prime in enumerate(_prime_factors(size)):
            sizes[f"{axis}:{position}"] = prime
            in_group[f"{axis}:{position}"] = axis not in mesh.manual_axes
    grid = devices.reshape(*sizes.values())
    group = grid[(*(slice(None) if kept else 0 for kept in in_group.values()), ...)]
    return Mesh(grid, tuple(sizes)), Mesh(group, tuple(filter(in_group.get, sizes)))


def _prime_factors(number: int) -> list[int]:
    prime = next((p for p in range(2, number + 1) if number % p == 0), None)
    return [] if prime is None else [prime, *_prime_factors(number // prime)]


def _spec_of(operand: Any, group: Mesh) -> list[MeshAxes]:
    """Reads a sharding off the steps between shards. A misreading would only cost a transfer."""
    # The public ways to ask refuse a sharding over one manual group.
    tiled = operand.sharding._to_xla_hlo_sharding(operand.ndim)
    if not tiled.is_tiled() or tiled.num_devices() != group.size:
        return []
    place_of_device = np.argsort(tiled.tile_assignment_devices()).reshape(group.axis_sizes)
    tiles = np.unravel_index(place_of_device, tiled.tile_assignment_dimensions())

    def splitting(tile: np.ndarray) -> MeshAxes:
        steps = {name: np.diff(tile, axis=i).flat[0] for i, name in enumerate(group.axis_names)}
        return tuple(sorted(filter(steps.get, steps), key=steps.__getitem__, reverse=True))

    return [splitting(tile) for tile in tiles[: operand.ndim]]


def _sharding_rule(
    call: Call, mesh: AbstractMesh, arrays: Sequence[Any], scalars: int
) -> tuple[str, dict[str, Any]]:
    """Tells Shardy which axes of the arguments and results go together."""
    batch_rank = arrays[0].ndim - 3
    heads, key_heads = arrays[0].shape[-2], arrays[1].shape[-2]
    # Tying the heads makes Shardy split key heads by a part of a mesh axis if they are too few,
    # and no PartitionSpec can say that.
    splits = [
        size for axis, size in mesh.shape.items() if axis in mesh.auto_axes and heads % size == 0
    ]
    tied = key_heads > 1 and all(key_heads % size == 0 for size in splits)
    grouped = tied and heads > key_heads
    factors: dict[Any, str] = {axis: f"batch{axis}" for axis in range(batch_rank)}
    factors |= {"rows": "rows", "key_heads": "key_heads"}
    factors["heads"] = "(key_heads group)" if grouped else "key_heads" if tied else "heads"
    whole: list[str] = []

    def term(layout: Layout, shape: Sequence[int]) -> str:
        names = []
        for axis, size in zip(call_axes(layout, batch_rank, len(shape)), shape, strict=True):
            if axis is None or size == 1:
                whole.append(f"whole{len(whole)}")
                names.append(whole[-1])
            else:
                names.append(factors[axis])
        return " ".join(names)

    arguments = [
        term(d.layout, a.shape) for d, a in zip(call.describe(arrays), arrays, strict=True)
    ]
    results = [term(result.layout, result.shape) for result in call.results(arrays)]
    rule = f"{', '.join(arguments + [''] * scalars)} -> {', '.join(results)}"
    sizes = {"group": heads // key_heads} if grouped else {}
    return rule, {"need_replication_factors": tuple(whole), **sizes}


def _fingerprint(call: Call) -> str:
    settings = sorted(item for item in os.environ.items() if item[0].startswith("JAX_FLASH_"))
    return hashlib.sha256(f"{_source_digest()} {settings} {call}".encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    package = pathlib.Path(__file__).parents[2]
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".cu", ".cuh", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
