"""What changes a score or hides it without a mod: scale, soft cap, bias, mask and sinks."""

import itertools

import numpy as np
import pytest
from harness import assert_same_bits, bfloat16, check, float16, float32, normal, random_call
from harness.calls import check_each, run_each
from harness.options import band, dropout, gpu

GRID = (2, 4, 150, 210)
BROADCASTS = list(itertools.product(*[(size, 1) for size in GRID]))
ON_EVERY_BACKEND = [GRID, (1, 4, 150, 210), (2, 1, 1, 210), (2, 1, 150, 1), (1, 1, 1, 1)]


def grid_call(**options):
    B, N, T, S = GRID
    return random_call(B, T, S, N, K=2, **options)


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.2])
def test_static_scale(backend, scale):
    check(backend, grid_call(scale=scale, is_causal=True))


def test_traced_scale_and_its_gradient(backend):
    call = grid_call(is_causal=True)
    check_each(backend, {x: call.replace(scale=np.float32(x)) for x in (0.3, 0.0, -0.2)})


@pytest.mark.parametrize("H", [64, gpu(128), gpu(256)])
def test_soft_cap(backend, H):
    check(backend, random_call(2, 400, N=2, K=1, H=H, softcap=2.0, is_causal=True))


def test_traced_soft_cap_comes_before_the_bias(backend):
    call = grid_call(bias=normal(0, GRID[2:], deviation=3))
    check_each(backend, {x: call.replace(softcap=np.float32(x)) for x in (1.5, 50, 0, np.inf)})


@pytest.mark.parametrize(
    "shape", [shape if shape in ON_EVERY_BACKEND else gpu(shape) for shape in BROADCASTS], ids=str
)
def test_float32_bias_of_every_broadcast_shape(backend, shape):
    check(backend, grid_call(bias=normal(0, shape), residual_cotangent=True))


@pytest.mark.parametrize("shape", [(), GRID[3:], gpu(GRID[1:])], ids=str)
def test_bias_of_lower_rank(backend, shape):
    check(backend, grid_call(bias=normal(0, shape), residual_cotangent=True))


@pytest.mark.parametrize(
    ("T", "S"), [(1, 77), gpu(77, 1), gpu(197, 197), (1025, 1025), gpu(4096, 77)]
)
def test_bias_at_odd_lengths(backend, T, S):
    check(backend, random_call(2, T, S, N=1, bias=normal(0, (T, S), bfloat16)))


@pytest.mark.parametrize(
    ("H", "dtype"), [(32, bfloat16), gpu(128, float16), gpu(256, bfloat16)], ids=str
)
def test_pair_bias_with_a_key_mask(backend, H, dtype):
    B, N, T = 40 if H == 32 else 3, 2, 200
    bias, mask = normal(0, (1, N, T, T), dtype), normal(1, (B, 1, 1, T)) < 1
    check(backend, random_call(B, T, N=N, H=H, dtype=dtype, bias=bias, mask=mask))


def test_bias_shared_along_one_of_two_batch_axes(backend):
    check(backend, random_call((2, 3), 140, bias=normal(0, (2, 1, 2, 140, 140), bfloat16)))


def test_bias_gradient_is_zero_in_skipped_tiles_and_ignores_padding(backend):
    options = band([0, 100], left=50, right=0, queries=[500, 300], keys=[400, 600])
    bias = normal(0, (2, 1, 500, 600))
    call = random_call(2, 500, 600, bias=bias, **options, **dropout())
    dirty = bias.copy()
    dirty[1, :, 300:] = dirty[0, :, :, 400:] = np.nan
    assert_same_bits(run_each(backend, [call.replace(bias=dirty)])[0], check(backend, call))


@pytest.mark.parametrize(
    "shape",
    [GRID, gpu((1, 4, 150, 210)), gpu((2, 1, 1, 210)), (2, 4, 150, 1), gpu(GRID[2:]), ()],
    ids=str,
)
def test_mask_shapes(backend, shape):
    check(backend, grid_call(mask=np.asarray(normal(3, shape) < 2.5 * (shape == ()) + 0.3)))


def test_rows_with_no_key_are_exactly_zero(backend):
    mask = np.zeros((8, 8), bool)
    mask[:4, :4] = True
    results = check(backend, random_call(1, 8, mask=mask))
    assert not any(results[name][:, 4:].any() for name in ("out", "dq", "dk", "dv"))
    assert (results["residual"][:, 4:] == -np.inf).all()


@pytest.mark.parametrize("H", [64, gpu(128), gpu(256)])
def test_masks_with_empty_full_and_partial_tiles(backend, H):
    row, column = np.ogrid[:700, :900]
    masks = {
        "nothing": (row < 0) & (column < 0),
        "everything": (row >= 0) & (column >= 0),
        "one score": (row == 699) & (column == 384),
        "all but one score": (row != 200) | (column != 255),
        "checkerboard of tiles": (row // 192 + column // 256) % 2 == 0,
        "upper triangle": column > row + 300,
    }
    call = random_call(1, 700, 900, N=2, K=1, H=H)
    check_each(backend, {name: call.replace(mask=mask) for name, mask in masks.items()})


@pytest.mark.parametrize("H", [64, gpu(128)])
def test_sinks(backend, H):
    options = band([0, -70], left=127, right=0, queries=[300, 250])
    call = random_call(2, 300, N=4, K=2, H=H, residual_cotangent=True, **options)
    sinks = {"ordinary": [0, 3, -2, 6], "extreme": [200, -200, -np.inf, 1e30]}
    check_each(backend, {n: call.replace(sinks=np.array(x, float32)) for n, x in sinks.items()})


def test_sinks_are_neither_scaled_nor_capped_nor_dropped(backend):
    sinks = np.array([0, 5, -2, 8], bfloat16)
    check(backend, grid_call(sinks=sinks, scale=0.3, softcap=2.0, **dropout()))
