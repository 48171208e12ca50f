"""Chooses the C++ names of one kernel's variables.

The names depend on nothing outside the kernel, so the same work in another fusion has the same source.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable


class Names:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._used: set[str] = set()
        self._exclusive: set[str] = set()  # These belong to one variable in the whole kernel.

    def numbered(self, stem: str) -> str:
        """`t0`, `t1`, ...: a name that no other variable has, so that it may be declared in any scope."""
        while (name := f"{stem}{self._counts[stem]}") in self._used:
            self._counts[stem] += 1
        return self.exclusive(name)

    def exclusive(self, stem: str) -> str:
        """Like `numbered`, but the first is `stem` itself."""
        if stem in self._used:
            return self.numbered(stem)
        self._used.add(stem)
        self._exclusive.add(stem)
        return stem

    def local(self, stem: str, is_visible: Callable[[str], bool]) -> str:
        """`stem` itself unless that would shadow a variable, so that loops side by side use the same names."""
        if stem in self._exclusive or is_visible(stem):
            return self.numbered(stem)
        self._used.add(stem)
        return stem
