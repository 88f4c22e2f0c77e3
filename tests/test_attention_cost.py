"""What a call must not spend: quadratic memory, work on empty tiles, and needless compilation."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, bfloat16, expect, normal, random_call, run
from harness.calls import attention_on
from harness.options import KEY, documents, dropout, prefix_lm


def training_workspace(backend, shape, bias=None, **options):
    """The bytes of temporary memory in the compiled forward and backward passes."""

    def loss(q, k, v, bias):
        return attention_on(backend)(q, k, v, bias, **options).astype(np.float32).sum()

    x = jax.ShapeDtypeStruct(shape, bfloat16)
    compiled = jax.jit(jax.grad(loss, (0, 1, 2, 3))).lower(x, x, x, bias).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_long_sequences_take_linear_memory(backend):
    T = 131_072
    options = {"segment_ids": documents([T // 2] * 2), "mask_mod": prefix_lm([1000]), **dropout()}
    one_bit_per_score = T * T // 8
    assert training_workspace(backend, (1, T, 1, 64), **options) < one_bit_per_score / 4


@pytest.mark.parametrize("bias_shape", [(1, 1, 4096, 4096), (16, 1, 1, 4096)], ids=str)
def test_bias_and_mask_are_not_expanded(backend, bias_shape):
    B, T, N = 16, 4096, 8
    bias, mask = jax.ShapeDtypeStruct(bias_shape, np.float32), np.ones((B, 1, 1, T), bool)
    assert training_workspace(backend, (B, T, N, 32), bias, mask=mask) < B * N * T * T / 2


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"segment_ids": (documents([100]), documents([100, 4900]))},
        {"mask": np.arange(5000) < 100},
        {"mask_mod": prefix_lm([100])},
    ],
    ids=lambda options: next(iter(options)),
)
def test_empty_tiles_are_skipped(backend, options):
    """A tile that is computed and then masked would multiply these NaNs by zero."""
    call = random_call(1, 100, 5000, N=1, **options)
    v = call.v.copy()
    v[:, 4096:] = np.nan
    assert_close(run(backend, call.replace(v=v)), expect(call)[0])


@pytest.mark.gpu
def test_scan_over_layers_runs_each_kernel_once(backend):
    def loss(x):
        def layer(x, _):
            out = attention_on(backend)(x, x, x)
            return x + out @ x[0, :64, 0], None

        return jax.lax.scan(layer, x, length=4)[0].astype(np.float32).sum()

    compiled = jax.jit(jax.grad(loss)).lower(jax.ShapeDtypeStruct((2, 256, 2, 64), bfloat16))
    assert compiled.compile().as_text().count('custom_call_target="jax_flash_launch"') == 3


@pytest.mark.gpu
def test_loop_stacks_zero_gradients_for_queries_that_see_nothing(backend):
    attend = functools.partial(attention_on(backend), query_seq_lengths=np.array([100, 0]))

    def query_gradient(q):
        out, pull_back = jax.vjp(lambda x: attend(x, q, q), q)
        return pull_back(out)[0]

    @jax.jit
    def overwrite(queries, stack):
        def step(i, stack):
            return jax.lax.dynamic_update_index_in_dim(stack, query_gradient(queries[i]), i, 0)

        return jax.lax.fori_loop(0, len(queries), step, stack)

    queries = jnp.asarray(normal(0, (3, 2, 256, 2, 64)), bfloat16)
    stack = overwrite(queries, jnp.ones_like(queries))
    assert not stack[:, 1].any()
    np.testing.assert_array_equal(stack[2], query_gradient(queries[2]))


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_new_values_compile_nothing_even_outside_jit(backend):
    call = random_call(2, 131)

    def step(i):
        table = jnp.asarray(normal(i, 16))
        return attention_on(backend)(
            call.q, call.k, call.v,
            dropout_key=KEY + i,
            dropout_rate=0.1 * (1 + i),
            segment_ids=documents([50 + i, 81 - i], [131, 0]),
            key_value_seq_lengths=np.array([100, 120 + i], np.int32),
            score_mod=lambda score, b, h, q_idx, kv_idx: score + table[(q_idx - kv_idx) % 16],
        )  # fmt: skip

    with compilations() as first:
        before = step(0)
    with compilations() as second:
        after = step(1)
    assert first and not second
    assert (np.asarray(before) != np.asarray(after)).any()
