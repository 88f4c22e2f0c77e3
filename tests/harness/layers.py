"""What the tests of the Flax and Equinox drop-ins share."""

import jax
import jax.numpy as jnp
import numpy as np

from harness.compare import Expected, assert_close


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_mask(*shape):
    """Every query sees the first key: with none, the stock layers give the mean of the values."""
    return (draw(*shape) > -0.5) | (np.arange(shape[-1]) == 0)


def with_gradients(function, *arguments):
    """The result, and the gradients of all arguments for a random cotangent."""

    def run(*arguments):
        out, pull_back = jax.vjp(function, *arguments)
        return out, pull_back(jnp.asarray(draw(*out.shape, seed=1), out.dtype))

    return jax.jit(run)(*arguments)


def assert_matches(ours, stock):
    """Compares two trees of arrays, each array relative to its largest value."""
    __tracebackhide__ = True

    def by_name(tree):
        return {jax.tree_util.keystr(p): np.asarray(x) for p, x in jax.tree.leaves_with_path(tree)}

    # A GPU multiplies float32 as TF32, with ten bits of mantissa, on both sides.
    share = 1e-5 if jax.default_backend() == "cpu" else 2**-7
    expected = {
        name: Expected(x, share * abs(x).max(), x.dtype) for name, x in by_name(stock).items()
    }
    assert_close(by_name(ours), expected)
