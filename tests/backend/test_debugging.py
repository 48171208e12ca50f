"""The options, the repros and the inspection, through torch.compile."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import thunder_fuser
from tests.backend.support import assert_same, backend, launches, randn
from thunder_fuser import FusionError, fusions, why_unfused
from thunder_fuser.debug_options import FUEL
from thunder_fuser.runtime.executable import Executable

PACKAGE = Path(thunder_fuser.__file__).parent


def model(x, weight):
    hidden = F.gelu(x) @ weight
    return hidden.i0().tanh()


def arguments(device):
    return randn(device, 4, 8), randn(device, 8, 8)


def test_each_execution_prints_a_repro_with_the_users_lines(device, capsys, tmp_path):
    compiled = backend(model, options={"print_repros": True, "save_repros": tmp_path, "save_repro_inputs": True})
    compiled(*arguments(device)).sum().backward()
    scripts = re.findall(r"# >>> thunder_fuser repro.*?# <<< thunder_fuser repro.*?\n", capsys.readouterr().out, re.S)
    assert len(scripts) == len(fusions(compiled)) == len(list(tmp_path.glob("*.npz"))) >= 4
    assert "hidden = F.gelu(x) @ weight" in scripts[0] and "hidden = F.gelu(x) @ weight" in scripts[-1]
    assert "return hidden.i0().tanh()" in scripts[1]
    runpy.run_path(str(min(tmp_path.glob("*.py"))), run_name="__main__")
    assert "PASS" in capsys.readouterr().out


def test_validation_catches_a_planted_fault(device, monkeypatch):
    compiled, args = backend(model, options={"validate_fusions": True}), arguments(device)
    compiled(*args)
    run = Executable.__call__
    monkeypatch.setattr(Executable, "__call__", lambda *given: [x + 1 for x in run(*given)])
    with pytest.raises(FusionError) as raised:
        compiled(*args)
    assert "GraphBuilder" in raised.value.repro


def test_compiler_options_hold_for_that_function_alone(device, capsys):
    compiled = backend(model, options={"dump": "program,cuda_kernel", "disable": ["vectorize"]})
    compiled(*arguments(device)).sum().backward()
    printed = capsys.readouterr().out
    assert "call i0" in printed and printed.count("__global__") == launches(compiled)
    assert all("vectorize" in fusion.repro() for fusion in fusions(compiled))
    other = backend(model)
    other(*arguments(device))
    assert not capsys.readouterr().out and "vectorize" not in fusions(other)[0].repro()


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"options": {"print_repro": True}}, "The nearest is 'print_repros'"),
        ({"options": {"triton.cudagraphs": True}}, "Its options are print_repros, "),
        ({"options": {"cuda_kernel": True}}, "Pass {'dump': 'cuda_kernel'}"),
        ({"options": {"dump": "cuda_kernal"}}, "Did you mean 'cuda_kernel'"),
        ({"options": {"print_repros": "no"}}, "takes bool, not 'no'"),
        ({"mode": "reduce_overhead"}, "The nearest is 'reduce-overhead'"),
    ],
)
def test_a_wrong_option_or_mode_is_an_error_with_advice(given, advice, device):
    with pytest.raises(Exception, match=re.escape(advice)):
        backend(lambda x: x + 1, **given)(randn(device, 2))


def test_a_mode_turns_autotuning_on(device):
    tuned = backend(torch.cos, mode="max-autotune-no-cudagraphs")
    assert_same(tuned, torch.cos, [randn(device, 4)])
    assert fusions(tuned)[0]._executable.last_plan.options.enable >= {"autotune"}


@pytest.mark.parametrize("fuel", [0, 1, 3])
def test_regions_beyond_the_fuel_run_in_torch(fuel, device, monkeypatch):
    monkeypatch.setenv(FUEL, str(fuel))
    compiled = backend(model)
    assert_same(compiled, model, arguments(device), atol=1e-4, rtol=1e-4)
    assert len(fusions(compiled)) == fuel and "the optimization fuel ran out" in why_unfused(compiled)


def test_inspection_follows_each_functions_last_call(device):
    first, second = backend(model), backend(model)
    assert fusions(first) == []
    first(*arguments(device))
    assert fusions(second) == []
    with torch.no_grad():
        second(*arguments(device))
    assert (len(fusions(first)), len(fusions(second))) == (4, 2)
    second(*arguments(device))
    assert fusions(second) == fusions(first)
    assert why_unfused(first) == [
        "mm stays with torch unless it has few rows or THUNDER_FUSER_ENABLE=matmul is set",
        "i0 has no kernel form",
        "special_i1 has no kernel form",
    ]
    for other in (model, torch.compile(model, backend="eager")):
        with pytest.raises(TypeError, match="was not compiled by"):
            fusions(other)


def test_a_call_that_dynamo_left_to_eager_says_so(device):
    layers = torch.nn.Sequential(torch.nn.Tanh())
    layers[0].register_full_backward_hook(lambda *_: None)
    compiled = backend(layers)
    compiled(randn(device, 4))
    assert fusions(compiled) == [] and "handed over no graph" in why_unfused(compiled)[0]


def test_cpu_tensors_stay_with_torch_unless_the_emulator_is_on(monkeypatch):
    monkeypatch.setenv("THUNDER_FUSER_ENABLE", "")
    compiled, emulated = backend(model), backend(model, options={"enable": "emulator"})
    for each in (compiled, emulated):
        assert_same(each, model, arguments("cpu"), atol=1e-4, rtol=1e-4)
    assert launches(emulated) and not fusions(compiled)
    assert any("THUNDER_FUSER_ENABLE=emulator is not set" in reason for reason in why_unfused(compiled))


ALONE = """
import sys
sys.modules["thunder"] = sys.modules["triton"] = None  # Importing either now fails.
import torch
from importlib.metadata import entry_points
if not entry_points(group="torch_dynamo_backends", name="thunder_fuser"):
    import thunder_fuser  # A clone that is only on the path has no entry point.
x = torch.randn(4, 8, device=sys.argv[1], requires_grad=True)
compiled = torch.compile(lambda x: (x @ x.t()).softmax(-1).i0(), backend="thunder_fuser")
compiled(x).square().sum().backward()
from thunder_fuser import fusions
assert fusions(compiled)
assert "torch._inductor.compile_fx" not in sys.modules
"""


def test_it_is_found_by_name_and_needs_no_thunder_triton_or_inductor(device):
    done = subprocess.run([sys.executable, "-c", ALONE, device], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_torchs_private_names_stand_in_one_folder():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|torch\.fx\.experimental|\b(?!self|aten)\w+\._[a-z]")
    paths = [PACKAGE / "backend.py", PACKAGE / "inspection.py", *(PACKAGE / "frontends/aten").rglob("*.py")]
    assert {path.parent.name for path in paths if private.search(path.read_text())} == {"internals"}
