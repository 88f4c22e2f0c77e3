"""Seeded draws of shapes, dtypes and combinations of every option."""

import numpy as np
import pytest
from harness import bfloat16, check, float16, float32, normal, random_call
from harness.options import alibi, band, dropout, gated, gpu, prefix_lm, relative_table

FEATURES = [
    *("causal", "band", "scale", "softcap", "bias", "mask", "segments", "sinks", "dropout"),
    *("score_mod", "mask_mod", "epilogue", "residual"),
]
HEAD_DIMS = [(32, 32), (64, 64), (64, 64), (80, 80), (128, 128), (128, 128), (192, 128), (256, 256)]
DTYPES = [bfloat16, float16, bfloat16, float16, float32]
EDGES = [64, 80, 96, 128, 176, 192, 256, 352, 384, 512]


def features_of(variant):
    random = np.random.default_rng([0, variant])
    return [name for name in FEATURES if variant == 0 or random.random() < 0.35]


def draw(variant, sizes):
    """`variant` seeds what a kernel is compiled for, and `sizes` seeds the rest."""
    fixed, free = np.random.default_rng([1, variant]), np.random.default_rng([2, variant, sizes])
    dtype = DTYPES[fixed.integers(len(DTYPES))]
    H, Hv = HEAD_DIMS[fixed.integers(len(HEAD_DIMS))]

    def length():
        near_edge = free.choice(EDGES) + free.integers(-1, 2)
        return int(near_edge if free.random() < 0.5 else free.integers(2, 700))

    while True:
        B, T, S, K = int(free.integers(2, 6)), length(), length(), int(free.integers(1, 4))
        N = K * int(free.choice([1, 1, 2, 3, 4, 8, 16]))
        if N > 1 and B * N * (T + H) * (S + Hv) < 2e6:
            break

    def partly_broadcast():
        return (*(size if fixed.random() < 0.5 else 1 for size in (B, N)), T, S)

    def ids(size):
        return (free.random((B, size)) < 2 / size).cumsum(-1, dtype=np.int32) % 3

    offsets, window = free.integers(-T // 4, S, B), free.integers(0, [2 * S, S])
    lengths = free.integers(T // 3, T + 50, B), free.integers(S // 3, S + 50, B)
    choices = {
        "causal": {"is_causal": True},
        "band": band(offsets, *window, *lengths, B=B),
        "scale": {"scale": np.float32(free.uniform(-2, 2) / H**0.5)},
        "softcap": {"softcap": np.float32(free.uniform(1, 10))},
        "bias": {"bias": normal(sizes, partly_broadcast(), [dtype, float32][fixed.integers(2)])},
        "mask": {"mask": free.random(partly_broadcast()) < 0.8},
        "segments": {"segment_ids": (ids(T), ids(S)), "pad_segment_id": 2},
        "sinks": {"sinks": normal(sizes, N, deviation=3)},
        "dropout": dropout(free.uniform(0, 0.6), free.integers(2**32, size=2, dtype=np.uint32)),
        "score_mod": {"score_mod": [alibi, relative_table][fixed.integers(2)](N)},
        "mask_mod": {"mask_mod": prefix_lm(free.integers(0, S, B))},
        "epilogue": {"epilogue": gated((B, T, N, Hv), dtype)},
        "residual": {"residual_cotangent": True},
    }
    options = {key: x for name in features_of(variant) for key, x in choices[name].items()}
    print(f"{dtype} B={B} T={T} S={S} N={N} K={K} H={H} Hv={Hv}")
    return random_call(B, T, S, N, K, H, Hv, dtype=dtype, seed=sizes, **options)


def case(variant, sizes):
    param = pytest.param if variant < 10 and sizes == 0 else gpu
    return param(variant, sizes, id="-".join([f"{variant}.{sizes}", *features_of(variant)]))


@pytest.mark.parametrize(("variant", "sizes"), [case(v, s) for v in range(15) for s in range(2)])
def test_sweep(backend, variant, sizes):
    call = draw(variant, sizes)
    # The kernels for full float32 take several times longer to compile, and share all the rest.
    check(backend, call.replace(precision="default") if backend == "cuda" else call)
