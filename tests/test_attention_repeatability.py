"""The same bits on every run, whatever was in memory and however the kernels are launched."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same_bits, bfloat16, normal, random_call
from harness.calls import attention_on, stage
from harness.options import KEY, alibi, band, dropout, gpu
from jax.tree_util import Partial


def options_named(name, B, T, N):
    starts = np.random.default_rng(0).random((B, T)) < 4 / T
    heat = Partial(lambda score, *_, heat: score * jnp.exp(heat), heat=np.float32(0.3))
    return {
        "dense": lambda: {},
        "causal": lambda: {"is_causal": True},
        "band and dropout": lambda: band(0, T // 3, 0, T - 70, T - 9, B=B) | dropout(),
        "documents": lambda: {"is_causal": True, "segment_ids": starts.cumsum(-1, dtype=np.int32)},
        "shared bias": lambda: {"bias": normal(0, (T, T), bfloat16)},
        "key bias": lambda: {"bias": normal(0, (B, 1, 1, T))},
        "sinks": lambda: band(0, 127, 0, B=B) | {"sinks": normal(0, N)},
        "slopes": lambda: band(0, right=0, B=B) | {"score_mod": alibi(N)},
        "captured scalar": lambda: {"score_mod": heat},
    }[name]()


@pytest.mark.parametrize(
    ("name", "H"),
    [
        gpu("dense", 64),
        gpu("dense", 128),
        gpu("causal", 128),
        gpu("causal", 256),
        ("band and dropout", 64),
        gpu("documents", 128),
        ("shared bias", 64),
        gpu("key bias", 64),
        gpu("sinks", 64),
        gpu("slopes", 128),
        ("captured scalar", 64),
    ],
)
def test_every_result_repeats(backend, name, H):
    B, T, N, runs = (3, 1500, 8, 5) if backend == "cuda" else (2, 600, 2, 2)
    call = random_call(B, T, N=N, K=2, H=H, **options_named(name, B, T, N))
    function, arguments = stage(attention_on(backend), call)
    function, arguments = jax.jit(function), jax.device_put(arguments)
    first = jax.device_get(function(*arguments))
    for _ in range(runs):
        assert_same_bits(jax.device_get(function(*arguments)), first)


@pytest.mark.parametrize("H", [64, gpu(128), gpu(256)])
def test_memory_full_of_nan_changes_nothing(backend, H):
    options = band([0, -150, 0, 0], 100, 0, [300, 300, 0, 131], [190, 300, 300, 0], B=4)
    function, arguments = stage(
        attention_on(backend), random_call(4, 300, N=2, K=1, H=H, **options)
    )
    function, arguments = jax.jit(function), jax.device_put(arguments)

    def run_after_filling(byte):
        sizes = [2**power for power in range(8, 25) for _ in range(3)]
        jax.block_until_ready([jax.device_put(np.full(size, byte, np.uint8)) for size in sizes])
        return jax.tree.map(np.array, function(*arguments))

    dirty = run_after_filling(0xFF)
    assert_same_bits(dirty, run_after_filling(0))
    assert not any(dirty[name][2:].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.gpu
def test_cuda_graphs_give_the_same_bits(backend):
    call = random_call(2, 300, N=2, K=1, **band(right=0), **dropout())
    function, _ = stage(attention_on(backend), call)
    graphs_on = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    }
    with_graphs = jax.jit(function, compiler_options=graphs_on)
    without = jax.jit(function, compiler_options={"xla_gpu_enable_command_buffer": ""})
    random = np.random.default_rng(0)
    for step in range(100):
        queries, keys = random.integers(0, 320, (2, 2))
        fresh = band(right=0, queries=queries, keys=keys) | dropout(key=KEY + step)
        _, arguments = stage(None, call.replace(**fresh))
        assert_same_bits(*jax.device_get([with_graphs(*arguments), without(*arguments)]))
