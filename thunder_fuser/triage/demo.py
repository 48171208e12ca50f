"""Fuses the norm, activation and softmax of a transformer block, and checks them against eager."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import thunder
import torch
from torch import Tensor
from torch.nn import functional

from .. import fuser_ex, fusions, options
from . import display
from .timing import microseconds


def add_and_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x + residual, weight.shape, weight, bias)


def bias_and_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(x + bias, approximate="tanh")


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return torch.softmax(scores * 0.125 + mask, -1)


def _workloads(device: str) -> Iterator[tuple[Callable[..., Tensor], list[Tensor]]]:
    batch, heads, length, width = (8, 16, 1024, 2048) if device == "cuda" else (2, 2, 64, 256)
    generator = torch.Generator(device).manual_seed(0)
    random = partial(torch.randn, device=device, dtype=torch.bfloat16, generator=generator)
    yield add_and_norm, [random(batch, length, width), random(batch, length, width), random(width), random(width)]
    yield bias_and_gelu, [random(batch, length, 4 * width), random(4 * width)]
    causal = torch.full((length, length), -torch.inf, device=device, dtype=torch.bfloat16).triu(1)
    yield masked_softmax, [random(batch, heads, length, length), causal]


def _error(result: Tensor, exact: Tensor) -> float:
    return float((result - exact).norm() / exact.norm())


def demo() -> bool:
    """Returns whether every part was fused, and is as accurate as eager."""
    on_gpu = torch.cuda.is_available()
    where = torch.cuda.get_device_name() if on_gpu else "the CPU: there is no GPU, so the emulator runs the kernels"
    display.say(f"A transformer block's norm, activation and softmax in bf16, on {where}.", "bold")
    rows, shown, passed = [], [], True
    with options(enable=() if on_gpu else "emulator"):
        for function, args in _workloads("cuda" if on_gpu else "cpu"):
            fast = thunder.jit(function, executors=[fuser_ex])
            exact = function(*(arg.double() for arg in args))
            error, eager_error = _error(fast(*args), exact), _error(function(*args), exact)
            found = fusions(fast)
            kernels = [segment for fusion in found for segment in fusion.segments if segment.cuda_source]
            matches = bool(kernels) and error <= 1.5 * eager_error
            passed &= matches
            shown += found

            row = [function.__name__, " + ".join(segment.scheduler for segment in kernels) or "not fused"]
            row += [f"{error:.1e}", f"{eager_error:.1e}", "matches" if matches else "FAILS"]
            if on_gpu:
                time, eager_time = microseconds(partial(fast, *args)), microseconds(partial(function, *args))
                moved = sum(segment.bytes_moved for segment in kernels)
                row += [f"{time:.0f} us", f"{eager_time:.0f} us", f"{moved / time / 1000:.0f} GB/s"]
            rows.append(row)
            for segment in kernels:
                display.heading(f"The {segment.scheduler} kernel of {function.__name__}")
                display.code(segment.cuda_source or "", "cuda")

    for fusion in shown[:1]:
        display.heading("A repro, as DebugOptions(print_repros=True) prints one before each fusion runs")
        display.code(fusion.repro(), "python")
    display.heading("Results, with errors against float64" + ("" if on_gpu else ". Timings need a GPU."))
    header = ["function", "kernels", "error", "eager's error", "check"]
    if on_gpu:
        header += ["time", "eager's time", "bandwidth"]
    display.table(rows, header)
    return passed
