"""Trains a four-layer Llama on padded batches of 200 lengths, and counts the lengths that compile anything."""

import os
import statistics
import sys
import time
from unittest import mock

import torch

from . import session
from .gpu_lock import GPU
from .model_steps import MODELS, RUNNERS, TINY, breakdown, build
from .timing import events_of, synchronize

_LLAMA = MODELS["llama"][-1] | {"vocab_size": 32000, "num_hidden_layers": 4}
_PROFILED_STEPS = 8


def padded_batch(vocabulary, rows, length):
    ids = torch.randint(3, vocabulary, (rows, length))
    mask = torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


class ManyLengths:
    def __init__(self, runner, core, device):
        self.record = {"part": "lengths", "name": "llama_200_lengths", "runner": runner}
        self._core, self._device = core, device

    def _step(self, batch):
        self._compiled(**batch).loss.backward()
        self._model.zero_grad()

    def _pass(self):
        started = time.perf_counter()
        for batch in self._batches:
            self._step(batch)
        synchronize(self._device)
        return time.perf_counter() - started

    def compile(self):
        import transformers

        from thunder_fuser.runtime import activity

        is_tiny = self._device == "cpu"
        config = transformers.LlamaConfig(**TINY | {"use_cache": False} if is_tiny else _LLAMA)
        lengths = range(6, 14) if is_tiny else [300 + n * 367 % 723 for n in range(200)]
        torch.manual_seed(0)
        with torch.device(self._device):
            self._model = transformers.LlamaForCausalLM(config).bfloat16().train()
            self._batches = [padded_batch(config.vocab_size, 4, length) for length in lengths]
        self._compiled, compiling = build(self.record["runner"], self._model), []

        def three_passes():
            with mock.patch.object(activity, "compiling", wraps=activity.compiling) as spy:
                for position, batch in enumerate(self._batches):
                    spy.reset_mock()
                    self._step(batch)
                    compiling.extend([position] * spy.called)
            self._pass(), self._pass()

        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {self._core})
        seconds = GPU.seconds_of(three_passes)
        os.sched_setaffinity(0, cores)
        is_ours = self.record["runner"] in ("fuser", "backend")
        return {"cold_s": seconds, "compiling": compiling if is_ours else None, "lengths": len(lengths)}

    def time_host(self):
        return {"step_ms": statistics.median(self._pass() for _ in range(3)) * 1e3 / len(self._batches)}

    def start_profiler(self):
        events_of(lambda: torch.ones(8, device=self._device), self._device)

    def time_device(self):
        events = events_of(lambda: [self._step(batch) for batch in self._batches[:_PROFILED_STEPS]], self._device)
        other_us = sum(entry["us"] for entry in breakdown(events, ()) if entry["kind"] != "library")
        return {"other_ms": other_us / 1e3 / _PROFILED_STEPS}


def main(argv=None):
    parser = session.parser_for("python -m benchmarks.lengths", __doc__, "build/lengths.json")
    parser.add_argument("--runners", type=session.choice_of(RUNNERS), default="inductor,backend")
    options = parser.parse_args(argv)
    device, cores = session.device_of(parser, options), sorted(os.sched_getaffinity(0))
    jobs = [ManyLengths(runner, cores[at % len(cores)], device) for at, runner in enumerate(options.runners)]
    return session.run(jobs, options, device, {"TORCHINDUCTOR_COMPILE_THREADS": "1"}, reuse_workers=False)


if __name__ == "__main__":
    sys.exit(main())
