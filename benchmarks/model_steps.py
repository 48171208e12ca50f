"""A job that times a bf16 training step (forward, loss, backward) of a Hugging Face model under one runner."""

import contextlib
import cProfile
import os
import pstats
import re
import statistics
import time

import torch

from . import runners
from .gpu_lock import GPU, guard_inductor_autotuning
from .timing import events_of, synchronize, when_memory_allows

RUNNERS = ("eager", "inductor", "inductor_no_mask", "thunder", "fuser", "backend")
LIBRARY_KERNEL = re.compile(
    r"nvjet|gemm|cutlass|xmma|flash|fmha|sdpa|dgrad|wgrad|cudnn.*(conv|grad|fprop)", re.IGNORECASE
)
_STEPS = 10

# The config's class, the model's class, the batch's shape and the config's arguments. Weights are random.
MODELS = {
    "llama": ("LlamaConfig", "LlamaForCausalLM", (2, 4096), dict(
        hidden_size=2048, intermediate_size=8192, num_attention_heads=32, num_key_value_heads=8, vocab_size=128256,
        use_cache=False,
    )),
    "qwen3": ("Qwen3Config", "Qwen3ForCausalLM", (2, 4096), dict(
        hidden_size=1024, intermediate_size=3072, num_attention_heads=16, num_key_value_heads=8, head_dim=128,
        use_cache=False,
    )),
    "gpt2": ("GPT2Config", "GPT2LMHeadModel", (16, 1024), dict(vocab_size=50304, use_cache=False)),
    "bert": ("BertConfig", "BertForMaskedLM", (32, 512), {}),
    "vit": ("ViTConfig", "ViTForImageClassification", (128, 3, 224, 224), dict(
        problem_type="single_label_classification",
    )),
}  # fmt: skip
TINY = dict(num_hidden_layers=1, hidden_size=32, intermediate_size=64, num_attention_heads=2, vocab_size=64)
_TINY_IF_SET = dict(num_key_value_heads=1, head_dim=16)


def make(name, device):
    import transformers

    config_class, model_class, shape, sizes = MODELS[name]
    is_vision = len(shape) == 4
    sizes = sizes | {"num_hidden_layers": 4}
    if device == "cpu":
        sizes |= TINY | {key: value for key, value in _TINY_IF_SET.items() if key in sizes} | {"image_size": 32}
        shape = (2, 3, 32, 32) if is_vision else (2, 8)
    config = getattr(transformers, config_class)(**sizes)
    torch.manual_seed(0)
    with torch.device(device):
        model = getattr(transformers, model_class)(config)
        if is_vision:
            batch = {"pixel_values": torch.randn(shape, dtype=torch.bfloat16), "labels": torch.randint(2, shape[:1])}
        else:
            batch = dict.fromkeys(("input_ids", "labels"), torch.randint(config.vocab_size, shape))
    return model.bfloat16().train(), batch


def _leave_out_masks():
    """Under a tracer Hugging Face builds a mask even for a batch without padding. In eager it passes none."""
    import transformers

    transformers.AttentionMaskInterface.register("sdpa", lambda *args, **kwargs: None)


def build(runner, model):
    if runner == "eager":
        return model
    mode = "reduce-overhead" if runner.endswith("graphs") else None
    if runner.startswith("backend"):
        return runners.through_backend(model, mode=mode)
    guard_inductor_autotuning()  # thunderfx too gives Inductor what Thunder lacks.
    if runner == "inductor_no_mask":
        _leave_out_masks()
    if runner in ("inductor", "inductor_no_mask", "graphs"):
        return torch.compile(model, mode=mode)
    from thunder.dynamo import thunderfx

    if runner == "thunder":
        return thunderfx(model)
    from thunder_fuser import fuser_ex

    return thunderfx(model, executors=[fuser_ex])


def breakdown(events, segments):
    """The kernels by name, the longest in total first. Ours have the bytes that their segments move."""
    kernels = {}
    for name, us in events:
        entry = kernels.setdefault(name, {"name": name[:300], "calls": 0, "us": 0.0})
        entry["calls"] += 1
        entry["us"] += us
        entry["kind"] = "library" if LIBRARY_KERNEL.search(name) else "other"
    for segment in segments:
        for position, (name, *_) in enumerate(segment["launches"]):
            if entry := kernels.get(name):
                entry["kind"] = "ours"
                entry["bytes"] = entry.get("bytes", 0) + (0 if position else segment["bytes"])
    return sorted(kernels.values(), key=lambda entry: -entry["us"])


class ModelStep:
    def __init__(self, name, runner, device):
        self.record = {"part": "models", "name": name, "runner": runner}
        self._device = device

    def _step(self):
        """Milliseconds until the forward returns, until the backward returns, and until the card is done."""
        self._model.zero_grad()
        started = time.perf_counter()
        loss = self._compiled(**self._batch).loss
        forward = time.perf_counter()
        loss.backward()
        backward = time.perf_counter()
        synchronize(self._device)
        ends = forward, backward, time.perf_counter()
        self._loss = loss.item()
        return [(end - started) * 1e3 for end in ends]

    def compile(self):
        runner = self.record["runner"]
        self._model, self._batch = when_memory_allows(lambda: make(self.record["name"], self._device))
        torch.cuda.empty_cache()
        self._compiled = build(runner, self._model)
        # Eager needs the most memory, and all its models would start at the same moment.
        with GPU.held() if runner == "eager" else contextlib.nullcontext():
            seconds = GPU.seconds_of(lambda: when_memory_allows(self._step))
            self._model.zero_grad()
            torch.cuda.empty_cache()
        return {"first_step_s": seconds, "loss": self._loss}

    def time_host(self):
        self._step()
        self._step()
        if self._device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        forward, host, step = map(statistics.median, zip(*(self._step() for _ in range(_STEPS)), strict=True))
        peak = torch.cuda.max_memory_allocated() / 2**30 if self._device == "cuda" else None
        self._model.zero_grad()
        return {"step_ms": step, "host_ms": host, "host_forward_ms": forward, "peak_gib": peak}

    def start_profiler(self):
        events_of(lambda: torch.ones(8, device=self._device), self._device)

    def time_device(self):
        self._step()
        events = events_of(self._step, self._device)
        found = self._inside_the_fuser() if self.record["runner"] in ("fuser", "backend") else {}
        self._model.zero_grad()
        kernels = breakdown(events, found.get("segments", ()))
        return found | {
            "busy_ms": sum(entry["us"] for entry in kernels) / 1e3,
            "other_ms": sum(entry["us"] for entry in kernels if entry["kind"] != "library") / 1e3,
            "kernels": kernels,
            "timeline": [[name[:100], round(us, 1)] for name, us in events],
        }

    def _inside_the_fuser(self):
        from thunder_fuser import why_unfused

        with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profiler:
            self._step()
        own_times = [
            [f"{os.path.basename(file)}:{line} {function}", calls, seconds * 1e3]
            for (file, line, function), (_, calls, seconds, *_) in pstats.Stats(profiler).stats.items()
        ]
        return {
            "segments": runners.our_segments(self._compiled),
            "unfused": why_unfused(self._compiled),
            "host_profile": sorted(own_times, key=lambda entry: -entry[2])[:30],
        }
