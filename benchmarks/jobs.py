"""Times whole jobs from cold caches, checks each against eager, and prints each target with its figure.

`fuser` is thunderfx with fuser_ex, and `backend` is torch.compile with our backend. `graphs` and `backend_graphs` add
mode="reduce-overhead". Without --runners, each job has those that its targets name.
"""

import contextlib
import itertools
import os
import statistics
import sys
import time
from functools import partial
from unittest import mock

import torch

from . import session
from .gpu_lock import GPU
from .job_definitions import JOBS
from .job_targets import OURS, runners_for
from .model_steps import breakdown, build
from .timing import events_of, synchronize, when_memory_allows

RUNNERS = ("eager", "inductor", "graphs", *OURS)
_COLD_PASSES = 3
_TIMED_PASSES = 5
_PROFILED_STEPS = 8


def _use_cores(cores):
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


class JobRun:
    def __init__(self, name, runner, core, device):
        self.record = {"part": "jobs", "name": name, "runner": runner}
        self._core, self._device = core, device

    def _pass(self, steps):
        started = time.perf_counter()
        for step in steps:
            step()
        synchronize(self._device)
        return time.perf_counter() - started

    def _make(self):
        torch.manual_seed(0)
        with torch.device(self._device):
            return JOBS[self.record["name"]](partial(build, self.record["runner"]), self._device == "cpu")

    def _cold_passes(self, compiling):
        from thunder_fuser.runtime import activity

        with mock.patch.object(activity, "compiling", wraps=activity.compiling) as spy:
            for position, step in enumerate(self._job.steps):
                spy.reset_mock()
                when_memory_allows(step)
                compiling.extend([position] * spy.called)
        for _ in range(_COLD_PASSES - 1):
            when_memory_allows(partial(self._pass, self._job.steps))

    def compile(self):
        self._job, cores, compiling = when_memory_allows(self._make), os.sched_getaffinity(0), []
        _use_cores({self._core})
        seconds = GPU.seconds_of(partial(self._cold_passes, compiling))
        _use_cores(cores)
        found = {"cold_s": seconds, "outcome": when_memory_allows(self._job.outcome), "steps": len(self._job.steps)}
        return found | ({"compiling": compiling} if self.record["runner"] in OURS else {})

    def time_host(self):
        steps, is_gpu = self._job.steps, self._device == "cuda"
        self._pass(steps)
        if is_gpu:
            torch.cuda.reset_peak_memory_stats()
        seconds = statistics.median(self._pass(steps) for _ in range(_TIMED_PASSES))
        peak = torch.cuda.max_memory_allocated() / 2**30 if is_gpu else None
        return {"step_ms": seconds * 1e3 / len(steps), "peak_gib": peak}

    def start_profiler(self):
        events_of(lambda: torch.ones(8, device=self._device), self._device)

    def time_device(self):
        steps = self._job.steps[:_PROFILED_STEPS]
        events = events_of(partial(self._pass, steps), self._device)
        kernels = breakdown(events, ())
        return {
            "busy_ms": sum(entry["us"] for entry in kernels) / 1e3 / len(steps),
            "other_ms": sum(entry["us"] for entry in kernels if entry["kind"] != "library") / 1e3 / len(steps),
            "launches": len(events) // len(steps),
            "kernels": kernels,
        }


def main(argv=None):
    parser = session.parser_for("python -m benchmarks.jobs", __doc__, "build/jobs.json")
    parser.add_argument("--runners", type=session.choice_of(RUNNERS), help=",".join(RUNNERS))
    parser.add_argument("--only", type=session.choice_of(JOBS), default=list(JOBS), help=",".join(JOBS))
    options = parser.parse_args(argv)
    device, cores = session.device_of(parser, options), itertools.cycle(sorted(os.sched_getaffinity(0)))
    pairs = [(name, runner) for name in options.only for runner in options.runners or runners_for(name)]
    runs = [JobRun(name, runner, next(cores), device) for name, runner in pairs]
    return session.run(runs, options, device, {"TORCHINDUCTOR_COMPILE_THREADS": "1"}, reuse_workers=False)


if __name__ == "__main__":
    sys.exit(main())
