"""The right results of a call, in float64 NumPy, and how far from them a backend may be.

It shares no code with the package and compiles nothing but a call's own mods.

A bound holds for one row of one head. It is twice the error, in that row, of a plain
implementation, which stores the weights, their two gradients and its results in the inputs' dtype.
To that it adds a floor of one rounding of the result and one of each term of the sum behind it,
the terms' taken in quadrature. A result with no terms, such as padding, must be exact.

A float32 call whose `precision` is "default" may use TF32. Its plain implementation cuts every
factor of a product to those 11 bits.
"""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from harness import masks
from harness.compare import Expected

# What the float32 scores, exponentials and running sums of any implementation may add.
FLOAT32_NOISE = 32 * 2.0**-23
# The number of random perturbations that measure the floor of a captured array's gradient.
PROBES = 6
TF32 = "tf32"


def expect(call, gradients=True):
    """Returns `Expected` by name, and the call with no cotangent at the kinks of its epilogue."""
    with np.errstate(invalid="ignore", divide="ignore"), on_cpu_in_float64():
        dense = Dense(call)
        exact, floors = dense.results(np.float64, gradients, with_floors=True)
        if dense.is_tf32:
            cut = {name: stored(getattr(call, name), TF32).astype(np.float32) for name in "qkv"}
            rough = Dense(call.replace(**cut))
            rough.cotangent = dense.cotangent
            plain, _ = rough.results(TF32, gradients)
        else:
            plain, _ = dense.results(call.q.dtype, gradients)
        expected = {}
        for name, value in exact.items():
            shape, dtype = dense.types[name]
            error = np.nan_to_num(np.abs(stored(plain[name], dtype) - value), nan=0)
            magnitude = np.where(np.isfinite(value), np.abs(value), 0)
            magnitude = magnitude + smallest(dtype) * (floors[name] > 0)
            floor = floors[name] + epsilon(dtype) * magnitude
            axis = -1 if name in ("out", "dq", "dk", "dv") else None
            axis = () if name in ("residual", "dbias") else axis
            bound = 2 * error.max(axis, keepdims=True) + floor.max(axis, keepdims=True)
            bound = np.broadcast_to(bound, value.shape)
            expected[name] = Expected(value.reshape(shape), bound.reshape(shape), dtype)
    cotangent = dense.cotangent.swapaxes(1, 2).reshape(call.out_cotangent.shape)
    return expected, call.replace(out_cotangent=cotangent.astype(call.out_cotangent.dtype))


class Dense:
    """A call with its batch axes flattened and heads first: (B, N, T, S), (B, K, S, H)."""

    def __init__(self, call):
        self.options = options = call.options
        *self.batch, T, N, H = call.q.shape
        S, self.kv_heads = call.k.shape[-3:-1]
        self.shape = shape = (math.prod(self.batch), N, T, S)
        self.is_tf32 = call.q.dtype == np.float32 and options.get("precision") == "default"
        self.unit = epsilon(np.float16 if self.is_tf32 else call.q.dtype)
        self.tiny = smallest(call.q.dtype)
        self.out_dtype = call.out_cotangent.dtype

        self.real_query, real_key = masks.real_tokens(options, shape[0], T, S)
        self.q = self.by_head(call.q, self.real_query)
        self.k, self.v = self.by_head(call.k, real_key), self.by_head(call.v, real_key)
        self.cotangent = self.by_head(call.out_cotangent)
        self.residual_cotangent = 0.0
        if call.residual_cotangent is not None:
            self.residual_cotangent = self.by_head(call.residual_cotangent[..., None])

        indices = masks.indices(shape, options.get("q_offset", 0))
        self.visible = masks.visible_scores(options, shape)
        if "mask" in options:
            self.visible = self.visible & self.on_grid(options["mask"])
        if "mask_mod" in options:
            mod = options["mask_mod"]
            mod = mod if isinstance(mod, Partial) else Partial(mod)
            allowed = jax.jit(lambda mod: mod(*indices))(mod)
            self.visible = self.visible & np.asarray(allowed)

        self.scale = float(options.get("scale", H**-0.5))
        self.products = self.per_query(self.q, self.k.mT)
        scores, self.cap_slope, self.mod_slope = self.scale * self.products, 1.0, 1.0
        if 0 < (cap := float(options.get("softcap", 0))) < math.inf:
            scores = cap * np.tanh(scores / cap)
            self.cap_slope = 1 - (scores / cap) ** 2
        if "bias" in options:
            scores += self.on_grid(options["bias"]).astype(np.float64)
        if "score_mod" in options:
            self.score_mod, self.mod_input = Mod(options["score_mod"], indices), scores
            scores, slope = self.score_mod.value_and_slope(scores)
            self.mod_slope = np.where(self.visible, slope, 0)
        scores = np.where(self.visible, scores, -np.inf)
        self.normalise(scores)
        # A score's own rounding moves its weight in proportion to the score's size.
        score_epsilon = np.finfo(np.promote_types(call.q.dtype, np.float32)).eps
        drift = np.where(self.weights > 0, np.abs(scores), 0) * (4 * score_epsilon / self.unit)
        self.row_drift = 0.0
        if self.is_tf32:
            drift += abs(self.scale) * np.sqrt(self.per_query(self.q**2, self.k.mT**2))
            # A query's rounding meets what its keys have in common, and does not average out.
            shared = self.q * self.per_query(self.weights, self.k)
            self.row_drift = abs(self.scale) * np.linalg.norm(shared, axis=-1, keepdims=True)
        self.weights_size = np.square(self.weights * (1 + drift))

        self.boost = 1.0
        if "dropout_key" in options:
            rate = float(np.float32(options["dropout_rate"]))
            where = options.get("q_offset", 0), options.get("broadcast_dropout", False)
            self.boost = masks.keep_mask(options["dropout_key"], rate, shape, *where) / (1 - rate)
        self.epilogue = Mod(options.get("epilogue"), masks.indices(self.cotangent.shape))

        self.types = {f"d{name}": (x.shape, x.dtype) for name, x in call.differentiable().items()}
        self.types["out"] = (call.out_cotangent.shape, self.out_dtype)
        self.types["residual"] = (call.q.shape[:-1], np.promote_types(call.q.dtype, np.float32))

    def by_head(self, array, real=None):
        array = array.reshape(-1, *array.shape[-3:]).swapaxes(1, 2).astype(np.float64, order="C")
        if real is not None:
            array.swapaxes(1, 2)[~real] = 0
        return array

    def grouped(self, array):
        """Stacks the rows of the query heads that share a key head."""
        return array.reshape(len(array), self.kv_heads, -1, array.shape[-1])

    def per_query(self, by_head, by_key_head):
        return (self.grouped(by_head) @ by_key_head).reshape(*by_head.shape[:-1], -1)

    def per_key(self, terms, by_head):
        return (self.grouped(terms).mT @ self.grouped(by_head)).swapaxes(1, 2)

    def on_grid(self, array):
        return np.broadcast_to(array, (*self.batch, *self.shape[1:])).reshape(self.shape)

    def normalise(self, scores):
        sinks = np.asarray(self.options.get("sinks", -np.inf), np.float64).reshape(-1, 1, 1)
        peak = np.maximum(scores.max(-1, keepdims=True), sinks)
        peak = np.where(peak == -np.inf, 0, peak)
        terms, sink_term = np.exp(scores - peak), np.exp(sinks - peak)
        total = terms.sum(-1, keepdims=True) + sink_term
        self.residual = peak + np.log(total)
        total = np.where(total == 0, 1, total)
        self.weights, self.sink_weight = terms / total, sink_term / total

    def results(self, dtype, gradients, with_floors=False):
        """Rounds to `dtype` where a plain implementation would."""
        unit, tiny = self.unit, self.tiny * self.visible
        kept = stored(self.weights * self.boost, dtype)
        attended = self.per_query(kept, self.v)
        out, slope = self.epilogue.value_and_slope(attended)
        largest = float(jnp.finfo(self.out_dtype).max)
        results = {
            "out": out.clip(-largest, largest).swapaxes(1, 2),
            "residual": self.residual.swapaxes(1, 2),
        }
        floors = {}
        if with_floors:
            kept_size = self.weights_size * np.square(self.boost) + np.square(tiny)
            attended_floor = unit * np.sqrt(self.per_query(kept_size, self.v**2))
            kinks = self.epilogue.kinks(attended, 4 * attended_floor + unit * np.abs(attended))
            self.cotangent = np.where(kinks | (np.abs(out) > 0.9 * largest), 0, self.cotangent)
            floors["out"] = (attended_floor * np.maximum(np.abs(slope), kinks)).swapaxes(1, 2)
            floors["residual"] = (
                unit * np.sqrt(self.weights_size.sum(-1, keepdims=True) + self.row_drift**2)
                + FLOAT32_NOISE
            ).swapaxes(1, 2)
        if not gradients:
            return results, floors

        d_out = np.where(
            self.real_query[:, None, :, None], stored(self.cotangent * slope, dtype), 0
        )
        d_weights = stored(self.per_query(d_out, self.v.mT), dtype) * self.boost
        row_term = (self.weights * d_weights).sum(-1, keepdims=True) - self.residual_cotangent
        d_scores = self.weights * (d_weights - row_term)
        d_capped = d_scores * self.mod_slope
        d_products = stored(d_capped * (self.cap_slope * self.scale), dtype)
        results |= {
            **self.sums(kept, d_out, d_products, d_capped, -self.sink_weight * row_term, power=1),
            **self.epilogue.gradients(attended, self.cotangent),
        }
        if "score_mod" in self.options:
            results |= self.score_mod.gradients(self.mod_input, d_scores)
        if not with_floors:
            return results, None

        # From here on, each `size` is the square of the size of a term.
        d_weights_size = self.per_query(d_out**2, self.v.mT**2) * np.square(self.boost)
        d_weights_size = np.maximum(d_weights_size, np.square(d_weights))
        weights_size = self.weights_size
        row_size = (weights_size * d_weights_size).sum(-1, keepdims=True) + np.square(row_term)
        d_scores_size = weights_size * (d_weights_size + row_size) + np.square(tiny)
        d_capped_size = d_scores_size * np.square(self.mod_slope)
        # A cap's slope is 1 - tanh^2, whose rounding is that of the 1.
        d_products_size = d_capped_size * self.scale**2 + np.square(tiny)
        d_sink_size = np.square(self.sink_weight) * row_size
        sizes = self.sums(kept_size, d_out**2, d_products_size, d_capped_size, d_sink_size, power=2)
        floors |= {name: unit * np.sqrt(size) for name, size in sizes.items()}
        floors |= spread(
            lambda noise: self.epilogue.gradients(attended + noise, self.cotangent), attended_floor
        )
        if "score_mod" in self.options:
            floors |= spread(
                lambda noise: self.score_mod.gradients(self.mod_input, noise),
                unit * np.sqrt(d_scores_size),
            )
        return results, floors

    def sums(self, kept, d_out, d_products, d_capped, d_sink, power):
        """Sums the gradients' terms, or with `power` 2 their squares."""
        sums = {
            "dq": self.per_query(d_products, self.k**power).swapaxes(1, 2),
            "dk": self.per_key(d_products, self.q**power),
            "dv": self.per_key(kept, d_out),
        }
        if "dsinks" in self.types:
            sums["dsinks"] = d_sink.sum((0, 2, 3))
        if "dscale" in self.types:
            sums["dscale"] = np.sum(d_capped * (self.cap_slope * self.products) ** power)
        if "dbias" in self.types:
            terms = d_capped.reshape(*self.batch, *self.shape[1:])
            shape = (1,) * terms.ndim + self.types["dbias"][0]
            shared = tuple(i for i, size in enumerate(shape[-terms.ndim :]) if size == 1)
            sums["dbias"] = terms.sum(shared)
        return sums


class Mod:
    """A user's function of one float and four indices, over a whole grid. None is the identity."""

    def __init__(self, function, indices):
        self.function, self.indices = function, indices
        self.floats = {n: np.asarray(x, np.float64) for n, x in captured_floats(function).items()}

        @jax.jit
        def evaluate(x, cotangent, floats):
            def apply(x, floats):
                arrays = jax.tree.map(jnp.asarray, getattr(function, "keywords", {})) | floats
                return jnp.broadcast_to(function(x, *indices, **arrays), x.shape).astype(x.dtype)

            value, pull_back = jax.vjp(apply, x, floats)
            return value, *pull_back(cotangent)

        self.evaluate = lambda x, cotangent: jax.device_get(evaluate(x, cotangent, self.floats))

    def value_and_slope(self, x):
        return (x, 1.0) if self.function is None else self.evaluate(x, np.ones_like(x))[:2]

    def gradients(self, x, cotangent):
        if not self.floats:
            return {}
        return {f"d{name}": value for name, value in self.evaluate(x, cotangent)[2].items()}

    def kinks(self, x, margin):
        """Where the slope jumps within `margin` of `x`: rounding may land on either side."""
        below, above = (self.value_and_slope(x + side * (margin + 1e-30))[1] for side in (-1, 1))
        return np.abs(above - below) > 0.25 * np.maximum(np.abs(above), np.abs(below))


def spread(function, deviation):
    """The standard deviation of each of a function's results under noise of this deviation."""
    centre = function(np.zeros_like(deviation))
    if not centre:
        return {}
    random = np.random.default_rng(0)
    signs = (2 * random.integers(2, size=deviation.shape, dtype=np.int8) - 1 for _ in range(PROBES))
    draws = [function(deviation * sign) for sign in signs]
    return {
        n: np.sqrt(np.mean([(draw[n] - x) ** 2 for draw in draws], 0)) for n, x in centre.items()
    }


def captured_floats(mod):
    arrays = mod.keywords if isinstance(mod, Partial) else {}
    return {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}


def stored(array, dtype):
    if dtype is TF32:
        bits = np.asarray(array, np.float32).view(np.uint32)
        return (bits >> 13 << 13).view(np.float32).astype(np.float64)
    return np.asarray(array).astype(dtype, copy=False).astype(np.float64, copy=False)


def epsilon(dtype):
    return 1e-12 if dtype == np.float64 else float(jnp.finfo(dtype).eps) + FLOAT32_NOISE


def smallest(dtype):
    """Below this size a number's rounding error no longer shrinks with it."""
    return max(float(jnp.finfo(dtype).tiny), 1e-20)


@contextlib.contextmanager
def on_cpu_in_float64():
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(True):
        yield
