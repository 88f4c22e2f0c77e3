"""The planners' tiles fit their GPU, and the schedules cover all of the work."""

import numpy as np
import pytest

from jax_flash.cuda import device, schedule
from jax_flash.cuda.layout import Sizes, ceil_div
from jax_flash.cuda.sm80_plan import DoesNotFit, PortablePlanner
from jax_flash.cuda.sm90_plan import HopperPlanner
from jax_flash.cuda.tiling import Footprint, Makes, Reach

H100 = device.Target("sm_90a", 132, 227 * 1024)
A100 = device.Target("sm_80", 108, 163 * 1024)
SMALL = device.Target("sm_86", 84, 99 * 1024)


def random_sizes(widest, count=150):
    rng = np.random.default_rng(widest)
    for _ in range(count):
        examples, rows, columns = (int(2 ** rng.uniform(0, top)) for top in (9, 14, 17))
        key_heads, group = int(rng.integers(1, 9)), int(rng.choice([1, 2, 4, 7, 16, 128]))
        dims = (8 * int(rng.integers(1, widest // 8 + 1)) for _ in range(2))
        yield Sizes(examples, rows, columns, key_heads * group, key_heads, *dims)


def assert_complete(planner, target, sizes):
    backward = planner.backward()
    for gradient in (Makes.QUERIES, Makes.KEYS, Makes.VALUES):
        assert sum(gradient in tiling.makes for tiling in backward) == 1
    for tiling in (planner.forward(), *backward, planner.operand_gradient()):
        assert tiling.shared_bytes <= target.shared_bytes
        assert tiling.key_dim >= sizes.key_features
        assert tiling.value_dim >= sizes.value_features
        assert sizes.group % tiling.pack == 0


@pytest.mark.parametrize("pairwise", [0, 1, 2, 6])
def test_hopper_tiles_fit_beside_any_operands(pairwise):
    operands = [Footprint(i, True, True, 4 >> i % 3) for i in range(pairwise)]
    operands += [Footprint(10, True, False, 4), Footprint(11, False, True, 4)]
    for sizes in random_sizes(256):
        assert_complete(HopperPlanner(H100, sizes, tuple(operands), Reach.ALL), H100, sizes)


@pytest.mark.parametrize("target", [H100, A100, SMALL], ids=lambda target: target.arch)
@pytest.mark.parametrize(("itemsize", "widest"), [(2, 512), (4, 256)])
def test_portable_tiles_fit(target, itemsize, widest):
    for sizes in random_sizes(widest, count=40):
        assert_complete(PortablePlanner(target, sizes, itemsize, True), target, sizes)


def test_what_cannot_fit_says_why():
    with pytest.raises(DoesNotFit, match="512 and 512 with 32 bits do not fit in 99 KB"):
        PortablePlanner(SMALL, Sizes(1, 100, 100, 1, 1, 512, 512), 4, True).backward()


def test_decoding_reads_each_key_once_and_fills_the_gpu():
    sizes = Sizes(1, 1, 32768, 32, 8, 128, 128)
    tiling = PortablePlanner(H100, sizes, 2, True).forward()
    assert tiling.pack == 4
    assert 8 * schedule.splits(H100, sizes, tiling, False).number >= 2 * H100.multiprocessors


@pytest.mark.parametrize("examples", [40, 64, 67, 75, 135])
def test_decoding_leaves_the_gpu_busy_to_the_end(examples):
    sizes = Sizes(examples, 1, 4096, 32, 8, 128, 128)
    tiling = PortablePlanner(H100, sizes, 2, True).forward()
    items = 8 * examples * schedule.splits(H100, sizes, tiling, False).number
    slots = schedule.slots(H100, tiling)
    assert items >= 0.85 * slots * ceil_div(items, slots)


@pytest.mark.parametrize("reach", Reach)
def test_partial_sums_of_the_keys_stay_small(reach):
    for sizes in random_sizes(256):
        tiling = HopperPlanner(H100, sizes, (), reach).backward()[0]
        parts = schedule.parts(H100, sizes, tiling, reach)
        count = parts.of_heads * parts.of_rows
        floats = count * sizes.examples * sizes.key_heads * sizes.columns * sum(sizes.dims)
        assert count == 1 or 4 * floats < 200e6


def test_parts_cover_every_row_and_none_is_empty():
    for sizes in random_sizes(128):
        (tiling,) = HopperPlanner(H100, sizes, (), Reach.ALL).backward()
        parts = schedule.parts(H100, sizes, tiling, Reach.ALL)
        row_tiles = ceil_div(sizes.rows, tiling.rows)
        assert sizes.group % parts.of_heads == 0
        assert (parts.of_rows - 1) * parts.row_tiles < row_tiles <= parts.of_rows * parts.row_tiles


@pytest.mark.parametrize("reach", Reach)
def test_the_backward_order_ends_in_whole_sections(reach):
    for sizes in random_sizes(128):
        (tiling,) = HopperPlanner(H100, sizes, (), reach).backward()
        parts = schedule.parts(H100, sizes, tiling, reach)
        order = schedule.backward_order(H100, sizes, tiling, reach, parts)
        assert 0 <= order.early_units <= order.units
        assert min(order.early_section, order.late_section) >= 1
        assert (order.units - order.early_units) % order.late_section == 0


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("JAX_FLASH_KERNELS", "sm70", '"sm80" or unset'),
        ("JAX_FLASH_SHARED_KB", "a", "whole number"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv("JAX_FLASH_ARCH", "sm_90a")
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .*{message}"):
        device.target()


def test_the_settings_force_the_portable_kernels(monkeypatch):
    monkeypatch.setenv("JAX_FLASH_ARCH", "sm_90a")
    monkeypatch.setenv("JAX_FLASH_KERNELS", "sm80")
    monkeypatch.setenv("JAX_FLASH_SHARED_KB", "99")
    target = device.target()
    assert (target.arch, target.capability, target.shared_bytes) == ("sm_90a", 80, 99 * 1024)
    assert not target.has_wgmma
