"""Seeded draws of calls. A `Variant` is what kernels are compiled for, and has many sizes."""

import dataclasses

import numpy as np

from harness.calls import bfloat16, float16, float32, normal, random_call
from harness.options import (
    INT_MAX,
    INT_MIN,
    alibi,
    band,
    dropout,
    gated,
    prefix_lm,
    relative_table,
)
from harness.paged import E4M3, E5M2, paginate

FEATURES = [
    *("causal", "band", "scale", "softcap", "bias", "mask", "segments", "sinks", "dropout"),
    *("score_mod", "mask_mod", "epilogue", "residual"),
]
NOT_WITH_PAGES = {"causal", "segments", "dropout", "residual"}

# Variants go through these in step. Their lengths have no common factor, so the pairings vary.
FAMILIES = ["default", "sm80", "default"]
USES = ["training", "training", "training", "decoding", "training", "pages", "training"]
DTYPES = [bfloat16, float16, bfloat16, bfloat16, float16, bfloat16, bfloat16, float32]
HEAD_DIMS = [(x, x) for x in (128, 64, 256, 72, 128, 96, 40, 64, 160, 32, 320)]
HEAD_DIMS += [(192, 128), (20, 80)]

EDGES = [64, 80, 96, 128, 192, 256, 384]
# About how many scores a call has.
BUDGET = 600_000
WILD = [INT_MIN, INT_MIN + 1, -(2**30), -1000, -1, 0, 1, 10**6, 2**30, INT_MAX - 1, INT_MAX]


def wild(random, array, share=0.5):
    """The integers, with a share of them replaced by negative or huge ones."""
    shape = np.shape(array)
    return np.where(random.random(shape) < share, random.choice(WILD, shape), array).astype("i4")


def peaked(call):
    return call.replace(q=call.q * call.q.dtype.type(6))


def with_offset(call):
    return call.replace(k=call.k + call.k.dtype.type(2), v=call.v + call.v.dtype.type(2))


def with_outliers(call):
    """A few channels are far larger than the rest, as in trained models."""

    def boosted(array, channels, factor):
        array = array.copy()
        array[..., channels] *= array.dtype.type(factor)
        return array

    q, k, v = boosted(call.q, [1, 7], 4), boosted(call.k, [1, 2], 16), boosted(call.v, [3], 64)
    return call.replace(q=q, k=k, v=v)


INPUTS = [peaked, lambda call: call, with_offset, with_outliers]


@dataclasses.dataclass(frozen=True)
class Variant:
    number: int

    def _take(self, choices):
        return choices[self.number % len(choices)]

    @property
    def family(self):
        return self._take(FAMILIES)

    @property
    def use(self):
        return self._take(USES)

    @property
    def features(self):
        """The first of each family has them all, and so has the first with pages."""
        random = np.random.default_rng([0, self.number])
        has_all = self.number in (0, 1, USES.index("pages"))
        names = [name for name in FEATURES if has_all or random.random() < 0.3]
        return [name for name in names if self.use != "pages" or name not in NOT_WITH_PAGES]

    def __str__(self):
        dims = "x".join(map(str, self._take(HEAD_DIMS)))
        return "-".join([self.family, self.use, str(self._take(DTYPES)), dims, *self.features])

    def draw(self, seed, sizes=None):
        """A `Call`, or a `PagedCall`. `sizes` is (B, T, S, N, K)."""
        fixed = np.random.default_rng([1, self.number])
        free = np.random.default_rng([2, self.number, seed])
        dtype, (H, Hv) = self._take(DTYPES), self._take(HEAD_DIMS)
        page_size = int(fixed.choice([1, 16, 48])) if self.use == "pages" else 1
        # A decoding kernel is compiled for its queries and group.
        few = int(fixed.choice([1, 1, 3, 17])), int(fixed.choice([1, 4, 6, 16]))
        if sizes:
            B, T, S, N, K = sizes
        elif self.use == "training":
            B, T, S, N, K = _training_sizes(free, self.number + seed, H + Hv)
        else:
            B, T, S, N, K = _decoding_sizes(free, *few, page_size, H + Hv)

        choices = _options(fixed, free, B, T, S, N, Hv, dtype, H)
        options = {key: x for name in self.features for key, x in choices[name].items()}
        call = random_call(B, T, S, N, K, H, Hv, dtype=dtype, seed=seed, **options)
        call = INPUTS[(self.number + seed) % len(INPUTS)](call)
        return _paged(call, fixed, free, page_size) if self.use == "pages" else call


def _training_sizes(random, turn, width):
    """Each kind of size leads the planners another way."""

    def between(low, high):
        return int(random.integers(low, high))

    def length():
        near_edge = int(random.choice(EDGES)) + between(-1, 2)
        return near_edge if random.random() < 0.5 else between(33, 520)

    T, S, examples = length(), length(), [2, 3, 5]
    match turn % 7:
        case 1:  # more items than a GPU runs at once
            T, S, examples = between(33, 45), between(2, 60), [70, 90]
        case 3:  # so few keys that their queries are shared out
            T, S = between(800, 2000), between(2, 100)
        case 4:  # a long line of key tiles
            T, S = between(33, 140), between(700, 1400)
        case 6:  # so few queries that their keys are shared out
            T, S = between(33, 50), between(2048, 2600)
    return _affordable(random, T, S, examples, [1, 2, 3, 4, 8], width)


def _decoding_sizes(random, T, group, page_size, width):
    keys = random.choice([40, 400, 1200, 3000]) * random.uniform(0.5, 1)
    S = (int(keys) // page_size + 2) * page_size
    return _affordable(random, T, S, [2, 3, 5, 40], [group], width)


def _affordable(random, T, S, examples, groups, width):
    """(B, T, S, N, K), with as many examples and heads as the oracle has time for."""

    def cost(sizes):
        B, T, S, N, K = sizes
        return B * (N * T * S + (N * T + K * S) * width // 4)

    every = [(B, T, S, K * x, K) for B in examples for K in (1, 2, 3) for x in groups if K * x > 1]
    limit = max(BUDGET, min(map(cost, every)))
    return random.choice([sizes for sizes in every if cost(sizes) <= limit]).tolist()


def _options(fixed, free, B, T, S, N, Hv, dtype, H):
    def partly_broadcast():
        return (*(size if fixed.random() < 0.5 else 1 for size in (B, N)), T, S)

    def ids(size):
        return names[(free.random((B, size)) < 2 / size).cumsum(-1) % 3]

    names = np.int32([*free.choice(WILD, 2, replace=False), 2])
    offsets, window = free.integers(-T // 4, S, B), free.integers(0, [2 * S, S])
    lengths = (wild(free, free.integers(size // 3, size + 50, B), 0.1) for size in (T, S))
    bias_dtype = [dtype, float32][fixed.integers(2)]
    return {
        "causal": {"is_causal": True},
        "band": band(offsets, *window, *lengths, B=B),
        "scale": {"scale": np.float32(free.uniform(-2, 2) / H**0.5)},
        "softcap": {"softcap": np.float32(free.uniform(1, 10))},
        "bias": {"bias": normal(free, partly_broadcast(), bias_dtype)},
        "mask": {"mask": free.random(partly_broadcast()) < 0.8},
        "segments": {"segment_ids": (ids(T), ids(S)), "pad_segment_id": 2},
        "sinks": {"sinks": normal(free, N, deviation=3)},
        "dropout": dropout(free.uniform(0, 0.6), free.integers(2**32, size=2, dtype=np.uint32)),
        "score_mod": {"score_mod": [alibi, relative_table][fixed.integers(2)](N)},
        "mask_mod": {"mask_mod": prefix_lm(free.integers(0, S, B))},
        "epilogue": {"epilogue": gated((B, T, N, Hv), dtype)},
        "residual": {"residual_cotangent": True},
    }


def _paged(call, fixed, free, page_size):
    B, S = call.k.shape[:2]
    options = dict(call.options)
    if "q_offset" in options:
        del options["q_offset"], options["key_value_seq_lengths"]
        options["local_window_size"] = options["local_window_size"][0], None
    fp8 = [None, E4M3, E5M2][fixed.integers(3)]
    scales = {"key_scale": np.float32(0.5), "value_scale": np.float32(2)} if fp8 else {}
    lengths = wild(free, free.integers(1, S + 1, B), 0.1)
    return paginate(call.replace(options=options), page_size, lengths, fp8=fp8, **scales)
