"""Plants faults in the executor, and sees that the judge of the random programs catches each."""

import os
import subprocess
import sys
from itertools import count
from types import SimpleNamespace

import pytest
import thunder
import torch

from thunder_fuser import fuser_ex
from thunder_fuser.fusion import Fusion
from thunder_fuser.runtime.errors import FusionError

from . import test_programs
from .judge import judge
from .programs import Input, RandomProgram
from .tally import FAILED, PASSED, PROPERTY

f32, bf16 = torch.float32, torch.bfloat16


def program_of(results, *, trains=False, **inputs):
    """Each input is given as (shape, dtype)."""
    program = RandomProgram(["planted"])
    program.inputs = {name: Input(*spec) for name, spec in inputs.items()}
    program.values = list(program.inputs.values())
    program.trains, program.special = trains, False
    program.source = f"def program({', '.join(inputs)}):\n    return ({results},)\n"
    return program


@pytest.fixture
def plant(monkeypatch):
    """Passes each output of each fusion through a function."""
    call = Fusion.__call__
    return lambda fault: monkeypatch.setattr(Fusion, "__call__", lambda *args: [fault(x) for x in call(*args)])


def first_time_only(fault):
    calls = count()
    return lambda x: x if next(calls) else fault(x)


def illegal_address(x):
    raise FusionError("illegal address")


def one_element_high(x):
    x[torch.unravel_index(x.argmax(), x.shape)] *= 1.001
    return x


SOFTMAX = program_of("x.softmax(-1)", x=((2, 1031), bf16))
MIXED = program_of("x.tanh().float() * y", x=((8, 33), bf16), y=((8, 33), f32))
BESIDE = program_of("x.tanh(), y.sigmoid()", x=((8, 33), bf16), y=((8, 33), f32))
NORM = program_of("F.layer_norm(x, (33,), w)", trains=True, x=((8, 33), bf16), w=((33,), bf16))
IMAGE = (1, 2, 9, 12), f32
RESIZE = program_of("F.interpolate(x, (13, 7), mode='bilinear')", x=IMAGE)
FAULTS = {
    "an error in the first launch": (SOFTMAX, first_time_only(illegal_address), "illegal address"),
    "a wrong value in the first launch": (SOFTMAX, first_time_only(lambda x: x * 2), "result 0: .* wrong"),
    "a softmax of zeros": (SOFTMAX, torch.zeros_like, "result 0: 2062 of 2062"),
    "float32 made of bfloat16 is 3% high": (MIXED, lambda x: x * 1.03, "result 0: .* wrong"),
    "one float32 beside bfloat16": (BESIDE, lambda x: one_element_high(x) if x.dtype == f32 else x, "result 1: 1 of"),
    "a norm's weight gradient is 5% high": (NORM, lambda x: x * 1.05 if x.shape == (33,) else x, "gradient 1: "),
    "a transposed result": (SOFTMAX, lambda x: x.mT.contiguous().mT, "result 0 is contiguous"),
    "one element of a scan": (program_of("x.cumsum(1)", x=((4, 300), f32)), one_element_high, "result 0: 1 of"),
    "one element of a pooling": (program_of("F.avg_pool2d(x, 3)", x=IMAGE), one_element_high, "result 0: 1 of"),
    "one element of a resize": (RESIZE, one_element_high, "result 0: 1 of"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, plant, device):
    program, fault, complaint = FAULTS[name]
    assert judge(program, device) == PASSED
    plant(fault)
    with pytest.raises((AssertionError, FusionError), match=complaint):
        judge(program, device)


def replace_results(monkeypatch, ours, thunders):
    """Passes the results of a compiled function through `ours` if it lists our executor, and else `thunders`."""
    jit = thunder.jit

    def faulty_jit(function, executors):
        compiled, fault = jit(function, executors=executors), ours if executors else thunders
        return lambda *args: [fault(x) for x in compiled(*args)]

    monkeypatch.setattr(thunder, "jit", faulty_jit)


@pytest.mark.parametrize("thunders", [2, 3], ids=["the same", "another"])
def test_a_wrong_value_of_thunders_excuses_none_of_ours(thunders, monkeypatch, device):
    replace_results(monkeypatch, lambda x: x * 2, lambda x: x * thunders)
    with pytest.raises(AssertionError, match="result 0"):
        judge(SOFTMAX, device)


def raising(message):
    def fault(x):
        raise ValueError(message)

    return fault


def test_an_error_of_thunders_excuses_none_of_ours(monkeypatch, device):
    replace_results(monkeypatch, raising("planted"), raising("planted"))
    with pytest.raises(ValueError, match="planted"):
        judge(SOFTMAX, device)


def test_the_loss_of_a_patch_is_not_put_down_to_thunder(monkeypatch, device):
    program = program_of("x.flip(0) * 2", trains=True, x=((10,), f32))
    assert judge(program, device) == PASSED
    monkeypatch.setattr(type(fuser_ex), "can_execute_or_fuse", lambda self, bsym: False)
    with pytest.raises(RuntimeError, match="Failed to find a gradient"):
        judge(program, device)


def test_a_program_that_is_mostly_declined_is_no_pass(monkeypatch, device):
    program = program_of("(x.tanh().sin().cos() + 1).exp()", x=((8,), f32))
    assert judge(program, device) == PASSED
    monkeypatch.setattr(type(fuser_ex), "can_fuse", lambda self, bsym: False)
    monkeypatch.setattr("thunder_fuser.executor.fused_parts", lambda trace: trace.bound_symbols)
    with pytest.raises(AssertionError, match="nothing was fused"):
        judge(program, device)
    monkeypatch.undo()
    assert judge(program_of("x.sort()[0].sort()[0].sort()[0] * 2", x=((8,), torch.int64)), device) == "mostly declined"


def run_shard(monkeypatch, outcome_of):
    """Runs a shard of 20 in which `outcome_of` stands in for the judge, and returns the outcomes and the failure."""
    monkeypatch.setattr(test_programs, "RandomProgram", lambda seeds: SimpleNamespace(number=int(seeds[0].split()[0])))
    monkeypatch.setattr(test_programs, "judge", lambda program, device, way: outcome_of(program.number))
    outcomes = {}
    with pytest.raises(pytest.fail.Exception) as failure:
        test_programs.run_programs(range(100), 20, "cpu", outcomes)
    return outcomes, str(failure.value)


def test_a_shard_goes_on_after_a_failure_and_says_how_to_repeat_it(monkeypatch):
    outcomes, failure = run_shard(monkeypatch, lambda n: {3: "eager rejects it"}.get(n, PASSED) if n != 5 else 1 / 0)
    assert outcomes == dict.fromkeys(range(21), PASSED) | {3: "eager rejects it", 5: FAILED}
    assert "ZeroDivisionError" in failure and "FUZZ_ONLY=5 " in failure


def test_a_shard_that_leaves_out_too_many_fails(monkeypatch):
    _, failure = run_shard(monkeypatch, lambda number: PASSED if number % 3 else "mostly declined")
    assert failure == "too many programs were left out: {'mostly declined': 7}"


@pytest.mark.parametrize(("left_out", "status"), [(1, 0), (3, 1)])
def test_a_whole_run_is_counted_under_xdist_and_fails_above_the_limit(left_out, status, tmp_path, pytestconfig):
    (tmp_path / "conftest.py").write_text(
        "from tests.fuzz.tally import Tally\ndef pytest_configure(config): config.pluginmanager.register(Tally())"
    )
    outcomes = [PASSED] * 20 + ["mostly declined"] * left_out
    (tmp_path / "test_shards.py").write_text(
        "import pytest\n@pytest.mark.parametrize('shard', range(10))\n"
        f"def test(shard, record_property): record_property({PROPERTY!r}, list(enumerate({outcomes}, 100 * shard)))"
    )
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "xdist", "-n", "1"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "200 passed" in run.stdout and f"{10 * left_out} mostly declined" in run.stdout, run.stdout + run.stderr
    assert run.returncode == status
