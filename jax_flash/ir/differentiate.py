"""Reverse-mode derivatives of a draft. Each operation's rule is traced from JAX's own."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax import Array

from jax_flash.ir.build import convert, op, replace
from jax_flash.ir.captures import Captures, Grid
from jax_flash.ir.evaluate import apply
from jax_flash.ir.expr import Expr, is_float, literal, node, walk
from jax_flash.ir.trace import trace


def derivatives(root: Expr, sites: Collection[Expr]) -> dict[Expr, Expr]:
    """d root / d site for each site that has one, computed throughout in the root's dtype."""
    order = list(walk(root, stop=sites.__contains__))
    live: set[Expr] = set()
    for expr in order:
        flows = expr.op != "stop_gradient" and not live.isdisjoint(expr.args)
        if is_float(expr) and (expr in sites or flows):
            live.add(expr)

    cotangents = {root: literal(1, root.dtype)} if root in live else {}
    for expr in reversed(order):
        if expr in sites or expr not in cotangents:
            continue
        for arg, term in _pull_back(expr, cotangents[expr]):
            if arg in live:
                cotangents[arg] = op("add", cotangents[arg], term) if arg in cotangents else term
    return {expr: cotangents[expr] for expr in order if expr in sites and expr in cotangents}


def _pull_back(expr: Expr, cotangent: Expr) -> list[tuple[Expr, Expr]]:
    real = cotangent.dtype
    if expr.op == "convert_element_type":
        return [(expr.args[0], cotangent)]
    if expr.op == "bitcast_convert_type":
        return []
    if expr.op == "custom":
        pairs = zip(expr.args[1::2], expr.args[2::2], strict=True)
        return [(arg, op("mul", cotangent, convert(slope, real))) for arg, slope in pairs]
    args = [cotangent, *(convert(arg, real) if is_float(arg) else arg for arg in expr.args)]
    slots = tuple(node("slot", arg.dtype, detail=number) for number, arg in enumerate(args))
    filled = dict(zip(slots, args, strict=True))
    terms = [replace(term, filled) for term in _rule(expr.op, expr.detail, real, slots)]
    return list(zip(filter(is_float, expr.args), terms, strict=True))


@functools.cache
def _rule(name: str, detail: Any, real: np.dtype, slots: tuple[Expr, ...]) -> list[Expr]:
    """The cotangents of an operation's float arguments, from the result's in the first slot."""

    def pull_back(cotangent: Array, *args: Array) -> list[Array]:
        operation = functools.partial(apply, node(name, real, detail=detail))
        return [term for term in jax.vjp(operation, *args)[1](cotangent) if term.dtype == real]

    return trace(pull_back, slots, Captures(), Grid((), (), ()))
