"""Binds operations as JAX primitives, and gives those their rules."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_flash.core import sharding
from jax_flash.core.backends import Executor
from jax_flash.core.derivatives import Jvp, Vjp, has_tangent
from jax_flash.core.operation import Call, Operation, Placement, PyTree
from jax_flash.core.passes import Forward


def bind(operation: Operation, placement: Placement, arguments: PyTree) -> PyTree:
    arrays, tree = jax.tree.flatten(arguments)
    results = _bind(Call(operation, placement, tree), arrays)
    return jax.tree.unflatten(jax.tree.structure(operation.results(arguments)), results)


def _bind(call: Call, arrays: Sequence[Array]) -> list[Array]:
    arrays = sharding.vary_alike(arrays)
    primitive = _primitive(call.operation.name)
    return primitive.bind(*arrays, call=call, marker=sharding.device_marker(call, arrays))


@functools.cache
def _primitive(name: str) -> Primitive:
    primitive = Primitive(f"jax_flash_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *types, call, marker: sharding.result_types(call, types))
    compiled = jax.jit(primitive.bind, static_argnames=("call", "marker"))

    def run_eagerly(*arrays: Array, **parameters: Any) -> list[Array]:
        with jax.disable_jit(False):
            return compiled(*arrays, **parameters)

    primitive.def_impl(run_eagerly)
    batching.fancy_primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    if name == Jvp.name:
        ad.primitive_transposes[primitive] = _transpose
    if name == Forward.name:
        partial_eval.dce_rules[primitive] = _drop_unused_outputs
    for platform in (None, "cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
    return primitive


def _batch(
    axis: Any, arrays: Sequence[Array], dims: Sequence[int | None], *, call: Call, marker: Any
) -> tuple[list[Array], list[int | None]]:
    """A vmapped axis becomes one more batch axis."""
    if all(dim is None for dim in dims):
        results = _bind(call, arrays)
        return results, [None] * len(results)
    arrays = [
        array[None]
        if dim is None and argument.broadcasts
        else batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)
        for array, dim, argument in zip(arrays, dims, call.describe(arrays), strict=True)
    ]
    placement = sharding.add_batch_axis(call.placement, axis.spmd_name)
    results = _bind(dataclasses.replace(call, placement=placement), arrays)
    return results, [0] * len(results)


def _jvp(
    arrays: Sequence[Array], tangents: Sequence[Any], *, call: Call, marker: Any
) -> tuple[list[Array], list[Any]]:
    perturbed = tuple(
        position
        for position, (array, tangent) in enumerate(zip(arrays, tangents, strict=True))
        if not isinstance(tangent, ad.Zero) and has_tangent(array)
    )
    arguments = (
        jax.tree.unflatten(call.tree, arrays),
        [tangents[position] for position in perturbed],
    )
    found = iter(jax.tree.leaves(bind(Jvp(call.operation, perturbed), call.placement, arguments)))
    results = _bind(call, arrays)
    return results, [
        next(found) if has_tangent(x) else ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results
    ]


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: Call, marker: Any) -> list[Any]:
    operation, placement = call.operation, call.placement
    assert isinstance(operation, Jvp)
    inner, perturbed = operation.inner, operation.perturbed
    primals, tangents = jax.tree.unflatten(call.tree, arrays)
    tree = jax.tree.structure(operation.results((primals, tangents)))
    cotangents = jax.tree.unflatten(tree, map(ad.instantiate_zeros, cotangents))
    gradients = inner.pull_back(placement, primals, perturbed, cotangents)
    if gradients is None:
        gradients = bind(Vjp(inner, perturbed), placement, (primals, cotangents))
    return [None] * (len(arrays) - len(tangents)) + [
        gradient if ad.is_undefined_primal(tangent) else None
        for gradient, tangent in zip(gradients, tangents, strict=True)
    ]


def _drop_unused_outputs(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Under `jax.checkpoint`, the first forward pass need not write what only a backward reads."""
    equation = rest[-1]  # JAX 0.12 passes another argument before it.
    if not any(used):
        return [False] * len(equation.invars), None
    call = equation.params["call"]
    lean = dataclasses.replace(call, operation=Forward(call.operation.problem, for_backward=False))
    count = len(lean.results([variable.aval for variable in equation.invars]))
    if not any(used[count:]):
        parameters = equation.params | {"call": lean}
        equation = equation.replace(outvars=equation.outvars[:count], params=parameters)
    return [True] * len(equation.invars), equation


def _lower(
    platform: str | None, context: mlir.LoweringRuleContext, *values: Any, call: Call, marker: Any
) -> Any:
    implementation = call.placement.implementation
    if implementation == "cuda" and platform != "cuda":
        raise ValueError(
            'implementation="cuda" needs an NVIDIA GPU, but this call is being compiled for '
            f"{' and '.join(context.module_context.platforms)}. "
            "Leave `implementation` unset to use the XLA path there."
        )
    return sharding.lower(call, Executor(platform, implementation), context, values)
