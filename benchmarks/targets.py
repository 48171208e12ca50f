"""The project's targets for speed and accuracy, each with the figure that a run's records give for it."""

import math
import statistics

from .job_targets import job_targets
from .verdicts import by_name_and_runner, for_all_rows, ratio_of, target_for

PEERS = ("eager", "inductor", "inductor_tuned", "liger")
_DECODERS = ("llama", "qwen3", "gpt2")


def part_of(records, part):
    return [record for record in records if record["part"] == part]


def title(record):
    return " ".join(record[key] for key in ("name", "mode", "runner") if key in record)


def cell(row, runner, key="us"):
    return row.get("runners", {}).get(runner, {}).get(key)


def best_peer(row):
    """Eager always runs, and is alone no fair stand-in for the best peer."""
    timed = [peer for peer in PEERS if cell(row, peer)]
    return min(timed, key=lambda peer: cell(row, peer)) if "inductor" in timed else None


def speed(row, runner, other):
    """How many times as fast as `other`, which may also be "copy" or "best". None unless both were timed."""
    theirs = row.get("copy_us") if other == "copy" else cell(row, best_peer(row) if other == "best" else other)
    return theirs / cell(row, runner) if theirs and cell(row, runner) else None


def is_accurate(row, runner="fuser"):
    """None where there is nothing to compare."""
    ours, eager = cell(row, runner, "error"), cell(row, "eager", "error")
    if ours == math.inf:
        return False
    return None if ours is None or eager is None else ours <= 1.5 * eager or ours < 1e-6


def _over_rows(measure, rows, other, goal, *, worst=False, form="{:.2f}x", runner="fuser"):
    """A row on which `other` fails has no ratio, and is left out."""
    lost = [row for row in rows if cell(row, other, "failed")]
    rows = [row for row in rows if not cell(row, other, "failed")]
    ratios = {title(row): ratio for row in rows if (ratio := speed(row, runner, other))}
    if not ratios:
        return target_for(measure, "at least", goal, None, form)
    figure = min(ratios.values()) if worst else statistics.geometric_mean(ratios.values())
    under = sum(ratio < goal for ratio in ratios.values())
    note = f" ({min(ratios, key=ratios.get)}; {under} under the goal)" if worst else ""
    note += f" (only {len(ratios)} of {len(rows)} rows)" if len(ratios) < len(rows) else ""
    note += f" (the peer fails on {', '.join(map(title, lost))})" if lost else ""
    return target_for(measure, "at least", goal, figure, form, note, len(ratios) == len(rows))


def _failed(rows, runner):
    return {title(row): False for row in rows if "failed" in row or cell(row, runner, "failed")}


def _accuracy(label, rows, runner="fuser"):
    accurate = {title(row): verdict for row in rows if (verdict := is_accurate(row, runner)) is not None}
    measure = f"{label}: error at most 1.5x eager's, or under 1e-6"
    return for_all_rows(measure, accurate | _failed(rows, runner), all(cell(row, runner) for row in rows))


def _correctness(label, rows):
    whole = {title(row): not cell(row, "fuser", "foreign") for row in rows if cell(row, "fuser", "foreign") is not None}
    complete = all(cell(row, "fuser") for row in rows)
    yield _accuracy(label, rows)
    yield for_all_rows(f"{label}: wholly in our kernels", whole | _failed(rows, "fuser"), complete)


def _ways_in(label, rows):
    """The label and the runner of the executor, and of the backend if it took part."""
    yield label, "fuser"
    if any("backend" in row.get("runners", {}) for row in rows):
        yield f"{label}, backend", "backend"


def _share_of_copy(label, rows, goal, runner):
    return _over_rows(f"{label}: share of copy speed", rows, "copy", goal, form="{:.1%}", runner=runner)


def _beyond_norms(part, rows):
    """A library's kernel, such as a sort, is no fault here."""
    for label, runner in _ways_in(f"{part}, {len(rows)} rows", rows):
        if part == "frontier":
            yield _share_of_copy(label, rows, 0.55, runner)
        goal = 1.7 if part == "frontier" else 1.0
        yield _over_rows(f"{label}: speed over torch.compile", rows, "inductor", goal, runner=runner)
        yield _over_rows(f"{label}: worst row over torch.compile", rows, "inductor", 0.95, worst=True, runner=runner)
        yield _accuracy(label, rows, runner)


def _yardstick(rows):
    label = f"yardstick, {len(rows)} rows"
    yield from (_share_of_copy(way, rows, 0.95, runner) for way, runner in _ways_in(label, rows))
    yield _over_rows(f"{label}: speed over the best peer of each row", rows, "best", 1.17)
    yield _over_rows(f"{label}: speed over torch.compile", rows, "inductor", 1.33)
    yield _over_rows(f"{label}: worst row over its best peer", rows, "best", 0.97, worst=True)
    if any(cell(row, "ranges") for row in rows):
        measure = f"{label}: speed of kernels for a range of sizes over the static ones"
        yield _over_rows(measure, rows, "backend", 0.95, form="{:.1%}", runner="ranges")
    yield from _correctness(label, rows)
    pairs = [(cell(row, "fuser", "first_call_s"), cell(row, "inductor", "first_call_s")) for row in rows]
    medians = [statistics.median(side) for side in zip(*filter(all, pairs), strict=True)]
    figure, note = (ratio_of(*medians), " ({:.2f} s, {:.2f} s)".format(*medians)) if medians else (None, "")
    yield target_for("first call with cold caches, median, over torch.compile's", "at most", 0.7, figure, note=note)


def _models(records):
    steps = by_name_and_runner(records)
    for name in dict.fromkeys(record["name"] for record in records):

        def over(peer, key, name=name):
            return ratio_of(*(steps.get((name, runner), {}).get(key) for runner in ("fuser", peer)))

        yield target_for(f"{name}: step over torch.compile's", "under", 1, over("inductor", "step_ms"))
        if name in _DECODERS:
            measure = f"{name}: time outside matmul and attention over torch.compile's"
            yield target_for(measure, "at most", 0.85, over("inductor", "other_ms"))
        else:
            yield target_for(f"{name}: step over eager's", "under", 1, over("eager", "step_ms"))
        yield target_for(f"{name}: peak memory over torch.compile's", "at most", 1.05, over("inductor", "peak_gib"))


def targets(records):
    """Means are geometric. Parts that were not asked for are left out."""
    if rows := part_of(records, "yardstick"):
        yield from _yardstick(rows)
    for part in ("frontier", "patterns"):
        if rows := part_of(records, part):
            yield from _beyond_norms(part, rows)
    for part, name in (("sweep", "sweep"), ("held_out", "held out")):
        if rows := part_of(records, part):
            label = f"{name}, {len(rows)} rows"
            if part == "held_out":
                yield from (_share_of_copy(way, rows, 0.93, runner) for way, runner in _ways_in(label, rows))
            yield _over_rows(f"{label}: speed over torch.compile", rows, "inductor", 1.15)
            yield _over_rows(f"{label}: worst row over torch.compile", rows, "inductor", 0.9, worst=True)
            yield from _correctness(label, rows)
    for record in part_of(records, "host"):
        times = record.get("host_us", {})
        note = " ({})".format(", ".join(f"{name} {us:.1f} us" for name, us in times.items()))
        figure = ratio_of(times.get("fusion"), times.get("eager"))
        yield target_for("host time of a one-kernel fusion over eager's x + x", "at most", 1.3, figure, note=note)
        for way in ("thunder.jit", "backend"):
            figure = ratio_of(times.get(way), times.get("torch.compile"))
            yield target_for(f"host time of a one-kernel function, {way}: over torch.compile's", "at most", 1.0, figure)
    for record in part_of(records, "cache"):
        counts = record.get("compilations", {})
        figure = counts["warm"] if counts.get("cold") else None
        note = f" ({counts.get('cold')} in the first)"
        yield target_for("compilations in a second process", "at most", 0, figure, "{}", note)
    yield from _models(part_of(records, "models"))
    yield from job_targets(part_of(records, "jobs"))
