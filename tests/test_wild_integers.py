"""Offsets, windows, lengths, segment ids and page tables may hold any int32."""

import numpy as np
import pytest
from harness import float32, random_call
from harness.calls import check_each
from harness.draws import WILD, wild
from harness.options import band, gpu
from harness.paged import paginate, run_paged

B = 6


@pytest.mark.parametrize(
    ("T", "S", "H", "has_segments"),
    [
        (140, 270, 64, True),
        gpu(140, 270, 128, False),
        gpu(140, 270, 256, False),
        gpu(2, 2100, 64, False),
    ],
)
def test_every_mix_gives_the_right_result(backend, family, T, S, H, has_segments):
    random = np.random.default_rng(0)

    def options():
        tame = band(random.integers(-T, S, B), S // 2, 30, *random.integers(S, size=(2, B)), B=B)
        left, right = tame.pop("local_window_size")
        drawn = {name: wild(random, x, share=0.3) for name, x in tame.items()}
        drawn["local_window_size"] = wild(random, left), wild(random, right)
        if has_segments:
            ids = np.int32(WILD)[random.integers(len(WILD), size=(B, 3))]
            drawn["segment_ids"] = tuple(ids[:, np.arange(size) // 50 % 3] for size in (T, S))
        return drawn

    call, count = random_call(B, T, S, N=2, K=1, H=H), 12 if backend == "cuda" else 4
    check_each(backend, {draw: call.replace(**options()) for draw in range(count)})


@pytest.mark.parametrize(("page_size", "T"), [(16, 1), gpu(1, 40)])
def test_wild_tables_and_lengths_read_only_the_cache(backend, family, page_size, T):
    random, S = np.random.default_rng(0), 640
    calls = [paginate(random_call(B, T, S), page_size, [S] * B, filler=0) for _ in range(8)]
    for paged in calls:
        paged.page_table = wild(random, paged.page_table)
        paged.options["key_value_seq_lengths"] = wild(random, np.full(B, S))
        paged.value_pages[..., 0] = 1
    for paged, results in zip(calls, run_paged(backend, *calls), strict=True):
        # Whichever slots a row read, a mean of their values has a 1 there.
        sees_a_key = paged.options["key_value_seq_lengths"].clip(0)[:, None] >= T - np.arange(T)
        ones = results["out"][..., 0].astype(float32)
        np.testing.assert_allclose(ones, sees_a_key[..., None].repeat(2, -1), atol=2**-7)
