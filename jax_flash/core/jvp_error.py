"""An error for `jax.jvp` that names `forward_mode`, ahead of JAX's own about `custom_vjp`.

JAX raises when a tangent of a `custom_vjp` is computed instead of transposed, which under `jit` is
long after the call has returned. So the inputs' tangents pass through a primitive that does the
same, and that JAX reaches first. No compiled program holds either primitive.
"""

from __future__ import annotations

from typing import NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_flash.core.derivatives import has_tangent
from jax_flash.problem import Inputs


def forbid_jvp(inputs: Inputs) -> Inputs:
    return jax.tree.map(lambda x: _primal.bind(x) if has_tangent(x) else x, inputs)


def _refuse(*_: object) -> NoReturn:
    raise TypeError(
        "Forward-mode derivatives (`jax.jvp`, `jax.jacfwd`, `jax.linearize`) of jax_flash's "
        "attention need the option `forward_mode=True`."
    )


_primal, _tangent = Primitive("reverse_mode_only"), Primitive("reverse_mode_only_tangent")

_primal.def_abstract_eval(lambda aval: aval)
_primal.def_impl(lambda x: x)
mlir.register_lowering(_primal, lambda _, x: [x])
batching.defvectorized(_primal)
ad.primitive_jvps[_primal] = lambda xs, tangents: (xs[0], _tangent.bind(*tangents))

_tangent.def_abstract_eval(lambda aval: aval)
_tangent.def_impl(_refuse)
mlir.register_lowering(_tangent, _refuse)
batching.primitive_batchers[_tangent] = _refuse
ad.deflinear2(_tangent, lambda cotangent, _: [cotangent])
