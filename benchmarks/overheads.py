"""Jobs for what a user pays besides the kernels: host time for each call, and compilation in a second process."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch

from . import runners
from .timing import synchronize
from .workloads import rms_norm

_ROUNDS = 15
_CALLS = 500  # Fewer than the driver's queue holds, so that no launch waits for the card.


def double(x):
    return x + x


class HostTime:
    def __init__(self, wanted, device):
        self.record = {"part": "host", "name": "x + x"}
        self._device, self._wanted = device, wanted

    def compile(self):
        from thunder_fuser import fusions

        self._x = torch.randn(1024, device=self._device)
        jitted = runners.jit(double)
        jitted(self._x)
        (fusion,) = fusions(jitted)
        (segment,) = fusion.segments
        assert len(segment.launches) == 1
        self._calls = {"eager": double, "fusion": fusion, "thunder.jit": jitted}
        for runner, name in {"backend": "backend", "inductor": "torch.compile"}.items():
            if runner in self._wanted:
                self._calls[name] = runners.build(runner, double)
        for call in self._calls.values():
            call(self._x)

    def time_host(self):
        times, x = {name: [] for name in self._calls}, self._x
        for _ in range(_ROUNDS):
            for name, call in self._calls.items():
                synchronize(self._device)
                started = time.perf_counter()
                for _ in range(_CALLS):
                    call(x)
                times[name].append((time.perf_counter() - started) / _CALLS * 1e6)
        return {"host_us": {name: statistics.median(rounds) for name, rounds in times.items()}}


def compilations(device):
    """How many sources this process compiles for a training step of a norm."""
    from thunder_fuser.runtime.cuda import nvrtc
    from thunder_fuser.runtime.emulator import host_compiler

    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((72, 328), (328,)))
    home, name = (nvrtc, "_compile") if device == "cuda" else (host_compiler, "_run")
    with mock.patch.object(home, name, wraps=getattr(home, name)) as compiler:
        runners.run_pass(runners.jit(rms_norm), [x, w], [torch.randn_like(x)])
        synchronize(device)
    return compiler.call_count


class WarmCache:
    def __init__(self, device):
        self.record = {"part": "cache", "name": "rms_norm"}
        self._device = device

    def compile(self):
        cold = compilations(self._device)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as second_process:
            return {"compilations": {"cold": cold, "warm": second_process.submit(compilations, self._device).result()}}
