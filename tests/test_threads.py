"""Calls from many threads at once share the caches, and nothing else."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from harness import assert_close, assert_same_bits, expect, normal, random_call
from harness.calls import attention_on, stage
from harness.options import KEY, dropout, relative_table
from jax.tree_util import Partial

THREADS = 8


def call_of(thread):
    """Four threads meet in each compilation, each with arrays of its own."""
    mod = Partial(relative_table(2).func, table=normal(thread, (2, 32)))
    options = {"score_mod": mod} if thread % 2 else dropout(key=KEY + np.uint32(thread))
    return random_call(1, 37, seed=thread, **options)


def test_eight_threads_trace_compile_and_run_at_once(backend):
    expected, calls = zip(*(expect(call_of(thread)) for thread in range(THREADS)), strict=True)
    is_on_cpu = jax.default_backend() == "cpu"
    barrier = threading.Barrier(THREADS, timeout=300)

    def work(call):
        function, arguments = stage(attention_on(backend), call)
        barrier.wait()
        return [jax.device_get(function(*arguments)) for _ in range(3)]

    with ThreadPoolExecutor(THREADS) as pool:
        for (first, *repeats), right in zip(pool.map(work, calls), expected, strict=True):
            assert_close(first, right)
            for results in repeats:
                assert_close(results, right)
                # A GPU sums a table's gradient with atomics.
                ordered = [name for name in first if name != "dtable" or is_on_cpu]
                assert_same_bits(*({name: x[name] for name in ordered} for x in (results, first)))
