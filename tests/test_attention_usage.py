"""A new user's calls: those of `jax.nn`, inputs in their ordinary forms, and JAX's settings."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    Expected,
    assert_close,
    assert_same_bits,
    check,
    expect,
    float32,
    normal,
    random_call,
    run,
)
from harness.calls import attention_on, check_forward, stage
from harness.options import KEY, alibi, band, documents, dropout, gated, prefix_lm

import jax_flash
from jax_flash.core import backends

NN_ARGUMENTS = {
    "defaults": {},
    "causal": {"is_causal": True, "scale": 0.2},
    "all others": {
        "bias": normal(0, (2, 1, 90, 110)),
        "mask": normal(1, (4, 90, 110)) < 1,
        "query_seq_lengths": np.array([90, 61], np.int32),
        "key_value_seq_lengths": np.array([99, 110], np.int32),
        "local_window_size": (30, 20),
    },
}


def test_takes_every_argument_of_jax_nn_in_its_place():
    theirs = inspect.signature(jax.nn.dot_product_attention).parameters
    ours = inspect.signature(jax_flash.attention).parameters
    assert list(ours)[:5] == list(theirs)[:5]
    for name, parameter in theirs.items():
        assert (ours[name].kind, ours[name].default) == (parameter.kind, parameter.default), name


@pytest.mark.parametrize("name", NN_ARGUMENTS)
def test_agrees_with_jax_nn(backend, name):
    call = random_call(2, 90, 110, N=4, K=2, **NN_ARGUMENTS[name])
    arrays = {n: getattr(call, n).astype(float32) for n in ("q", "k", "v", "out_cotangent")}
    function, arguments = stage(jax.nn.dot_product_attention, call.replace(**arrays))
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = jax.device_get(jax.jit(function)(*arguments))
    # The documented difference: a padding row's residual is -inf, not merely very low.
    theirs["residual"] = np.where(theirs["residual"] < -1e30, -np.inf, theirs["residual"])
    bounds = expect(call)[0]
    assert_close(run(backend, call), {n: Expected(x, bounds[n].bound) for n, x in theirs.items()})


def test_no_batch_axis_with_the_shapes_that_jax_nn_asks_for(backend):
    lengths = {"key_value_seq_lengths": np.array([70], np.int32)}
    call = random_call((), 90, 110, bias=normal(0, (2, 90, 110)), **lengths)
    options = call.options | {"bias": call.options["bias"][None]}
    out = attention_on(backend)(call.q, call.k, call.v, **options)
    assert_close({"out": out}, {"out": expect(call)[0]["out"]})


@pytest.mark.parametrize("is_reference", [False, pytest.param(True, marks=pytest.mark.xla_only)])
def test_ordinary_forms_of_each_argument_agree(backend, is_reference):
    call = random_call(2, 90)
    ids = documents([30, 60], [80, 10])
    typed = {
        "query_seq_lengths": np.array([90, 70], np.int32),
        "key_value_seq_lengths": np.array([85, 85], np.int32),
        "q_offset": np.array([3, 3], np.int32),
        "local_window_size": (np.int32(20), np.int32(10)),
        "segment_ids": ids,
        "pad_segment_id": np.int32(7),
        "softcap": np.float32(2),
        "scale": np.float32(1),
        "sinks": np.array([0, 1], np.float32),
        "dropout_rate": np.float32(0.25),
        "dropout_key": KEY,
    }
    casual = {
        "query_seq_lengths": [2**40, 70],
        "key_value_seq_lengths": 85,
        "q_offset": np.int64(3),
        "local_window_size": np.array([20, 10]),
        "segment_ids": [ids.astype(np.int64) << 32] * 2,
        "pad_segment_id": 7,
        "softcap": 2,
        "scale": 1,
        "sinks": np.array([0.0, 1.0]),
        "dropout_rate": 0.25,
        "dropout_key": jax.random.wrap_key_data(KEY),
    }
    expected = {"out": expect(call.replace(**typed))[0]["out"]}
    for options in (jax.tree.map(jnp.asarray, typed), casual):
        attention = functools.partial(
            attention_on("reference" if is_reference else backend), **options
        )
        assert_close({"out": jax.jit(attention)(call.q, call.k, call.v)}, expected)


def test_numpy_float64_inputs_act_as_float32_without_x64(backend):
    call = random_call(1, 50, dtype=float32)
    doubles = (x.astype(np.float64) for x in (call.q, call.k, call.v))
    with jax.enable_x64(False):
        out = attention_on(backend)(*doubles, precision="highest")
    assert_close({"out": out}, {"out": expect(call)[0]["out"]})


def everything():
    return random_call(
        2, 90, N=4, K=2, residual_cotangent=True, **band([0, 5], 60, 10, 88, 80), **dropout(),
        bias=normal(0, (90, 90)), mask=normal(1, 90) < 2, scale=0.2, softcap=5.0,
        sinks=normal(2, 4), segment_ids=documents([50, 40], [1, 89]), pad_segment_id=0,
    )  # fmt: skip


def test_x64_changes_nothing(backend):
    mods = {"score_mod": alibi(4), "mask_mod": prefix_lm([5, 50])}
    call = everything().replace(**mods, epilogue=gated((2, 90, 4, 64), float32))
    wide = {n: call.options[n].astype(np.int64) for n in ("q_offset", "segment_ids")}
    with jax.enable_x64(True):
        check(backend, call.replace(**wide))


def test_strict_promotion_and_leak_checks(backend):
    expected, call = expect(everything())
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.checking_leaks(),
    ):
        assert_close(run(backend, call), expected)


def test_debug_nans_finds_none_in_empty_rows(backend):
    call = random_call(2, 90, **band([-20, 0], right=0, keys=[90, 0]))
    function, arguments = stage(attention_on(backend), call)
    with jax.debug_nans(True):
        results = function(*arguments)
    assert_close(results, expect(call)[0])


@pytest.mark.filterwarnings("error")
def test_default_implementation_is_the_fastest_present():
    call = random_call(2, 90, is_causal=True)
    is_gpu = jax.default_backend() == "gpu"
    assert_same_bits(run(None, call), run("cuda" if is_gpu else "xla", call))


def test_cpu_arrays_take_the_xla_path_on_any_machine():
    with jax.default_device(jax.devices("cpu")[0]):
        check(None, random_call(2, 90))


@pytest.mark.gpu
def test_what_the_kernels_cannot_take_warns_once_and_runs(backend):
    backends._warn_once.cache_clear()  # Another test may have had this process's one warning.
    calls = [random_call(1, T, dtype=np.dtype(np.float64)) for T in (90, 50)]
    with jax.enable_x64(True):
        with pytest.warns(UserWarning, match="float64") as warnings:
            check_forward(None, calls[0])
            check_forward(None, calls[1])
        assert len(warnings) == 1
        with pytest.raises(Exception, match="float64"):
            run(backend, calls[0])
