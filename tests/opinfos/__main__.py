"""Runs Thunder's OpInfos on every core: python -m tests.opinfos FOLDER

Each job leaves one small file in FOLDER, and FOLDER/report.md sums them up. A second run does what the first left.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OUTCOMES = ("fused", "partly fused", "declined", "thunder", "invalid", "failed")
BROKEN_CONTEXT = 3  # A worker's exit status.
LEAST_FUSED = 0.95  # Of the samples that should fuse, in a run of every op. An H100 has 97.1%.


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.opinfos", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long, and report")
    parser.add_argument("--only", default="", help="a pattern for names such as 'softmax bfloat16 gradient'")
    parser.add_argument("--max-elements", type=int, default=2**62, help="leave out samples with a larger tensor")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        # Each trace reads the source of every frame on the stack, which is slow for those of `python -m`.
        return ThreadPoolExecutor(1).submit(work, options).result()
    (options.folder / "jobs").mkdir(parents=True, exist_ok=True)
    for path in options.folder.glob("jobs/*"):
        if not path.stat().st_size:
            path.unlink()
    deaths = supervise(options)
    text, is_clean = report(options.folder)
    text += "".join(f"\nA worker ended with status {status}." for status in deaths)
    (options.folder / "report.md").write_text(text)
    print(text)
    return int(not is_clean or bool(deaths))


def supervise(options):
    """Replaces workers that die. Returns their exit statuses."""
    command = [sys.executable, "-m", "tests.opinfos", *sys.argv[1:], "--worker"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    deadline, deaths = time.monotonic() + options.seconds, []
    workers = [subprocess.Popen(command, env=environment) for _ in range(options.workers)]
    try:
        while workers and time.monotonic() < deadline:
            time.sleep(0.2)
            for worker in [worker for worker in workers if worker.poll() is not None]:
                workers.remove(worker)
                if worker.returncode and len(deaths) < 2 * options.workers:
                    deaths.append(worker.returncode)
                    workers.append(subprocess.Popen(command, env=environment))
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return deaths


def work(options):
    """Takes each job whose file it is the first to make."""
    import gc

    import torch

    import thunder_fuser

    from . import samples

    device = "cuda" if torch.cuda.is_available() else "cpu"
    jobs = [job for job in samples.jobs(device) if re.search(options.only, job.name)]
    machine = torch.cuda.get_device_name() if device == "cuda" else "the emulator"
    run = {"machine": machine, "only": options.only, "jobs": [job.name for job in jobs]}
    (options.folder / "run.json").write_text(json.dumps(run))
    gc.freeze()  # Tracing makes much garbage, and each collection would otherwise go through all of torch.
    with thunder_fuser.options(enable="emulator" * (device == "cpu"), disable="parallel_compile"):
        for job in jobs:
            try:
                file = (options.folder / "jobs" / job.name).open("x")
            except FileExistsError:
                continue
            verdicts, started, is_broken = [], time.monotonic(), False
            for number, sample in enumerate(job.samples(device)):
                if samples.size_of(sample) <= options.max_elements:
                    verdicts.append([number, *samples.judge(job, sample, device)])
                    if is_broken := verdicts[-1][1] in OUTCOMES[3:] and device == "cuda" and _is_context_broken(torch):
                        verdicts[-1][1] = "failed"
                        break
            with file:
                json.dump({"seconds": time.monotonic() - started, "verdicts": verdicts}, file)
            if is_broken:
                return BROKEN_CONTEXT
    return 0


def _is_context_broken(torch):
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def report(folder):
    """The text, and whether every job was done with no failure of ours and enough was fused."""
    if not (folder / "run.json").exists():
        return "No worker started.", False
    run = json.loads((folder / "run.json").read_text())
    done = {path.name: json.loads(path.read_text()) for path in folder.glob("jobs/*") if path.stat().st_size}
    counts, fusible, reasons = defaultdict(Counter), Counter(), defaultdict(lambda: defaultdict(list))
    for name in (name for name in run["jobs"] if name in done):
        op, kind = name.split(" ", 1)
        for number, outcome, should_fuse, reason in done[name]["verdicts"]:
            counts[kind][outcome] += 1
            fusible[outcome] += should_fuse
            if outcome in OUTCOMES[3:] or (should_fuse and outcome != "fused"):
                pattern = re.sub(r"(?<![a-z\d])-?\d[\d.e+-]*", "N", reason)[:70]
                reasons[outcome][op, pattern].append((f"{kind} #{number}", reason))
    counts["all"] = sum(counts.values(), Counter())
    missing = [name for name in run["jobs"] if name not in done]
    lines = [f"# Thunder's OpInfos on {run['machine']}", ""]
    lines += [f"{len(run['jobs']) - len(missing)} of {len(run['jobs'])} jobs done, in", ""]
    lines[-2] += f" {sum(job['seconds'] for job in done.values()):.0f} seconds of all workers together."
    lines += [f"Not done: {', '.join(missing[:12])}{', ...' * (len(missing) > 12)}", ""] * bool(missing)
    lines += ["| Samples | " + " | ".join(OUTCOMES) + " |", "|---" * (len(OUTCOMES) + 1) + "|"]
    lines += [f"| {kind} | " + " | ".join(str(row[o]) for o in OUTCOMES) + " |" for kind, row in counts.items()]
    total = sum(fusible.values())
    lines += ["", f"Of {total} samples with only elementwise, shape, indexing and reduction prims,"]
    lines[-1] += f" {fusible['fused']} are fused: {fusible['fused'] / max(total, 1):.1%}."
    has_lost_fusions = not run["only"] and not missing and fusible["fused"] < LEAST_FUSED * total
    if has_lost_fusions:
        lines.append(f"That is too few: at least {LEAST_FUSED:.0%} must be.")
    for outcome in (outcome for outcome in reversed(OUTCOMES) if outcome in reasons):
        lines += ["", f"## {outcome}", "", "| Op | Samples | First | Reason |", "|---|---|---|---|"]
        for (op, _), cases in sorted(reasons[outcome].items()):
            reason = cases[0][1].replace("|", "/")[: 240 if outcome == "failed" else 130]
            lines.append(f"| {op} | {len(cases)} | {cases[0][0]} | {reason} |")
    return "\n".join(lines) + "\n", not (missing or counts["all"]["failed"] or has_lost_fusions)


if __name__ == "__main__":
    sys.exit(main())
