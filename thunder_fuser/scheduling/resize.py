"""The resize scheduler: pointwise work around slices, pads and cats, with each thread taking every piece."""

from __future__ import annotations

from . import pointwise
from .analysis import Analysis
from .cost import Choice
from .schedules import demand
from .target import Target


def schedule(analysis: Analysis, target: Target) -> Choice:
    demand(analysis.problem.settings.resize_scheduler, "it is disabled")
    demand(any(node.op in ("slice", "pad", "cat") for node in analysis.nodes), "it has no slice, pad or cat")
    # The analysis has split the axes into pieces, which leaves a pointwise problem.
    return pointwise.schedule(analysis, target)
