"""Writing keys and values into a paged cache."""

import jax
import numpy as np
import pytest
from harness import bfloat16, float32, normal
from harness.options import INT_MAX, INT_MIN, gpu
from harness.paged import E4M3, E5M2

from jax_flash import write_pages

PAGES = normal(0, (7, 3, 2, 4))
NEW = normal(1, (2, 4, 2, 4))
TABLE = np.array([[5, 0, 3], [6, 2, 1]], np.int32)


def written(positions, table=TABLE):
    pages = PAGES.copy()
    for (example, token), position in np.ndenumerate(positions):
        entry, slot = divmod(int(position), PAGES.shape[1])
        if 0 <= entry < table.shape[1] and 0 <= table[example, entry] < len(pages):
            pages[table[example, entry], slot] = NEW[example, token]
    return pages


@pytest.mark.parametrize("entries", [3, 200])
def test_each_token_goes_to_its_position(entries):
    table = np.pad(TABLE, [(0, 0), (entries - 3, 0)])
    positions = np.array([[8, 0, 4, 3], [1, 2, 3, 7]]) + 3 * (entries - 3)
    result = write_pages(PAGES, NEW, table, positions)
    np.testing.assert_array_equal(result, written(positions, table))
    assert (result != PAGES).sum() == NEW.size


@pytest.mark.parametrize("first", [[2, 5], 1, [7, -2], [INT_MAX, INT_MIN], [2**40, 2**32]], ids=str)
def test_tokens_follow_each_examples_first_position(first):
    positions = np.broadcast_to(first, 2)[:, None] + np.arange(4)
    np.testing.assert_array_equal(write_pages(PAGES, NEW, TABLE, first), written(positions))


def test_invalid_positions_and_entries_are_dropped():
    positions = np.array([[-1, 9, INT_MAX, 2], [INT_MIN, -3, 8, 0]])
    np.testing.assert_array_equal(write_pages(PAGES, NEW, TABLE, positions), written(positions))
    table = np.array([[-1, 7, 3], [INT_MIN, INT_MAX, 2**32 + 1]])
    positions = np.array([[0, 3, 6, 7]] * 2)
    result = write_pages(PAGES, NEW, table, positions)
    np.testing.assert_array_equal(result, written(positions, table))
    assert (result != PAGES).sum() == 2 * NEW[0, 0].size


def test_any_number_of_batch_axes():
    expected = written(np.arange(4) + np.array([[2], [5]]))
    result = write_pages(PAGES, NEW[:, None], TABLE[:, None], [[2], [5]])
    np.testing.assert_array_equal(result, expected)
    result = write_pages(write_pages(PAGES, NEW[0], TABLE[0], 2), NEW[1], TABLE[1], [5, 6, 7, 8])
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("fp8", "largest"), [(E4M3, 448), (E5M2, 57344)], ids=str)
@pytest.mark.parametrize("scale", [None, 0.5, np.array([0.25, 4])], ids=str)
def test_fp8_is_scaled_and_saturates(fp8, largest, scale):
    new = np.tile(np.array([3, -1e6, np.inf, np.nan], bfloat16), (1, 2, 1))
    result = write_pages(np.zeros((1, 1, 2, 4), fp8), new, [0], 0, scale)
    threes = np.broadcast_to(3 / (1 if scale is None else scale), 2)
    expected = [[three, -largest, largest, np.nan] for three in threes]
    assert result.dtype == fp8
    np.testing.assert_array_equal(result[0, 0].astype(float32), expected)


# On a CPU, XLA may scatter into narrow floats through a wider copy.
@pytest.mark.parametrize("dtype", [float32, gpu(bfloat16), gpu(E4M3)], ids=str)
def test_donated_pages_change_in_place(dtype):
    pages = jax.ShapeDtypeStruct((2**14, 3, 2, 4), dtype)
    function = jax.jit(write_pages, donate_argnums=0)
    memory = function.lower(pages, NEW, TABLE, np.zeros(2, np.int32)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == pages.size * dtype.itemsize
    assert memory.temp_size_in_bytes < pages.size / 10


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = write_pages(PAGES, 2 * NEW, TABLE, 1, [2, 2])
    np.testing.assert_array_equal(result, written(np.array([[1, 2, 3, 4]] * 2)))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("pages", PAGES[0], "`pages` must be"),
        ("new", NEW[:, :, :1], r"\(2, 4, 1, 4\) and \(7, 3, 2, 4\)"),
        ("new", NEW[:, 0], "`page_table`"),
        ("new", NEW.astype(int), "`new` must hold"),
        ("positions", np.arange(4), "`positions` must broadcast"),
        ("positions", 1.0, "`positions` must hold integers"),
        ("positions", np.zeros((len(NEW), 1), int), "in one slot"),
        ("scale", np.ones(4), "`scale`"),
    ],
)
def test_bad_arguments(name, value, message):
    arguments = {"pages": PAGES, "new": NEW, "page_table": TABLE, "positions": 0}
    with pytest.raises((TypeError, ValueError), match=message):
        write_pages(**arguments | {name: value})
