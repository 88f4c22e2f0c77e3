"""The results of ring attention on eight CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, bfloat16, expect, float32, normal, options, random_call
from harness.calls import stage
from jax import NamedSharding, P
from jax.tree_util import Partial
from ring_harness import DEVICES, on_mesh, ring_mesh
from sharding_harness import (
    AUTO,
    EXPLICIT,
    assert_matches,
    collectives,
    compile_and_run,
    make_mesh,
)

import jax_flash

B, T, S, N, H = 2, 48, 64, 4, 6


def small_call(**changes):
    return random_call(**dict(B=B, T=T, N=N, K=2, H=H, dtype=float32) | changes)


def run(attention, call):
    function, arguments = stage(attention, call)
    return compile_and_run(function, *arguments)


def check(attention, call):
    """Against the float64 oracle, within the bounds that hold for one device."""
    expected, call = expect(call)
    results, hlo = run(attention, call)
    assert_close(results, expected)
    return hlo


def call_with_every_option(**band):
    """Each mod depends on every index, so a chunk that saw local ones would be wrong."""

    def score_mod(score, b, h, q_idx, kv_idx, table, key_bias):
        learned = table[h, jnp.clip(kv_idx - q_idx, -4, 3) + 4] + key_bias[b, kv_idx]
        return score + learned + 0.01 * ((b + h + q_idx) * kv_idx % 7).astype(score.dtype)

    ids = np.arange(S, dtype=np.int32) // 21 + np.arange(B, dtype=np.int32)[:, None]
    return small_call(
        S=S,
        Hv=5,
        scale=np.float32(0.4),
        softcap=8.0,
        sinks=normal(22, (N,)),
        segment_ids=(ids[:, :T], ids),
        pad_segment_id=3,
        score_mod=Partial(score_mod, table=normal(23, (N, 8)), key_bias=normal(24, (B, S))),
        mask_mod=Partial(lambda b, h, q_idx, kv_idx: (b + h + q_idx + kv_idx) % 11 != 0),
        residual_cotangent=True,
        **options.band([3, -2], 30, 9, [48, 31], [45, 64]) | band,
        **options.dropout(),
    )


@pytest.mark.parametrize(
    ("layout", "check_vma", "band"),
    [("contiguous", True, {}), ("zigzag", False, {"is_causal": True, "q_offset": 3})],
    ids=["contiguous", "zigzag"],
)
def test_every_option_matches_one_device(layout, check_vma, band):
    call = call_with_every_option(**band)
    results, hlo = run(on_mesh(ring_mesh(), layout, check_vma=check_vma), call)
    assert_matches(results, run(jax_flash.attention, call)[0])
    assert {"dscale", "dsinks", "dtable", "dkey_bias"} < results.keys()
    if layout == "contiguous":
        # The shared arrays' gradients are summed once, and not at each step.
        sums = [line for line in hlo.splitlines() if " all-reduce(" in line]
        assert sums and not any("/while/" in line for line in sums)


@pytest.mark.parametrize(("layout", "window"), [("contiguous", (7, 2)), ("zigzag", (2, 0))])
def test_window_that_leaves_steps_out_and_padding_of_nan(layout, window):
    lengths = np.array([48, 20], np.int32)
    call = small_call(
        local_window_size=window, query_seq_lengths=lengths, key_value_seq_lengths=lengths
    )
    real = np.arange(T) < lengths[:, None]
    results, _ = run(on_mesh(ring_mesh(), layout), options.filled(call, np.nan, real, real))
    assert_close(results, expect(call)[0])


def test_dropout_is_the_mask_of_one_device():
    zeros = np.zeros((B, T, N, 1), np.float32)
    identity = np.broadcast_to(np.eye(T, dtype=np.float32)[:, None], (B, T, N, T))
    key = jax.random.key(5)
    attention = functools.partial(on_mesh(ring_mesh(), "zigzag"), dropout_rate=0.3, dropout_key=key)
    out, _ = compile_and_run(attention, zeros, zeros, identity)
    mask = jax.jit(jax_flash.dropout_mask, static_argnums=2)(key, 0.3, (B, N, T, T))
    np.testing.assert_array_equal(out.swapaxes(1, 2) > 0, mask)


def test_bfloat16_is_as_accurate_as_on_one_device():
    """With this offset, a row term from the rounded output would make dq 160% wrong."""
    call = random_call(1, 512, N=1, H=128)
    call = call.replace(k=call.k + bfloat16.type(8), v=call.v + bfloat16.type(8))
    expected, (results, _) = expect(call)[0], run(on_mesh(ring_mesh(), "contiguous"), call)

    def error(name, array):
        right = expected[name].value
        return np.linalg.norm(array.astype(np.float64) - right) / np.linalg.norm(right)

    assert error("dq", results["dq"]) < 0.02
    # One rounding for the output. For these two, one of each step's part and one of the sum.
    for name, roundings in {"out": 1.01, "dk": 1.6, "dv": 1.6}.items():
        once = error(name, expected[name].value.astype(bfloat16))
        assert error(name, results[name]) < roundings * once, name


def test_scores_too_large_for_a_log_sum_exp():
    call = small_call(score_mod=Partial(lambda score, b, h, q_idx, kv_idx: score - 1e9))
    results, _ = run(on_mesh(ring_mesh(devices=2), "contiguous"), call)
    flat = expect(small_call().replace(q=0 * call.q))[0]
    assert_close(*({name: x[name] for name in ("out", "dq", "dv")} for x in (results, flat)))


def test_ring_over_two_axes_beside_an_axis_of_heads():
    mesh = make_mesh(AUTO, shape=(2, 2, 2), names=("node", "model", "gpu"))
    axes = ("node", "gpu")
    ring = on_mesh(mesh, "contiguous", P(None, axes, "model"), axes)
    hlo = check(ring, small_call(is_causal=True, scale=np.float32(0.3)))
    assert collectives(hlo).keys() == {"collective-permute", "all-reduce"}


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_heads_split_by_jit_around_the_ring(kind):
    mesh = make_mesh(kind, shape=(2, 2), names=("ring", "model"))
    call = small_call(is_causal=True, sinks=normal(1, (N,)), **options.dropout())
    function, (floats, traced, cotangent, _) = stage(
        on_mesh(mesh, "contiguous", manual={"ring"}), call
    )
    tokens = NamedSharding(mesh, P(None, "ring", "model"))
    floats |= {name: jax.device_put(floats[name], tokens) for name in "qkv"}
    with jax.set_mesh(mesh):
        results, _ = compile_and_run(
            function, floats, traced, jax.device_put(cotangent, tokens), None
        )
    assert_close(results, expect(call)[0])


def test_second_derivatives_through_a_jitted_ring_with_an_opaque_mod():
    """The mod closes over the weights in an operation that only XLA can run."""
    call, weights = small_call(T=8), normal(1, (40,))

    def derivatives(attention):
        @jax.jit
        def loss(q, weights):
            def mod(score, b, h, q_idx, kv_idx):
                return score + jnp.cos(kv_idx.astype(weights.dtype) * weights).sum() / 10

            return jnp.sin(attention(q, call.k, call.v, score_mod=mod)).sum()

        def slope(q, weights):
            gradients = jax.grad(loss, (0, 1))(q, weights)
            return (gradients[0] * call.q).sum(), gradients

        return compile_and_run(jax.grad(slope, has_aux=True), call.q, weights)[0]

    ring = on_mesh(ring_mesh(devices=2), "contiguous")
    assert_matches(derivatives(ring), derivatives(jax_flash.reference_attention))


def test_eager_call_on_unbatched_sequences_with_another_output_dtype():
    call = small_call(B=(), out_dtype=np.float16)
    settings = {"out_dtype": jnp.float16, "return_residual": True}
    local = functools.partial(jax_flash.ring_attention, axis_name="ring", **settings)
    ring = jax.shard_map(local, mesh=ring_mesh(), in_specs=P("ring"), out_specs=P("ring"))
    out, residual = jax.device_get(ring(call.q, call.k, call.v))
    expected = expect(call)[0]
    results = {"out": out, "residual": residual}
    assert_close(results, {name: expected[name] for name in results})


def test_zigzag_helpers():
    tokens = np.arange(12)[None]
    zigzag = jax_flash.to_zigzag(tokens, 3)
    assert isinstance(zigzag, np.ndarray)
    assert zigzag.tolist() == [[0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]]
    np.testing.assert_array_equal(jax_flash.from_zigzag(zigzag.T, 3, axis=-2), tokens.T)

    sharding = NamedSharding(ring_mesh(EXPLICIT, 3), P(None, "ring"))
    for helper in (jax_flash.from_zigzag, jax.jit(jax_flash.from_zigzag, static_argnums=1)):
        restored = helper(jax.device_put(zigzag, sharding), 3)
        np.testing.assert_array_equal(restored, tokens)
        assert restored.sharding.is_equivalent_to(sharding, 2)

    with pytest.raises(ValueError, match="multiple of 10, but axis 1"):
        jax_flash.to_zigzag(tokens, 5)
    with pytest.raises(ValueError, match="`devices` must be at least 1"):
        jax_flash.from_zigzag(tokens, 0)


@pytest.mark.parametrize("helper", [jax_flash.to_zigzag, jax_flash.from_zigzag])
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_zigzag_helpers_move_a_split_array_in_few_transfers(helper, kind):
    mesh = make_mesh(kind, kind)
    tokens = np.arange(2 * 64 * 3).reshape(2, 64, 3)
    sharding = NamedSharding(mesh, P("data", "model"))
    reorder = jax.jit(functools.partial(helper, devices=4), out_shardings=sharding)
    compiled = reorder.lower(jax.device_put(tokens, sharding)).compile()
    np.testing.assert_array_equal(compiled(jax.device_put(tokens, sharding)), helper(tokens, 4))
    assert collectives(compiled.as_text()).total() <= 8


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"bias": np.zeros((1, 1))}, ValueError, "takes no `bias`.*`score_mod`"),
        ({"mask": np.ones((1, 1), bool)}, ValueError, "takes no `mask`.*`mask_mod`"),
        ({"epilogue": lambda out, *at: out}, ValueError, "takes no `epilogue`"),
        ({"sharding": P()}, ValueError, "takes no `sharding`"),
        ({"forward_mode": True}, ValueError, "takes no `forward_mode`"),
        ({"causal": True}, TypeError, "unknown option, `causal`"),
        ({"layout": "striped"}, ValueError, "`layout` must be"),
        ({"layout": "zigzag"}, ValueError, "two equal chunks.*T = 3"),
        ({"axis_name": "sequence"}, ValueError, "'sequence'.*not inside a `jax.shard_map`"),
        ({"axis_name": ("ring", "data")}, ValueError, "in the mesh's order"),
        ({"implementation": "cudnn"}, ValueError, "`implementation` must be"),
        ({"segment_ids": np.zeros(12, int)}, ValueError, r"`segment_ids` must broadcast.*\(1, 3\)"),
        ({"segment_ids": np.arange(3) << 32}, ValueError, "`segment_ids` travel"),
        ({"dropout_rate": 0.1}, ValueError, "needs a `dropout_key`"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_it_cannot_honour_raises(arguments, error, message):
    def local(x):
        return jax_flash.ring_attention(x, x, x, **{"axis_name": "ring"} | arguments)

    mesh, spec = make_mesh(AUTO, shape=(2, DEVICES // 2), names=("data", "ring")), P(None, "ring")
    ring = jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.enable_x64(False), pytest.raises(error, match=message):
        jax.eval_shape(ring, np.zeros((1, 12, 2, 4), np.float32))
