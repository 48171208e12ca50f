"""What the measuring commands share: their options, their progress lines and their JSON file."""

import argparse
import contextlib
import json
import os
import platform
import time
from importlib import metadata
from pathlib import Path

import torch

from . import report
from .pool import Pool
from .targets import PEERS


def choice_of(known):
    def parse(text):
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return text.split(",")

    return parse


def positive(text):
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parser_for(prog, description, default_json):
    parser = argparse.ArgumentParser(prog, description=description, formatter_class=argparse.RawTextHelpFormatter)
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--json", type=Path, default=Path(default_json), help=f"default: {default_json}")
    parser.add_argument("--workers", type=positive, help=f"default: one for each of {cores} cores, as memory allows")
    parser.add_argument("--compile-limit", type=positive, default=240, help="seconds that one job may compile for")
    parser.add_argument("--cpu", action="store_true", help="tests the script on tiny sizes; the times mean nothing")
    return parser


def device_of(parser, options):
    if not options.cpu and not torch.cuda.is_available():
        parser.error("there is no GPU; --cpu tests the script in the emulator")
    return "cpu" if options.cpu else "cuda"


def with_option(variable, name):
    return {variable: ",".join(filter(None, (os.environ.get(variable), name)))}


def _machine(device):
    found = {"python": platform.python_version(), "torch": torch.__version__}
    for package in ("lightning-thunder", "triton", "liger-kernel", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU, with the emulator and tiny sizes",
        "versions": found,
        "options": {name: value for name, value in os.environ.items() if name.startswith("THUNDER_FUSER_")},
    }


def _default_workers(device):
    """A worker's context and tensors take about 4 GiB of the card while it compiles, and a reference up to 16."""
    cores = len(os.sched_getaffinity(0))
    if device == "cpu":
        return cores
    return max(1, min(cores, (torch.cuda.get_device_properties(0).total_memory // 2**30 - 15) // 4))


def run(jobs, options, device, environment, default_workers=_default_workers, **pool_options):
    """Runs the jobs and prints the report. The exit code is 1 for a wrong result, or a failure that is no peer's."""
    size = options.workers or default_workers(device)
    results = {"machine": _machine(device) | {"workers": size}, "records": [job.record for job in jobs]}
    started, counts = time.monotonic(), {}

    def save():
        unfinished = options.json.with_name(options.json.name + ".unfinished")
        unfinished.write_text(json.dumps(results))
        unfinished.replace(options.json)

    def on_update(job, stage):
        if stage != "start_profiler" or "failed" in job.record:
            counts[stage] = counts.get(stage, 0) + 1
            total = sum(hasattr(other, stage) for other in jobs)
            progress = f"{time.monotonic() - started:4.0f} s {stage} {counts[stage]}/{total}"
            print(progress, report.one_line(job.record), flush=True)
            save()

    options.json.parent.mkdir(parents=True, exist_ok=True)
    save()
    print(f"{results['machine']['device']}: {len(jobs)} jobs, {size} workers", flush=True)
    if device == "cpu":
        environment = environment | with_option("THUNDER_FUSER_ENABLE", "emulator")
    Pool(size, environment, on_update, compile_limit=options.compile_limit, **pool_options).run(jobs)
    print(f"\n{report.summary(results['records'])}\n\nWrote {options.json} in {time.monotonic() - started:.0f} s.")
    return int(bool(report.faults(results["records"], ignored=PEERS)))
