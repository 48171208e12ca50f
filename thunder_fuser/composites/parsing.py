"""For composites whose arguments take some work to check, and are then needed in another form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..indexing.sizes import is_integer
from .table import Definition, composite, fits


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
    sizes *= rank if len(sizes) == 1 else 1
    return sizes if len(sizes) == rank and all(map(is_integer, sizes)) else None
