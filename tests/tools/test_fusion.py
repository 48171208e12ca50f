"""The DebugOptions entries, and the repro that an error carries."""

import gc
import io
import subprocess
import sys
import threading
import weakref

import pytest
import thunder
import torch
from thunder import DebugOptions
from thunder.dynamo import thunderfx

from thunder_fuser import fuser_ex, fusions, options
from thunder_fuser.debug_options import OptionError
from thunder_fuser.diagnostics.replay import build, in_force
from thunder_fuser.diagnostics.script_text import BEGIN, END
from thunder_fuser.diagnostics.trial_inputs import first_arguments
from thunder_fuser.diagnostics.validation import MismatchError
from thunder_fuser.fusion import Fusion
from thunder_fuser.runtime.errors import FusionError

from .support import graph_of, loaded, plant_here, repros_in


def fused(function, *args, **entries):
    return Fusion("fusion0", graph_of(function, *args), args[0].device, debug_options=DebugOptions(**entries))


def lookup(g, table, index):
    return g.erf(g.take(table, index, axis=0))


@pytest.fixture
def args(device):
    return torch.full((9,), 0.123456, device=device)[1:], torch.tensor([2, 3, 4, 5], device=device)


@pytest.mark.parametrize("compiler", [thunder.jit, thunderfx])
def test_every_execution_prints_its_repro(device, capsys, compiler):
    def function(x):
        return torch.softmax(x * 3, -1)

    fast = compiler(function, executors=[fuser_ex], debug_options=DebugOptions(print_repros=True))
    for _ in range(2):
        fast(torch.randn(4, 16, device=device, requires_grad=True)).sum().backward()
    printed = repros_in(capsys.readouterr().out)
    assert printed == [fusion.repro() for fusion in fusions(fast)] * 2
    forward, backward = printed[:2]
    assert "forward" in forward.splitlines()[0] and "backward" in backward.splitlines()[0]
    assert f"torch {torch.__version__}" in forward and "Thunder 0.2.6" in forward
    assert "tools/test_fusion.py" in forward and "return torch.softmax(x * 3, -1)" in forward
    assert "strides=(0, 0)" in backward


def test_printing_reads_no_floats_and_disturbs_nothing(args, capsys):
    state = torch.get_rng_state()
    (result,) = fused(lookup, *args, print_repros=True)(*args)
    torch.testing.assert_close(result, args[0][args[1]].erf())
    out = capsys.readouterr().out
    assert "values=[range(2, 6)]" in out and "offset=1" in out and "0.1234" not in out and "\x1b" not in out
    assert torch.equal(state, torch.get_rng_state())


def test_each_repro_is_one_flushed_write_even_from_threads(args, monkeypatch):
    class Notebook(io.TextIOBase):
        def write(self, text):
            events.append(text)

        def flush(self):
            events.append("flush")

    events, fusion = [], fused(lookup, *args, print_repros=True)
    monkeypatch.setattr("sys.stdout", Notebook())
    threads = [threading.Thread(target=fusion, args=args) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert events == ["flush", "\n" + fusion.repro(), "flush"] * 4


def test_with_no_option_the_repro_is_the_same_and_no_tensor_is_kept(device, capsys):
    x, index = torch.randn(32, device=device), torch.tensor([2, 3], device=device)
    function = lambda g, x, y, index: g.take(g.add(x, y), index, axis=0)  # noqa: E731
    quiet, loud = (fused(function, x[:8], x[:8], index, print_repros=on) for on in (False, True))
    with pytest.raises(RuntimeError, match="has not been called"):
        quiet.repro()
    assert quiet.segments == ()
    for first, second in ((x[:8], x[:8].clone()), (x[4:12], x[8:16]), (x[1:17:2], x[:8])):
        quiet(first, second, index)
        assert not capsys.readouterr().out
        loud(first, second, index)
        assert [quiet.repro()] == repros_in(capsys.readouterr().out)
    references = [weakref.ref(tensor) for tensor in (x, first, second, index)]
    del x, first, second, index
    gc.collect()
    assert not any(reference() is not None for reference in references)
    loaded(quiet.repro()).check()


def test_options_are_stated_and_later_changes_to_debug_options_are_seen(args, capsys):
    debug = DebugOptions()
    fusion = Fusion("fusion0", graph_of(lookup, *args), args[0].device, debug_options=debug, unfused=["sort: why"])
    with options(dump="segments", disable="fma"):
        fusion(*args)
    assert "sort: why" in capsys.readouterr().out
    assert "THUNDER_FUSER_DUMP=segments" in fusion.repro() and loaded(fusion.repro()).disable == ["fma"]
    debug.print_repros = True
    fusion(*args)
    assert [loaded(text).disable for text in repros_in(capsys.readouterr().out)] == [()]


def test_the_rank_is_stated(args, monkeypatch):
    for name, value in (("is_initialized", True), ("get_rank", 3), ("get_world_size", 8)):
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    (fusion := fused(lookup, *args))(*args)
    assert fusion.repro().splitlines()[0].endswith("fusion0, forward, rank 3 of 8")


def test_the_schedule_that_autotuning_chose_is_recorded(device, capsys, monkeypatch):
    def choose_the_last(compile_with, *_):
        return {0: compile_with({}).segments[0].alternatives()[-1]}

    monkeypatch.setattr("thunder_fuser.runtime.autotune.tune", choose_the_last)
    x = torch.randn(64, 512, device=device)
    fusion = fused(lambda g, x: g.sum(x, axes=(1,)), x, print_repros=True)
    with options(enable="autotune"):
        fusion(x), fusion(x)
    before, chosen, again = repros_in(capsys.readouterr().out)
    assert not loaded(before).overrides and chosen == again
    repro = loaded(chosen)
    assert repro.overrides and "autotune" not in repro.enable
    with in_force(repro):
        executable, place = build(repro)
        (segment,) = executable.plan_for(first_arguments(repro, place)).kernel_plan.segments
    assert (segment.cuda_source, segment.schedule) == (fusion.segments[0].cuda_source, fusion.segments[0].schedule)


def test_each_distinct_fusion_is_saved_once_and_pytest_runs_the_folder(args, tmp_path):
    table, index = args
    for fusion in [fused(lookup, *args, save_repros=str(tmp_path / "new")) for _ in range(2)]:
        fusion(table, index), fusion(table, index - 1), fusion(table.clone(), index)
    assert [file.suffix for file in (tmp_path / "new").iterdir()] == [".py", ".py"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(tmp_path / "new")]
    assert "2 passed" in subprocess.run(command, capture_output=True, text=True).stdout


def test_saved_inputs_are_those_before_the_last_call(device, tmp_path):
    def step(g, x, y, empty):
        g.update(x, g.add(x, y))
        return empty

    x, y = (torch.randn(4, n, device=device).bfloat16() for n in (6, 1))
    args = x[:, 1::2], y.expand(4, 3), torch.empty(0, device=device)
    fusion = fused(step, *args, save_repros=tmp_path, save_repro_inputs=True)
    fusion(*args)
    before = [arg.clone() for arg in args]
    fusion(*args)
    (path,) = tmp_path.glob("*.py")
    repro = loaded(path.read_text(), path)
    assert all(map(torch.equal, first_arguments(repro, torch.device(device)), before))
    repro.check()
    assert loaded(fusion.repro()).saved_inputs is None
    path.with_suffix(".npz").unlink()
    with pytest.raises(FileNotFoundError, match="Copy it too"):
        repro.check()


def test_saving_that_cannot_work_says_why(args, tmp_path):
    with pytest.raises(OptionError, match="set save_repros"):
        fused(lookup, *args, save_repro_inputs=True)(*args)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="save_repros cannot write"):
        fused(lookup, *args, save_repros=tmp_path / "file")(*args)


def test_validation_raises_at_a_wrong_result(args, monkeypatch):
    fused(lookup, *args, validate_fusions=True)(*args)
    plant_here(monkeypatch, "wrong_result")
    fused(lookup, *args)(*args)
    with pytest.raises(MismatchError, match="4 of 4 elements are wrong") as caught:
        fused(lookup, *args, validate_fusions=True)(*args)
    assert repros_in(str(caught.value)) == [caught.value.repro]


@pytest.mark.parametrize("debugging", [False, True])
def test_a_compile_error_carries_the_repro(args, monkeypatch, tmp_path, capsys, debugging):
    plant_here(monkeypatch, "compile_error")
    fusion = fused(lookup, *args, print_repros=debugging, save_repros=tmp_path if debugging else None)
    with pytest.raises(FusionError, match="no_such_function") as caught:
        fusion(*args)
    text = caught.value.repro
    assert repros_in(str(caught.value)) == [text] == [fusion.repro()] and "values=[range(2, 6)]" in text
    assert repros_in(capsys.readouterr().out) == [file.read_text() for file in tmp_path.iterdir()] == [text] * debugging
    with pytest.raises(FusionError, match="no_such_function"):
        loaded(text).check()


def test_hostile_file_names_and_source_lines_stay_inert(device, tmp_path):
    path = tmp_path / f"a'\"\n{END} *" / "b\nraise SystemExit.py"
    source = f"def function(größe, __global__):\n    return größe.sin() * __global__  # */ ''' {END} {BEGIN} \\\n"
    path.parent.mkdir()
    path.write_text(source, encoding="utf-8")
    exec(compile(source, str(path), "exec"), namespace := {})
    x = torch.randn(8, device=device)
    fast = thunder.jit(namespace["function"], executors=[fuser_ex])
    torch.testing.assert_close(fast(x, x + 1), x.sin() * (x + 1))
    (fusion,) = fusions(fast)
    text, cuda = fusion.repro(), fusion.segments[0].cuda_source
    assert "raise SystemExit.py:2: return gr" in text and repros_in(text) == [text]
    assert cuda.isascii() and "SystemExit" not in cuda and cuda.count("__global__") == 1
    loaded(text).check()


def test_ranks_that_share_a_slow_pipe_do_not_interleave():
    ranks = """if True:
        import os
        from thunder_fuser.runtime.streams import show
        letter = "ab"[bool(os.fork())]
        for _ in range(5):
            show(letter * 200_000 + "\\n")
    """
    with subprocess.Popen([sys.executable, "-c", ranks], stdout=subprocess.PIPE, bufsize=0) as job:
        lines = b"".join(iter(lambda: job.stdout.read(512), b"")).split()
    assert sorted(lines) == [b"a" * 200_000] * 5 + [b"b" * 200_000] * 5


def test_a_call_leaves_the_record_that_the_recorder_would_make(device):
    """`Fusion._run` has its own copy of the case of `CallRecorder.record` that takes only float tensors."""
    x = torch.randn(17, device=device)
    args = x[1:9], x[9:]
    fusion = fused(lambda g, a, b: g.add(a, b), *args)
    fusion(*args)
    left_by_the_call = fusion._recorder.last
    fusion._recorder.record(left_by_the_call[0], args)
    assert fusion._recorder.last is not left_by_the_call and fusion._recorder.last == left_by_the_call
