"""A paged cache of keys and values: attending to it, and writing to it."""

from jax_flash.paged.api import paged_attention
from jax_flash.paged.write import write_pages

__all__ = ["paged_attention", "write_pages"]
