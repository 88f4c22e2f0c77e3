"""Packed documents and padding by segment id."""

import numpy as np
import pytest
from harness import Expected, assert_close, assert_same_bits, check, expect, random_call, run
from harness.calls import check_each, run_each
from harness.options import INT_MAX, INT_MIN, band, documents, dropout, filled, gpu


def test_packed_documents_equal_separate_calls(backend):
    call = random_call(1, 256, is_causal=True)
    arrays = {name: getattr(call, name) for name in ("q", "k", "v", "out_cotangent")}
    parts = [
        expect(call.replace(**{name: x[:, rows] for name, x in arrays.items()}))[0]
        for rows in (np.s_[:100], np.s_[100:101], np.s_[101:])
    ]
    expected = {
        name: Expected(*(np.concatenate([part[name][i] for part in parts], 1) for i in (0, 1)))
        for name in parts[0]
    }
    assert_close(run(backend, call.replace(segment_ids=documents([100, 1, 155]))), expected)


def test_documents_of_one_token_return_their_values(backend):
    call = random_call(1, 256, segment_ids=documents([1] * 256))
    assert_same_bits({"out": check(backend, call)["out"]}, {"out": call.v})


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("H", [64, gpu(128), gpu(256)])
def test_layouts(backend, H, is_causal):
    random = np.random.default_rng(0)
    layouts = {
        "uneven": documents([300, 1, 17, 382], [5, 690, 5]),
        "on tile edges": documents([128, 256, 192, 124], [700]),
        "descending": -documents([200, 300, 200], [129, 127, 444]),
        "ids that return": documents([150, 300, 250], [64] * 10 + [60]) % 2,
        "shuffled extremes": random.choice(np.int32([INT_MIN, -1, 0, INT_MAX]), (2, 700)),
    }
    call = random_call(2, 700, N=2 if backend == "cuda" else 1, K=1, H=H, is_causal=is_causal)
    check_each(backend, {name: call.replace(segment_ids=ids) for name, ids in layouts.items()})


def test_pair_of_ids_with_queries_that_find_no_key(backend):
    ids = documents([100, 200, 30], [1, 1, 328]), 2 * documents([600, 525], [1124, 1])
    check(backend, random_call(2, 330, 1125, segment_ids=ids))


@pytest.mark.gpu
def test_many_short_documents(backend):
    starts = np.random.default_rng(0).random((6, 420)) < 0.01
    ids = starts.cumsum(-1, dtype=np.int32)
    check(backend, random_call(6, 420, N=6, K=3, H=128, is_causal=True, segment_ids=ids))


@pytest.mark.parametrize("H", [64, gpu(128)])
def test_padding_on_either_side_changes_nothing(backend, H):
    ids = np.array([[-1, 1, 2, -1], [1, -1, 1, 1], [-1] * 4], np.int32).repeat(
        [140, 30, 200, 30], 1
    )
    call = random_call(3, 400, N=2, K=1, H=H, segment_ids=ids, pad_segment_id=-1)
    calls = [filled(call, x, ids != -1, ids != -1) for x in (0, np.nan, np.inf)]
    clean, *dirty = run_each(backend, calls)
    for results in dirty:
        assert_same_bits(results, clean)
    assert_close(clean, expect(call)[0])


def test_with_a_band_and_dropout(backend):
    ids = documents([100, 250, 50], [399, 1])
    options = band([0, 20], 150, 10, [380, 400], [400, 333]) | dropout()
    check(backend, random_call(2, 400, N=4, K=2, segment_ids=ids, pad_segment_id=0, **options))
