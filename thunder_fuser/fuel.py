"""The number of fusions that may still be made, through any way in. Bisect on it to find a faulty fusion."""

from __future__ import annotations

from . import debug_options


class Fuel:
    def __init__(self) -> None:
        # `_initial` is what the variable said when it was last read.
        self._left = self._initial = debug_options.initial_fuel()

    def set(self, amount: int | None) -> None:
        """None allows any number."""
        self._left, self._initial = amount, debug_options.initial_fuel()

    def take(self, amount: int = 1) -> bool:
        if (initial := debug_options.initial_fuel()) != self._initial:  # The program has changed the variable.
            self.set(initial)
        if self._left is None:
            return True
        if self._left < amount:
            return False
        self._left -= amount
        return True


FUEL = Fuel()
