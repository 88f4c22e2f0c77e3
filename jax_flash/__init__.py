"""Flash attention for JAX: exact, programmable, and in linear memory."""

import importlib
import types

from jax_flash import mods
from jax_flash.api import attention
from jax_flash.core import checkpoint_policy
from jax_flash.dropout import dropout_mask
from jax_flash.merge import merge_attention
from jax_flash.paged import paged_attention, write_pages
from jax_flash.reference import reference_attention
from jax_flash.ring import from_zigzag, ring_attention, to_zigzag
from jax_flash.varlen import varlen_attention

__all__ = [
    "attention",
    "checkpoint_policy",
    "dropout_mask",
    "from_zigzag",
    "merge_attention",
    "mods",
    "paged_attention",
    "reference_attention",
    "ring_attention",
    "to_zigzag",
    "varlen_attention",
    "write_pages",
]


def __getattr__(name: str) -> types.ModuleType:
    # The frameworks are optional, so their drop-ins load at first use.
    if name in ("equinox", "flax"):
        return importlib.import_module(f"jax_flash.{name}")
    raise AttributeError(f"module 'jax_flash' has no attribute {name!r}")
