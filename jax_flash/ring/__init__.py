"""Attention over a sequence that is split among devices, which pass keys and values around."""

from jax_flash.ring.api import ring_attention
from jax_flash.ring.layout import from_zigzag, to_zigzag

__all__ = ["from_zigzag", "ring_attention", "to_zigzag"]
