"""The forward and backward passes, as operations."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_flash.core.backends import Executor
from jax_flash.core.operation import Argument, Layout, Operation, PyTree, Result, describe_inputs
from jax_flash.problem import (
    Cotangents,
    Gradients,
    Inputs,
    Outputs,
    Problem,
    Saved,
    keeps_remainder,
    keeps_rounded,
    remainder_type,
)
from jax_flash.xla import output
from jax_flash.xla.grid import pull_back
from jax_flash.xla.scores import working_dtype

_BY_FEATURE: PyTree = Argument(Layout.QUERY)
_BY_ROW: PyTree = Argument(Layout.SCORE)


def describe_saved(saved: Saved) -> PyTree:
    return Saved(_BY_FEATURE, None if saved.remainder is None else _BY_FEATURE, _BY_ROW, _BY_ROW)


def _by_feature(inputs: Inputs, dtype: PyTree) -> PyTree:
    return Result(Layout.QUERY, (*inputs.query.shape[:-1], inputs.value.shape[-1]), dtype)


def _by_row(inputs: Inputs) -> PyTree:
    *batch, length, heads, _ = inputs.query.shape
    return Result(Layout.SCORE, (*batch, heads, length), working_dtype(inputs.query.dtype))


def _like(layout: Layout, array: PyTree) -> PyTree:
    return Result(layout, array.shape, array.dtype)


@dataclasses.dataclass(frozen=True)
class Forward(Operation):
    """`Inputs` to `Outputs`."""

    name = "forward"
    problem: Problem
    for_backward: bool

    def describe(self, arguments: Inputs) -> PyTree:
        return describe_inputs(arguments)

    def results(self, arguments: Inputs) -> Outputs:
        dtype = arguments.query.dtype
        rounded = _by_feature(arguments, dtype)
        remainder = _like(Layout.QUERY, remainder_type(rounded.shape))
        return Outputs(
            _by_feature(arguments, self.problem.out_dtype),
            _by_row(arguments),
            _by_row(arguments),
            rounded if self.for_backward and keeps_rounded(self.problem, dtype) else None,
            remainder if self.for_backward and keeps_remainder(dtype) else None,
        )

    def run(self, executor: Executor, arguments: Inputs) -> Outputs:
        outputs = executor.forward(self.problem, arguments, self.for_backward)
        if not executor.differentiated:
            return outputs
        # These derivatives will meet a kernel's statistics, whose maximum may lag. They hold
        # for any lag if the maximum carries the whole derivative of the log-sum-exp.
        log_sum = jnp.log(jnp.where(outputs.row_sum == 0, 1, outputs.row_sum))
        drift = (log_sum - lax.stop_gradient(log_sum)) / self.problem.scale
        return outputs._replace(
            row_max=outputs.row_max + drift, row_sum=lax.stop_gradient(outputs.row_sum)
        )


@dataclasses.dataclass(frozen=True)
class Backward(Operation):
    """`(Inputs, Saved, Cotangents)` to `Gradients`."""

    name = "backward"
    problem: Problem
    wanted: tuple[int, ...]

    def describe(self, arguments: tuple[Inputs, Saved, Cotangents]) -> PyTree:
        inputs, saved, cotangents = arguments
        return (
            describe_inputs(inputs, score_wanted=self.wanted),
            describe_saved(saved),
            Cotangents(_BY_FEATURE, *(None if x is None else _BY_ROW for x in cotangents[1:])),
        )

    def results(self, arguments: tuple[Inputs, Saved, Cotangents]) -> Gradients:
        inputs = arguments[0]

        def per_example(array: PyTree) -> PyTree:
            return Result(Layout.KEY, (*inputs.query.shape[:-3], *array.shape[-3:]), array.dtype)

        return Gradients(
            _like(Layout.QUERY, inputs.query),
            per_example(inputs.key),
            per_example(inputs.value),
            _by_row(inputs),
            tuple(_like(Layout.SCORE, inputs.score_operands[i]) for i in self.wanted),
        )

    def run(self, executor: Executor, arguments: tuple[Inputs, Saved, Cotangents]) -> Gradients:
        return executor.backward(self.problem, *arguments, self.wanted)


@dataclasses.dataclass(frozen=True)
class EpilogueBackward(Operation):
    """`(Inputs, Saved, the cotangent of out)` to `(Cotangents, the wanted gradients)`."""

    name = "epilogue_backward"
    problem: Problem
    wanted: tuple[int, ...]

    def describe(self, arguments: tuple[Inputs, Saved, jax.Array]) -> PyTree:
        inputs, saved, _ = arguments
        return (
            describe_inputs(inputs, output_wanted=self.wanted),
            describe_saved(saved),
            _BY_FEATURE,
        )

    def results(self, arguments: tuple[Inputs, Saved, jax.Array]) -> PyTree:
        inputs, saved, _ = arguments
        operands = tuple(_like(Layout.QUERY, inputs.output_operands[i]) for i in self.wanted)
        row_term = _by_row(inputs) if self._makes_row_term(saved) else None
        return Cotangents(_like(Layout.QUERY, saved.rounded), None, row_term), operands

    def run(self, executor: Executor, arguments: tuple[Inputs, Saved, jax.Array]) -> PyTree:
        inputs, saved, cotangent = arguments
        problem, inputs = executor.localise(self.problem, inputs)
        exact, grid = output.unrounded(saved), output.output_grid(inputs)
        cotangent = cotangent.astype(exact.dtype)
        if (limit := output.saturation_limit(problem.out_dtype)) is not None:
            saturated = jnp.abs(output.apply_epilogue(problem, inputs, exact)) > limit
            cotangent = jnp.where(saturated, 0, cotangent)
        gradients: dict[int, jax.Array] = {}
        if problem.epilogue is not None:
            cotangent, gradients = pull_back(problem.epilogue, grid, exact, cotangent, self.wanted)
        row_term = None
        if self._makes_row_term(saved):
            # Its factors are at hand here. XLA may skip a cast's rounding but never this one.
            rounded = lax.reduce_precision(cotangent, exponent_bits=8, mantissa_bits=7)
            row_term = lax.stop_gradient(rounded * exact).sum(-1).mT
        return Cotangents(cotangent.astype(saved.rounded.dtype), None, row_term), tuple(
            gradients[i].astype(inputs.output_operands[i].dtype) for i in self.wanted
        )

    @staticmethod
    def _makes_row_term(saved: Saved) -> bool:
        """Not in float16, whose subnormal numbers `reduce_precision` does not round to."""
        return bool(saved.rounded.dtype == jnp.bfloat16)
