"""A call's keys and values scattered over a cache in which all else is as harmful as can be."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_flash
from harness.calls import Call, is_traced
from harness.compare import assert_close
from harness.options import INT_MAX, INT_MIN
from harness.oracle import expect

SPARE_PAGES = 3


@dataclasses.dataclass
class PagedCall:
    # The same attention, on keys and values in order.
    dense: Call
    key_pages: np.ndarray
    value_pages: np.ndarray
    page_table: np.ndarray
    options: dict

    @property
    def arrays(self):
        return self.dense.q, self.key_pages, self.value_pages, self.page_table


def paginate(call, page_size, lengths, *, fp8=None, filler=np.nan, **scales):
    """Slots that no query may see hold `filler`, and unused table entries name no page."""
    *batch, T, _, _ = call.q.shape
    S, lengths = call.k.shape[-3], np.array(lengths, np.int32)
    options = call.options | scales | {"key_value_seq_lengths": lengths}
    ends = lengths.astype(np.int64).clip(0, S)
    offsets = ends - np.clip(options.get("query_seq_lengths", T), 0, T)
    starts = offsets - options.get("local_window_size", (S + T,))[0]
    is_used = (np.arange(S) >= starts[..., None]) & (np.arange(S) < ends[..., None])
    is_used = is_used.reshape(*batch, S // page_size, page_size)

    random, count = np.random.default_rng(0), is_used[..., 0].size + SPARE_PAGES
    table = random.permutation(count)[SPARE_PAGES:].reshape(is_used.shape[:-1])

    def scatter(real, scale):
        scale = np.reshape(scale, (-1, 1)).astype(np.float64)
        stored = (real.astype(np.float64) / scale).astype(fp8 or real.dtype)
        pages = np.full((count, page_size, *real.shape[-2:]), filler, stored.dtype)
        by_page = stored.reshape(*is_used.shape, *real.shape[-2:])
        pages[table] = np.where(is_used[..., None, None], by_page, pages[table])
        return pages, stored.astype(np.float64) * scale

    key_pages, k = scatter(call.k, scales.get("key_scale", 1))
    value_pages, v = scatter(call.v, scales.get("value_scale", 1))
    no_pages = random.choice([-1, count, INT_MIN, INT_MAX, 2**30], table.shape)
    return PagedCall(
        call.replace(k=k, v=v, is_causal=True, q_offset=offsets, key_value_seq_lengths=lengths),
        key_pages,
        value_pages,
        np.where(is_used.any(-1), table, no_pages).astype(np.int32),
        options,
    )


def stage_paged(backend, paged):
    """Returns a function that gives the output and the residual, and the arguments to give it."""
    leaves, tree = jax.tree.flatten(paged.options)

    def results(arrays, traced):
        options = tree.unflatten(traced.get(i, leaf) for i, leaf in enumerate(leaves))
        out, residual = jax_flash.paged_attention(
            *arrays, implementation=backend, return_residual=True, precision="highest", **options
        )
        return {"out": out, "residual": residual}

    return results, (paged.arrays, {i: leaf for i, leaf in enumerate(leaves) if is_traced(leaf)})


def run_paged(backend, *calls):
    """Runs calls that differ only in the contents of their arrays, on one executable."""
    staged = [stage_paged(backend, paged) for paged in calls]
    function = jax.jit(staged[0][0])
    return [jax.device_get(function(*arguments)) for _, arguments in staged]


def check_paged(backend, *calls):
    __tracebackhide__ = True
    for results, paged in zip(run_paged(backend, *calls), calls, strict=True):
        assert_close(results, expect(paged.dense, gradients=False)[0])


E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
