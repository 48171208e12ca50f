"""ENABLE=kernel_profile: reads the clock between a kernel's phases, and has each block store what they took.

load(x)             lap(cycles0, clock)
use(x)       ->     load(x); wait_for_value(x); lap(cycles1, clock)
                    use(x); lap(cycles2, clock)
"""

from __future__ import annotations

from . import intrinsics
from .kernel_ir.expressions import Variable, as_expression
from .kernel_ir.names import Names
from .kernel_ir.statements import Declare, Evaluate, Statement
from .kernel_ir.types import UNSIGNED

LOADS, STORES, OTHER = "loads", "stores", "other"
_POSITIONS = {LOADS: -1, STORES: 1, OTHER: 2}  # In a report. The passes and barriers stand at 0.


def pass_phase(pass_index: int) -> str:
    return f"pass {pass_index + 1}"


def barrier_phase(pass_index: int, kind: str = "barrier") -> str:
    return f"{kind} after {pass_phase(pass_index)}"


class PhaseClock:
    """Phases nest, and a thread's time goes to the innermost open one. In a loop it adds up over the trips."""

    def __init__(self, names: Names) -> None:
        self.open = [OTHER]
        self._names = names
        self._clock = Variable(UNSIGNED, names.exclusive("last_lap"), mutable=True)
        self._counters: dict[str, Variable] = {}

    def lap(self) -> Statement:
        """Gives the time since the last lap to the innermost phase."""
        if (phase := self.open[-1]) not in self._counters:
            self._counters[phase] = Variable(UNSIGNED, self._names.numbered("cycles"), mutable=True)
        return Evaluate(intrinsics.lap(self._counters[phase], self._clock))

    def declarations(self) -> list[Statement]:
        zeroed = (Declare(counter, as_expression(0)) for counter in self._counters.values())
        return [*zeroed, Declare(self._clock, intrinsics.read_clock())]

    @property
    def counters(self) -> dict[str, Variable]:
        return dict(sorted(self._counters.items(), key=lambda item: _POSITIONS.get(item[0], 0)))
