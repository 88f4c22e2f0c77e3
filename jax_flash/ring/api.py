"""The public call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from jax_flash.arguments import Options, check_implementation, check_inputs, check_options
from jax_flash.core.operation import Placement
from jax_flash.core.reverse_mode import Request
from jax_flash.ir.placement import in_mesh_order, varying_axes
from jax_flash.ring.layout import chunks_held
from jax_flash.ring.pairs import describe_pairs
from jax_flash.ring.passes import Ring, attend_around
from jax_flash.ring.route import Route, plan_legs, reach

# Options of `attention` that a ring cannot honour, and what to do instead.
_REFUSED = {
    "bias": "its rows would span the whole sequence. Use `score_mod`",
    "mask": "its rows would span the whole sequence. Use `mask_mod` or `segment_ids`",
    "epilogue": "no kernel sees the finished output. Apply it to the result, with a float32 "
    "`out_dtype` to round only once",
    "sharding": "the enclosing `shard_map` says how the arrays are split",
    "forward_mode": "it has reverse-mode derivatives only. Use `jax.vjp` or `jax.grad`",
}


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: str | Sequence[str],
    layout: str = "contiguous",
    implementation: str | None = None,
    return_residual: bool = False,
    **options: Any,
) -> Any:
    """`attention` inside `jax.shard_map`, with the sequences split over a mesh axis.

    Keys and values pass from device to device, so memory follows the local length. Causality,
    windows, lengths, mods and dropout see positions in the whole sequences' original order.

    Args:
        query: This device's queries, (..., T, N, H).
        key: Its keys, (..., S, K, H).
        value: Its values, (..., S, K, Hv).
        axis_name: The mesh axis, or axes in the mesh's order, over which the sequences are split.
        layout: "contiguous", or "zigzag" for sequences reordered by `to_zigzag`, which gives every
            device the same share of causal attention.
        implementation: As in `attention`.
        return_residual: As in `attention`.
        **options: Those of `attention`, except `bias`, `mask`, `epilogue`, `sharding` and
            `forward_mode`. `segment_ids` are split like the tokens. The others are the same on
            every device of the ring.

    Returns:
        The output for this device's queries, (..., T, N, Hv); or the output and the residual.
    """
    check_implementation(implementation)
    query, key, value = check_inputs(query, key, value)
    checked = check_options(_supported(options), query, key)
    axes = _check_axes(axis_name)
    held = chunks_held(layout, lax.axis_size(axes))
    if query.shape[-3] % held.shape[1] or key.shape[-3] % held.shape[1]:
        raise ValueError(
            "The zigzag layout gives each device two equal chunks, but the local lengths are "
            f"T = {query.shape[-3]} and S = {key.shape[-3]}. Pad the sequences."
        )
    if 0 in (*query.shape[-3:], *value.shape[-3:]):
        raise ValueError(
            "`ring_attention` needs tokens, heads and features on each device, but `query` is "
            f"{query.shape} and `value` {value.shape}."
        )

    # Outside `jit`, `shard_map` would compile each small operation apart.
    @functools.partial(jax.jit, inline=True)
    def attend(query: Array, key: Array, value: Array) -> tuple[Array, Array | None]:
        ring_axes = varying_axes(jax.typeof(lax.axis_index(axes)))
        description, shard = describe_pairs(query, key, value, checked, held.shape[1], ring_axes)
        route = Route(axes, plan_legs(held, description.queries, description.keys, reach(checked)))
        request = Request(description.problem, Placement(implementation), bool(return_residual))
        return attend_around(Ring(request, description, route), shard)

    out, residual = attend(*(x if x.ndim > 3 else x[None] for x in (query, key, value)))
    results = out if residual is None else (out, residual.mT)
    return results if query.ndim > 3 else jax.tree.map(lambda x: x.squeeze(0), results)


def _supported(options: dict[str, Any]) -> Options:
    known = {field.name for field in dataclasses.fields(Options)}
    for name, value in options.items():
        if name in _REFUSED and value is not None and value is not False:
            raise ValueError(f"`ring_attention` takes no `{name}`: {_REFUSED[name]}.")
        if name not in known and name not in _REFUSED:
            raise TypeError(f"`ring_attention` got an unknown option, `{name}`.")
    return Options(**{name: value for name, value in options.items() if name not in _REFUSED})


def _check_axes(axis_name: str | Sequence[str]) -> tuple[str, ...]:
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    try:
        lax.axis_size(axes)
    except NameError:
        raise ValueError(
            f"`axis_name` is {axis_name!r}, but the call is not inside a `jax.shard_map` that is "
            "manual over it."
        ) from None
    # `ppermute` numbers the devices in the mesh's order, whatever order it is given.
    if len(axes) != 1 and (not axes or axes != in_mesh_order(frozenset(axes))):
        raise ValueError(f"`axis_name` must list mesh axes in the mesh's order, not {axis_name!r}.")
    return axes
