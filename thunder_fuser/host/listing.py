"""What a frontend says of a forward or a backward with fixed sizes: its steps, in order."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

Name = Hashable  # The name of a value. A later step may define the same name again.


class StepKind(Enum):
    """What a launcher may assume of a step that is no fusion."""

    OPAQUE = auto()  # It may do anything.
    FIXED = auto()  # Its results have the same shapes and dtypes in every call.
    PURE = auto()  # It neither writes nor keeps its operands, and their shapes decide those of its results.
    VIEW = auto()  # It is pure, and reads no data if its results lie in its first operand's memory.
    CHECK = auto()  # It has no results, and looks only for overlap, which a launcher's guard rules out.


@dataclass(frozen=True)
class Step:
    """`function` takes the operands, and returns the results as a sequence."""

    function: Callable[..., Any]
    operands: Sequence[Name]
    results: Sequence[Name]
    kind: StepKind = StepKind.OPAQUE


@dataclass(frozen=True)
class Listing:
    inputs: Sequence[Name]
    steps: Sequence[Step]
    outputs: Sequence[Name]
    constants: Mapping[Name, Any] = field(default_factory=dict)
