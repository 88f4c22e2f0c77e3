"""What sharding needs while JAX traces: types, varying axes and the caller's annotation."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_flash.core.operation import Call, Placement, describe_inputs
from jax_flash.core.sharding.plan import Plan, mesh_axes
from jax_flash.problem import Inputs


def mesh_of(types: Sequence[Any]) -> AbstractMesh:
    meshes = (typed.sharding.mesh for typed in types)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def explicit_plan(types: Sequence[Any]) -> Plan:
    query, key = types[:2]
    return Plan.choose(mesh_of(types).shape, query, key, [query.sharding.spec, key.sharding.spec])


def result_types(call: Call, types: Sequence[Any]) -> list[Any]:
    mesh, plan = mesh_of(types), explicit_plan(types)
    return [
        types[0].update(
            shape=result.shape,
            dtype=result.dtype,
            weak_type=False,
            sharding=NamedSharding(mesh, plan.spec(result.layout, result.shape)),
        )
        for result in call.results(types)
    ]


def vary_alike(arrays: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, the transpose of this sums the gradient of a replicated array."""
    varying = [jax.typeof(array).mat.varying for array in arrays]
    union = frozenset().union(*varying)
    names = jax.sharding.get_abstract_mesh().axis_names
    return [
        array
        if axes == union
        else lax.pcast(array, tuple(name for name in names if name in union - axes), to="varying")
        for array, axes in zip(arrays, varying, strict=True)
    ]


def place(
    inputs: Inputs, sharding: NamedSharding | PartitionSpec | None
) -> tuple[Inputs, NamedSharding | None]:
    """Gives the inputs the types that their gradients will have, and resolves the annotation."""
    arrays, tree = jax.tree.flatten(inputs)
    arrays = vary_alike(arrays)
    types = [jax.typeof(array) for array in arrays]
    mesh = mesh_of(types)
    if mesh.explicit_axes:
        plan = explicit_plan(types)
        for position, argument in enumerate(jax.tree.leaves(describe_inputs(inputs))):
            spec = plan.spec(argument.layout, types[position].shape)
            if spec != types[position].sharding.spec:
                arrays[position] = jax.reshard(arrays[position], NamedSharding(mesh, spec))
    annotation = None if sharding is None else _resolve(sharding, mesh, inputs.query.ndim)
    if annotation is not None and mesh.empty:
        # Nothing else may tell jit which devices to use.
        arrays[0] = lax.with_sharding_constraint(arrays[0], sharding)
    return jax.tree.unflatten(tree, arrays), annotation


def _resolve(
    sharding: NamedSharding | PartitionSpec, mesh: AbstractMesh, rank: int
) -> NamedSharding | None:
    """Keeps the part of the annotation that concerns Auto axes; types tell of the others."""
    spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
    if mesh.empty:
        if not isinstance(sharding, NamedSharding):
            raise ValueError(
                f"sharding={spec} names no mesh. Pass a NamedSharding, or call under jax.set_mesh."
            )
        mesh = sharding.mesh.abstract_mesh
    if len(spec) > rank:
        raise ValueError(f"sharding={spec} has more entries than the query has axes.")
    split = mesh_axes(spec, rank)
    if unknown := [name for names in split for name in names if name not in mesh.axis_names]:
        raise ValueError(f"sharding={spec} names {unknown}, but the mesh has {mesh.axis_names}.")
    if not mesh.auto_axes or PartitionSpec.UNCONSTRAINED in spec:
        return None
    auto = (tuple(name for name in names if name in mesh.auto_axes) or None for names in split)
    return NamedSharding(mesh, PartitionSpec(*auto))


def add_batch_axis(placement: Placement, spmd_names: tuple[str, ...] | None) -> Placement:
    if placement.sharding is None:
        return placement
    mesh, spec = placement.sharding.mesh, placement.sharding.spec
    named = {name for names in mesh_axes(spec, len(spec)) for name in names}
    free = {name for name in mesh.auto_axes if name not in named and mesh.shape[name] > 1}
    if spmd_names is None and free:
        # A free mesh axis may be splitting the new axis, which only the compiler will know.
        return dataclasses.replace(placement, sharding=None)
    leading = tuple(name for name in spmd_names or () if name in free) or None
    return dataclasses.replace(
        placement, sharding=NamedSharding(mesh, PartitionSpec(leading, *spec))
    )


def device_marker(call: Call, arrays: Sequence[Array]) -> Any:
    """JAX gives lowering rules the devices only if it sees `custom_partitioning` in a jaxpr."""
    mesh = mesh_of([jax.typeof(array) for array in arrays])
    may_be_auto = mesh.empty or mesh.auto_axes
    return _MARKER if may_be_auto and call.placement.sharding is None else None


def _trace_marker() -> Any:
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(None, sharding_rule="i -> i")
    return jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((1,), np.float32))


_MARKER = _trace_marker()
