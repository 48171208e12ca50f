"""ENABLE=kernel_profile: prints the cycles that a launch's blocks counted for each phase."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from ..codegen.kernel_plan import Launch
from . import dumps, torch_calls

_BAR_WIDTH = 20


def report_phases(subject: str, launch: Launch, *counts: Tensor) -> None:
    """`counts` has the tensor of each of the launch's `phases`. It waits for the kernel."""
    device = counts[0].device
    subject = f"{subject} {launch.kernel}"
    if torch_calls.is_capturing(device):
        dumps.show(subject, "kernel_profile", "not read under graph capture")
        return
    torch_calls.wait_for(device, subject)
    totals: dict[str, int] = defaultdict(int)
    longest: dict[str, int] = defaultdict(int)
    for phases, table in zip(launch.phases, counts, strict=True):
        for name, total, most in zip(phases.names, table.sum(0).tolist(), torch.amax(table, 0).tolist(), strict=True):
            totals[name] += total
            longest[name] = max(longest[name], most)
    whole, width = sum(totals.values()), max(map(len, totals))
    unit = "cycles" if device.type == "cuda" else "host ns"
    lines = [f"{'phase':<{width}}{f'mean {unit}':>14}{'slowest block':>15}{'share':>7}"]
    for name, total in totals.items():
        share = total / max(whole, 1)
        bar = "#" * round(share * _BAR_WIDTH)
        lines.append(f"{name:<{width}}{total / launch.grid:>14,.0f}{longest[name]:>15,}{share:>7.0%}  {bar}".rstrip())
    lines.append(f"{'all':<{width}}{whole / launch.grid:>14,.0f}  in the first thread of {launch.grid:,} blocks")
    dumps.show(subject, "kernel_profile", "\n".join(lines))
