"""Prints what one training step computed, and how often each stage of compilation ran for it."""

import json
from contextlib import ExitStack
from unittest import mock

import torch
import torch.nn.functional as F

from thunder_fuser import fusions
from thunder_fuser.frontends.aten import compiled_graph, graph_store
from thunder_fuser.runtime import planner
from thunder_fuser.runtime.cuda import nvrtc
from thunder_fuser.runtime.emulator import host_compiler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STAGES = {
    "traces": (graph_store, "FreshGraph"),
    "passes": (compiled_graph, "run_passes"),
    "plans": (planner, "compile_graph"),
    "kernels": (nvrtc, "_compile") if DEVICE == "cuda" else (host_compiler, "_run"),
}


def step(x, w):
    return F.silu(x @ w) * 1.375


def report():
    torch.manual_seed(0)
    x, w = (torch.randn(8, 8, device=DEVICE, requires_grad=True) for _ in "xw")
    compiled = torch.compile(step, backend="thunder_fuser")
    with ExitStack() as stack:
        spies = {name: stack.enter_context(mock.patch.object(*at, wraps=getattr(*at))) for name, at in STAGES.items()}
        (y := compiled(x, w)).sum().backward()
    seen = {"values": [y.tolist(), w.grad.tolist()], "repros": [fusion.repro() for fusion in fusions(compiled)]}
    return seen, {name: len(spy.mock_calls) for name, spy in spies.items()}


if __name__ == "__main__":
    print(json.dumps(report()))
