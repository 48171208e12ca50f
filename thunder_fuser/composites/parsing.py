"""Reads the arguments of torch's functions, which have many spellings, into the one form that a composite needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..indexing.sizes import is_integer
from .table import Definition, composite, fits
from .values import Traced

Dims = int | Sequence[int] | None


def composite_of_parsed(
    parse: Callable[..., tuple[Any, ...] | None], define: Definition, *functions: Callable[..., Any]
) -> None:
    """`parse` takes the functions' arguments. It returns those of `define`, or None to decline, and adds no ops."""

    def applies(*args: Any, **kwargs: Any) -> bool:
        return fits(parse, args, kwargs) and parse(*args, **kwargs) is not None

    composite(*functions, applies=applies)(lambda *args, **kwargs: define(*parse(*args, **kwargs) or ()))


def per_axis(given: Any, rank: int) -> tuple[int, ...] | None:
    """An argument such as `stride`, which is one integer or one for each axis. None if it is neither."""
    sizes = tuple(given) if isinstance(given, Sequence) else (given,)
    sizes = sizes * rank if len(sizes) == 1 else sizes
    return sizes if len(sizes) == rank and all(map(is_integer, sizes)) else None


def as_tuple(sizes: Dims) -> tuple[int, ...]:
    """For an argument such as `dim`."""
    if sizes is None:
        return ()
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)


def from_varargs(sizes: Sequence[Any]) -> tuple[int, ...]:
    """For a function that takes either `f(2, 3)` or `f((2, 3))`."""
    return as_tuple(sizes[0] if len(sizes) == 1 else sizes)


def reduced_axes(a: Traced, dim: Dims) -> tuple[int, ...]:
    """The `dim` of a reduction, in order. To name no axis is to name them all."""
    return tuple(sorted(axis % a.ndim for axis in as_tuple(dim) if a.ndim)) or tuple(range(a.ndim))


def pad_ends(pad: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """The widths before and after each axis. The `pad` of `F.pad` has them from the last axis back."""
    widths = [*pad, *(0 for _ in range(2 * rank - len(pad)))]
    return list(zip(widths[-2::-2], widths[::-2], strict=True))
