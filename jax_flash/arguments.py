"""Checks the arguments of a call, and gives each one a single form.

Values that Python or NumPy hold stay NumPy arrays, so that they can be worked on at trace time.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_flash.ir.captures import AnyArray

INT32_MAX = 2**31 - 1
_INPUT_DTYPES = ("float16", "bfloat16", "float32", "float64")


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `attention` that decide its result, under the same names."""

    bias: Any = None
    mask: Any = None
    scale: Any = None
    is_causal: bool = False
    query_seq_lengths: Any = None
    key_value_seq_lengths: Any = None
    local_window_size: Any = None
    q_offset: Any = 0
    segment_ids: Any = None
    pad_segment_id: Any = None
    softcap: Any = None
    sinks: Any = None
    dropout_rate: Any = 0.0
    dropout_key: Any = None
    broadcast_dropout: bool = False
    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    epilogue: Callable[..., Any] | None = None
    out_dtype: Any = None
    precision: Any = None


def as_array(name: str, value: Any) -> AnyArray:
    if isinstance(value, jax.Array):
        return value
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = np.asarray(value)
    if array.dtype != bool and not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(f"`{name}` must be an array or a number, not {type(value).__name__}.")
    return array


def check_implementation(implementation: Any) -> None:
    if implementation not in (None, "cuda", "xla"):
        raise ValueError(f'`implementation` must be None, "cuda" or "xla", not {implementation!r}.')


def check_inputs(query: Any, key: Any, value: Any) -> tuple[AnyArray, AnyArray, AnyArray]:
    query, key, value = as_array("query", query), as_array("key", key), as_array("value", value)
    layout = "`query` is (..., T, N, H), `key` (..., S, K, H) and `value` (..., S, K, Hv)"
    shapes = f"but their shapes are {query.shape}, {key.shape} and {value.shape}"
    if min(query.ndim, key.ndim, value.ndim) < 3:
        raise ValueError(f"{layout}, {shapes}. Each needs a length, a heads and a feature axis.")
    if query.ndim == key.ndim - 1 and query.shape[:-2] == key.shape[:-3]:
        raise ValueError(f"{layout}, {shapes}. A single query token needs an axis of T = 1.")
    if not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        raise ValueError(f"{layout} with equal batch axes, {shapes}. Broadcast them first.")
    if key.shape[-3:-1] != value.shape[-3:-1]:
        raise ValueError(f"{layout}, {shapes}. `key` and `value` need the same length and heads.")
    if query.shape[-1] != key.shape[-1]:
        raise ValueError(f"{layout}, {shapes}. `query` and `key` need the same head dim.")
    heads, key_heads = query.shape[-2], key.shape[-2]
    if heads % key_heads if key_heads else heads:
        raise ValueError(
            f"{layout}, {shapes}. The K = {key_heads} key heads must divide the N = {heads} query "
            "heads. If the axes are (batch, heads, length, dim), swap heads and length with "
            "`x.swapaxes(-3, -2)`."
        )
    dtypes = [jax.dtypes.canonicalize_dtype(array.dtype).name for array in (query, key, value)]
    if len(set(dtypes)) > 1 or dtypes[0] not in _INPUT_DTYPES:
        raise TypeError(
            f"`query`, `key` and `value` must share one dtype out of {', '.join(_INPUT_DTYPES)}, "
            f"but they are {', '.join(dtypes)}. Cast them with `astype`."
        )
    return query, key, value


def check_options(options: Options, query: AnyArray, key: AnyArray) -> Options:
    """Takes inputs that `check_inputs` has passed.

    In the result `local_window_size` is a pair, `segment_ids` a pair or None, `dropout_key` is None
    if nothing is dropped, and offsets, lengths and window sides are int32.
    """
    *leading, queries, heads, head_dim = query.shape
    # As in jax.nn, the other arrays may have a batch axis of one where the query has none.
    batch = tuple(leading) or (1,)
    scores = (*batch, heads, queries, key.shape[-3])
    dtype = jax.dtypes.canonicalize_dtype(query.dtype)

    def optional(name: str, check: Callable[..., Any], *args: Any) -> Any:
        value = getattr(options, name)
        return None if value is None else check(name, value, *args)

    for name in ("score_mod", "mask_mod", "epilogue"):
        if not (getattr(options, name) is None or callable(getattr(options, name))):
            raise TypeError(f"`{name}` must be a function. Pass an array as `bias` or `mask`.")
    if options.pad_segment_id is not None and options.segment_ids is None:
        raise ValueError("`pad_segment_id` needs `segment_ids`.")
    rate = check_rate("dropout_rate", options.dropout_rate)
    drops = not (isinstance(rate, np.ndarray) and rate == 0)
    if drops and options.dropout_key is None and known(rate) != 0:
        raise ValueError(
            "`dropout_rate` needs a `dropout_key`, such as `jax.random.key(0)`, unless it is 0 and "
            "not traced."
        )
    dropout_key = optional("dropout_key", check_key)
    default_scale = np.asarray(1 / math.sqrt(head_dim or 1))
    return dataclasses.replace(
        options,
        bias=optional("bias", _bias, scores),
        mask=optional("mask", _mask, scores),
        scale=default_scale if options.scale is None else _scalar("scale", options.scale),
        is_causal=_flag("is_causal", options.is_causal),
        query_seq_lengths=optional("query_seq_lengths", check_counts, batch),
        key_value_seq_lengths=optional("key_value_seq_lengths", check_counts, batch),
        local_window_size=check_window(options.local_window_size, batch),
        q_offset=check_counts("q_offset", options.q_offset, batch),
        segment_ids=optional("segment_ids", _segment_ids, batch, *scores[-2:]),
        pad_segment_id=optional("pad_segment_id", _integers, (), "a scalar"),
        softcap=optional("softcap", _softcap),
        sinks=optional("sinks", _reals, (*batch, heads), "(..., N)"),
        dropout_rate=rate,
        dropout_key=dropout_key if drops else None,
        broadcast_dropout=_flag("broadcast_dropout", options.broadcast_dropout),
        out_dtype=dtype if options.out_dtype is None else _out_dtype(options.out_dtype),
        precision=_precision(options.precision, dtype),
    )


def check_counts(name: str, value: Any, batch: tuple[int, ...]) -> AnyArray:
    """An integer for each example, saturated to int32."""
    if isinstance(value, int) and not isinstance(value, bool):
        return np.asarray(min(max(value, -INT32_MAX), INT32_MAX), np.int32)
    array = _integers(name, value, batch, "the batch axes")
    if not np.can_cast(array.dtype, np.int32):
        lowest = max(np.iinfo(array.dtype).min, -INT32_MAX)
        array = array.clip(array.dtype.type(lowest), array.dtype.type(INT32_MAX))
    return as_array(name, array.astype(np.int32))


def check_window(window: Any, batch: tuple[int, ...]) -> tuple[AnyArray | None, AnyArray | None]:
    name = "local_window_size"
    sides = window if isinstance(window, tuple | list) or np.ndim(window) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"`{name}` must be one size or a (left, right) pair, not {window}.")

    def side(size: Any) -> AnyArray | None:
        if size is None or (isinstance(size, float) and size == math.inf):
            return None
        count = check_counts(name, size, batch)
        if np.any(known(count, 0) < 0):
            raise ValueError(f"`{name}` cannot be negative, got {window}. None means no limit.")
        return count

    return side(sides[0]), side(sides[1])


def check_rate(name: str, value: Any) -> AnyArray:
    rate = _scalar(name, value)
    if not 0 <= known(rate, 0) < 1:
        raise ValueError(f"`{name}` must be in [0, 1), got {value}.")
    return rate


def check_key(name: str, value: Any) -> AnyArray:
    key = as_array(name, value)
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        is_one_key = key.shape == ()
    else:
        is_one_key = key.dtype == np.uint32 and key.shape in ((2,), (4,))
    if not is_one_key:
        raise TypeError(
            f"`{name}` must be one key from `jax.random.key` or `jax.random.PRNGKey`, but it is "
            f"{key.dtype} of shape {key.shape}. Use `jax.vmap` for a key per example."
        )
    return key


def known(array: AnyArray, default: Any = None) -> Any:
    """The array's value, or the default if it is traced or held by other processes."""
    is_hidden = isinstance(array, jax.core.Tracer) or (
        isinstance(array, jax.Array) and not array.is_fully_addressable
    )
    return default if is_hidden else np.asarray(array)


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"`{name}` cannot be traced. Mark it as a static argument of `jax.jit`.")
    return bool(value)


def _broadcastable(name: str, array: AnyArray, shape: tuple[int, ...], meaning: str) -> AnyArray:
    pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        wanted = f"broadcast to {meaning} = {shape}" if shape else f"be {meaning}"
        lacks_axes = 0 < array.ndim < len(shape) and array.shape[0] == shape[0]
        advice = " If its first axis is the batch, add axes of 1 after it." if lacks_axes else ""
        raise ValueError(f"`{name}` must {wanted}, but its shape is {array.shape}.{advice}")
    return array


def _reals(name: str, value: Any, shape: tuple[int, ...], meaning: str) -> AnyArray:
    array = as_array(name, value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        advice = " Pass booleans as `mask`." if name == "bias" else ""
        raise TypeError(f"`{name}` must hold real numbers, not {array.dtype}.{advice}")
    return _broadcastable(name, array, shape, meaning)


def _bias(name: str, value: Any, shape: tuple[int, ...]) -> AnyArray:
    # A softmax ignores a constant, so a misplaced rate would pass unnoticed.
    if isinstance(value, float | np.floating) and 0 < value < 1:
        raise TypeError(
            f"`bias`, the fourth argument, is the number {value}, which looks like a dropout rate. "
            "Pass `dropout_rate` and `dropout_key` by name. For a constant bias, pass an array."
        )
    return _reals(name, value, shape, "(..., N, T, S)")


def _scalar(name: str, value: Any) -> AnyArray:
    return _reals(name, value, (), "a scalar")


def _integers(name: str, value: Any, shape: tuple[int, ...], meaning: str) -> AnyArray:
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"`{name}` must hold integers, not {array.dtype}. Cast it to int32.")
    return _broadcastable(name, array, shape, meaning)


def _mask(name: str, value: Any, shape: tuple[int, ...]) -> AnyArray:
    mask = as_array(name, value)
    if mask.dtype != bool:
        raise TypeError(
            f"`mask` must be boolean, not {mask.dtype}. Use `mask != 0` for zeros and ones, or "
            "`bias` for values to add."
        )
    return _broadcastable(name, mask, shape, "(..., N, T, S)")


def _softcap(name: str, value: Any) -> AnyArray | None:
    cap = _scalar(name, value)
    if not isinstance(cap, np.ndarray):
        return cap
    if not cap >= 0:
        raise ValueError(f"`softcap` must be positive, or None, 0 or infinity for none; got {cap}.")
    return None if cap == 0 or cap == math.inf else cap


def _segment_ids(
    name: str, value: Any, batch: tuple[int, ...], queries: int, keys: int
) -> tuple[AnyArray, AnyArray]:
    # A list is a pair if it holds two arrays; a list of numbers or of lists is one array.
    is_pair = isinstance(value, tuple) or (
        isinstance(value, list) and len(value) == 2 and all(getattr(x, "ndim", 0) for x in value)
    )
    if not is_pair and queries != keys:
        raise ValueError(
            f"One `segment_ids` array needs as many queries as keys, but T = {queries} and "
            f"S = {keys}. Pass a (query ids, key ids) pair."
        )
    pair = value if is_pair else (as_array(name, value),) * 2
    if len(pair) != 2:
        raise ValueError("`segment_ids` must be one array or a (query ids, key ids) pair.")
    return (
        _integers(name, pair[0], (*batch, queries), "(..., T)"),
        _integers(name, pair[1], (*batch, keys), "(..., S)"),
    )


def _out_dtype(value: Any) -> np.dtype:
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(value))
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"`out_dtype` must be a floating-point dtype, not {dtype}.")
    return dtype


def _precision(value: Any, dtype: np.dtype) -> lax.Precision:
    """HIGHEST if float32 inputs are to be multiplied with more than TF32's precision."""
    value = jax.default_matmul_precision.value if value is None else value
    wants_more = False
    for setting in value if isinstance(value, tuple | list) else [value]:
        name = getattr(setting, "name", setting)
        if isinstance(name, str) and name in lax.DotAlgorithmPreset.__members__:
            wants_more |= name.startswith(("F32", "F64", "HIGHEST")) or "_X" in name
            continue
        try:
            wants_more |= lax.Precision(setting) == lax.Precision.HIGHEST
        except ValueError:
            raise ValueError(
                f"`precision` must be a `jax.lax.Precision` or the name of one, not {value!r}."
            ) from None
    return lax.Precision.HIGHEST if wants_more and dtype == np.float32 else lax.Precision.DEFAULT
