import dataclasses
import io
import os
from pathlib import Path

import torch

from thunder_fuser.diagnostics.script import render
from thunder_fuser.indexing.strides import dense_strides
from thunder_fuser.ir import OPS, GraphBuilder
from thunder_fuser.repro import Input, Repro
from thunder_fuser.scheduling.target import H100
from thunder_fuser.triage import extract

from .planted.sitecustomize import FAULTS

ROOT = Path(__file__).parents[2]
SAMPLES = Path(__file__).with_name("samples")


def graph_of(function, *args):
    """`function(g, *nodes)` as a graph that takes `args`."""
    g = GraphBuilder()
    nodes = [g.input(tuple(arg.shape), arg.dtype) for arg in args]
    outputs = function(g, *nodes)
    return g.build(*(outputs if isinstance(outputs, tuple) else (outputs,)))


def dense(*shape, dtype=torch.float32, values=None):
    return Input(shape, dense_strides(shape), dtype, values=values)


def script(name="fusion0", size=8, op="sin"):
    graph = graph_of(lambda g, x: g.apply(op, x), torch.empty(size, device="meta"))
    repro = Repro(graph, args=[Input((size,), (1,), torch.float32)], target=H100)
    return render(repro, f"{name}, forward", ["thunder_fuser 0.1.0, Thunder 0.2.6", "Source:", "  a.py:1: x.sin()"])


def loaded(text, path=None):
    namespace = {"__name__": "repro", "__file__": str(path)}
    exec(compile(text.encode(), "repro.py", "exec"), namespace)
    return namespace["repro"]


def repros_in(output):
    return [found.text for found in extract.scan(io.BytesIO(output.encode()))]


def plant_here(monkeypatch, fault):
    monkeypatch.setitem(OPS, "erf", dataclasses.replace(OPS["erf"], cuda=FAULTS[fault]))


def plant_in_subprocesses(monkeypatch, fault):
    monkeypatch.setenv("PLANTED_FAULT", fault)
    for folder in (ROOT, Path(__file__).with_name("planted")):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
