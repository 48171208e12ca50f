"""A seeded sample of PyTorch's OpInfos and ModuleInfos, and faults that their judge has to catch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from ..fuzz.budget import SEED
from . import excuses, torch_jobs
from .__main__ import report
from .judge import Expectation, observe
from .torch_samples import Program


def run(folder, *options):
    """In a process of its own, since importing torch's test suite changes global settings."""
    command = [sys.executable, "-m", "tests.opinfos", folder, "--workers", "1", "--seed", str(SEED), *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    return [outcome for path in folder.glob("jobs/*") for _, outcome, *_ in json.loads(path.read_text())["verdicts"]]


def test_a_sample_of_torchs_opinfos(tmp_path):
    outcomes = run(tmp_path, "--only", " torch ", "--pick", "50", "--samples", "1")
    assert len(outcomes) >= 40 and outcomes.count("fused") >= 25


@pytest.mark.slow
def test_a_larger_sample_without_kernels(tmp_path):
    outcomes = run(tmp_path, "--only", " torch ", "--pick", "1000", "--samples", "1", "--interpret")
    assert outcomes.count("fused") >= 600


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * 1.01


def _off_by_one_element(x):
    return x + 0.01 * (torch.arange(x.numel(), device=x.device) == 5).reshape(x.shape)


def _writing_its_input(x, y):
    y.detach().add_(1)
    return x * 2


# Each is the kind that has to be reported, the program, and what a faulty compiler makes of it.
FAULTS = {
    "one element": ("value", lambda x, y: x * 2, lambda x, y: _off_by_one_element(x * 2)),
    "a gradient 1% high": ("value", lambda x, y: x * 2, lambda x, y: _Scaled.apply(x * 2)),
    "a lost gradient": ("value", lambda x, y: x * y, lambda x, y: x * y.detach()),
    "no gradient at all": ("value", lambda x, y: x * 2, lambda x, y: x.detach() * 2),
    "NaN for a number": ("value", lambda x, y: x.abs().sqrt(), lambda x, y: x.sqrt()),
    "a dtype": ("value", lambda x, y: x * 2, lambda x, y: x.double() * 2),
    "a shape": ("value", lambda x, y: x.sum(0), lambda x, y: x.sum(0, keepdim=True)),
    "an integer": ("value", lambda x, y: x.argmax(), lambda x, y: x.argmin()),
    "an input that is written": ("value", lambda x, y: x * 2, _writing_its_input),
    "a lost write": ("value", _writing_its_input, lambda x, y: x * 2),
    "the shape of a random result": ("value", lambda x, y: torch.rand_like(x), lambda x, y: torch.rand_like(x[0])),
    "zeros for no gradient": ("none", lambda x, y: x * 2, lambda x, y: x * 2 + y * 0),
    "a copy for a view": ("alias", lambda x, y: x[1:], lambda x, y: x[1:].clone()),
    "a view for a copy": ("alias", lambda x, y: x.clone(), lambda x, y: x[:]),
    "strides": ("strides", lambda x, y: x.T * 2, lambda x, y: (x.T * 2).contiguous()),
    "a result that requires grad": ("requires_grad", lambda x, y: (x, y.detach() * 0), lambda x, y: (x, y * 0)),
    "lost names": ("fields", lambda x, y: x.max(0), lambda x, y: tuple(x.max(0))),
    "a lost result": ("fields", lambda x, y: (x * 2, x > 0), lambda x, y: (x * 2,)),
}


def program_of(op, device):
    return Program("op(t0, t1)", [torch.randn(3, 4, device=device, requires_grad=True) for _ in range(2)], {"op": op})


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, device):
    kind, right, wrong = FAULTS[name]
    expected = Expectation(program := program_of(right, device), torch.float32)
    assert list(expected.differences(observe(program)[0])) == []
    assert kind in dict(expected.differences(observe(program, lambda _: wrong)[0]))


@pytest.mark.parametrize(("chance", "kinds"), [(0.8, []), (1.0, ["value"])])
def test_a_coin_counts_as_random_only_if_it_can_fall_both_ways(chance, kinds, device):
    program = Program("op(t0)", [torch.full((1,), chance, device=device)], {"op": torch.bernoulli})
    wrong = observe(program, lambda function: lambda x: 1 - function(x))[0]
    assert [kind for kind, _ in Expectation(program, torch.float32).differences(wrong)] == kinds


def test_a_modules_lost_statistics_are_caught(device):
    def forgetful(module):
        module.momentum = 0.0
        return module

    program = Program("op(t0)", [torch.randn(3, 4, device=device)], {"op": nn.BatchNorm1d(4, device=device)})
    (kind, text), *_ = Expectation(program, torch.float32).differences(observe(program, forgetful)[0])
    assert kind == "value" and text.startswith("running_mean")


@pytest.mark.parametrize(
    ("excuse", "outcome"),
    [
        (excuses.Excuse("planted", "jit", "value", "mul"), "excused"),
        (excuses.Excuse("another op", "jit", "value", "add"), "failed"),
        (excuses.Excuse("another way in", "backend", "value", "mul"), "failed"),
        (excuses.Excuse("another kind", "jit", "strides", "mul"), "failed"),
        (excuses.Excuse("only one of its faults", "jit", "value", "mul", text="^result"), "failed"),
        (excuses.Excuse("torch gets it right", "jit", "value", "mul", is_torchs=True), "failed"),
    ],
)
def test_an_excuse_covers_only_what_it_names(excuse, outcome, monkeypatch, device):
    monkeypatch.setattr(excuses, "EXCUSES", [excuse])
    monkeypatch.setitem(torch_jobs.WAYS, "jit", lambda function: lambda x, y: function(x, y) * 2)
    job, program = torch_jobs.Job("jit", torch.float32, "function", "mul"), program_of(torch.mul, device)
    assert job.judge(program, Expectation(program, torch.float32), device)[0] == outcome


@pytest.mark.parametrize(
    ("fused", "raising", "failed", "is_clean"),
    [(330, 35, 0, True), (329, 0, 0, False), (330, 36, 0, False), (330, 0, 1, False)],
)
def test_a_whole_run_has_to_meet_the_floors(fused, raising, failed, is_clean, tmp_path):
    outcomes, kind = ["fused"] * fused + ["raises"] * raising + ["failed"] * failed, "torch jit float32 function"
    jobs = {f"op{number} {kind}": outcome for number, outcome in enumerate(outcomes)}
    (tmp_path / "jobs").mkdir()
    for name, outcome in jobs.items():
        (tmp_path / "jobs" / name).write_text(json.dumps({"seconds": 1, "verdicts": [[0, outcome, False, ""]]}))
    (tmp_path / "run.json").write_text(json.dumps({"machine": "a card", "every": {kind: len(jobs)}, "jobs": [*jobs]}))
    assert report(tmp_path)[1] == is_clean
