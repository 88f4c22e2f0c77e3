"""Seeded draws of shapes, dtypes, inputs and combinations of every option."""

import pytest
from harness import check
from harness.draws import Variant
from harness.paged import check_paged

ON_ANY_MACHINE, ON_A_GPU = 10, 16
LONG_VARIANTS, LONG_SEEDS = 32, 16


def pytest_generate_tests(metafunc):
    is_long = metafunc.config.getoption("long_sweep")
    variants, seeds = (LONG_VARIANTS, LONG_SEEDS) if is_long else (ON_A_GPU, 1)
    # Each variant comes up once before any comes up again, so that workers share their kernels.
    cases = [
        pytest.param(
            Variant(number),
            seed,
            id=f"{number}.{seed}-{Variant(number)}",
            marks=[pytest.mark.gpu] * (is_long or number >= ON_ANY_MACHINE),
        )
        for seed in range(seeds)
        for number in range(variants)
    ]
    metafunc.parametrize(("variant", "seed"), cases)


def test_sweep(backend, variant, seed, use_family):
    use_family(variant.family)
    call = variant.draw(seed)
    if variant.use == "pages":
        print("query, key pages, value pages, table:", *(x.shape for x in call.arrays))
        check_paged(backend, call)
    else:
        print("query, key, value:", call.q.shape, call.k.shape, call.v.shape)
        # The kernels for full float32 take several times longer to compile, and share all the rest.
        check(backend, call.replace(precision="default") if backend == "cuda" else call)
