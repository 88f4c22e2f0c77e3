"""Rewrites a problem for a stretch of its queries, so that backends need not know of shards."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_flash.ir.expr import ROW, Expr, literal, node, read, substitute
from jax_flash.problem import Band, Inputs, Problem


def shift_rows(problem: Problem, inputs: Inputs, origin: Array) -> tuple[Problem, Inputs]:
    """`inputs` hold the queries from `origin` on. Operands keep their positions."""
    operand = jnp.asarray(origin, jnp.int32).reshape((1,) * inputs.query.ndim)

    scores = dataclasses.replace(problem, epilogue=None)
    score_origin = read(len(inputs.score_operands), np.int32)
    shifted = _shift(scores, score_origin)
    shifted = dataclasses.replace(shifted, band=_shift_band(problem.band, score_origin))
    if shifted != scores:
        inputs = inputs._replace(score_operands=(*inputs.score_operands, operand))

    epilogue = _shift(problem.epilogue, read(len(inputs.output_operands), np.int32))
    if epilogue != problem.epilogue:
        inputs = inputs._replace(output_operands=(*inputs.output_operands, operand))
    return dataclasses.replace(shifted, epilogue=epilogue), inputs


def _shift(value: Any, origin: Expr) -> Any:
    row = node("add", np.int32, ROW, origin)
    return _map_exprs(lambda expr: substitute(expr, {ROW: row}), value)


def _map_exprs(function: Callable[[Expr], Expr], value: Any) -> Any:
    if isinstance(value, Expr):
        return function(value)
    if isinstance(value, tuple):
        return tuple(_map_exprs(function, item) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {name: _map_exprs(function, field) for name, field in vars(value).items()}
        return dataclasses.replace(value, **fields)
    return value


def _shift_band(band: Band, origin: Expr) -> Band:
    def integer(op: str, *args: Expr) -> Expr:
        return node(op, np.int32, *args)

    headroom = integer("sub", literal(np.iinfo(np.int32).max, np.int32), origin)

    def saturating_add(bound: Expr | None) -> Expr | None:
        return bound and integer("add", integer("min", bound, headroom), origin)

    length = band.query_length
    return Band(
        lower=saturating_add(band.lower),
        upper=saturating_add(band.upper),
        query_length=length and integer("sub", integer("max", length, origin), origin),
        key_length=band.key_length,
    )
