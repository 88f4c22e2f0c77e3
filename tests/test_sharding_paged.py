"""A paged cache split by key heads, and its queries by examples too."""

import functools

import jax
import numpy as np
import pytest
from harness import float32, normal
from harness.paged import E4M3
from jax import P
from sharding_harness import (
    AUTO,
    EXPLICIT,
    assert_matches,
    collectives,
    make_mesh,
    on_cpu,
    run_split,
)

import jax_flash

B, T, N, K, H, PAGE, ENTRIES = 4, 2, 8, 4, 6, 3, 5
QUERY, PAGES = P("data", None, "model"), P(None, None, "model")
SPECS = (QUERY, PAGES, PAGES, P("data"), P("data"), P("model"))
ARRAYS = (
    normal(0, (B, T, N, H)),
    *(normal(seed, (B * ENTRIES, PAGE, K, H), E4M3) for seed in (1, 2)),
    np.random.default_rng(0).permutation(B * ENTRIES).reshape(B, ENTRIES).astype(np.int32),
    np.array([15, 2, 7, 11], np.int32),
    np.array([0.5, 1, 2, 3], float32),
)


def attend(query, key_pages, value_pages, table, lengths, scale, **options):
    options |= {"key_scale": scale, "value_scale": scale, "local_window_size": 8}
    return jax_flash.paged_attention(query, key_pages, value_pages, table, lengths, **options)


def append(query, key_pages, value_pages, table, lengths, scale):
    return jax_flash.write_pages(key_pages, query[:, :, ::2], table, lengths - T, scale)


def on_mesh(function, mesh, specs=SPECS):
    return run_split(mesh, function, ARRAYS, specs)


@pytest.mark.parametrize("kinds", [(AUTO,), (EXPLICIT,), (EXPLICIT, AUTO)], ids=str)
def test_jit_moves_nothing(kinds):
    def score_mod(score, b, h, q_idx, kv_idx):
        return score + 0.1 * ((b + h + q_idx) * kv_idx % 7).astype(score.dtype)

    function = functools.partial(attend, score_mod=score_mod)
    out, hlo = on_mesh(function, make_mesh(*kinds))
    assert_matches(out, on_cpu(function, *ARRAYS))
    assert not collectives(hlo)


def test_annotation():
    out, hlo = on_mesh(functools.partial(attend, sharding=QUERY), make_mesh(AUTO))
    assert_matches(out, on_cpu(attend, *ARRAYS))
    assert not collectives(hlo)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
@pytest.mark.parametrize(
    ("query", "pages"),
    [(P(None, "data"), P()), (P(None, None, ("data", "model")), P()), (QUERY, P("data"))],
    ids=["rows", "more devices than key heads", "pages"],
)
def test_other_splits_are_right(kind, query, pages):
    out, _ = on_mesh(attend, make_mesh(kind), (query, pages, pages, P(), P(), P()))
    assert_matches(out, on_cpu(attend, *ARRAYS))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(check_vma):
    mapped = jax.shard_map(attend, in_specs=SPECS, out_specs=QUERY, check_vma=check_vma)
    out, hlo = on_mesh(mapped, make_mesh(EXPLICIT))
    assert_matches(out, on_cpu(attend, *ARRAYS))
    assert not collectives(hlo)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
@pytest.mark.parametrize("splits_examples", [False, True])
def test_writing(kind, splits_examples):
    specs = SPECS if splits_examples else (PAGES, PAGES, PAGES, P(), P(), P("model"))
    pages, hlo = on_mesh(append, make_mesh(kind), specs)
    np.testing.assert_array_equal(pages, on_cpu(append, *ARRAYS))
    assert splits_examples or not collectives(hlo)


def test_writing_in_shard_map():
    specs = (PAGES, PAGES, PAGES, P(), P(), P("model"))
    mapped = jax.shard_map(append, in_specs=specs, out_specs=PAGES)
    pages, _ = on_mesh(mapped, make_mesh(EXPLICIT), specs)
    np.testing.assert_array_equal(pages, on_cpu(append, *ARRAYS))
