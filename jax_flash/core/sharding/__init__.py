"""Runs an operation on each device's shard, whichever way the mesh is managed.

The splitting happens in the lowering rule, where vmap and autodiff never meet it.
"""

from jax_flash.core.sharding.lowering import lower
from jax_flash.core.sharding.tracing import (
    add_batch_axis,
    device_marker,
    place,
    result_types,
    vary_alike,
)

__all__ = ["add_batch_axis", "device_marker", "lower", "place", "result_types", "vary_alike"]
