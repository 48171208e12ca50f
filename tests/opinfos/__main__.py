"""Runs PyTorch's OpInfos and ModuleInfos, and Thunder's OpInfos, on every core: python -m tests.opinfos FOLDER

Each job leaves one small file in FOLDER, and FOLDER/report.md sums them up. A second run does what the first left.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

# From the best to the worst. Only what `excuses.py` or `thunder_samples.py` pins counts as excused or as raising.
OUTCOMES = ("invalid", "declined", "partly fused", "fused", "excused", "raises", "failed")
BROKEN_CONTEXT = 3  # A worker's exit status.
LEAST_FUSED = 0.95  # Of the samples that should fuse, in a run of every op. An H100 has 97.1%.
# Of PyTorch's ops, as functions in float32, for each way in.
LEAST_FUSED_OPS, MOST_RAISING_OPS = 330, 35


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.opinfos", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long, and report")
    parser.add_argument("--only", default="", help="a pattern for names such as 'softmax torch jit bfloat16 method'")
    parser.add_argument("--shard", default="0/1", help="i/n takes every n-th job, from the i-th on")
    parser.add_argument("--samples", type=int, default=3, help="for each of PyTorch's jobs")
    parser.add_argument("--pick", type=int, help="run only this many jobs, which the seed chooses")
    parser.add_argument("--seed", type=int, default=0, help="another one picks other samples of PyTorch's")
    parser.add_argument("--interpret", action="store_true", help="evaluate each fusion with ATen, and build no kernel")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        # The thread that first imports this, as a reset of Dynamo does, takes the GIL even after it has been joined.
        # That crashes a process that is exiting by then.
        import torch._inductor.cudagraph_trees  # noqa: F401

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
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore", "PYTHONFAULTHANDLER": "1"}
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

    from . import thunder_samples, torch_jobs

    device = "cuda" if torch.cuda.is_available() else "cpu"
    index, shards = map(int, options.shard.split("/"))
    all_jobs = [*torch_jobs.jobs(device), *thunder_samples.jobs(device)]
    jobs = [job for job in all_jobs if re.search(options.only, job.name)]
    machine = "the interpreter" if options.interpret else "the emulator" if device == "cpu" else None
    every = Counter(job.name.split(" ", 1)[1] for job in all_jobs)
    jobs = (random.Random(options.seed).sample(jobs, options.pick) if options.pick else jobs)[index::shards]
    run = {"machine": machine or torch.cuda.get_device_name(), "every": every, "jobs": [job.name for job in jobs]}
    (options.folder / "run.json").write_text(json.dumps(run))
    gc.freeze()  # Tracing makes much garbage, and each collection would otherwise go through all of torch.
    with (
        thunder_fuser.options(enable="emulator" if device == "cpu" else "", disable="parallel_compile"),
        torch_jobs.interpreted() if options.interpret else nullcontext(),
    ):
        for job in jobs:
            try:
                file = (options.folder / "jobs" / job.name).open("x")
            except FileExistsError:
                continue
            verdicts, started, is_broken = [], time.monotonic(), False
            for verdict in job.verdicts(device, options.samples, options.seed):
                verdicts.append(list(verdict))
                if is_broken := device == "cuda" and _is_context_broken(torch):
                    verdicts[-1][1:] = "failed", False, f"the CUDA context is broken. {verdict[-1]}"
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
    names = [name for name in run["jobs"] if name in done]
    missing = [name for name in run["jobs"] if name not in done]
    seconds = sum(done[name]["seconds"] for name in names)
    lines = [f"# OpInfos on {run['machine']}", ""]
    lines += [f"{len(names)} of {len(run['jobs'])} jobs done, in {seconds:.0f} seconds of all workers together.", ""]
    if missing:
        lines += [f"Not done: {', '.join(missing[:12])}{', ...' * (len(missing) > 12)}", ""]
    counts, fusible, reasons = defaultdict(Counter), Counter(), defaultdict(lambda: defaultdict(list))
    for name in names:
        op, kind = name.split(" ", 1)
        outcomes = [outcome for _, outcome, _, _ in done[name]["verdicts"]]
        # PyTorch's are counted by op, with the worst outcome of its samples, and Thunder's by sample.
        counts[kind].update([max(outcomes, key=OUTCOMES.index, default="invalid")] if "torch " in kind else outcomes)
        for number, outcome, should_fuse, reason in done[name]["verdicts"]:
            fusible[outcome] += should_fuse
            if outcome in OUTCOMES[-3:] or (should_fuse and outcome != "fused"):
                pattern = re.sub(r"(?<![a-z\d])-?\d[\d.e+-]*", "N", reason)[:40]
                reasons[outcome][op, pattern].append((f"{kind} #{number}", reason))
    lines += ["| Jobs | " + " | ".join(OUTCOMES) + " |", "|---" * (len(OUTCOMES) + 1) + "|"]
    lines += [f"| {kind} | " + " | ".join(str(row[o]) for o in OUTCOMES) + " |" for kind, row in counts.items()]
    if total := fusible.total():
        lines += ["", f"Of {total} samples of Thunder's with only elementwise, shape, indexing and reduction prims,"]
        lines[-1] += f" {fusible['fused']} are fused: {fusible['fused'] / total:.1%}."
    jobs_done = Counter(name.split(" ", 1)[1] for name in names)
    whole = {kind for kind, count in run["every"].items() if jobs_done[kind] == count}
    shortfalls = list(_shortfalls(counts, fusible, whole, run["every"]))
    lines += ["", *shortfalls] if shortfalls else []
    for outcome in (outcome for outcome in reversed(OUTCOMES) if outcome in reasons):
        lines += ["", f"## {outcome}", "", "| Op | Samples | First | Reason |", "|---|---|---|---|"]
        for (op, _), cases in sorted(reasons[outcome].items()):
            reason = cases[0][1].replace("|", "/")[: 400 if outcome == "failed" else 130]
            lines.append(f"| {op} | {len(cases)} | {cases[0][0]} | {reason} |")
    return "\n".join(lines) + "\n", not (missing or "failed" in reasons or shortfalls)


def _shortfalls(counts, fusible, whole, kinds):
    """A floor holds only for a kind of job that has been run for every op."""
    thunders = {kind for kind in kinds if kind.startswith("thunder")}
    if thunders <= whole and fusible["fused"] < LEAST_FUSED * fusible.total():
        yield f"That is too few: at least {LEAST_FUSED:.0%} must be."
    for kind in sorted(kind for kind in whole if kind.endswith("float32 function")):
        if counts[kind]["fused"] < LEAST_FUSED_OPS:
            yield f"{kind}: at least {LEAST_FUSED_OPS} ops must be fused."
        if counts[kind]["raises"] > MOST_RAISING_OPS:
            yield f"{kind}: at most {MOST_RAISING_OPS} ops may raise."


if __name__ == "__main__":
    sys.exit(main())
