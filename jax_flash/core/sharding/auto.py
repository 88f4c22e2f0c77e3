"""Splits a call along Auto mesh axes, as the compiler decides, through `custom_partitioning`."""

from __future__ import annotations

import functools
import hashlib
import itertools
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
from jax_flash.core.sharding.plan import Plan, ShardFunction, call_axes


def partitioned(call: Call, axis_context: Any) -> ShardFunction:
    if isinstance(axis_context, mlir.SPMDAxisContext):
        devices = axis_context.mesh.devices if isinstance(axis_context.mesh, Mesh) else None
    else:
        devices = axis_context.device_assignment
    # Without the devices, or without Shardy, the compiler gathers what it cannot split itself.
    if devices is None or np.size(devices) == 1 or not jax.config.jax_use_shardy_partitioner:
        return call.run
    return functools.partial(_run, call, np.asarray(devices))


def _run(call: Call, devices: np.ndarray, executor: Executor, *arrays: Array) -> list[Array]:
    outer = jax.typeof(arrays[0]).sharding.mesh
    count = len(arrays)

    def partition(mesh: Mesh, operands: Sequence[Any], _: Any) -> Any:
        whole, group = operands[:count], mesh
        if outer.manual_axes:
            # Shardings now cover one manual group of devices, but collectives need them all.
            mesh = Mesh(devices.reshape(outer.axis_sizes), outer.axis_names)
            first = tuple(slice(None) if a in outer.auto_axes else 0 for a in outer.axis_names)
            group = Mesh(mesh.devices[first], outer.auto_axes)
        specs = [_spec_of(operand, group) for operand in whole[:2]]
        plan = Plan.choose(group.shape, whole[0], whole[1], specs)
        in_specs, out_specs = plan.specs(call, whole)

        def run_shard(*flat: Array) -> list[Array]:
            # This is traced while compiling, under whatever mesh the caller has set.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return unflattened(plan.per_shard(call, whole, call.run), *flat)

        in_specs += (PartitionSpec(),) * (len(operands) - count)
        return (
            mesh,
            run_shard,
            [NamedSharding(group, spec) for spec in out_specs],
            tuple(NamedSharding(group, spec) for spec in in_specs),
        )

    scalars, executor_tree = jax.tree.flatten(executor)

    def unflattened(run: ShardFunction, *flat: Array) -> list[Array]:
        return run(executor_tree.unflatten(flat[count:]), *flat[:count])

    def rule(mesh: Mesh, *_: Any) -> tuple[str, dict[str, Any]]:
        return _sharding_rule(call, outer if outer.manual_axes else mesh, arrays, len(scalars))

    function = custom_partitioning(lambda *flat: unflattened(call.run, *flat))
    function.def_partition(partition, sharding_rule=rule)
    # What `partition` builds is not in the module, so it would not be in a cache's key.
    with set_xla_metadata(jax_flash=_fingerprint(call)):
        return function(*arrays, *scalars)


def _spec_of(operand: Any, mesh: Mesh) -> Sequence[Any]:
    if isinstance(operand.sharding, NamedSharding) and operand.sharding.mesh.size == mesh.size:
        return operand.sharding.spec
    return _guess(operand, mesh)


def _guess(operand, mesh):
    try:
        tiles = [s // t for s, t in zip(operand.shape, operand.sharding.shard_shape(operand.shape))]
    except Exception:
        return ()
    spec = [()] * operand.ndim
    for a, s in mesh.shape.items():
        if (d := next((d for d, t in enumerate(tiles) if t > 1 and t % s == 0), None)) is not None:
            spec[d] += (a,)
            tiles[d] //= s
    return spec


def _sharding_rule(
    call: Call, mesh: Mesh | AbstractMesh, arrays: Sequence[Any], scalars: int
) -> tuple[str, dict[str, Any]]:
    """Tells Shardy which axes of the arguments and results go together."""
    batch_rank = arrays[0].ndim - 3
    heads, key_heads = arrays[0].shape[-2], arrays[1].shape[-2]
    # Tying the heads makes Shardy split key heads by a part of a mesh axis if they are too few,
    # and no PartitionSpec can say that.
    splits = [size for size in mesh.shape.values() if heads % size == 0]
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
