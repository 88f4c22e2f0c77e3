"""Joins the results of attention over disjoint sets of keys."""

from __future__ import annotations

from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def merge_attention(
    outs: Iterable[ArrayLike], residuals: Iterable[ArrayLike], sinks: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Returns the output and the residual of attention over all the parts' keys.

    Args:
        outs: The parts' outputs, each (..., T, N, Hv), in a sequence or stacked on a first axis.
        residuals: Their residuals, each (..., T, N), from `return_residual=True`.
        sinks: (N,) logits that join the denominator. Give them here, not to the parts.
    """
    parts = [jnp.asarray(out) for out in outs]
    logits = [jnp.asarray(residual) for residual in residuals]
    shapes = [part.shape for part in parts]
    if len(set(shapes)) != 1 or [s[:-1] for s in shapes] != [x.shape for x in logits]:
        raise ValueError(
            "`outs` must be one or more arrays of one shape (..., T, N, Hv), and `residuals` as "
            f"many of shape (..., T, N); got {shapes} and {[x.shape for x in logits]}."
        )
    real = jnp.float64 if parts[0].dtype == jnp.float64 else jnp.float32
    if sinks is not None:
        if jnp.shape(sinks) != logits[0].shape[-1:]:
            raise ValueError(
                f"`sinks` must be (N,) = {logits[0].shape[-1:]}, not {jnp.shape(sinks)}."
            )
        sink = lax.broadcast_to_rank(jnp.asarray(sinks), logits[0].ndim)
        logits.append(jnp.broadcast_arrays(sink, logits[0])[0])

    stacked = jnp.stack([logit.astype(real) for logit in logits])
    peak = lax.stop_gradient(stacked.max(axis=0))
    is_empty = peak == -jnp.inf
    terms = jnp.exp(stacked - jnp.where(is_empty, 0, peak)[None])
    total = jnp.where(is_empty, 1, terms.sum(axis=0))
    out = sum(
        # Whatever an empty part holds, NaN included, is left out.
        (term / total)[..., None] * jnp.where(logit[..., None] == -jnp.inf, 0, part.astype(real))
        for part, logit, term in zip(parts, stacked, terms, strict=False)
    )
    return jnp.asarray(out, parts[0].dtype), peak + jnp.log(total)
