"""Bad arguments raise while tracing, and the message names the argument."""

import jax
import numpy as np
import pytest
from harness import bfloat16, float16
from harness.options import KEY

import jax_flash


def zeros(*shape, dtype=bfloat16):
    return np.zeros(shape, dtype)


def ints(*shape):
    return np.zeros(shape, np.int32)


def keys_and_values(*shape):
    return {"key": zeros(*shape), "value": zeros(*shape)}


VALID = {"query": zeros(2, 10, 4, 8), **keys_and_values(2, 12, 2, 8)}
MISTAKES = [
    ("query", {"query": zeros(10, 8), **keys_and_values(12, 8)}),
    ("query", {name: x.astype(np.int32) for name, x in VALID.items()}),
    ("dtype", {"value": zeros(2, 12, 2, 8, dtype=float16)}),
    ("batch", keys_and_values(1, 12, 2, 8)),
    ("batch", keys_and_values(12, 2, 8)),
    ("T = 1", {"query": zeros(2, 4, 8)}),
    ("head", keys_and_values(2, 12, 3, 8)),
    ("head", keys_and_values(2, 12, 0, 8)),
    ("key", keys_and_values(2, 12, 2, 16)),
    ("value", {"value": zeros(2, 11, 2, 8)}),
    ("value", {"value": zeros(2, 12, 1, 8)}),
    ("swap|transpose", {"query": zeros(2, 4, 10, 8), **keys_and_values(2, 4, 12, 8)}),
    ("bias", {"bias": zeros(2, 4, 12, 10)}),
    ("bias", {"bias": zeros(3, 2, 4, 10, 12)}),
    ("bias", {"bias": zeros(10, 12, dtype=bool)}),
    ("bias.*dropout_rate", {"bias": 0.1}),
    ("mask", {"mask": zeros(10, 12)}),
    ("mask.*axes of 1", {"mask": zeros(2, 12, dtype=bool)}),
    ("scale", {"scale": zeros(4)}),
    ("query_seq_lengths", {"query_seq_lengths": ints(3)}),
    ("key_value_seq_lengths", {"key_value_seq_lengths": zeros(2)}),
    ("q_offset", {"q_offset": 1.5}),
    ("q_offset", {"q_offset": ints(10)}),
    ("local_window_size", {"local_window_size": (-1, 0)}),
    ("local_window_size", {"local_window_size": (1, 2, 3)}),
    ("local_window_size", {"local_window_size": 2.5}),
    ("segment_ids", {"segment_ids": ints(2, 10)}),
    ("segment_ids", {"segment_ids": (ints(2, 12), ints(2, 10))}),
    ("segment_ids", {"segment_ids": (zeros(2, 10), zeros(2, 12))}),
    ("segment_ids", {"pad_segment_id": 0}),
    ("softcap", {"softcap": -1.0}),
    ("sinks", {"sinks": zeros(2)}),
    ("dropout_key", {"dropout_rate": 0.1}),
    ("dropout_key", {"dropout_rate": 0.1, "dropout_key": 42}),
    ("dropout_key", {"dropout_rate": 0.1, "dropout_key": np.stack([KEY] * 3)}),
    ("dropout_rate", {"dropout_rate": 1.0, "dropout_key": KEY}),
    ("dropout_rate", {"dropout_rate": -0.1, "dropout_key": KEY}),
    ("dropout_rate", {"dropout_rate": float("nan"), "dropout_key": KEY}),
    ("score_mod", {"score_mod": lambda score, *_: score + np.zeros(3)}),
    ("mask_mod", {"mask_mod": lambda b, h, q_idx, kv_idx: (q_idx - kv_idx).astype(float)}),
    ("mask_mod", {"mask_mod": zeros(10, 12, dtype=bool)}),
    ("mask_mod.*`&`", {"mask_mod": lambda b, h, q_idx, kv_idx: 0 <= q_idx - kv_idx < 4}),
    ("mask_mod.*jnp.asarray", {"mask_mod": lambda b, h, q_idx, kv_idx: ints(10)[q_idx] > 0}),
    ("score_mod.*score, b, h", {"score_mod": jax_flash.mods.causal}),
    ("epilogue", {"epilogue": lambda out, *_: (out, out)}),
    ("out_dtype", {"out_dtype": np.int32}),
    ("implementation", {"implementation": "cudnn"}),
    ("precision", {"precision": "best"}),
]


def trace(**changes):
    return jax.eval_shape(lambda: jax_flash.attention(**VALID | changes))


def test_the_call_without_a_mistake_traces():
    assert trace() == jax.ShapeDtypeStruct((2, 10, 4, 8), bfloat16)


@pytest.mark.parametrize(("named", "changes"), MISTAKES, ids=[named for named, _ in MISTAKES])
def test_mistakes(named, changes):
    with pytest.raises((TypeError, ValueError), match=named):
        trace(**changes)


def test_traced_rate_needs_a_key():
    with pytest.raises((TypeError, ValueError), match="dropout_key"):
        jax.eval_shape(lambda rate: jax_flash.attention(**VALID, dropout_rate=rate), 0.1)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: jax.jvp(f, (x,), (x,)),
        lambda f, x: jax.jit(lambda x: jax.jvp(jax.jit(f), (x,), (x,)))(x),
        lambda f, x: jax.jacfwd(f)(x),
    ],
    ids=["jvp", "under jit", "jacfwd"],
)
def test_forward_mode_derivative_names_its_option(transform):
    with pytest.raises(TypeError, match="forward_mode=True"):
        transform(lambda sinks: jax_flash.attention(**VALID, sinks=sinks), zeros(4))


def test_untranslatable_operation_is_named_with_its_line():
    def mod(score, b, h, q_idx, kv_idx):
        return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, score)

    line = mod.__code__.co_firstlineno + 1
    with pytest.raises(Exception, match=rf"(?s)while.*test_attention_errors\.py:{line}"):
        trace(score_mod=mod)


def test_insisting_on_cuda_without_a_gpu_raises():
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="(?i)cuda"):
        jax_flash.attention(**VALID, implementation="cuda")
