"""Keeps a later call from leading to one whose backward is over.

A call is one node, so autograd would run that history even for no gradient, and fail at what it has freed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from ....indexing.strides import ranges_meet, span

_KEY = "thunder_fuser_write"
_Place = tuple[tuple[int, ...], tuple[int, ...], int]  # A view's shape, strides and offset.


class _Write(NamedTuple):
    """What calls have written through views of one base. Autograd's node for the last such write holds it."""

    call: object
    places: frozenset[_Place]
    earlier: _Write | None  # The write just before these, if its backward had not run by then.
    before: Tensor | None  # The base with the history that it had before these, if it had one.


def has_spent_history(x: object) -> bool:
    """Whether a compiled call has made or written it, or has written its base, and that call's backward is over."""
    if not isinstance(x, Tensor) or (node := x.grad_fn) is None:
        return False
    if (is_spent := _is_spent(node)) or x._base is None or not x._version or (node := x._base.grad_fn) is None:
        return is_spent
    # Autograd records a write to a view on the base, in a node that has the written values as its last input.
    return _is_spent(node.next_functions[-1][0] if type(node).__name__ == "CopySlices" else node)


def without_spent_history(x: Tensor) -> Tensor:
    """Stands for such a tensor in autograd's graph. A view beside all spent writes keeps the history before them."""
    if x._base is not None and x._base.dtype == x.dtype and (write := _write_at(x._base.grad_fn)):
        places, _, before = _spent_writes(write)
        if places and not _meets(_place_of(x), places) and not has_spent_history(before):
            return x.detach().requires_grad_() if before is None else before.as_strided(*_place_of(x))
    return _Spent.apply(x.detach().requires_grad_())


@contextmanager
def noting_write(written: Tensor, copy: Tensor) -> Iterator[None]:
    """The block gives `written` the history of `copy`, which is a result of the call that has written it."""
    if (base := written._base) is None:
        yield
        return
    places, earlier, before = _spent_writes(_write_at(base.grad_fn))
    if not places and base.requires_grad:
        before = _Alias.apply(base)
        before.grad_fn.call = getattr(base.grad_fn, "call", None)
    yield
    call = getattr(copy.grad_fn, "call", None)
    base.grad_fn.metadata[_KEY] = _Write(call, places | {_place_of(written)}, earlier, before)  # type: ignore[union-attr, index]


def _is_spent(holder: object) -> bool:
    return getattr(getattr(holder, "call", None), "is_spent", False) is True


def _write_at(node: Any) -> _Write | None:
    return node.metadata.get(_KEY) if type(node).__name__ == "CopySlices" else None


def _spent_writes(write: _Write | None) -> tuple[frozenset[_Place], _Write | None, Tensor | None]:
    """Goes back over those whose backward is over, to their places and what came before them."""
    places: frozenset[_Place] = frozenset()
    before = None
    while write is not None and _is_spent(write):
        places, before, write = places | write.places, write.before, write.earlier
    return places, write, before


def _place_of(x: Tensor) -> _Place:
    return tuple(x.shape), x.stride(), int(x.storage_offset())


def _meets(place: _Place, others: frozenset[_Place]) -> bool:
    """Columns interleave, so ranges of addresses settle only the usual cases."""
    if place in others:
        return True
    near = [other for other in others if ranges_meet(*_range_of(place), *_range_of(other))]
    if not near:
        return False
    marks = torch.zeros(max(sum(_range_of(x)) for x in (place, *near)), dtype=torch.bool, device="cpu")
    for other in near:
        marks.as_strided(*other).fill_(True)
    return bool(marks.as_strided(*place).any())


def _range_of(place: _Place) -> tuple[int, int]:
    shape, strides, offset = place
    return offset, span(shape, strides)


class _Alias(Function):
    """Unlike a view, its result keeps its history when the base is written."""

    @staticmethod
    def forward(ctx: Any, base: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return base.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Tensor | None:
        return cotangent


class _Spent(Function):
    """Stands for a spent history, and raises only if it gets a gradient."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> None:
        if cotangent is not None:
            raise RuntimeError(
                "Trying to backward through the graph a second time: an input comes from a compiled call whose "
                "backward has run. Detach it, or pass retain_graph=True to that backward."
            )
