"""Makes Markdown tables and the charts from the JSON files of earlier runs. It needs no GPU."""

import argparse
import json
import re
import statistics
from pathlib import Path

from .job_definitions import JOBS
from .job_targets import disagreements
from .targets import PEERS, cell, is_accurate, part_of, speed, targets, title
from .verdicts import by_name_and_runner, ratio_of

LABELS = {
    "eager": "eager",
    "inductor": "torch.compile",
    "inductor_tuned": "torch.compile, tuned",
    "inductor_no_mask": "torch.compile, without the mask",
    "liger": "Liger",
    "thunder": "Thunder's defaults",
    "fuser": "thunder_fuser",
    "backend": "thunder_fuser's backend",
    "graphs": "torch.compile, CUDA graphs",
    "backend_graphs": "thunder_fuser's backend, CUDA graphs",
    "ranges": "the backend, with outer axes dynamic",
}
_RUNNERS = (*PEERS, "ranges", "backend", "fuser")
_ORDER_IN_A_CELL = "A cell has the figures of `torch.compile`, of the backend and of thunderfx, or just the last two."
_ATTENTION_KERNEL = re.compile("flash|fmha|sdpa", re.IGNORECASE)
_PARTS = {
    "yardstick": "Yardstick",
    "frontier": "Frontier",
    "patterns": "More patterns",
    "held_out": "Held-out shapes and patterns",
    "sweep": "Sweep",
}


def table(header, rows, text_columns=1):
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join("| " + " | ".join(str(c).replace("|", "/") for c in row) + " |" for row in (header, rule, *rows))


def _shown(value, form):
    return "" if value is None else format(value, form)


def _microseconds(us):
    return _shown(us, ".1f" if us and us < 100 else ".0f")


def _failures(record, ignored):
    runners = record.get("runners", {})
    cells = {"": record} | {f" {runner}": found for runner, found in runners.items() if runner not in ignored}
    return {who: found["failed"].strip().splitlines()[-1][:200] for who, found in cells.items() if "failed" in found}


def faults(records, ignored=()):
    """A line for each wrong result, and for each failure but those of the `ignored` runners."""
    found = [f"{title(r)}{who} FAILED: {why}" for r in records for who, why in _failures(r, ignored).items()]
    found += (f"{name} is INACCURATE: {how}" for name, how in disagreements(part_of(records, "jobs")).items() if how)
    return found + [
        f"{title(row)} {runner} is INACCURATE: "
        f"{cell(row, runner, 'error'):.1e}; eager's is {cell(row, 'eager', 'error')}"
        for row in records
        for runner in ("fuser", "backend", "ranges")
        if is_accurate(row, runner) is False
    ]


def one_line(record):
    times = {"copy": record.get("copy_us")} | {runner: cell(record, runner) for runner in _RUNNERS}
    cells = [f"{name} {_microseconds(us)}" for name, us in times.items() if us]
    cells += [f"{key} {record[key]:.1f}" for key in ("first_step_s", "cold_s", "step_ms", "other_ms") if key in record]
    return " | ".join([title(record), *cells, *faults([record])])


def targets_table(records):
    verdicts = {True: "met", False: "MISSED", None: "unknown"}
    rows = [(target.measure, target.goal, target.figure, verdicts[target.met]) for target in targets(records)]
    return table(("measure", "target", "measured", "verdict"), rows, 4)


def rows_table(rows, means=True):
    """Microseconds."""
    shown = [runner for runner in _RUNNERS if any(cell(row, runner) for row in rows)]
    header = ["workload", "pass", "copy", *map(LABELS.get, shown), "kernels", "of copy speed", "over the best peer"]
    body = [
        [
            row["name"],
            row["mode"],
            _microseconds(row.get("copy_us")),
            *(_microseconds(cell(row, runner)) for runner in shown),
            len(cell(row, "fuser", "kernels") or ()) or "",
            _shown(speed(row, "fuser", "copy"), ".0%"),
            _shown(speed(row, "fuser", "best"), ".2f"),
        ]
        for row in rows
    ]
    if means:
        shares = [list(filter(None, (speed(row, runner, "copy") for row in rows))) for runner in shown]
        shares = [f"{statistics.geometric_mean(s):.0%}" if len(s) == len(rows) else "" for s in shares]
        body.append(["share of copy speed", "", "100%", *shares, "", "", ""])
    return table(header, body, 2)


def models_table(records):
    """It has the columns that some record fills."""
    columns = {
        "step ms": ("step_ms", ".1f"),
        "host ms": ("host_ms", ".1f"),
        "GPU busy ms": ("busy_ms", ".1f"),
        "outside matmul and attention ms": ("other_ms", ".2f"),
        "peak GiB": ("peak_gib", ".2f"),
        "first step s": ("first_step_s", ".0f"),
        "loss": ("loss", ".3f"),
    }
    columns = {name: column for name, column in columns.items() if any(column[0] in record for record in records)}
    body = [
        [record["name"], LABELS[record["runner"]], *(_shown(record.get(key), form) for key, form in columns.values())]
        for record in records
    ]
    return table(["model", "runner", *columns], body, 2)


def jobs_table(records):
    """A row for each job, and another under CUDA graphs. A cell has a figure for each runner."""
    runs = by_name_and_runner(records)
    columns = {
        "step ms": ("step_ms", ".1f"),
        "GPU busy ms": ("busy_ms", ".1f"),
        "launches": ("launches", "d"),
        "peak GiB": ("peak_gib", ".2f"),
        "three cold passes s": ("cold_s", ".0f"),
    }
    body = []
    for suffix, runners in (("", ("inductor", "backend", "fuser")), (", CUDA graphs", ("graphs", "backend_graphs"))):
        for name in (name for name in JOBS if any((name, runner) in runs for runner in runners)):
            peer, *ours = found = [runs.get((name, runner), {}) for runner in runners]
            ratios = (_shown(ratio_of(run.get("step_ms"), peer.get("step_ms")), ".2f") or "-" for run in ours)
            cells = (", ".join(_shown(run.get(key), form) or "-" for run in found) for key, form in columns.values())
            eager = _shown(runs.get((name, "eager"), {}).get("step_ms"), ".1f")
            body.append([name + suffix, ", ".join(ratios), eager, *cells])
    return table(["job", "step over torch.compile's", "eager's step ms", *columns], body)


def _step_in_parts(run):
    """Milliseconds in attention's kernels, in those of other libraries, and in all the rest."""
    library = [entry for entry in run["kernels"] if entry["kind"] == "library"]
    attention = sum(entry["us"] for entry in library if _ATTENTION_KERNEL.search(entry["name"]))
    attention_ms = run["busy_ms"] * attention / sum(entry["us"] for entry in run["kernels"])
    return attention_ms, run["busy_ms"] - run["other_ms"] - attention_ms, run["other_ms"]


def gains_table(records):
    """Where the backend saves GPU time against torch.compile, and what is left of its gain without the mask."""
    runs, body = by_name_and_runner(records), []
    for name in JOBS:
        ours, peer, unmasked = (runs.get((name, runner), {}) for runner in ("backend", "inductor", "inductor_no_mask"))
        if ours.get("kernels") and peer.get("kernels"):
            saved = [theirs - own for theirs, own in zip(_step_in_parts(peer), _step_in_parts(ours), strict=True)]
            ratio = ratio_of(ours["step_ms"], unmasked.get("step_ms"))
            body.append([name, *(f"{round(ms, 1) + 0:.1f}" for ms in (sum(saved), *saved)), _shown(ratio, ".2f")])
    header = ["job", "GPU ms saved", "in fused attention", "in matmul and convolution libraries", "elsewhere"]
    if any(row[-1] for row in body):
        return table([*header, "step over torch.compile's without the mask"], body)
    return table(header, [row[:-1] for row in body])


def kernels_table(record, most):
    """The kernels of a model's step outside matmul and attention."""
    body = [
        [
            entry["name"][:70],
            entry["kind"],
            entry["calls"],
            f"{entry['us']:.0f}",
            f"{entry['bytes'] / entry['us'] / 1e3:.0f}" if entry.get("bytes") else "",
        ]
        for entry in record["kernels"]
        if entry["kind"] != "library"
    ]
    return table([title(record), "kind", "calls", "us", "GB/s"], body[:most], 2)


def _in_order(rows):
    return sorted(rows, key=lambda row: (row["name"].split("_")[0], row.get("shapes", [[]])[0][::-1], title(row)))


def summary(records):
    """What a run prints at its end: the tables, of which two have only their worst rows, the targets and the faults."""
    pieces = []
    for part in ("yardstick", "frontier", "patterns"):
        if rows := part_of(records, part):
            pieces += [f"{_PARTS[part]}:", rows_table(_in_order(rows))]
    for part in ("held_out", "sweep"):
        if rows := [row for row in part_of(records, part) if cell(row, "fuser")]:
            rows.sort(key=lambda row: speed(row, "fuser", "inductor") or speed(row, "fuser", "copy"))
            pieces += [f"{_PARTS[part]}, the worst rows:", rows_table(rows[:10], means=False)]
    if steps := part_of(records, "models"):
        pieces += [kernels_table(step, 12) for step in steps if step["runner"] == "fuser" and "kernels" in step]
        pieces.append(models_table(steps))
    if runs := part_of(records, "jobs"):
        pieces += [_ORDER_IN_A_CELL, jobs_table(runs), gains_table(runs)]
    return "\n\n".join(filter(None, [*pieces, targets_table(records), "\n".join(faults(records))]))


def markdown(machines, records, details):
    pieces = ["# Benchmark results", "<!-- Generated by python -m benchmarks.report -->"]
    pieces += dict.fromkeys(
        f"{machine['device']}; {', '.join(f'{name} {version}' for name, version in machine['versions'].items())}."
        for machine in machines
    )
    pieces += ["## Targets", "Means over rows are geometric.", targets_table(records)]
    for part, heading in _PARTS.items():
        if rows := part_of(records, part):
            pieces += [f"## {heading}, in microseconds", rows_table(_in_order(rows))]
    if steps := part_of(records, "models"):
        pieces += ["## Models", models_table(steps)]
        for step in steps if details else ():
            pieces += [kernels_table(step, 40)] if "kernels" in step else []
            if profile := step.get("host_profile"):
                body = [[function, calls, f"{ms:.2f}"] for function, calls, ms in profile]
                pieces += [table([f"{title(step)}, on the host", "calls", "own ms"], body), *step["unfused"]]
    if runs := part_of(records, "jobs"):
        pieces += ["## Jobs", _ORDER_IN_A_CELL, jobs_table(runs)]
        pieces += ["## Where the backend gains on torch.compile", gains_table(runs)]
        pieces += (kernels_table(run, 12) for run in runs if details and "kernels" in run)
    if found := faults(records):
        pieces += ["## Faults", "\n".join(f"- {line}" for line in found)]
    return "\n\n".join(pieces) + "\n"


def load(paths):
    """A later file replaces whole rows and whole models, since a ratio counts only within one run."""
    machines, groups = [], {}
    for path in paths:
        results, own = json.loads(Path(path).read_text()), {}
        machines.append(results["machine"])
        for record in results["records"]:
            own.setdefault((record["part"], record["name"], record.get("mode")), []).append(record)
        groups |= own
    return machines, [record for group in groups.values() for record in group]


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("json", nargs="+")
    parser.add_argument("--chart", type=Path, help="an .svg or .png file to draw the yardstick in")
    parser.add_argument("--jobs-chart", type=Path, help="one to draw the jobs in")
    parser.add_argument("--details", action="store_true", help="adds each model's kernels and host profile")
    options = parser.parse_args(argv)
    try:
        machines, records = load(options.json)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read the results: {error!r}")
    if options.chart:
        from .chart import draw

        if not (rows := [row for row in part_of(records, "yardstick") if cell(row, "fuser")]):
            parser.error("the results have no row of the yardstick to draw")
        draw(_in_order(rows), machines[0]["device"], options.chart)
    if options.jobs_chart:
        from .chart import draw_jobs

        if not (runs := part_of(records, "jobs")):
            parser.error("the results have no job to draw")
        draw_jobs(runs, machines[-1]["device"], options.jobs_chart)
    print(markdown(machines, records, options.details), end="")


if __name__ == "__main__":
    main()
