"""Flash attention for JAX: exact, programmable, and in linear memory."""

from jax_flash import mods
from jax_flash.api import attention
from jax_flash.core import checkpoint_policy
from jax_flash.dropout import dropout_mask
from jax_flash.merge import merge_attention
from jax_flash.paged import paged_attention, write_pages
from jax_flash.reference import reference_attention
from jax_flash.varlen import varlen_attention

__all__ = [
    "attention",
    "checkpoint_policy",
    "dropout_mask",
    "merge_attention",
    "mods",
    "paged_attention",
    "reference_attention",
    "varlen_attention",
    "write_pages",
]
