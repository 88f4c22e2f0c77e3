"""Chooses the backend for one device's share of a call."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_flash import xla
from jax_flash.core.row_origin import shift_rows
from jax_flash.problem import (
    Cotangents,
    Gradients,
    Inputs,
    Outputs,
    Problem,
    Saved,
    keeps_remainder,
    remainder_type,
)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["origin"],
    meta_fields=["platform", "implementation", "differentiated", "reversed"],
)
@dataclasses.dataclass(frozen=True)
class Executor:
    # "cpu", "cuda", or None for any other.
    platform: str | None
    implementation: str | None
    # The position of this device's first query, if the queries are split.
    origin: Array | None = None
    # Whether JAX is differentiating the pass itself, and whether in reverse mode.
    differentiated: bool = False
    reversed: bool = False

    def localise(self, problem: Problem, inputs: Inputs) -> tuple[Problem, Inputs]:
        return (
            (problem, inputs) if self.origin is None else shift_rows(problem, inputs, self.origin)
        )

    def forward(self, problem: Problem, inputs: Inputs, for_backward: bool) -> Outputs:
        problem, inputs = self.localise(problem, inputs)
        if not (kernels := self._kernels(problem, inputs)):
            return xla.forward(problem, inputs, for_backward, self._schedule())
        with ThreadPoolExecutor(1) as beside:
            if for_backward:
                # JAX lowers one pass after the other. If this fails, it fails again in its turn.
                beside.submit(_compile_backward, kernels, problem, jax.tree.map(_type_of, inputs))
            outputs = kernels.forward(problem, inputs, for_backward)
        # Only a backward pass reads these two, so they may go straight into a stack.
        saved = {"rounded": outputs.rounded, "remainder": outputs.remainder}
        return _fenced(outputs._replace(rounded=None, remainder=None))._replace(**saved)

    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        saved: Saved,
        cotangents: Cotangents,
        wanted: tuple[int, ...],
    ) -> Gradients:
        problem, inputs = self.localise(problem, inputs)
        if kernels := self._kernels(problem, inputs, wanted):
            return _fenced(kernels.backward(problem, inputs, saved, cotangents, wanted))
        return xla.backward(problem, inputs, saved, cotangents, wanted, self._schedule())

    def _schedule(self) -> xla.Schedule:
        schedule = xla.CPU if self.platform == "cpu" else xla.ACCELERATOR
        return dataclasses.replace(schedule, reversible=self.reversed)

    def _kernels(
        self, problem: Problem, inputs: Inputs, wanted: tuple[int, ...] | None = None
    ) -> ModuleType | None:
        if self.implementation == "xla" or self.differentiated or self.platform != "cuda":
            return None
        # Imported here so that the other platforms need no CUDA package.
        from jax_flash.cuda import backend

        reason = backend.why_unsupported(problem, inputs, wanted)
        if reason is None:
            return backend
        if self.implementation == "cuda":
            raise ValueError(f'implementation="cuda" cannot run this call: {reason}')
        _warn_once(reason)
        return None


def _fenced(results: Any) -> Any:
    """Keeps XLA from having a kernel write straight into a slice of a loop's stack.

    It would run the kernel twice if a result has another use too, and lose the zeros that dQ
    starts with.
    """
    return jax.tree.map(lax.optimization_barrier, results)


def _type_of(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _compile_backward(kernels: ModuleType, problem: Problem, types: Inputs) -> None:
    def run(inputs: Inputs) -> Gradients:
        *leading, _ = inputs.query.shape
        out = jnp.zeros((*leading, inputs.value.shape[-1]), inputs.query.dtype)
        by_row = jnp.zeros(leading, np.float32).mT
        remainder = (
            jnp.zeros_like(remainder_type(out.shape)) if keeps_remainder(out.dtype) else None
        )
        saved = Saved(out, remainder, by_row, by_row)
        return kernels.backward(problem, inputs, saved, Cotangents(out, None), ())

    jax.eval_shape(run, types)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"jax_flash is using its slower XLA path instead of the CUDA kernels: {reason}. "
        'Pass implementation="xla" to choose it without this warning.',
        stacklevel=2,
    )
