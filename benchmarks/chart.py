"""Draws the yardstick: each row's speed as a share of a plain copy's."""

import statistics

from matplotlib import rc_context
from matplotlib.figure import Figure

from .targets import best_peer, speed

_SERIES = {"thunder_fuser": "#1565c0", "best peer of each row": "#ef8f00", "torch.compile": "#a9adb2"}
_PASSES = {"infer": "Forward", "train": "Forward and backward"}


def _shares(row):
    return [speed(row, runner, "copy") for runner in ("fuser", best_peer(row), "inductor")]


def draw(rows, device, path):
    names = list(dict.fromkeys(row["name"] for row in rows))
    figure = Figure(figsize=(10, 1.6 + 0.34 * len(names)), layout="constrained", facecolor="white")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    bars = {}
    for position, (label, colour) in enumerate(_SERIES.items()):
        points = [(row, share) for row in rows if (share := _shares(row)[position])]
        for panel, mode in zip(panels, _PASSES, strict=True):
            if own := [(row, share) for row, share in points if row["mode"] == mode]:
                places = [names.index(row["name"]) + (position - 1) * 0.27 for row, _ in own]
                legend = f"{label}: {statistics.geometric_mean(share for _, share in points):.0%}"
                bars[legend] = panel.barh(places, [100 * share for _, share in own], 0.27, color=colour)
    for panel, heading in zip(panels, _PASSES.values(), strict=True):
        panel.axvline(100, color="black", linewidth=0.8, linestyle=":")
        panel.set(title=heading, xlabel="% of copy speed", ylim=(len(names) - 0.5, -0.5))
        panel.set_yticks(range(len(names)), names)
        panel.spines[["top", "right"]].set_visible(False)
    heading = f"Geometric mean of {len(rows)} rows, {device}"
    figure.legend(bars.values(), bars, loc="outside upper center", ncols=3, frameon=False, title=heading)
    with rc_context({"svg.hashsalt": "chart"}):  # The same figures give the same file.
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)
