"""`reference_attention` against the tests' own NumPy, so that both specify the same thing."""

import inspect

import jax
import numpy as np
import pytest
from harness import assert_close, check, expect, float32, normal, random_call, run
from harness.calls import check_each
from harness.masks import keep_mask, real_tokens
from harness.options import (
    INT_MAX,
    INT_MIN,
    KEY,
    alibi,
    band,
    documents,
    dropout,
    filled,
    gated,
    prefix_lm,
)

import jax_flash


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_takes_the_arguments_of_attention():
    def defaults(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert defaults(jax_flash.reference_attention)[:-1] == defaults(jax_flash.attention)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.promotes
def test_every_option_at_once(dtype):
    call = random_call(
        2, 40, 50, N=4, K=2, H=8, Hv=12, dtype=np.dtype(dtype), residual_cotangent=True,
        **band([-3, 10], 20, 5, [40, 33], [45, 50]), **dropout(),
        broadcast_dropout=dtype == "float32",
        bias=normal(0, (4, 1, 50)), mask=normal(1, (40, 50)) < 1,
        scale=np.float32(-0.4), softcap=2.0, sinks=normal(2, 4),
        segment_ids=(documents([5, 35], [30, 10]), documents([9, 41], [1, 49])), pad_segment_id=0,
        score_mod=alibi(4), mask_mod=prefix_lm([20, 0]), epilogue=gated((2, 40, 4, 12), float32),
    )  # fmt: skip
    with jax.enable_x64(dtype == "float64"):
        check("reference", call)


def test_extreme_bands():
    bands = [
        band([INT_MAX, INT_MIN], right=0),
        band([INT_MAX - 9, 9 - INT_MAX]),
        band(keys=[-1, 99]),
    ]
    check_each("reference", {i: random_call(2, 30, H=8, **x) for i, x in enumerate(bands)})


@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_padding_and_empty_rows(batch):
    options = band(-4, queries=25, keys=20, B=batch) | {"is_causal": True}
    call = random_call(batch, 30, H=8, **options)
    real = [x.reshape(*batch, 30) for x in real_tokens(options, int(np.prod(batch)), 30, 30)]
    assert_close(run("reference", filled(call, np.nan, *real)), expect(call)[0])


def test_weights_are_those_after_dropout():
    call = random_call(2, 30, H=8, dtype=float32)
    function = jax.jit(jax_flash.reference_attention, static_argnames="return_weights")
    out, weights = function(call.q, call.k, call.v, return_weights=True, **dropout())
    np.testing.assert_array_equal(weights != 0, keep_mask(KEY, 0.25, (2, 2, 30, 30)))
    np.testing.assert_allclose(np.einsum("bnts,bsnh->btnh", weights, call.v), out, atol=1e-5)
