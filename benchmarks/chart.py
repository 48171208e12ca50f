"""Draws the yardstick against a plain copy, and the jobs against torch.compile."""

import statistics

from matplotlib import rc_context
from matplotlib.figure import Figure

from .job_definitions import JOBS
from .targets import best_peer, speed
from .verdicts import by_name_and_runner, ratio_of

_SERIES = {"thunder_fuser": "#1565c0", "best peer of each row": "#ef8f00", "torch.compile": "#a9adb2"}
_WAYS_IN = {"fuser": ("Thunder executor (thunderfx)", "#1565c0"), "backend": ("backend", "#26a69a")}
_JOB_FIGURES = {"step_ms": "Step", "peak_gib": "Peak memory", "cold_s": "First three passes, cold caches"}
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
        _label(panel, names, 100, title=heading, xlabel="% of copy speed")
    heading = f"Geometric mean of {len(rows)} rows, {device}"
    figure.legend(bars.values(), bars, loc="outside upper center", ncols=3, frameon=False, title=heading)
    _save(figure, path)


def draw_jobs(records, device, path):
    runs = by_name_and_runner(records)
    names = [name for name in JOBS if (name, "inductor") in runs]
    figure = Figure(figsize=(10, 1.6 + 0.3 * len(names)), layout="constrained", facecolor="white")
    panels, bars = figure.subplots(1, len(_JOB_FIGURES), sharex=True, sharey=True), {}
    for panel, (key, heading) in zip(panels, _JOB_FIGURES.items(), strict=True):
        for position, (runner, (label, colour)) in enumerate(_WAYS_IN.items()):
            ratios = (
                ratio_of(runs.get((name, runner), {}).get(key), runs[name, "inductor"].get(key)) for name in names
            )
            points = {at + (position - 0.5) * 0.38: ratio for at, ratio in enumerate(ratios) if ratio}
            bars[label] = panel.barh(list(points), list(points.values()), 0.38, color=colour)
        _label(panel, names, 1, title=heading, xlabel="over torch.compile's")
    heading = f"{len(names)} jobs, {device}. Shorter is better."
    figure.legend(bars.values(), bars, loc="outside upper center", ncols=2, frameon=False, title=heading)
    _save(figure, path)


def _label(panel, names, baseline, **texts):
    panel.axvline(baseline, color="black", linewidth=0.8, linestyle=":")
    panel.set(**texts, ylim=(len(names) - 0.5, -0.5))
    panel.set_yticks(range(len(names)), names)
    panel.spines[["top", "right"]].set_visible(False)


def _save(figure, path):
    with rc_context({"svg.hashsalt": "chart"}):  # The same figures give the same file.
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)
