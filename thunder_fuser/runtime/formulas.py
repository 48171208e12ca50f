"""Symbolic sizes in generated Python. What several lines need is computed once, into a local variable."""

from __future__ import annotations

import operator
from itertools import islice
from typing import Any

from ..indexing.sizes import Formula, Guards


class Formulas:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # By the source that defines each.
        self._defined = 0

    def text(self, numbers: Any) -> str:
        """A name or a literal for an integer, a formula, or nested tuples and lists of those."""
        if isinstance(numbers, Formula):
            return self._named(str(numbers))
        if not isinstance(numbers, tuple | list):
            return str(operator.index(numbers))
        items = "".join(f"{self.text(number)}, " for number in numbers)
        return self._named(f"({items})") if any(isinstance(x, Formula) for x in numbers) else f"({items})"

    def definitions(self) -> list[str]:
        """Those of the names that have been given out since the last call."""
        lines = [f"{name} = {source}" for source, name in islice(self._names.items(), self._defined, None)]
        self._defined = len(self._names)
        return lines

    @staticmethod
    def guards(guards: Guards, otherwise: str) -> list[str]:
        """They come before the definitions, since only they keep a divisor from being zero."""
        return [f"if not ({' and '.join(conditions)}): {otherwise}"] if (conditions := guards.source()) else []

    def _named(self, source: str) -> str:
        return source if source.isidentifier() else self._names.setdefault(source, f"size{len(self._names)}")
