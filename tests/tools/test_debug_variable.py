"""THUNDER_FUSER_DEBUG and `options(debug=...)` reach code that was compiled without them."""

import re

import pytest
import thunder
import torch

from tests.frontend.support import jit
from thunder_fuser import FusionError, options
from thunder_fuser.debug_options import DEBUG, DEBUG_OPTIONS, OptionError, debug_entries, parse_debug

from .support import plant_here, repros_in


def test_the_variable_prints_and_saves_forward_and_backward(way, device, monkeypatch, tmp_path, capsys):
    compiled, x = way(lambda x: x.sin()), torch.ones(4, device=device, requires_grad=True)
    compiled(x).sum().backward()
    with monkeypatch.context() as patch:
        patch.setenv(DEBUG, f"print_repros, save_repros={tmp_path}/Mixed Case,save_repro_inputs=1")
        compiled(x).sum().backward()
    compiled(x).sum().backward()
    forward, backward = repros_in(capsys.readouterr().out)
    assert "g.sin(" in forward and "g.cos(" in backward
    assert sorted(path.suffix for path in (tmp_path / "Mixed Case").iterdir()) == [".npz", ".npz", ".py", ".py"]


def test_a_block_validates_while_it_lasts(way, device, monkeypatch):
    plant_here(monkeypatch, "wrong_result")
    compiled, x = way(lambda x: x.erf()), torch.ones(4, device=device)
    with options(debug="validate_fusions"), pytest.raises(FusionError):
        compiled(x)
    compiled(x)


@pytest.mark.parametrize(
    "given",
    [
        "check_nans,save_repros=a",
        " CHECK_NANS=true,, save_repros=a ,print_repros=0",
        ["check_nans", "save_repros=a"],
        {"check_nans": True, "save_repros": "a"},
        thunder.DebugOptions(check_nans=True, save_repros="a"),
    ],
)
def test_each_form_gives_the_same_entries(given):
    with options(debug=given):
        entries = vars(debug_entries(None))
    assert {name: value for name, value in entries.items() if value} == {"check_nans": True, "save_repros": "a"}
    assert debug_entries(None) is None


@pytest.mark.parametrize("name", DEBUG_OPTIONS)
def test_each_entry_of_a_function_counts(name):
    value = True if DEBUG_OPTIONS[name].type is bool else "folder"
    assert getattr(debug_entries(thunder.DebugOptions(**{name: value})), name) == value


def test_a_functions_own_folder_comes_first(device, tmp_path):
    compiled = jit(torch.sin, debug_options=thunder.DebugOptions(save_repros=tmp_path / "own"))
    with options(debug={"save_repros": tmp_path / "all", "save_repro_inputs": True}):
        compiled(torch.ones(2, device=device))
    assert [path.parent.name for path in tmp_path.rglob("*.npz")] == ["own"]


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("check_nan", "Did you mean 'check_nans'?"),
        ("cuda_kernel", "It belongs in THUNDER_FUSER_DUMP"),
        ("1", "Its options are print_repros"),
        ("save_repros", "takes a folder"),
        ("save_repros=", "takes a folder"),
        ("print_repros=maybe", "takes 1, 0 or no value"),
        (5, "takes names of options"),
    ],
)
def test_a_mistake_gets_advice(given, advice):
    with pytest.raises(OptionError, match=re.escape(advice)):
        parse_debug(given)


def test_a_mistyped_variable_stops_the_first_call(way, device, monkeypatch):
    monkeypatch.setenv(DEBUG, "print_repro")
    with pytest.raises(Exception, match="Did you mean 'print_repros'"):
        way(lambda x: x.sin())(torch.ones(2, device=device))
