"""Everything that is needed to repeat one call of a fusion. A repro script is this, in printed form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from ..ir import Graph
from ..scheduling.settings import Overrides
from ..scheduling.target import Target
from .arguments import Argument

FORMAT = 1  # The format of the scripts that this release writes, and the newest that it reads.


@dataclass(frozen=True)
class CallSpec:
    """These fields are the parameters of `repro.Repro`, so they may gain new ones but never change."""

    graph: Graph
    _: KW_ONLY
    args: Sequence[Argument]
    target: Target
    device: str = "cuda"  # It is "cpu" for a call that ran in the emulator.
    enable: Sequence[str] = ()
    disable: Sequence[str] = ()
    overrides: Overrides = field(default_factory=dict)
    saved_inputs: Path | None = None
    check_nans: bool = False  # A NaN in the results is a failure, even if the reference has it too.

    def __post_init__(self) -> None:
        if len(self.args) != len(self.graph.inputs):
            raise ValueError(f"the graph has {len(self.graph.inputs)} inputs, but `args` has {len(self.args)}")
