"""Each repro that a hard case prints runs in a new process, and builds the same CUDA there."""

import pytest
import thunder

from tests.cases import check, reported, traps
from thunder_fuser import fuser_ex
from thunder_fuser.fusion import Fusion
from thunder_fuser.triage import trials

from .support import repros_in

CASES = {name: case for module in (reported, traps) for name, case in vars(module).items() if name.startswith("case_")}


@pytest.fixture(scope="module")
def trial():
    with trials.forked_trials() as trial:
        yield trial


@pytest.mark.parametrize("name", CASES)
def test_printed_repros_build_the_same_source(name, device, trial, tmp_path, monkeypatch, capsys):
    built, call = [], Fusion.__call__

    def call_and_note(fusion, *args):
        outputs = call(fusion, *args)
        built.append({segment.cuda_source for segment in fusion.segments} - {None})
        return outputs

    monkeypatch.setattr(Fusion, "__call__", call_and_note)
    debug = thunder.DebugOptions(print_repros=True)
    check.observe(CASES[name], device, "jit", lambda fn: thunder.jit(fn, executors=[fuser_ex], debug_options=debug))
    printed = dict(zip(repros_in(capsys.readouterr().out), built, strict=True))
    assert any(built)

    for number, (text, sources) in enumerate(printed.items()):
        (folder := tmp_path / str(number)).mkdir()
        setup = f"import os; os.chdir({str(folder)!r}); os.environ['THUNDER_FUSER_DUMP'] = 'cuda_to_file'\n"
        (folder / "repro.py").write_text(setup + text)
        assert str(trial(folder / "repro.py", 120)) == "PASS", text
        assert {file.read_text() for file in folder.glob("*.cu")} == sources, text
