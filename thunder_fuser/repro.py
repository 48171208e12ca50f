"""What a repro script imports.

Scripts of every format must run on all later releases. So the names in `__all__`, their parameters, and the ops of
GraphBuilder may gain options with defaults, but may never lose or change one. tests/tools/samples checks that.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

from .diagnostics import replay
from .diagnostics.arguments import CpuScalar, Input
from .diagnostics.call_spec import FORMAT, CallSpec
from .diagnostics.validation import MismatchError
from .ir import GraphBuilder
from .scheduling.target import Target

__all__ = ["CpuScalar", "GraphBuilder", "Input", "Repro", "Target"]


@dataclass(frozen=True)
class Repro(CallSpec):
    """One call of a fusion, as a script states it."""

    format: int = field(default=FORMAT, kw_only=True)

    def __new__(cls, *args: object, format: int = FORMAT, **settings: object) -> Repro:
        # This check comes before __init__, which would raise a TypeError for the keywords of a later format.
        if format > FORMAT:
            raise ValueError(f"this repro has format {format}, and this thunder_fuser reads up to {FORMAT}; upgrade it")
        return super().__new__(cls)

    def check(self) -> None:
        """Builds and runs the kernels. Raises MismatchError if the results are wrong, or FusionError."""
        replay.check(self)

    def main(self) -> None:
        """Runs `check`, and reports the result in one line and in the exit status."""
        try:
            self.check()
        except MismatchError as error:
            sys.exit(f"MISMATCH: {error}")
        print("PASS: the results match the float64 reference")
