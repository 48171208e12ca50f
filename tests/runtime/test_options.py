"""What the DUMP, ENABLE and DISABLE options do in the runtime."""

import errno
import os
import re
import warnings
from pathlib import Path

import pytest
import torch

from thunder_fuser import debug_options
from thunder_fuser.codegen.kernel_plan import Buffer, ByAddress, KernelPlan, Launch
from thunder_fuser.debug_options import options
from thunder_fuser.ir.builder import GraphBuilder
from thunder_fuser.runtime import debugger, executable, kernels, plan_cache, planner, timing
from thunder_fuser.runtime.cuda import nvrtc

from .support import HELPERS, accumulating, adding, kernel, launch, segment

MULTIPLY_ADD = HELPERS + kernel("k", "const float x = get(in0 + threadIdx.x); put(out0 + threadIdx.x, x * x + 1);")


@pytest.fixture
def x(device):
    return torch.ones(8, 8, device=device)


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ("fusion_ir_math", r"t0 = g\.add\(in0, in1\)"),
        ("segments", "segment 0: pointwise, 768 bytes"),
        ("schedule", r"\w+=\d+"),
        ("cuda_kernel", "__global__"),
        ("ptx", r"\.visible \.entry"),
        ("sass", "FADD"),
        ("ptxas_verbose", r"Used \d+ registers"),
        ("launch_params", r"grid=\d+ block=\d+ cluster=1 shared_bytes=0"),
        ("perf", r"0 +pointwise +[\d.]+ +768 +[\d.]+\ntotal"),
    ],
)
def test_a_dump_works_on_a_cache_hit_and_changes_nothing(kind, pattern, x, capsys):
    add = adding(x.device, name="sum7")
    add(x, x)
    assert capsys.readouterr().out == ""
    with options(dump=kind):
        assert torch.equal(add(x, x)[0], x + x)
    text = capsys.readouterr().out
    if "nvdisasm was not found" in text:
        pytest.skip("needs nvdisasm")
    assert re.match(f"=== sum7.*: {kind}", text) and text.count("=== sum7") == 1 and re.search(pattern, text)


def test_the_two_irs_are_not_mistaken_for_each_other(x, capsys):
    for kind in ("fusion_ir", "kernel_ir"):
        with options(dump=kind):
            (only,) = adding(x.device).plan_for([x, x]).kernel_plan.segments
        assert capsys.readouterr().out.split("\n", 1)[1] == getattr(only, kind)().rstrip() + "\n"


def test_timing_repeats_no_update_and_counts_aten_segments(x, capsys):
    accumulate = accumulating(x.device)
    with options(dump="perf"):
        accumulate(x, x.t())
    assert x.unique().tolist() == [2]
    assert re.search(r"\n1 +aten +[\d.]+", capsys.readouterr().out)
    times = accumulate.last_plan.time_segments([x, x.t()])
    assert x.unique().tolist() == [2] and [entry.seconds > 0 for entry in times] == [True, True]


def compiled_with(**chosen):
    with options(**chosen):
        current = debug_options.current()
        return kernels.Build.of(MULTIPLY_ADD, 90, current).with_nvrtc(current)


def test_fma():
    assert "fma.rn" in compiled_with().ptx and "fma.rn" not in compiled_with(disable="fma").ptx


@pytest.mark.parametrize("option", ["kernel_lineinfo", "kernel_debug"])
def test_line_information_names_the_file_only_if_one_is_asked_for(option, x, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ".loc" not in compiled_with().ptx.split()
    with options(enable=option):
        assert launch(MULTIPLY_ADD, "k", x.flatten()).tolist() == [2] * 64
    ptx = compiled_with(enable=option).ptx
    assert ".loc" in ptx.split() and (".target sm_90, debug" in ptx) == (option == "kernel_debug")
    assert list(tmp_path.iterdir()) == []
    with options(enable=option, dump="cuda_to_file"):
        assert launch(MULTIPLY_ADD, "k", x.flatten()).tolist() == [2] * 64
    (written,) = tmp_path.iterdir()
    named = re.findall(r'\.file\s+\d+ "([^"]+)"', compiled_with(enable=option, dump="cuda_to_file").ptx)
    assert written.read_text() == MULTIPLY_ADD and str(written) in named
    assert any(Path(name).name == "hardware.cuh" and Path(name).exists() for name in named)


def test_a_source_file_that_cannot_be_written_leaves_nothing_behind(x, tmp_path, monkeypatch, capsys):
    def full(*paths):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "replace", full)
    with options(dump="cuda_to_file", disable="disk_cache"):
        assert torch.equal(adding(x.device)(x, x)[0], x + x)
    assert "not written" in capsys.readouterr().out and list(tmp_path.iterdir()) == []


def test_a_spill_is_counted_and_warned_about(x):
    body = """float held[100];
        #pragma unroll
        for (int i = 0; i < 100; ++i) held[i] = ((const volatile float*)in0)[i % 64];
        #pragma unroll
        for (int i = 100; i--;) ((volatile float*)out0)[i % 64] = held[i];"""
    source = HELPERS + kernel("greedy", body) + kernel("modest", "put(out0, 1);")
    assert {name: used.spill_bytes > 0 for name, used in nvrtc.compile_source(source, 90).kernels.items()} == {
        "greedy": True,
        "modest": False,
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        launch(source, "greedy", x)
        with options(enable="warn_register_spill"):
            launch(source, "greedy", x)
    assert [str(warning.message).split(":")[0] for warning in caught] == ["kernel greedy spills registers"]


def test_wait_debugger_holds_the_first_launch_until_one_attaches(x, tmp_path, monkeypatch, capsys):
    status, seen = tmp_path / "status", []
    status.write_text("Name:\tpython\nTracerPid:\t0\n")
    monkeypatch.setattr(debugger, "_STATUS", status)
    monkeypatch.setattr(debugger.time, "sleep", lambda _: seen.append(x.max()) or status.write_text("TracerPid:\t70\n"))
    debugger.wait_once.cache_clear()
    with options(enable="wait_debugger"):
        for _ in range(2):
            accumulating(x.device)(x, torch.ones_like(x))
    assert seen == [1] and x.max() == 3
    assert capsys.readouterr().err.count(f"process {os.getpid()} waits") == 1


@pytest.mark.parametrize(("profiler", "disabled", "marks"), [("", "", 0), ("tool.so", "", 1), ("tool.so", "nvtx", 0)])
def test_nvtx_ranges_only_under_a_profiler(profiler, disabled, marks, x, monkeypatch):
    seen = []
    monkeypatch.setenv("NVTX_INJECTION64_PATH", profiler)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", seen.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: seen.append("end"))
    with options(disable=disabled):
        adding(x.device, name="it's")(x, x)
    assert seen == ["it's segment 0 pointwise", "end"] * marks


def increment_plan(graph, layouts, target, settings):
    """`x += 1`, with a choice of block sizes, of which the last cannot be launched."""
    block = settings.overrides.get(0, {}).get("block", 64)
    body = f"float* p = x + blockIdx.x * {block} + threadIdx.x; put(p, get(p) + 1);"
    buffers = tuple(Buffer(name, (8, 8), (8, 1), torch.float32) for name in "xy")
    launches = [Launch("k", 64 // block, block, 0, 1, (ByAddress(buffers[0], True),))]
    others = [{"block": size} for size in (32, 16, 8, 4096)]
    work = segment(
        HELPERS + kernel("k", body, "float* x"), launches, schedule={"block": block}, alternatives=others.copy
    )
    return KernelPlan(buffers, (work,), ())


def test_autotune_keeps_the_fastest_and_repeats_no_update(x, monkeypatch, tmp_path):
    timed, real = [], timing.Bench.time

    def time(bench, work, launches):
        real(bench, work, launches)
        timed.append(work.schedule["block"])
        return 1 + abs(timed[-1] - 16)

    monkeypatch.setenv("THUNDER_FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(planner, "compile_graph", increment_plan)
    monkeypatch.setattr(timing.Bench, "time", time)
    with options(enable="autotune"):
        for expected in (2, 3):
            plan_cache.clear()  # The second round finds the winner on disk.
            increment = accumulating(x.device)
            increment(x, x.clone())
            assert x.unique().tolist() == [expected] and timed == [64, 32, 16, 8]
            assert increment.last_plan.overrides == {0: {"block": 16}}
            assert increment.last_plan.kernel_plan.segments[0].launches[0].block == 16
        pinned = executable.Executable(increment.graph, x.device, overrides={0: {"block": 8}})
        assert pinned.plan_for([x, x.clone()]).overrides == {0: {"block": 8}} and len(timed) == 4


@pytest.fixture
def set_deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def test_deterministic_mode_takes_no_schedule_that_timing_chose(x, monkeypatch, tmp_path, set_deterministic):
    timed = []
    monkeypatch.setenv("THUNDER_FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(planner, "compile_graph", increment_plan)
    monkeypatch.setattr(timing.Bench, "time", lambda _, work, __: timed.append(work) or work.schedule["block"])

    def block_of(increment, *, deterministic):
        set_deterministic(deterministic)
        with options(enable="autotune"):
            increment(x, x.clone())
        return increment.last_plan.kernel_plan.segments[0].launches[0].block

    increment = accumulating(x.device)
    assert block_of(increment, deterministic=True) == 64 and not timed
    assert [block_of(increment, deterministic=on) for on in (False, True, False, True)] == [8, 64, 8, 64]
    plan_cache.clear()  # The winner is on disk now.
    assert [block_of(accumulating(x.device), deterministic=on) for on in (True, False)] == [64, 8]
    assert len(timed) == 4 and x.unique().tolist() == [8]


def test_autotune_tries_the_compilers_schedules_in_every_segment(device, monkeypatch, tmp_path):
    g = GraphBuilder()
    a, count = g.input((48, 512), torch.float32), g.input((48,), torch.float32)
    rows = g.sum(a, axes=(1,))
    g.update(count, g.add(count, rows))
    graph = g.build(g.sum(g.mul(a, g.broadcast(g.amax(rows, axes=(0,)), shape=(48, 512), axes=())), axes=(1,)))
    timed, real = [], timing.Bench.time

    def ever_faster(bench, work, launches):
        timed.append(real(bench, work, launches))
        return 0.5 ** len(timed)

    monkeypatch.setenv("THUNDER_FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing.Bench, "time", ever_faster)
    x, total = torch.randint(3, (48, 512), device=device).float(), torch.ones(48, device=device)
    tuned = executable.Executable(graph, device)
    with options(enable="autotune"):
        (result,) = tuned(x, total)
    assert torch.equal(result, (x * x.sum(1).max()).sum(1)) and torch.equal(total, 1 + x.sum(1))
    defaults = executable.Executable(graph, device).plan_for([x, total]).kernel_plan.segments
    choosing = {i for i, s in enumerate(defaults) if s.cuda_source and any(o != s.schedule for o in s.alternatives())}
    assert len(choosing) > 1 and set(tuned.last_plan.overrides) == choosing
    assert all(tuned.last_plan.kernel_plan.segments[i].schedule != defaults[i].schedule for i in choosing)
