"""A call past a limit is refused before anything is compiled, with that limit in the message."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flash
from jax_flash.cuda import launch
from jax_flash.cuda.compiler import Kernel


@pytest.fixture
def kernels(monkeypatch):
    """The names of those that a GPU with 99 KB of shared memory would have compiled."""
    names = []

    def recording(source, name, arch):
        names.append(name)
        return Kernel(name, b"", "", "")

    monkeypatch.setattr(launch, "compile_kernel", recording)
    monkeypatch.setenv("JAX_FLASH_ARCH", "sm_86")
    return names


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def lower(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))


def lower_attention(B=1, T=64, S=64, N=1, H=8, Hv=8, arrays=0):
    def attend(q, k, v, weights):
        def mod(score, b, h, q_idx, kv_idx):
            for weight in weights:
                score = jnp.maximum(score, weight)
            return score

        return jax_flash.attention(q, k, v, score_mod=mod, implementation="cuda")

    weights = [shaped(dtype=np.float32)] * (arrays - 1)  # The scale is one too.
    lower(attend, shaped(B, T, N, H), shaped(B, S, 1, H), shaped(B, S, 1, Hv), weights)


@pytest.mark.parametrize(
    ("size", "limit", "others", "message"),
    [
        ("H", 576, {}, "up to 576 for keys.* not 577"),
        ("Hv", 512, {}, "512 for values, not 8 and 513"),
        ("arrays", 32, {}, "32 arrays.* not 33"),
        ("T", 2**29, {}, r"2\^29 tokens in a sequence, not 536870913"),
        ("S", 2**29, {}, r"2\^29 tokens in a sequence, not 536870913"),
        ("N", 2**20, {}, r"2\^20 heads, not 1048577"),
        ("B", 2**10, {"T": 2**20, "N": 16}, r"2\^34 for examples x heads x tokens.* not 1025 x"),
    ],
)
def test_the_kernels_take_a_limit_and_no_more(kernels, size, limit, others, message):
    with pytest.raises(ValueError, match=message):
        lower_attention(**others, **{size: limit + 1})
    assert not kernels
    lower_attention(**others, **{size: limit})
    assert kernels


def test_backward_pass_too_large_for_shared_memory(kernels):
    def total(x):
        return jax_flash.attention(x, x, x, implementation="cuda").sum()

    with pytest.raises(ValueError, match="512 and 512 with 32 bits do not fit in 99 KB"):
        lower(jax.grad(total), shaped(1, 64, 1, 512, dtype=np.float32))


@pytest.mark.parametrize(
    ("pages", "entries", "message"),
    [(2**27, 4, r"2\^31 - 1 slots"), (4, 2**27, r"2\^31 - 1 positions")],
)
def test_paged_cache(pages, entries, message):
    cache, table = shaped(pages, 16, 1, 8), shaped(1, entries, dtype=np.int32)
    lengths = np.ones(1, np.int32)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jax_flash.paged_attention, shaped(1, 1, 1, 8), cache, cache, table, lengths)


def test_table_that_a_mod_gathers_from():
    def attend(x, table):
        def mod(score, b, h, q_idx, kv_idx):
            return score + table[q_idx * 3, kv_idx * 5]

        return jax_flash.attention(x, x, x, score_mod=mod)

    with pytest.raises(ValueError, match=r"2\^31 - 1 elements"):
        jax.eval_shape(attend, shaped(1, 64, 1, 8), shaped(2**16, 2**15 + 1, dtype=np.float32))
