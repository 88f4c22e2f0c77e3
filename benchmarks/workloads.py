"""The workloads and their inputs, in terms that NumPy, JAX and PyTorch can all use."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from random import Random
from typing import Any, Literal

import ml_dtypes
import numpy as np

# Arrays by name, of any one of the three libraries.
Arrays = Mapping[str, Any]

PASSES = "forward", "training"
T5_BUCKETS = 32
T5_MAX_DISTANCE = 128


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    length: int
    heads: int
    dim: int
    _: dataclasses.KW_ONLY
    query_length: int = 0  # 0 means `length`
    kv_heads: int = 0  # 0 means as many as `heads`
    value_dim: int = 0  # 0 means `dim`
    dtype: str = "bfloat16"
    causal: bool = False
    window: int = 0  # how many keys a query sees, its own included
    prefix: int = 0  # every query sees this many keys, and the rest causally
    median_document: int = 0  # packs documents of log-normal lengths
    softcap: float = 0.0
    bias: Literal["alibi", "t5", "pair"] | None = None
    dropout: float = 0.0
    gated: bool = False
    decoding: bool = False  # one query, which sees every key, and no training
    ragged: bool = False  # key lengths are uniform from 64 to `length`
    page_size: int = 0  # keys and values lie in shuffled pages
    fp8: bool = False  # the pages are float8_e4m3fn, with a scale
    sm80: bool = False  # ours is made to use the kernels for Ampere, whatever the GPU

    def __post_init__(self) -> None:
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        object.__setattr__(self, "value_dim", self.value_dim or self.dim)

    @property
    def features(self) -> set[str]:
        """What it asks for beyond grouped-query attention in 16 bits, causal or not."""
        names = "window", "prefix", "median_document", "softcap", "dropout", "gated"
        more = "decoding", "ragged", "page_size", "fp8", "sm80", "query_length"
        found = {name for name in names + more if getattr(self, name)}
        found |= {self.bias} if self.bias else set()
        found |= {"value_dim"} if self.value_dim != self.dim else set()
        return found | ({"float32"} if self.dtype == "float32" else set())

    @property
    def queries(self) -> int:
        return 1 if self.decoding else self.query_length or self.length

    @property
    def passes(self) -> tuple[str, ...]:
        return ("forward",) if self.decoding else PASSES

    @property
    def scale(self) -> float:
        return self.dim**-0.5

    @property
    def is_masked(self) -> bool:
        return self.causal or self.ragged or self.prefix > 0

    def tiny(self) -> Workload:
        """The same features at a size that a CPU runs at once."""
        return dataclasses.replace(
            self,
            batch=2,
            length=160,
            query_length=min(self.query_length, 90),
            heads=2 * self.heads // self.kv_heads,
            kv_heads=2,
            window=min(self.window, 24),
            prefix=min(self.prefix, 40),
            median_document=min(self.median_document, 30),
        )

    def visible(self, arrays: Arrays, b: Any, i: Any, j: Any) -> Any:
        """Whether query i of example b sees key j, if `is_masked`. The indices broadcast."""
        if self.ragged:
            return j < arrays["lengths"][b]
        seen = j <= i
        if self.prefix:
            seen = seen | (j < self.prefix)
        if self.window:
            seen = seen & (i - j < self.window)
        if self.median_document:
            seen = seen & (arrays["documents"][b, i] == arrays["documents"][b, j])
        return seen

    def bias_function(self, arrays: Arrays) -> Any:
        """The bias as a function of (head, i, j), if there is one. The indices broadcast."""
        if self.bias == "alibi":
            slopes = arrays["slopes"]
            return lambda h, i, j: slopes[h] * (j - i)
        if self.bias == "t5":
            by_distance, middle = arrays["table"][:, arrays["buckets"]], self.length - 1
            return lambda h, i, j: by_distance[h, j - i + middle]
        pairs = arrays["pairs"]
        return lambda h, i, j: pairs[h, i, j]


def _in_each_cache(w: Workload) -> list[Workload]:
    paged = dataclasses.replace(w, name=f"{w.name}-paged", page_size=16)
    return [w, paged, dataclasses.replace(paged, name=f"{w.name}-paged-fp8", fp8=True)]


_DECODING = [
    Workload("decode-b64", 64, 4096, 32, 128, kv_heads=8, decoding=True),
    Workload("decode-b1-32k", 1, 32768, 32, 128, kv_heads=8, decoding=True),
    Workload("decode-ragged", 64, 8192, 32, 128, kv_heads=8, decoding=True, ragged=True),
]

GROUPS = {
    "dense": [
        Workload("d64-4k", 4, 4096, 32, 64),
        Workload("d64-4k-causal", 4, 4096, 32, 64, causal=True),
        Workload("d128-1k-causal", 16, 1024, 16, 128, causal=True),
        Workload("d128-4k", 4, 4096, 16, 128),
        Workload("d128-4k-causal", 4, 4096, 16, 128, causal=True),
        Workload("d128-16k", 1, 16384, 16, 128),
        Workload("d128-16k-causal", 1, 16384, 16, 128, causal=True),
        Workload("d256-4k-causal", 4, 4096, 8, 256, causal=True),
        Workload("llama-gqa-8k", 2, 8192, 32, 128, kv_heads=8, causal=True),
        Workload("mla-192-128", 2, 4096, 32, 192, value_dim=128, causal=True),
        Workload("vit-197", 256, 197, 12, 64),
        Workload("dit-d72", 32, 1024, 16, 72),
    ],
    "variants": [
        Workload("bert-dropout", 64, 512, 16, 64, dropout=0.1),
        Workload("gpt-dropout", 4, 4096, 16, 128, causal=True, dropout=0.1),
        Workload("packed-docs", 2, 8192, 32, 128, kv_heads=8, causal=True, median_document=500),
        Workload("window-1k", 2, 8192, 32, 128, kv_heads=8, causal=True, window=1024),
        Workload("window-128", 2, 8192, 64, 64, kv_heads=8, causal=True, window=128),
        Workload("gemma-softcap", 4, 4096, 16, 256, kv_heads=8, causal=True, softcap=50.0),
        Workload("alibi", 4, 4096, 16, 128, causal=True, bias="alibi"),
        Workload("prefix-lm", 4, 4096, 16, 128, prefix=1024),
        Workload("t5-bias", 16, 1024, 16, 64, bias="t5"),
        Workload("pair-bias", 384, 384, 4, 32, bias="pair"),
        Workload("fp32-2k", 8, 2048, 16, 64, causal=True, dtype="float32"),
        Workload("gated", 4, 4096, 16, 128, causal=True, gated=True),
    ],
    "decoding": [cached for w in _DECODING for cached in _in_each_cache(w)],
    "sm80": [
        Workload("sm80-d128-4k-causal", 4, 4096, 16, 128, causal=True, sm80=True),
        Workload("sm80-d64-4k", 4, 4096, 32, 64, sm80=True),
    ],
}


def random_workloads(seed: int, count: int = 20) -> list[Workload]:
    """Shapes that nobody tuned for, named batch x queries[/keys] x heads/key heads x dim."""
    random = Random(seed)

    def log_uniform(low: int, high: int) -> int:
        return round(low * (high / low) ** random.random())

    found: list[Workload] = []
    while len(found) < count:
        batch, length = log_uniform(1, 512), log_uniform(64, 16384)
        kv_heads, group = log_uniform(1, 32), random.choice([1, 1, 1, 2, 3, 4, 4, 6, 7, 8, 12, 16])
        dim = random.choice([32, 40, 48, 64, 64, 72, 80, 96, 112, 128, 128, 160, 192, 256])
        dtype = random.choice(["bfloat16", "float16"])
        kind = random.choice(["causal", "causal", "full", "full", "cross"])
        queries, heads = log_uniform(64, 16384) if kind == "cross" else length, kv_heads * group
        rows = batch * heads * max(queries, length)
        products = rows * min(queries, length) * dim
        # From tens of microseconds to a few milliseconds, in arrays of at most 256 MB.
        if 4 <= heads <= 128 and rows * dim <= 2**27 and 2**31 <= products <= 2**37:
            lengths = f"{queries}/{length}" if kind == "cross" else length
            found.append(
                Workload(
                    f"{batch}x{lengths}x{heads}/{kv_heads}x{dim} {dtype} {kind}",
                    batch,
                    length,
                    heads,
                    dim,
                    query_length=queries if kind == "cross" else 0,
                    kv_heads=kv_heads,
                    dtype=dtype,
                    causal=kind == "causal",
                )
            )
    return found


@dataclasses.dataclass(frozen=True)
class Inputs:
    learned: dict[str, np.ndarray]  # training takes their gradients
    fixed: dict[str, np.ndarray]
    cotangent: np.ndarray


def make_inputs(w: Workload) -> Inputs:
    """The same values in every process."""
    out_shape = w.batch, w.queries, w.heads, w.value_dim
    slots = (w.batch * w.length // w.page_size, w.page_size) if w.page_size else (w.batch, w.length)
    stored = "float8_e4m3fn" if w.fp8 else w.dtype
    learned = {
        "query": _normal((w.batch, w.queries, w.heads, w.dim), w.dtype, 0),
        "key": _normal((*slots, w.kv_heads, w.dim), stored, 1),
        "value": _normal((*slots, w.kv_heads, w.value_dim), stored, 2),
    }
    fixed: dict[str, np.ndarray] = {}
    if w.ragged or w.page_size:
        shortest = 64 if w.ragged else w.length
        fixed["lengths"] = np.random.default_rng(0).integers(shortest, w.length + 1, w.batch, "i4")
    if w.page_size:
        shuffled = np.random.default_rng(0).permutation(slots[0])
        fixed["page_table"] = shuffled.reshape(w.batch, -1).astype(np.int32)
    if w.fp8:
        fixed["cache_scale"] = np.array(1.25, np.float32)
    if w.gated:
        learned["gate"] = _normal(out_shape, w.dtype, 4)
    if w.bias == "pair":
        learned["pairs"] = _normal((w.heads, w.length, w.length), w.dtype, 5)
    if w.bias == "t5":
        learned["table"] = _normal((w.heads, T5_BUCKETS), "float32", 5)
        fixed["buckets"] = _t5_buckets(np.arange(1 - w.length, w.length))
    if w.bias == "alibi":
        fixed["slopes"] = np.exp2(-8 * np.arange(1, w.heads + 1) / w.heads).astype(np.float32)
    if w.median_document:
        fixed["documents"] = document_ids(w)
    return Inputs(learned, fixed, _normal(out_shape, w.dtype, 3))


def document_lengths(w: Workload) -> list[np.ndarray]:
    """For each example, lengths that fill it; the last document is cut short."""
    draws = np.random.default_rng(0).lognormal(np.log(w.median_document), 1, (w.batch, w.length))
    ends = np.ceil(draws).cumsum(axis=1).clip(max=w.length).astype(np.int32)
    return [np.diff(np.unique(row), prepend=0) for row in ends]


def document_ids(w: Workload) -> np.ndarray:
    return np.array([np.repeat(np.arange(len(row)), row) for row in document_lengths(w)], np.int32)


def document_bounds(w: Workload) -> tuple[np.ndarray, int]:
    """FlashAttention's `cu_seqlens` and `max_seqlen`, for the examples laid end to end."""
    lengths = np.concatenate([[0], *document_lengths(w)])
    return lengths.cumsum().astype(np.int32), int(lengths.max())


def _t5_buckets(distance: np.ndarray) -> np.ndarray:
    """Half of the buckets for each direction; half of those exact, and the rest logarithmic."""
    half, exact, size = T5_BUCKETS // 2, T5_BUCKETS // 4, np.abs(distance)
    far = np.log2(np.maximum(size, exact) / exact) / np.log2(T5_MAX_DISTANCE / exact)
    bucket = np.where(size < exact, size, np.minimum(exact + far * (half - exact), half - 1))
    return (bucket + half * (distance > 0)).astype(np.int32)


def _normal(shape: tuple[int, ...], dtype: str, stream: int) -> np.ndarray:
    """A view of one pool of draws, since drawing gigabytes would take longer than the timing."""
    start, size = 100_003 * stream, math.prod(shape)
    pool = _pool(dtype, max(size - 1, 2**20).bit_length())
    return pool[start : start + size].reshape(shape)


@functools.cache
def _pool(dtype: str, log_size: int) -> np.ndarray:
    size = 2**log_size + 2**20
    return np.resize(_draws().astype(getattr(ml_dtypes, dtype, dtype)), size)


@functools.cache
def _draws() -> np.ndarray:
    # A prime count, so that repeats do not line up with rows.
    return np.random.default_rng(0).standard_normal(8_388_593, np.float32)
