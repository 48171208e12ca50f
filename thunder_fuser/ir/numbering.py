"""Value numbering and cast folding: the one account of which values are equal, for graphs and for whole programs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, Generic, Protocol, TypeVar

import torch

from .graph import NARROW_FLOATS, WIDE_FLOATS


class Typed(Protocol):
    @property
    def dtype(self) -> torch.dtype | None: ...


V = TypeVar("V", bound=Typed)


class ValueNumbering(Generic[V]):
    def __init__(self) -> None:
        self.values: dict[Hashable, V] = {}  # The first value of each key.
        self._widened_from: dict[V, V] = {}

    @staticmethod
    def key(op: str, operands: tuple[Hashable, ...], attrs: Mapping[str, Any]) -> Hashable:
        """Attributes count by their `repr`, which tells 0.0 from -0.0, and by which NaN equals itself."""
        return op, operands, repr(sorted(attrs.items()))

    def note_cast(self, operand: V, result: V) -> None:
        if operand.dtype in NARROW_FLOATS and result.dtype in WIDE_FLOATS:
            self._widened_from[result] = operand

    def before_widening(self, value: V) -> V:
        """What a cast of `value` may read in its place, since widening is exact."""
        return self._widened_from.get(value, value)
