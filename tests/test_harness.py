"""The bounds are tight enough to catch the smallest faults that a kernel is likely to have."""

import numpy as np
import pytest
from harness import bfloat16, expect, float16, float32, random_call
from harness.compare import verdict
from harness.options import band


def rounded_results(call):
    return {name: x.value.astype(x.dtype) for name, x in expect(call)[0].items()}


@pytest.mark.parametrize("fault", [{"keys": 499}, {"left": 199}], ids=["last key", "window"])
def test_one_key_in_hundreds_shows_in_every_array(fault):
    call = random_call(1, 500, **band(left=200, B=1))
    faulty = call.replace(**band(**{"left": 200} | fault, B=1))
    assert verdict(rounded_results(call), expect(call)[0]) is None
    assert verdict(rounded_results(faulty), expect(call)[0]).endswith("right: none")


def test_bounds_tell_float32_from_tf32_and_that_from_bfloat16():
    call = random_call(2, 200, dtype=float32, is_causal=True)

    def results_from(dtype):
        """float16 has the bits of TF32."""
        rounded = {name: getattr(call, name).astype(dtype).astype(float32) for name in "qkv"}
        return rounded_results(call.replace(**rounded))

    full, tf32 = (expect(call.replace(precision=name))[0] for name in ("highest", "default"))
    assert verdict(results_from(float16), full).endswith("right: none")
    assert verdict(results_from(float16), tf32) is None
    assert verdict(results_from(bfloat16), tf32).endswith("right: none")


def test_a_failure_says_what_and_where():
    call = random_call(2, 100, **band(queries=90))
    results = rounded_results(call)
    results["dq"][1, 64:80, 0, 8:16] = np.nan
    results["out"][0, 95] = bfloat16.type(1e-30)
    out, dq, right = verdict(results, expect(call)[0]).split(" | ")
    assert "example 0/2 row 95/100" in out
    assert "128 NaN" in dq and "example 1/2 row 64-79/100 head 0/2 feature 8-15/64" in dq
    assert right == "right: residual dk dv"
