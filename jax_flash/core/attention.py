"""The one entry from the public calls."""

from __future__ import annotations

import dataclasses
import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jax_flash.core.forward_mode import attend_in_forward_mode
from jax_flash.core.jvp_error import forbid_jvp
from jax_flash.core.operation import Placement
from jax_flash.core.reverse_mode import Request, Results, attend_in_reverse_mode, run_forward
from jax_flash.core.sharding import place
from jax_flash.ir.expr import literal
from jax_flash.problem import Inputs, Problem


def attend(
    problem: Problem,
    inputs: Inputs,
    *,
    implementation: str | None = None,
    sharding: NamedSharding | PartitionSpec | None = None,
    forward_mode: bool = False,
    return_residual: bool = False,
) -> tuple[Array, Array | None]:
    """The output, and the log-sum-exp as (*B, T, N) if it is asked for."""
    features = inputs.value.shape[-1]
    problem, inputs = _fill_empty_axes(problem, jax.tree.map(jnp.asarray, inputs))
    inputs, annotation = place(inputs, sharding)
    request = Request(problem, Placement(implementation, annotation), return_residual)
    if problem.paging:
        out, residual = _attend_paged(request, inputs)
    elif forward_mode:
        out, residual = attend_in_forward_mode(request, inputs)
    else:
        out, residual = attend_in_reverse_mode(request, forbid_jvp(inputs))
    return out if features else out[..., :0], None if residual is None else residual.mT


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attend_paged(request: Request, inputs: Inputs) -> Results:
    return run_forward(request, inputs)


@_attend_paged.defjvp
def _refuse_derivatives(*_: object) -> NoReturn:
    raise NotImplementedError(
        "`paged_attention` has no gradient. To train, call `attention` on keys and values in "
        "order; to treat its result as a constant, wrap its inputs in `jax.lax.stop_gradient`."
    )


def _fill_empty_axes(problem: Problem, inputs: Inputs) -> tuple[Problem, Inputs]:
    """Adds one key of padding, or one feature of zeros, where there is none."""
    if 0 in inputs.query.shape[:-1]:
        return problem, inputs
    if inputs.key.shape[-3] == 0:
        band = dataclasses.replace(problem.band, key_length=literal(0, np.int32))
        problem = dataclasses.replace(problem, band=band)

    def fill(array: Array) -> Array:
        return array if array.size else jnp.pad(array, [(0, int(n == 0)) for n in array.shape])

    return problem, jax.tree.map(fill, inputs)
