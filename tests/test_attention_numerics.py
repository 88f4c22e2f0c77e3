"""Scores and values at which a softmax in few bits goes wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    Expected,
    assert_close,
    bfloat16,
    check,
    expect,
    float16,
    float32,
    random_call,
    run,
)
from harness.calls import attention_on, check_each, dq_error_with_offset, run_each
from harness.draws import with_outliers
from harness.options import gpu

LOWEST = [-1e9, float(np.finfo(np.float32).min), -np.inf]


def assert_finite(results):
    assert [name for name, x in results.items() if not np.isfinite(x).all()] == []


def test_huge_equal_inputs(backend):
    call = random_call(1, 200, H=128)
    huge = np.full_like(call.q, 1e5)
    results = run(backend, call.replace(q=huge, k=huge, v=huge))
    assert_close({"out": results["out"]}, {"out": Expected(huge, 0.0)})
    assert_finite(results)


@pytest.mark.parametrize("dtype", [bfloat16, gpu(float16)], ids=str)
def test_very_negative_equal_scores_give_the_mean(backend, dtype):
    call = random_call(1, 197, H=128, dtype=dtype)
    call = call.replace(q=np.full_like(call.q, 48), k=np.full_like(call.k, -48))
    results, expected = run(backend, call), expect(call)[0]
    mean = np.broadcast_to(call.v.astype(np.float64).mean(1, keepdims=True), call.v.shape)
    np.testing.assert_allclose(expected["out"].value, mean, atol=1e-9)
    assert_close(results, expected)


@pytest.mark.parametrize("H", [64, gpu(128), gpu(256)])
def test_partial_last_tile_with_a_very_low_residual(backend, H):
    """The zeros that fill the tile would score 0, and exp(0 - residual) overflows."""
    call = random_call(1, 77, 197, H=H)
    call.q[..., 0], call.k[..., 0] = 16, -8 * H**0.5
    assert check(backend, call)["residual"].max() < -89


@pytest.mark.parametrize("H", [64, gpu(128)])
def test_running_maximum(backend, H):
    call = random_call(1, 130, 1300, H=H)
    position = np.arange(1300)[:, None]
    trends = {
        "creeps up": position / 100,
        "climbs": position / 6,
        "falls": -position / 6,
        "leaps in the last key": 120.0 * (position == 1299),
        "leaps by just under 256 times": 5.4 * (position // 128),
    }
    calls = {}
    for name, trend in trends.items():
        q, k = call.q.copy(), call.k.copy()
        q[..., 0], k[..., 0] = H**0.5, trend
        calls[name] = call.replace(q=q, k=k)
    check_each(backend, calls)


@pytest.mark.parametrize("H", [64, gpu(128), gpu(256)])
def test_rows_far_from_zero_leave_their_peaked_neighbours_alone(backend, H):
    bias = np.zeros((150, 300), np.float32)
    bias[::37], bias[6] = -1e3, 1e3
    call = random_call(1, 150, 300, H=H, bias=bias)
    check(backend, call.replace(q=call.q * bfloat16.type(4)))


def test_nan_sink_leaves_no_stale_gradient_in_padding(backend):
    lengths, sinks = np.array([100], np.int32), np.array([np.nan, 0], np.float32)
    results = run(backend, random_call(1, 400, query_seq_lengths=lengths, sinks=sinks))
    dq = results["dq"].astype(np.float32)
    assert np.isnan(dq[0, :100, 0]).all()
    assert np.isfinite(dq[0, :, 1]).all()
    assert (np.isnan(dq[0, 100:]) | (dq[0, 100:] == 0)).all()


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
def test_peaked_softmax(backend, dtype):
    call = random_call(1, 400, dtype=dtype, is_causal=True)
    check(backend, call.replace(q=call.q * dtype.type(8)))


@pytest.mark.parametrize("dtype", [bfloat16, gpu(float16)], ids=str)
def test_outlier_channels(backend, dtype):
    call = random_call(1, 400, dtype=dtype, is_causal=True)
    check(backend, with_outliers(call))


def test_float16_scores_past_their_range(backend):
    """Products of up to 10^6 must never pass through float16."""
    call = random_call(1, 400, dtype=float16, is_causal=True, scale=2.0**-17)
    check(backend, call.replace(q=call.q * float16.type(256), k=call.k * float16.type(128)))


def test_float16_values_near_their_range(backend):
    call = random_call(1, 400, dtype=float16, is_causal=True)
    v, cotangent = call.v * float16.type(8192), call.out_cotangent / float16.type(64)
    check(backend, call.replace(v=v, out_cotangent=cotangent))


@pytest.mark.parametrize("H", [64, gpu(128)])
def test_lowest_bias_on_the_first_tiles_hides_those_keys(backend, H):
    call = random_call(1, 150, 700, H=H)
    hidden = np.arange(700) < np.linspace(1, 650, 150)[:, None]
    biases = {low: np.where(hidden, low, 0).astype(np.float32) for low in LOWEST}
    check_each(backend, {low: call.replace(bias=bias) for low, bias in biases.items()})


@pytest.mark.parametrize("H", [64, gpu(128)])
def test_finite_lowest_bias_on_a_whole_row_gives_the_mean(backend, H):
    """In float32 such a bias absorbs the scores, so the row acts as if q were 0."""
    call = random_call(1, 150, 700, H=H)
    rows = np.zeros((150, 700), bool)
    rows[[0, 70, 149]] = True
    flat = call.replace(q=np.where(rows[:, :1, None], 0, call.q), bias=np.zeros(rows.shape, "f4"))
    expected = expect(flat)[0]
    biases = [np.where(rows, low, 0).astype(np.float32) for low in LOWEST[:2]]
    for results in run_each(backend, [call.replace(bias=bias) for bias in biases]):
        assert_finite(results)
        # dk alone involves those rows of q.
        names = ("out", "dq", "dv", "dbias")
        assert_close({n: results[n] for n in names}, {n: expected[n] for n in names})


def test_row_of_minus_infinity_is_empty(backend):
    bias = np.zeros((150, 700), np.float32)
    bias[[0, 70, 149]] = -np.inf
    results = check(backend, random_call(1, 150, 700, bias=bias, residual_cotangent=True))
    assert not results["out"][:, 70].any()


@pytest.mark.parametrize(("offset", "limit"), [(2, 0.015), (8, 0.12)])
def test_common_offset_in_keys_and_values(backend, family, offset, limit):
    """A row term taken from the rounded output would give errors of 10% and 160%."""
    call = random_call(1, 512, N=1, H=128)
    assert dq_error_with_offset(backend, call, offset) < limit


def test_common_offset_in_float32_at_the_default_precision(backend):
    """On a GPU that is TF32. A row term that did not round the cotangent alike would give 18%."""
    call = random_call(1, 512, N=1, H=128, dtype=float32, precision="default")
    assert dq_error_with_offset(backend, call, 8) < 0.05


@pytest.mark.parametrize(("T", "S"), [(300, 300), gpu(3, 3000)], ids=["training", "split keys"])
def test_nan_in_a_visible_input_shows_in_the_output_and_the_gradients(backend, family, T, S):
    calls = [random_call(2, T, S) for _ in "qkv"]
    for call, name in zip(calls, "qkv", strict=True):
        getattr(call, name)[1, 2 if name == "q" else 250, 1, 5] = np.nan
    poisoned = [np.s_[1, 2, 1], np.s_[1, :, 1], np.s_[1, :, 1, 5]]
    for name, results, where in zip("qkv", run_each(backend, calls), poisoned, strict=True):
        expected = np.zeros(results["out"].shape, bool)
        expected[where] = True
        np.testing.assert_array_equal(np.isnan(results["out"]), expected, f"NaN in {name}")
        np.testing.assert_array_equal(np.isnan(results["dq"]).any(-1), expected.any(-1))
        assert np.isnan(results["dk"][1, :, 1]).all()


def test_nan_in_a_visible_bias_shows(backend):
    """Even where it is the only score of its row."""
    bias = np.zeros((300, 300), np.float32)
    bias[[0, 200], [0, 7]] = np.nan
    out = run(backend, random_call(1, 300, bias=bias, is_causal=True))["out"]
    assert np.flatnonzero(np.isnan(out).all((0, 2, 3))).tolist() == [0, 200]
    assert np.isnan(out).sum() == 2 * out[0, 0].size


@pytest.mark.parametrize(("dtype", "Hv"), [(bfloat16, 5), (float16, 72), gpu(bfloat16, 128)])
@pytest.mark.parametrize(("T", "S"), [(70, 2), gpu(2, 3000)], ids=["training", "split keys"])
def test_an_epilogue_is_pulled_back_from_eight_more_bits(backend, family, dtype, Hv, T, S):
    """Equal scores leave the output a mean of the values, and the gate's gradient is that mean."""
    call = random_call(2, T, S, Hv=Hv, dtype=dtype)
    gate = np.ones(call.out_cotangent.shape, float32)

    def total(gate):
        def epilogue(out, b, h, q_idx, d_idx):
            return out * gate[b, q_idx, h, d_idx]

        out = attention_on(backend)(0 * call.q, call.k, call.v, epilogue=epilogue)
        return out.astype(float32).sum()

    mean = call.v.astype(np.float64).mean(1, keepdims=True)
    error = np.abs(jax.jit(jax.grad(total))(gate) - mean)
    assert (error <= float(jnp.finfo(dtype).eps) / 200 * np.abs(mean) + 1e-7).all()
