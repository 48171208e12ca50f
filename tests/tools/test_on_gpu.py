"""What only a real device shows: late faults, graph capture, and NVIDIA's tools."""

import re
import subprocess
import sys

import pytest
import torch
from thunder import DebugOptions

from thunder_fuser.cli import main
from thunder_fuser.diagnostics.replay import kernel_plan_of
from thunder_fuser.fusion import Fusion
from thunder_fuser.runtime.cuda.toolkit import find_tool
from thunder_fuser.triage.edits import Case

from .support import graph_of, loaded, plant_in_subprocesses, repros_in, script

pytestmark = pytest.mark.gpu

JOB = """
import sys, thunder, torch
from thunder_fuser import fuser_ex, fusions

def function(x):
    y = ((x * 2).sin() @ x * 3).erf().tanh()
    return (y @ x * 4).cos()

x = torch.randn(32, 32, device="cuda")
fast = thunder.jit(function, executors=[fuser_ex], debug_options=thunder.DebugOptions(print_repros=True))
fast(x)
if "earlier" in sys.argv:
    index = torch.tensor([99], device="cuda")
    print("now the fault of another kernel", flush=True)
    fusion = fusions(fast)[0]
    x.index_select(0, index)
    fusion(x)
"""


def run_job(folder, *arguments):
    (folder / "job.py").write_text(JOB)
    job = subprocess.run([sys.executable, "job.py", *arguments], cwd=folder, capture_output=True, text=True)
    assert job.returncode, job.stdout
    return job


def needs(tool):
    return find_tool(tool) or pytest.skip(f"needs {tool}")


def test_an_illegal_address_in_the_second_of_three_fusions(tmp_path, monkeypatch, capfd):
    plant_in_subprocesses(monkeypatch, "segfault")
    monkeypatch.chdir(tmp_path)
    job = run_job(tmp_path)
    first, second = repros_in(job.stdout)
    assert "g.sin(" in first and "g.erf(" in second
    assert "FusionError" in job.stderr and repros_in(job.stderr)[-1] == second, job.stderr
    (tmp_path / "repro.py").write_text(second)

    assert main(["minify", "repro.py", "-o", "small.py"]) == 0  # Each trial starts CUDA in a forked child.
    assert "illegal" in capfd.readouterr().out
    assert [node.op for node in Case(loaded((tmp_path / "small.py").read_text())).ops] == ["erf"]

    needs("compute-sanitizer")
    assert main(["run", "repro.py", "--sanitize"]) == 1
    out = "".join(capfd.readouterr())
    assert "Invalid __global__ write" in out or "Invalid __generic__ write" in out, out
    file, line = re.search(r"(thunder_fuser_\w+\.cu):(\d+)", out).groups()
    assert "wild_write(erff(" in (tmp_path / file).read_text().splitlines()[int(line) - 1]


def test_a_right_repro_is_clean_under_the_sanitizer(tmp_path, monkeypatch):
    needs("compute-sanitizer")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "repro.py").write_text(script(size=1001))
    assert main(["run", "repro.py", "--sanitize"]) == 0


def test_a_fault_of_earlier_work_is_not_blamed_on_a_fusion(tmp_path):
    job = run_job(tmp_path, "earlier")
    after = job.stdout.partition("now the fault of another kernel")[2]
    assert "earlier work failed" in after and not repros_in(after), job.stdout + job.stderr


def test_ncu_shows_the_source(tmp_path, monkeypatch):
    ncu = needs("ncu")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("THUNDER_FUSER_ENABLE", "kernel_lineinfo")
    monkeypatch.setenv("THUNDER_FUSER_DUMP", "cuda_to_file")
    (tmp_path / "repro.py").write_text(script(size=4096))
    kernel = kernel_plan_of(loaded(script(size=4096))).segments[0].launches[0].kernel
    flags = [
        "--clock-control",
        "none",
        "--section",
        "SourceCounters",
        "--import-source",
        "yes",
        "--kernel-name",
        kernel,
    ]
    run = subprocess.run([ncu, *flags, "-o", "report", sys.executable, "repro.py"], capture_output=True, text=True)
    if "ERR_NVGPUCTRPERM" in run.stdout + run.stderr:
        pytest.skip("this user may not read the GPU's counters")
    assert run.returncode == 0, run.stdout + run.stderr
    show = [ncu, "--import", "report.ncu-rep", "--page", "source", "--print-source", "cuda,sass", "--csv"]
    page = subprocess.run(show, capture_output=True, text=True, check=True).stdout
    assert "thunder_fuser_" in page and "sinf(" in page, page[:3000]


def test_under_graph_capture_nothing_synchronises(tmp_path, capsys):
    table, index = torch.randn(8, device="cuda"), torch.tensor([1, 2], device="cuda")
    debug = DebugOptions(print_repros=True, save_repros=tmp_path, save_repro_inputs=True, validate_fusions=True)
    graph = graph_of(lambda g, table, index: g.sin(g.take(table, index, axis=0)), table, index)
    fusion = Fusion("fusion0", graph, table.device, debug_options=debug)
    fusion(table, index)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        (result,) = fusion(table, index)
    index += 3
    captured.replay()
    torch.testing.assert_close(result, table[index].sin())
    outside, inside = repros_in(capsys.readouterr().out)
    assert "values=" in outside and "values=" not in inside
    loaded(inside).check()
