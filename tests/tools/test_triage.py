"""From a planted fault to a small repro, with the commands that a user would type."""

import re
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from thunder import DebugOptions

from thunder_fuser.cli import main
from thunder_fuser.diagnostics.script import render
from thunder_fuser.diagnostics.trial_inputs import first_arguments
from thunder_fuser.fusion import Fusion
from thunder_fuser.indexing.sizes import is_static
from thunder_fuser.ir.interpreter import evaluate
from thunder_fuser.repro import GraphBuilder, Input, Repro
from thunder_fuser.scheduling.target import H100
from thunder_fuser.triage import trials
from thunder_fuser.triage.edits import Case
from thunder_fuser.triage.minify import Search
from thunder_fuser.triage.trials import Outcome

from .support import SAMPLES, dense, graph_of, loaded, plant_in_subprocesses, repros_in, script

# On the CPU even where there is a GPU: only in the emulator is a bad address a SIGSEGV.
JOB = """
import thunder, torch
from thunder_fuser import fuser_ex

def block(x, y):
    for step in range(14):
        x = (x * y + step).sin() - y
        if step == 8:
            x = x.erf()
    return x, x.sum(-1)

for function in (torch.add, block):
    debug = thunder.DebugOptions(print_repros=True, validate_fusions=True)
    print("calling", function.__name__, end="")
    thunder.jit(function, executors=[fuser_ex], debug_options=debug)(torch.randn(12, 40), torch.randn(40, 12).t())
"""


@pytest.mark.parametrize(
    ("fault", "status", "verdict"),
    [
        pytest.param("segfault", -signal.SIGSEGV, "Result: SIGNAL: SIGSEGV", marks=pytest.mark.slow),
        pytest.param("compile_error", 1, "Result: EXCEPTION: FusionError", marks=pytest.mark.slow),
        ("wrong_result", 1, "Result: MISMATCH"),
    ],
)
def test_from_a_crash_to_a_few_ops(fault, status, verdict, tmp_path, monkeypatch, capfd):
    plant_in_subprocesses(monkeypatch, fault)
    monkeypatch.setenv("THUNDER_FUSER_ENABLE", "emulator")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(JOB)
    with open("job.log", "wb") as log:
        assert subprocess.run([sys.executable, "job.py"], stdout=log, stderr=log).returncode == status
    monkeypatch.delenv("THUNDER_FUSER_ENABLE")

    assert main(["extract", "job.log"]) == 0
    text, warnings = capfd.readouterr()
    assert not warnings and len(Case(loaded(text)).ops) >= 50 and "g.erf(" in text
    (tmp_path / "repro.py").write_text(text)
    assert main(["run", "repro.py"]) == 1
    assert verdict in capfd.readouterr().out

    assert main(["minify", "repro.py", "-o", "small.py"]) == 0
    small = (tmp_path / "small.py").read_text()
    assert [op.op for op in Case(loaded(small)).ops] == ["erf"] and loaded(small).graph.inputs[0].numel == 1
    assert repros_in(small) == [small] and "job.py" in small
    capfd.readouterr()
    assert main(["run", "small.py"]) == 1
    assert verdict in capfd.readouterr().out

    if fault == "segfault":
        alone = [sys.executable, "repro.py"]
        assert subprocess.run(alone, capture_output=True).returncode == -signal.SIGSEGV
        monkeypatch.delenv("PLANTED_FAULT")
        assert "PASS" in subprocess.run(alone, capture_output=True, text=True, check=True).stdout


def test_trials_outlive_hangs_exits_and_signals(tmp_path):
    endings = {
        "import time; time.sleep(60)": Outcome(
            "hang", "no result after 1 seconds; if it is only slow, raise --timeout"
        ),
        "import os; os.abort()": Outcome("signal", "SIGABRT"),
        "1 / 0": Outcome("exception", "ZeroDivisionError: division by zero"),
        "import os; os._exit(3)": Outcome("exception", "Exit: the process ended with status 3 before it had a result"),
        "import sys, torch; assert 'thunder' not in sys.modules and not torch.cuda.is_initialized()": Outcome("pass"),
    }
    with trials.forked_trials() as trial:
        for code, outcome in endings.items():
            (path := tmp_path / "trial.py").write_text(code)
            assert trial(path, 1 if outcome.kind == "hang" else 60) == outcome


def test_run_reports_a_hang(tmp_path, capfd):
    (path := tmp_path / "repro.py").write_text("import time; time.sleep(60)\n" + script())
    assert main(["run", str(path), "--timeout", "0.5"]) == 1
    assert "HANG" in capfd.readouterr().out


def test_run_reports_a_pass_and_times_it_on_a_gpu(tmp_path, capfd, device):
    (path := tmp_path / "it's a repro.py").write_text(script())
    assert main(["run", str(path), "--bench"]) == 0
    out = capfd.readouterr().out
    assert "Result: PASS" in out and "64 bytes" in out and ("GB/s" if device == "cuda" else "Not timed") in out


def test_failures_are_told_apart_by_cause_and_not_by_numbers():
    def signature(message):
        return Outcome("exception", f"FusionError: {message}").signature

    assert signature("failed\n/tmp/a/k.cu(12): error: no f in t3") == signature("failed\n/b/k.cu(3): error: no f in t0")
    assert signature("failed\nk.cu(12): error: no f") != signature("failed\nk.cu(12): error: no g")
    assert Outcome("signal", "SIGSEGV").signature != Outcome("signal", "SIGABRT").signature


def smallest(function, inputs, fails):
    graph = graph_of(function, *(torch.empty(arg.shape, dtype=arg.dtype, device="meta") for arg in inputs))
    case = Case(Repro(graph, args=inputs, target=H100, disable=["fma"]))
    assert fails(case)
    return Search(case, fails, lambda case: None).run()


def test_the_search_keeps_two_distant_ops_a_layout_and_an_odd_length():
    def function(g, x, y):
        x = g.erf(x)
        for _ in range(100):
            x = g.mul(g.sin(x), y)
        return g.sum(x, axes=(1,)), g.cos(y)

    def fails(case):
        sums = [node for node in case.ops if node.op == "sum" and node.args[0].shape[1] % 8 == 3]
        return sums and "erf" in [node.op for node in case.ops] and any(arg.offset for arg in case.repro.args)

    inputs = [Input((4096, 1003), (1003, 1), torch.float32, offset=1), Input((4096, 1003), (1, 4096), torch.float32)]
    case = smallest(function, inputs, fails)
    assert [node.op for node in case.ops] == ["erf", "sum"] and not case.repro.disable
    assert max(node.numel for node in case.graph.nodes) <= 11


def test_sizes_shrink_through_reshapes_slices_and_lookups():
    def function(g, table, index):
        x = g.reshape(g.take(table, index, axis=0), shape=(300, 8, 64))
        low, high = (g.slice(x, start=(0, 0, at), stop=(300, 8, at + 32), step=(1, 1, 1)) for at in (0, 32))
        return g.cat(high, low, axis=2)

    inputs = [Input((5000, 512), (512, 1), torch.float32), Input((300,), (1,), torch.int64, values=[range(5000)])]
    case = smallest(function, inputs, lambda case: len(case.ops) == 5 and case.graph.outputs[0].numel)
    assert max(node.numel for node in case.graph.nodes) <= 16
    replace(case.repro, device="cpu").check()


def convolution(g, x, taps, skip):
    windows = g.window(g.pad(x, 0.0, widths=[(0, 0, 0), (1, 0, 0)]), axis=1, size=5, step=2, dilation=1)
    return g.add(g.sum(g.mul(windows, g.broadcast(taps, shape=windows.shape, axes=(0, 2))), axes=(2,)), skip)


def router(g, x, scale):
    return g.mul(g.topk(g.cumsum(x, axis=1), axis=1, k=8, largest=True), scale)


def messages(g, base, values, rows):
    index = g.broadcast(rows, shape=values.shape, axes=(0,))
    total = g.scatter(base, values, index, axes=(0,), combine="add", ordered=True)
    return g.cast(g.ranked(total, axes=(1,), k=6, rank=5, largest=False), dtype=torch.float8_e5m2)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (convolution, [dense(70, 1000), dense(70, 5), dense(70, 499)]),
        (router, [dense(300, 128), dense(300, 8)]),
        (messages, [dense(500, 64), dense(9000, 64), dense(9000, dtype=torch.int64, values=[range(500)])]),
    ],
)
def test_sizes_shrink_through_windows_top_k_scans_and_scatters(function, inputs):
    ops = [node.op for node in graph_of(function, *inputs).nodes]
    case = smallest(function, inputs, lambda case: [node.op for node in case.graph.nodes] == ops)
    assert max(node.numel for node in case.graph.nodes) <= 4
    evaluate(case.graph, first_arguments(case.repro, torch.device("cpu")), "cpu")  # Its indices are still in range.


def test_a_fault_of_a_kernel_for_a_range_keeps_its_symbol():
    g = GraphBuilder()
    rows = g.size(731)
    x = g.reshape(g.sin(g.input((4, rows, 64), torch.float32)), shape=(4 * rows, 64))
    graph = g.build(g.erf(g.slice(g.cos(x), start=(1, 0), stop=(4 * rows, 64), step=(1, 1))))
    case = Case(Repro(graph, args=[Input((4, 731, 64), (731 * 64, 64, 1), torch.float32)], target=H100))

    def fails(case):
        template = case.graph.template
        has_symbol = template and any(node.op == "erf" and not is_static(*node.shape) for node in template.nodes)
        return bool(has_symbol) and case.graph.sizes[0] > 8

    smallest = Search(case, fails, lambda case: None).run()
    assert [node.op for node in smallest.ops] == ["erf"] and smallest.graph.sizes == (11,)
    assert smallest.ops[0].numel < 44 and fails(Case(loaded(render(smallest.repro, "small", ()))))


def test_minify_while_a_command_holds_with_saved_data(tmp_path, device):
    x = torch.zeros(64, device=device)
    x[5] = 77
    graph = graph_of(lambda g, x: g.cos(g.tanh(g.add(x, 1.0))), x)
    Fusion("fusion0", graph, device, debug_options=DebugOptions(save_repros=tmp_path, save_repro_inputs=True))(x)
    (path,) = tmp_path.glob("*.py")
    small = tmp_path / "a b; c" / "small.py"
    condition = "grep -q tanh {} && grep -qE '[(](8|64),[)]' {} && grep -q npz {}"
    assert main(["minify", str(path), "-o", str(small), "--while", condition]) == 0
    repro = trials.load(small)
    assert [node.op for node in Case(repro).ops] == ["tanh"]
    assert first_arguments(repro, torch.device("cpu"))[0].tolist() == [1, 1, 1, 1, 1, 78, 1, 1]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: b"<html>", lambda data: data[:-30], lambda data: data.replace(b"NUMPY", b"NUMPX")],
    ids=["emptied", "another kind of file", "cut short", "one byte"],
)
def test_damaged_saved_inputs_are_named(damage, tmp_path, capsys):
    (path := tmp_path / "repro.py").write_bytes((SAMPLES / "format1_saved_inputs.repro").read_bytes())
    path.with_suffix(".npz").write_bytes(damage((SAMPLES / "format1_saved_inputs.npz").read_bytes()))
    assert main(["minify", str(path), "-o", str(tmp_path / "small.py")]) == 2
    assert "repro.npz is damaged. Copy it again" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("run missing.py", "No such file"),
        ("run train.log", "thunder-fuser extract train.log"),
        ("explain empty.py", "holds no repro"),
        ("explain broken.py", "does not load.*no op named 'sine'"),
        ("run cut.py", "would check nothing"),
        ("explain resized.py", r"Input[(][(]4,[)].* for in0, which is torch.float32 of shape [(]8,[)]"),
        ("minify repro.py -o .", "is a folder"),
        ("run repro.py --sanitize --bench", "means nothing"),
        ("minify repro.py -o ./repro.py", "would overwrite"),
        ("minify repro.py -o small.py --while true", "must hold {}"),
        ("minify repro.py -o small.py --while false<{}", "must exit 0"),
        ("minify repro.py -o small.py", "passes here"),
    ],
)
def test_a_command_that_cannot_be_carried_out_says_why(command, complaint, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    files = {"repro.py": script(), "train.log": "step 1\n" + script(), "empty.py": ""}
    files["broken.py"] = script().replace("g.sin", "g.sine")
    files["cut.py"] = script().partition("if __name__")[0]
    files["resized.py"] = script().replace("Input((8,)", "Input((4,)")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert main(command.split()) == 2
    assert re.search(complaint, capfd.readouterr().err)
    assert (tmp_path / "repro.py").read_text() == script() and not (tmp_path / "small.py").exists()


def test_explain_allocates_nothing_and_shows_the_plan(tmp_path, capsys):
    (path := tmp_path / "repro.py").write_text(script(size=2**36))
    assert main(["explain", str(path)]) == 0
    out = capsys.readouterr().out
    assert all(part in out for part in ("H100", "pointwise", f"{2**39:,}", "schedule", "grid", "sinf(", "__global__"))
    assert re.search(r"why +the vectors fill the card", out)


def test_doctor(capsys, monkeypatch):
    assert main(["doctor"]) == 0
    assert "compiles and runs" in capsys.readouterr().out
    monkeypatch.setenv("THUNDER_FUSER_DUMP", "pttx")
    assert main(["doctor"]) == 1
    assert "Did you mean 'ptx'" in capsys.readouterr().out


def test_demo(capsys, device):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    assert out.count(" matches") == 3 and out.count("__global__") >= 3
    assert ("GB/s" if device == "cuda" else "the emulator runs the kernels") in out
    loaded(*repros_in(out))
