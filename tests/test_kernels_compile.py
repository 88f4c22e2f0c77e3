"""With no GPU: calls lower to our custom calls, and their kernels compile cleanly."""

import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash
from jax_flash.cuda import compiler, device, launch

KEY = jax.random.key(0)


@pytest.fixture
def compiled_ahead():
    return []


@pytest.fixture
def lower(monkeypatch, compiled_ahead):
    """Gives the module's text and its kernels, for training unless told otherwise."""
    kernels = []
    compile_kernel, caller = launch.compile_kernel, threading.current_thread()

    def recording(*arguments):
        kernel = compile_kernel(*arguments)
        (kernels if threading.current_thread() is caller else compiled_ahead).append(kernel)
        return kernel

    def lower_for(arch, function, *arguments, train=True):
        def with_gradients(*arguments):
            out, pull_back = jax.vjp(function, *arguments)
            return out, pull_back(out)

        monkeypatch.setenv("JAX_FLASH_ARCH", arch)
        kernels.clear()
        traced = jax.jit(with_gradients if train else lambda *x: function(*x)).trace(*arguments)
        return traced.lower(lowering_platforms=("cuda",)).as_text(), list(kernels)

    monkeypatch.setattr(launch, "compile_kernel", recording)
    monkeypatch.delenv("JAX_FLASH_KERNELS", raising=False)
    monkeypatch.delenv("JAX_FLASH_SHARED_KB", raising=False)
    # Lowerings are cached, and do not know of the settings.
    jax.clear_caches()
    yield lower_for
    jax.clear_caches()


def qkv(H, Hv=None, dtype=jnp.bfloat16, B=8, T=3072, S=None, N=8, K=8):
    shapes = (B, T, N, H), (B, S or T, K, H), (B, S or T, K, Hv or H)
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def attend(**options):
    return lambda *arrays: jax_flash.attention(*arrays, implementation="cuda", **options)


def names(kernels):
    return [kernel.name.removeprefix("jax_flash_") for kernel in kernels]


def assert_clean(kernels, spills_allowed=False):
    assert kernels
    for kernel in kernels:
        assert "registers" in kernel.log
        assert not re.search(r"C75\d\d|warning", kernel.log), f"{kernel.name}: {kernel.log}"
        # Register use belongs to one compiler: the one that the kernels were tuned with.
        if not spills_allowed and compiler._toolchain().version == (13, 0):
            assert not re.search(r"[1-9]\d* bytes spill", kernel.log), (
                f"{kernel.name}: {kernel.log}"
            )


MAIN = {
    "d64": (qkv(64), {}),
    "d128-causal": (qkv(128, K=2), {"is_causal": True}),
    "d64-dropout": (qkv(64, T=512, B=64), {"dropout_rate": 0.1, "dropout_key": KEY}),
    "d128-dropout": (qkv(128), {"is_causal": True, "dropout_rate": 0.1, "dropout_key": KEY}),
    "d128-float16-window": (qkv(128, dtype=jnp.float16), {"local_window_size": (1023, 0)}),
    "d192-d128": (qkv(192, 128), {"is_causal": True}),
    "d256-softcap": (qkv(256), {"is_causal": True, "softcap": 50.0}),
}


@pytest.mark.parametrize("name", MAIN)
def test_main_hopper_kernels_neither_spill_nor_serialise(lower, name):
    arrays, options = MAIN[name]
    _, kernels = lower("sm_90a", attend(**options), *arrays)
    backward = "sm90_wide_backward" if arrays[0].shape[-1] > 128 else "sm90_backward"
    assert names(kernels)[:3] == ["sm90_forward", "row_terms", backward]
    assert_clean(kernels)


def every_option(q, k, v, bias, table, sinks, gate):
    lengths = np.full(q.shape[0], 100, np.int32)
    return jax_flash.attention(
        q,
        k,
        v,
        bias,
        np.tri(q.shape[1], dtype=bool),
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        segment_ids=np.zeros(q.shape[:2], np.int32),
        pad_segment_id=-1,
        sinks=sinks,
        dropout_rate=0.1,
        dropout_key=KEY,
        score_mod=jax_flash.mods.t5_bias(table),
        epilogue=lambda out, b, h, row, column: out * jax.nn.sigmoid(gate[b, row, h, column]),
        implementation="cuda",
    )


@pytest.mark.parametrize(("arch", "family"), [("sm_90a", "sm90"), ("sm_86", "sm80")])
def test_every_option_at_once_compiles(lower, arch, family):
    q, k, v = qkv(32, T=300)
    shapes = (1, 8, 300, 300), (8, 32), (8,), q.shape
    more = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    _, kernels = lower(arch, every_option, q, k, v, *more)
    # The bias and the mask leave Hopper's fused backward too little shared memory.
    backward = "sm90_wide_backward" if family == "sm90" else "sm80_backward"
    assert {"tile_map", backward, f"{family}_operand_gradient"} <= set(names(kernels))
    assert_clean(kernels, spills_allowed=True)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])
def test_other_gpus_get_the_portable_kernels(lower, arch):
    _, kernels = lower(arch, attend(is_causal=True), *qkv(128))
    assert names(kernels)[:3] == ["sm80_forward", "row_terms", "sm80_backward"]
    assert_clean(kernels, spills_allowed=arch in ("sm_100", "sm_120"))


@pytest.mark.parametrize("arrays", [qkv(64, dtype=jnp.float32), qkv(512)], ids=["float32", "d512"])
def test_hopper_takes_the_portable_kernels_for_the_rest(lower, arrays):
    _, kernels = lower("sm_90a", attend(), *arrays)
    assert {name[:4] for name in names(kernels)} == {"sm80", "row_"}
    assert_clean(kernels)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_decoding_from_fp8_pages_splits_and_merges(lower, arch):
    query = jax.ShapeDtypeStruct((1, 1, 32, 128), jnp.bfloat16)
    pages = jax.ShapeDtypeStruct((512, 16, 8, 128), jnp.float8_e4m3fn)
    table, lengths = np.zeros((1, 512), np.int32), np.array([5000], np.int32)
    _, kernels = lower(
        arch, jax_flash.paged_attention, query, pages, pages, table, lengths, train=False
    )
    assert names(kernels) == ["sm80_forward", "merge_splits"]
    assert_clean(kernels)


def test_plain_training_is_three_custom_calls_and_nothing_else(lower):
    text, _ = lower("sm_90a", attend(is_causal=True), *qkv(128, K=2))
    operations = re.findall(
        r"= stablehlo\.(?!constant|optimization_barrier)(\w+)(?: @(\w+))?", text
    )
    assert operations == [("custom_call", launch.FFI_TARGET)] * 3


def test_backward_kernels_compile_beside_the_forward_one(lower, compiled_ahead):
    lower("sm_90a", attend(is_causal=True), *qkv(128, K=2), train=False)
    assert not compiled_ahead
    _, kernels = lower("sm_90a", attend(is_causal=True), *qkv(128, K=2))
    assert compiled_ahead == kernels[1:] != []


def test_new_sizes_scales_and_rates_need_no_new_kernel(lower):
    def digests(scale, rate, **sizes):
        function = attend(is_causal=True, scale=scale, dropout_rate=rate, dropout_key=KEY)
        return [kernel.digest for kernel in lower("sm_90a", function, *qkv(128, **sizes))[1]]

    assert digests(0.1, 0.1) == digests(0.3, 0.25, B=3, T=777, S=1234, N=12, K=4)


def test_gpus_before_ampere_are_refused_by_name(lower, monkeypatch):
    monkeypatch.setitem(device._KNOWN, "7.5", device.Target("sm_75", 40, 64 * 1024))
    with pytest.raises(ValueError, match=r"Ampere.*sm_75"):
        lower("sm_75", attend(), *qkv(64))
    with pytest.warns(UserWarning, match="sm_75"):
        text, kernels = lower("sm_75", jax_flash.attention, *qkv(64, T=64))
    assert not kernels
    assert launch.FFI_TARGET not in text


def test_gradient_of_a_table_indexed_by_the_score_is_left_to_xla(lower):
    def binned(q, k, v, table):
        def score_mod(score, b, h, q_idx, kv_idx):
            return score + table[jnp.clip((score * 2 + 4).astype(jnp.int32), 0, 7)]

        return jax_flash.attention(q, k, v, score_mod=score_mod)

    with pytest.warns(UserWarning, match="indexes by the score"):
        _, kernels = lower("sm_90a", binned, *qkv(64, T=64), np.zeros(8, np.float32))
    assert names(kernels) == ["sm90_forward"]


def test_more_tiles_than_a_grid_holds_are_refused_with_the_limit(lower):
    def packed(q, k, v):
        return attend(segment_ids=jnp.arange(q.shape[1])[None] // 1000)(q, k, v)

    with pytest.raises(ValueError, match=r"tile_map kernel, and the limit is 2\^31 - 1"):
        lower("sm_90a", packed, *qkv(64, B=1, T=12_000_000, N=1, K=1), train=False)
