"""Times whole jobs from cold caches, checks each against eager, and prints each target with its figure.

`fuser` is thunderfx with fuser_ex, and `backend` is torch.compile with our backend. `graphs` and `backend_graphs` add
mode="reduce-overhead". `inductor_no_mask` is torch.compile on a model that is kept from building an attention mask,
which is right only without padding. Without --runners, each job has those that its targets name.
"""

import contextlib
import fcntl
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

RUNNERS = ("eager", "inductor", "inductor_no_mask", "graphs", *OURS)
_COLD_PASSES = 3
_TIMED_PASSES = 5
_TIMED_SECONDS = 0.3  # A short step that waits for the host varies a lot, so it gets more passes.
_PROFILED_STEPS = 8
_WORKER_BYTES = 7 * 2**29
# The slowest to compile start first, so that no core waits for them, and the largest start apart from each other.
_FIRST = """
swin adamw llama_200_lengths llama_lengths resnet50 llama_16_layers llama t5 llama_lora qwen3_moe llama_loss_only
""".split()  # noqa: SIM905
_PRELOADED = ("torch._dynamo", "transformers.modeling_utils", "transformers.models.auto.modeling_auto")


def _use_cores(cores):
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


@contextlib.contextmanager
def _on_a_free_core():
    cores = os.sched_getaffinity(0)
    for core in itertools.cycle(sorted(cores)):
        with open(GPU.path.with_name(f"core{core}.lock"), "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            _use_cores({core})
            try:
                yield
            finally:
                _use_cores(cores)
            return


def _workers(device):
    """Each pair has a worker of its own, which holds its model until the round's last pair has compiled."""
    cores = len(os.sched_getaffinity(0))
    return (
        cores if device == "cpu" else min(2 * cores, torch.cuda.get_device_properties(0).total_memory // _WORKER_BYTES)
    )


class JobRun:
    def __init__(self, name, runner, device):
        self.record = {"part": "jobs", "name": name, "runner": runner}
        self._device = device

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
        with _on_a_free_core():
            self._job, compiling = when_memory_allows(self._make), []
            # Eager needs the most memory, and all its jobs would start at the same moment.
            is_alone = self.record["runner"] == "eager" and len(self._job.steps) == 1
            with GPU.held() if is_alone else contextlib.nullcontext():
                seconds = GPU.seconds_of(partial(self._cold_passes, compiling))
                outcome = when_memory_allows(self._job.outcome)
                torch.cuda.empty_cache()
        found = {"cold_s": seconds, "outcome": outcome, "steps": len(self._job.steps)}
        return found | ({"compiling": compiling} if self.record["runner"] in OURS else {})

    def time_host(self):
        steps, is_gpu = self._job.steps, self._device == "cuda"
        self._pass(steps)  # The allocator's cache is empty by now, and a whole pass fills it for every length.
        if is_gpu:
            torch.cuda.reset_peak_memory_stats()
        passes = []
        while len(passes) < _TIMED_PASSES or (is_gpu and sum(passes) < _TIMED_SECONDS):
            passes.append(self._pass(steps))
        seconds = statistics.median(passes)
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
    device = session.device_of(parser, options)
    pairs = [(name, runner) for name in options.only for runner in options.runners or runners_for(name)]
    pairs.sort(key=lambda pair: (pair[1] == "eager", (*_FIRST, pair[0]).index(pair[0])))
    # With the second variable, an import that asks for a GPU does not start CUDA, which no fork could use.
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    pool_options = {"reuse_workers": False, "most_busy": len(os.sched_getaffinity(0)), "preloaded": _PRELOADED}
    runs = [JobRun(name, runner, device) for name, runner in pairs]
    return session.run(runs, options, device, environment, _workers, **pool_options)


if __name__ == "__main__":
    sys.exit(main())
