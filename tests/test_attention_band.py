"""Causal masks, offsets, windows and lengths."""

import numpy as np
import pytest
from harness import assert_close, assert_same_bits, check, expect, float32, random_call, run
from harness.calls import check_each, run_each
from harness.masks import real_tokens
from harness.options import INT_MAX, INT_MIN, band, filled, gpu, prefix_lm, ramp

HEAD_DIMS = [64, gpu(128), gpu(256)]


@pytest.mark.parametrize(
    ("T", "S"), [gpu(1, 1), gpu(128, 128), gpu(193, 193), (1100, 1100), gpu(130, 530), (530, 130)]
)
@pytest.mark.parametrize("H", HEAD_DIMS)
def test_causal(backend, H, T, S):
    check(backend, random_call(1, T, S, H=H, is_causal=True))


# For 2 examples of 450 queries and 530 keys.
BANDS = {
    "bottom right, and rows before the first key": band([80, -200], right=0),
    "offsets at tile edges": band([-128, 127], right=0),
    "offsets beyond both ends": band([-450, 529], right=0),
    "one key": band([0, 77], left=0, right=0),
    "narrow window": band([0, 80], left=17, right=0),
    "window of a tile": band([0, 1], left=127, right=0),
    "wide window on both sides": band([0, -30], left=200, right=140),
    "window that leaves the keys": band([400, -390], left=20, right=30),
    "query lengths": band(queries=[129, 1]),
    "key lengths": band(keys=[1, 353]),
    "lengths that ignore the offset": band([100, -50], 150, 0, [384, 300], [256, 177]),
    "lengths out of range": band(queries=[INT_MIN, 10**6], keys=[531, -1]),
    "huge offsets": band([INT_MAX, INT_MIN], right=0),
    "huge offsets that huge windows undo": band([INT_MAX - 9, 9 - INT_MAX], INT_MAX, INT_MAX),
}


@pytest.mark.parametrize("H", HEAD_DIMS)
def test_bands(backend, H):
    """All in one test, since they share one executable."""
    calls = {name: random_call(2, 450, 530, 2, 1, H, **options) for name, options in BANDS.items()}
    check_each(backend, calls)


@pytest.mark.parametrize("H", [32, gpu(128)])
def test_band_over_many_tiles(backend, H):
    options = band([300, -700], left=600, right=40, queries=[1500, 1290], keys=[1600, 513])
    check(backend, random_call(2, 1500, 1700, N=1, H=H, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("H", [64, 128, 256])
def test_many_examples_of_which_most_see_little(backend, H):
    draw = np.random.default_rng(H).integers
    B = 48
    options = band(draw(-200, 200, B), 90, 5, draw(-60, 260, B), draw(-60, 260, B), B=B)
    check(backend, random_call(B, 200, 210, N=2, K=1, H=H, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("H", [64, 128])
@pytest.mark.parametrize("name", ["causal", "offsets and lengths", "prefix"])
def test_enough_heads_that_the_backward_pass_reverses_most(backend, name, H):
    draw, B = np.random.default_rng(H).integers, 13
    ragged = band(draw(-300, 300, B), queries=draw(0, 700, B), keys=draw(0, 700, B), B=B)
    options = {
        "causal": {"is_causal": True},
        "offsets and lengths": ragged | {"local_window_size": None, "is_causal": True},
        "prefix": {"mask_mod": prefix_lm(draw(0, 600, B))},
    }
    check(backend, random_call(B, 530, N=9, H=H, **options[name]))


@pytest.mark.parametrize(
    "options",
    [
        {"local_window_size": 70},
        {"local_window_size": (None, 3), "q_offset": -5},
        {"local_window_size": (40, 10**12), "is_causal": True, "q_offset": 60},
        {"key_value_seq_lengths": np.array([3, 200], np.int32)},
        {"query_seq_lengths": np.array([200, 3], np.int32)},
    ],
    ids=["one size", "open side", "huge side", "key lengths alone", "query lengths alone"],
)
def test_static_and_lone_arguments(backend, options):
    check(backend, random_call(2, 200, 260, **options))


@pytest.mark.parametrize(("offset", "means"), [(0, [0, 0.5]), (3, [1.5, 2])])
def test_causal_counts_from_the_top_left_unless_offset(backend, offset, means):
    call = ramp(random_call(1, 2, 5, is_causal=True, q_offset=offset))
    assert run(backend, call)["out"][0, :, 0, 0].tolist() == means


def test_window_includes_both_ends(backend):
    call = ramp(random_call(1, 16, local_window_size=(2, 0)))
    assert run(backend, call)["out"][0, 10, 0, 0] == 9


def test_empty_sequences(backend):
    call = random_call(3, 128, **band(queries=[0, 128, 50], keys=[128, 0, 50], B=3))
    results = check(backend, call)
    assert not any(results[name][:2].any() for name in ("out", "dq", "dk", "dv"))
    assert (results["residual"][:2] == -np.inf).all()


@pytest.mark.parametrize("H", [64, gpu(72), gpu(128), gpu(256)])
def test_what_lies_past_a_length_changes_nothing(backend, H):
    options = band(queries=[0, 1, 130, 299], keys=[200, 129, 0, 191], B=4)
    call = random_call(4, 300, N=2, K=1, H=H, **options)
    real = real_tokens(options, 4, 300, 300)
    clean, *dirty = run_each(backend, [filled(call, x, *real) for x in (0, np.nan, np.inf, -3e38)])
    for results in dirty:
        assert_same_bits(results, clean)
    assert_close(clean, expect(call)[0])


@pytest.mark.xla_only
def test_float32_band(backend):
    options = band([300, -100], left=500, right=3, queries=[1100, 700], keys=[1200, 1025])
    check(backend, random_call(2, 1100, 1300, N=2, K=1, H=16, dtype=float32, **options))
