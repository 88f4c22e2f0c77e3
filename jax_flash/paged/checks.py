"""Checks the arguments that reading and writing a paged cache have in common."""

from __future__ import annotations

import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_flash.arguments import INT32_MAX, as_array, check_counts
from jax_flash.ir.captures import AnyArray

FP8_DTYPES = ("float8_e4m3fn", "float8_e5m2")


def is_wide_float(array: AnyArray) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating)) and array.dtype.itemsize > 1


def check_pages(name: str, value: ArrayLike) -> AnyArray:
    pages = as_array(name, value)
    if pages.ndim != 4 or not pages.size:
        raise ValueError(
            f"`{name}` must be (pages, page_size, key heads, head dim) with no empty axis, but its "
            f"shape is {pages.shape}."
        )
    if pages.shape[0] * pages.shape[1] > INT32_MAX:
        raise ValueError(f"`{name}` may have 2^31 - 1 slots, but its shape is {pages.shape}.")
    if not (is_wide_float(pages) or pages.dtype.name in FP8_DTYPES):
        raise TypeError(
            f"`{name}` must hold {', '.join(FP8_DTYPES)} or wider floats, not {pages.dtype}."
        )
    return pages


def check_table(value: ArrayLike, batch: tuple[int, ...], page_size: int) -> AnyArray:
    table = as_array("page_table", value)
    if table.shape[:-1] != batch or not table.ndim or not table.shape[-1]:
        raise ValueError(
            f"`page_table` must have a row of one or more pages for each example, so the batch "
            f"axes {batch} and one more, but its shape is {table.shape}."
        )
    if table.shape[-1] * page_size > INT32_MAX:
        raise ValueError(
            f"`page_table` may span 2^31 - 1 positions, not {table.shape[-1]} pages of {page_size}."
        )
    return check_counts("page_table", table, table.shape)


def check_scale(name: str, value: ArrayLike | None, key_heads: int) -> AnyArray | None:
    if value is None:
        return None
    scale = as_array(name, value)
    is_real = any(jnp.issubdtype(scale.dtype, kind) for kind in (jnp.floating, jnp.integer))
    if not is_real or scale.shape not in ((), (1,), (key_heads,)):
        raise ValueError(
            f"`{name}` must be a real number, or one for each of the {key_heads} key heads, but it "
            f"is {scale.dtype} of shape {scale.shape}."
        )
    return scale
