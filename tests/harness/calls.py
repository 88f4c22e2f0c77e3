"""One call of attention as data, and running it, with all its gradients, in a single `jit`.

Among a call's options, NumPy values are traced and Python values are static. A mod that reads
arrays is a `jax.tree_util.Partial` that binds them by name.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jax_flash
from harness.compare import assert_close, verdict
from harness.oracle import captured_floats, expect

bfloat16, float16, float32 = map(np.dtype, (jnp.bfloat16, np.float16, np.float32))


def normal(seed, shape, dtype=float32, deviation=1.0):
    return np.asarray(deviation * np.random.default_rng(seed).standard_normal(shape), dtype)


@dataclasses.dataclass
class Call:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    options: dict
    out_cotangent: np.ndarray
    residual_cotangent: np.ndarray | None = None

    def replace(self, **changes):
        """Replaces fields, and sets options by any other name."""
        fields = {name: changes.pop(name) for name in vars(self) if name in changes}
        return dataclasses.replace(self, **{"options": self.options | changes, **fields})

    def differentiable(self):
        """The arrays that get a gradient, by name."""
        arrays = {"q": self.q, "k": self.k, "v": self.v}
        for name in ("bias", "sinks", "scale"):
            if is_traced(self.options.get(name)):
                arrays[name] = self.options[name]
        for name in ("score_mod", "epilogue"):
            arrays |= captured_floats(self.options.get(name))
        return arrays


def random_call(
    B=2, T=200, S=None, N=2, K=None, H=64, Hv=None, *, dtype=bfloat16, seed=0,
    residual_cotangent=False, **options,
):  # fmt: skip
    """`B` is a size or a tuple of them. `S`, `K` and `Hv` default to `T`, `N` and `H`."""
    batch = B if isinstance(B, tuple) else (B,)
    S, K, Hv = T if S is None else S, K or N, Hv or H
    wide = np.promote_types(dtype, float32)
    return Call(
        q=normal([seed, 1], (*batch, T, N, H), dtype),
        k=normal([seed, 2], (*batch, S, K, H), dtype),
        v=normal([seed, 3], (*batch, S, K, Hv), dtype),
        options=options,
        out_cotangent=normal([seed, 4], (*batch, T, N, Hv), options.get("out_dtype", dtype)),
        residual_cotangent=normal([seed, 5], (*batch, T, N), wide) if residual_cotangent else None,
    )


def is_traced(leaf):
    return isinstance(leaf, np.ndarray | np.generic | jax.Array)


def stage(attention, call, transform=lambda forward: forward, gradients=True):
    """Returns a function that gives every result by name, and the arguments to give it.

    `transform` wraps the forward pass, a function of the first two arguments.
    """
    floats = call.differentiable()
    leaves, tree = jax.tree.flatten(call.options)

    def forward(floats, traced):
        options = tree.unflatten(traced.get(i, leaf) for i, leaf in enumerate(leaves))
        for name, option in options.items():
            if name in floats:
                options[name] = floats[name]
            elif isinstance(option, Partial):
                arrays = {key: floats.get(key, x) for key, x in option.keywords.items()}
                options[name] = Partial(option.func, **arrays)
        with jax.default_matmul_precision("highest" if call.q.dtype == float32 else None):
            return attention(*map(floats.get, "qkv"), return_residual=True, **options)

    def results(floats, traced, out_cotangent, residual_cotangent):
        def differentiated(floats):
            out, residual = transform(forward)(floats, traced)
            return (out, None if residual_cotangent is None else residual), residual

        if not gradients:
            return dict(zip(("out", "residual"), transform(forward)(floats, traced), strict=True))
        (out, _), pull_back, residual = jax.vjp(differentiated, floats, has_aux=True)
        (found,) = pull_back((out_cotangent, residual_cotangent))
        return {"out": out, "residual": residual} | {f"d{n}": x for n, x in found.items()}

    traced = {i: leaf for i, leaf in enumerate(leaves) if is_traced(leaf)}
    return results, (floats, traced, call.out_cotangent, call.residual_cotangent)


def attention_on(backend):
    if backend == "reference":
        return jax_flash.reference_attention
    return lambda *args, **options: jax_flash.attention(*args, implementation=backend, **options)


def run_each(backend, calls, gradients=True):
    """Runs calls that differ only in the contents of their arrays, on one executable."""
    staged = [stage(attention_on(backend), call, gradients=gradients) for call in calls]
    function = jax.jit(staged[0][0])
    return [jax.device_get(function(*arguments)) for _, arguments in staged]


def run(backend, call):
    return run_each(backend, [call])[0]


def check(backend, call):
    """Holds the output, the residual and every gradient to their bounds, and returns them."""
    __tracebackhide__ = True
    expected, call = expect(call)
    results = run(backend, call)
    assert_close(results, expected)
    return results


def dq_error_with_offset(backend, call, offset):
    """The relative error of dq once the keys and the values share this offset."""
    offset = call.k.dtype.type(offset)
    call = call.replace(k=call.k + offset, v=call.v + offset)
    dq, right = run(backend, call)["dq"].astype(np.float64), expect(call)[0]["dq"].value
    error = np.linalg.norm(dq - right) / np.linalg.norm(right)
    print(f"dq is off by {error:.2%}")
    return error


def check_forward(backend, call):
    """`check` with no backward pass, which spares its kernels and most of the oracle's work."""
    __tracebackhide__ = True
    assert_close(run_each(backend, [call], gradients=False)[0], expect(call, gradients=False)[0])


def check_each(backend, named_calls):
    """`check` for the calls of `run_each`, by name."""
    __tracebackhide__ = True
    expected, calls = zip(*map(expect, named_calls.values()), strict=True)
    verdicts = zip(named_calls, map(verdict, run_each(backend, calls), expected), strict=True)
    if failures := [f"[{name}] {text}" for name, text in verdicts if text]:
        pytest.fail(f"{len(failures)} of {len(calls)} calls are wrong: {' '.join(failures)}")
