"""Lowers a call through `shard_map` where the split is known, and leaves the rest to `auto`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, ManualAxisType, Mesh, NamedSharding

from jax_flash.core.backends import Executor
from jax_flash.core.operation import Call
from jax_flash.core.sharding import auto
from jax_flash.core.sharding.plan import Plan, ShardFunction
from jax_flash.core.sharding.tracing import explicit_plan, mesh_of


def lower(
    call: Call, executor: Executor, context: mlir.LoweringRuleContext, values: Sequence[Any]
) -> Any:
    # Varying axes have done their job, and would only burden the backends.
    context = context.replace(
        avals_in=_unvarying(context.avals_in), avals_out=_unvarying(context.avals_out)
    )
    mesh, annotation = mesh_of(context.avals_in), call.placement.sharding
    run: ShardFunction = call.run
    explicit_mesh: AbstractMesh | Mesh = mesh
    if annotation is not None:
        run = functools.partial(_run_annotated, call, annotation)
    elif (devices := auto.devices_in(context.module_context, mesh)) is not None:
        run = functools.partial(auto.run_partitioned, call, devices)
        if mesh.explicit_axes:
            # Inside `shard_map`, `custom_partitioning` finds the devices only in a concrete mesh.
            explicit_mesh = Mesh(devices.reshape(mesh.axis_sizes), mesh.axis_names, mesh.axis_types)
    if mesh.explicit_axes:
        run = functools.partial(_run_explicit, call, run, explicit_mesh)
    return mlir.lower_fun(functools.partial(run, executor))(context, *values)


def _unvarying(types: Sequence[Any]) -> list[Any]:
    return [typed.update(manual_axis_type=ManualAxisType()) for typed in types]


def _run_explicit(
    call: Call, run: ShardFunction, mesh: AbstractMesh | Mesh, executor: Executor, *arrays: Array
) -> list[Array]:
    plan = explicit_plan([jax.typeof(array) for array in arrays])
    specs = plan.specs(call, arrays)[0]
    placed = jax.reshard(arrays, tuple(NamedSharding(mesh.abstract_mesh, spec) for spec in specs))
    return _shard_map(call, run, plan, mesh, mesh.explicit_axes, executor, placed)


def _run_annotated(
    call: Call, annotation: NamedSharding, executor: Executor, *arrays: Array
) -> list[Array]:
    mesh = mesh_of([jax.typeof(array) for array in arrays])
    mesh = annotation.mesh.abstract_mesh if mesh.empty else mesh
    plan = Plan.choose(mesh.shape, arrays[0], arrays[1], [annotation.spec])
    return _shard_map(call, call.run, plan, mesh, mesh.auto_axes, executor, arrays)


def _shard_map(
    call: Call,
    run: ShardFunction,
    plan: Plan,
    mesh: AbstractMesh | Mesh,
    axes: Sequence[str],
    executor: Executor,
    arrays: Sequence[Array],
) -> list[Array]:
    in_specs, out_specs = plan.specs(call, arrays)
    return jax.shard_map(
        plan.per_shard(call, arrays, run),
        mesh=mesh,
        in_specs=(jax.P(), *in_specs),
        out_specs=out_specs,
        axis_names=set(axes),
        check_vma=False,
    )(executor, *arrays)
