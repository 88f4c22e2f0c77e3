"""What the primitives add around a backend: nothing that a call does not need."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jax_flash
from jax_flash import xla

Q = jax.ShapeDtypeStruct((2, 16, 2, 64), jnp.bfloat16)


def train(attention, q, k, v, cotangent):
    out, pull_back = jax.vjp(attention, q, k, v)
    return out, pull_back(cotangent)


def test_plain_call_is_two_primitives_and_no_other_work():
    step = functools.partial(train, functools.partial(jax_flash.attention, is_causal=True))

    def primitives(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "jit":
                yield from primitives(equation.params["jaxpr"])
            elif equation.primitive.name != "name":
                yield equation.primitive.name

    found = list(primitives(jax.jit(step).trace(Q, Q, Q, Q).jaxpr))
    assert found == ["jax_flash_forward", "jax_flash_backward"]


@pytest.mark.parametrize(
    ("policy", "expected"), [(None, [False, True]), (jax_flash.checkpoint_policy, [True])]
)
def test_only_a_forward_pass_that_feeds_a_backward_saves_for_it(policy, expected, monkeypatch):
    calls, forward = [], xla.forward

    def spy(problem, inputs, for_backward, schedule):
        calls.append(for_backward)
        return forward(problem, inputs, for_backward, schedule)

    monkeypatch.setattr(xla, "forward", spy)
    attention = functools.partial(jax_flash.attention, implementation="xla")
    jax.jit(functools.partial(train, jax.checkpoint(attention, policy=policy))).lower(Q, Q, Q, Q)
    assert calls == expected


def test_insisting_on_cuda_elsewhere_is_an_error():
    attention = jax.jit(functools.partial(jax_flash.attention, implementation="cuda"))
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        attention.trace(Q, Q, Q).lower(lowering_platforms=("cpu",))


def test_gpu_without_kernels_warns_once_or_raises(monkeypatch):
    monkeypatch.setenv("JAX_FLASH_ARCH", "sm_90a")
    wide = jax.ShapeDtypeStruct((1, 16, 1, 1000), jnp.bfloat16)

    def lower(implementation):
        attention = functools.partial(jax_flash.attention, implementation=implementation)
        traced = jax.jit(functools.partial(train, attention)).trace(wide, wide, wide, wide)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    with pytest.warns(UserWarning, match="XLA path.*1000") as warnings:
        assert "dot_general" in lower(None)
    assert len(warnings) == 1
    with pytest.raises(ValueError, match=re.escape('implementation="cuda" cannot') + ".*1000"):
        lower("cuda")
