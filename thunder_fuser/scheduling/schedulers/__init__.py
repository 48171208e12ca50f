"""The schedulers, in the order in which they are asked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..analysis import Analysis, Refused, demand
from ..cost import Choice
from ..target import Target
from . import normalization, pointwise, reduction, scan, transpose

# A scheduler is a pure function that returns its choice, or raises Refused with the reason.
SCHEDULERS: dict[str, Callable[[Analysis, Target], Choice]] = {
    "transpose": transpose.schedule,
    "pointwise": pointwise.schedule,
    "reduction": reduction.schedule,
    "normalization": normalization.schedule,
    "scan": scan.schedule,
}


@dataclass(frozen=True)
class Scheduled:
    """One kernel, ready to be lowered."""

    analysis: Analysis
    scheduler: str  # The name that users see.
    choice: Choice
    refusals: tuple[str, ...]  # Why each earlier scheduler turned it down.


def schedule(analysis: Analysis, target: Target) -> Scheduled:
    """Takes the first scheduler that accepts. If none does, raises Refused with all their reasons."""
    refusals: list[str] = []
    for name, scheduler in SCHEDULERS.items():
        try:
            # A scheduler that an extension adds need not know of scans.
            demand(name == "scan" or not analysis.scans, "it has a scan")
            return Scheduled(analysis, _label(name, analysis), scheduler(analysis, target), tuple(refusals))
        except Refused as refusal:
            refusals.append(f"{name}: {refusal}")
    raise Refused("; ".join(refusals))


def _label(name: str, analysis: Analysis) -> str:
    """Pointwise work around a slice, pad or cat is called "resize". The analysis has already split its axes."""
    if name != "pointwise" or not analysis.problem.settings.resize_scheduler:
        return name
    return "resize" if any(node.op in ("slice", "pad", "cat") for node in analysis.nodes) else name
