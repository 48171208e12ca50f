"""Fusions with equal graphs share one plan, and nothing else of each other."""

import contextlib
import dataclasses
import gc
import os
import signal
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from thunder.tests import nanogpt_model

from thunder_fuser import FusionError, fusions, options
from thunder_fuser.debug_options import COMPILER_OPTIONS, DUMP
from thunder_fuser.fusion import Fusion
from thunder_fuser.ir import OPS, GraphBuilder
from thunder_fuser.ir.printer import format_graph
from thunder_fuser.runtime import emulator, kernels, plan_cache, planner, timing, torch_calls
from thunder_fuser.runtime.executable import Executable
from thunder_fuser.scheduling import schedulers
from thunder_fuser.scheduling.target import A100, TINY

from ..frontend.support import fx, jit
from .support import adding


@pytest.fixture
def planned(monkeypatch):
    """The request of each plan that is made."""
    requests, make_plan = [], planner.make_plan
    monkeypatch.setattr(planner, "make_plan", lambda *args: requests.append(args[0]) or make_plan(*args))
    return requests


@pytest.fixture
def x(device):
    return torch.randn(8, 8, device=device)


def scaled(factor=2.0, *, op="mul", rows=8, dtype=torch.float32):
    g = GraphBuilder()
    return g.build(g.apply(op, g.input((rows, 8), dtype), factor))


def test_equal_graphs_are_planned_once(planned, x):
    first, second = adding(x.device, name="first"), adding(x.device, name="second")
    assert torch.equal(first(x, x)[0], x + x) and torch.equal(second(x, x + 1)[0], x + (x + 1))
    assert len(planned) == 1 and first.last_plan is second.last_plan


def plan_of(x, graph=None, **keywords):
    return Executable(graph or scaled(), x.device, **keywords).plan_for([x])


def plan_with(x, **chosen):
    with options(**chosen):
        return plan_of(x)


def under_a_profiler(x, patch):
    patch.setenv("NVTX_INJECTION64_PATH", "tool.so")
    return plan_of(x)


def with_another_op_table(x, patch):
    patch.setitem(OPS, "mul", dataclasses.replace(OPS["mul"], cuda="({1} * {0})"))
    return plan_of(x)


def with_another_scheduler(x, patch):
    patch.setattr(schedulers, "SCHEDULERS", {"new": schedulers.SCHEDULERS["pointwise"], **schedulers.SCHEDULERS})
    return plan_of(x)


CHANGES = {
    "op": lambda x, _: plan_of(x, scaled(op="add")),
    "constant": lambda x, _: plan_of(x, scaled(3.0)),
    "shape": lambda x, _: plan_of(x[:4], scaled(rows=4)),
    "dtype": lambda x, _: plan_of(x.half(), scaled(dtype=torch.half)),
    "strides": lambda x, _: plan_of(x.t()),
    "alignment": lambda x, _: plan_of(x.new_zeros(65)[1:].view(8, 8)),
    "target": lambda x, _: plan_of(x, target=TINY),
    "overrides": lambda x, _: plan_of(x, overrides={0: {"threads": 32}}),
    "enable": lambda x, _: plan_with(x, enable="kernel_lineinfo"),
    "disable": lambda x, _: plan_with(x, disable="fma"),
    "profiler": under_a_profiler,
    "op table": with_another_op_table,
    "schedulers": with_another_scheduler,
}


@pytest.mark.parametrize("part", CHANGES)
def test_a_change_to_any_part_of_the_key_plans_again(part, planned, x):
    original = plan_of(x)
    with pytest.MonkeyPatch.context() as patch:
        assert CHANGES[part](x, patch) is not original
    assert plan_of(x) is original and len(planned) == 2


def test_the_sign_of_a_zero_is_part_of_the_graph(x):
    signs = [Executable(scaled(zero), x.device)(x.abs())[0].signbit().all().item() for zero in (0.0, -0.0)]
    assert signs == [False, True]


def test_graphs_that_print_the_same_keep_the_aliasing_of_their_own_outputs(device):
    def outputs_alias(*, same_node):
        g = GraphBuilder()
        first = g.constant(1.0, torch.float32)
        graph = g.build(first, first if same_node else g.constant(1.0, torch.float32))
        printed.add(format_graph(graph))
        a, b = Executable(graph, device)()
        return a.data_ptr() == b.data_ptr()

    printed = set()
    assert outputs_alias(same_node=True) and not outputs_alias(same_node=False) and len(printed) == 1


def test_the_emulated_card_decides_a_plan_and_the_order_of_threads_does_not():
    x = torch.ones(8, 8)
    original = plan_of(x)
    with emulator.configured(target=A100):
        assert plan_of(x).target == A100 != original.target
    with emulator.configured(reverse=True):
        assert plan_of(x) is original


def test_line_information_names_the_file_in_the_present_folder(planned, x, tmp_path, monkeypatch):
    for name in "aab":
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        plan_with(x, enable="kernel_lineinfo", dump="cuda_to_file")
        (written,) = (tmp_path / name).iterdir()
        written.unlink()  # The next fusion writes it again, even if its plan is cached.
    assert len(planned) == 2


def test_without_kernel_reuse_nothing_is_shared(x):
    assert plan_with(x, disable="kernel_reuse") is not plan_with(x, disable="kernel_reuse")


def test_autotuning_is_shared_unless_it_could_not_time(planned, x, monkeypatch):
    timed = []
    monkeypatch.setattr(timing.Bench, "time", lambda _, segment, kernels: timed.append(segment) or 0.5 ** len(timed))
    g = GraphBuilder()
    graph, wide = g.build(g.sum(g.input((48, 512), torch.float32), axes=(1,))), x.new_ones(48, 512)
    with options(enable="autotune", disable="disk_cache"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch_calls, "is_capturing", lambda device: True)
            assert not plan_of(wide, graph).overrides and not timed
        tuned, count = plan_of(wide, graph), len(timed)
        assert tuned.overrides and plan_of(wide, graph) is tuned and len(timed) == count
        torch.use_deterministic_algorithms(True)
        try:
            assert not plan_of(wide, graph).overrides
        finally:
            torch.use_deterministic_algorithms(False)
    assert len(planned) == 3


def test_the_least_recently_used_plan_goes_and_its_fusion_still_runs(planned, x, monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_PLANS", 2)
    user = Executable(scaled(2.0), x.device)
    favourite, dropped = plan_of(x, scaled(1.0)), weakref.ref(user.plan_for([x]))
    for factor in (1.0, 3.0):
        plan_of(x, scaled(factor))
    assert plan_of(x, scaled(1.0)) is favourite and torch.equal(user(x)[0], 2 * x) and len(planned) == 3
    del user
    gc.collect()
    assert dropped() is None


@pytest.mark.parametrize("enable", ["", "autotune"])
def test_the_cache_keeps_no_tensor_and_no_fusion(enable, planned, device):
    x, fusion = torch.ones(8, 8, device=device), Fusion("first", scaled(), device)
    with options(enable=enable):
        references = [weakref.ref(kept) for kept in (x, fusion, *fusion(x), *fusion(x))]
        del x, fusion
        gc.collect()
        assert [reference() for reference in references] == [None] * 4
        plan_of(torch.ones(8, 8, device=device))
    assert len(planned) == 1


# The program is printed for a traced function, not for a fusion. Times vary, and machine code needs nvdisasm.
@pytest.mark.parametrize("kind", sorted(set(COMPILER_OPTIONS[DUMP]) - {"program", "perf", "sass"}))
def test_each_fusion_prints_every_dump_under_its_own_name(kind, planned, x, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = []
    for name in ("first", "second"):
        with options(dump=kind):
            Fusion(name, scaled(), x.device)(x)
        texts.append(capsys.readouterr().out)
    assert texts[0].startswith("=== first") and texts[1] == texts[0].replace("=== first", "=== second")
    assert len(planned) == 1


def test_dumps_come_before_a_compile_error_and_the_error_is_not_cached(planned, x, capsys):
    def refuse(*args):
        raise FusionError("no compiler today")

    with options(dump="cuda_kernel"):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(FusionError, match="no compiler today"):
            patch.setattr(kernels, "load", refuse)
            plan_of(x)
        assert "__global__" in capsys.readouterr().out
        assert plan_of(x) is plan_of(x) and len(planned) == 2


def test_errors_repros_and_profiler_ranges_name_the_right_fusion(planned, x, monkeypatch):
    ranges = []
    monkeypatch.setenv("NVTX_INJECTION64_PATH", "tool.so")
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", ranges.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: None)
    first, second, idle = (Fusion(name, scaled(), x.device) for name in ("first", "second", "idle"))
    first(x), second(x), first(x)
    assert [label.split()[0] for label in ranges] == ["first", "second", "first"] and len(planned) == 1
    assert ": first, forward" in first.repro() and ": second, forward" in second.repro()
    assert len(first.segments) == 1 and second.segments == first.segments and idle.segments == ()

    monkeypatch.setattr(planner, "compile_graph", lambda *args: 1 / 0)
    for fusion in (first, second):
        with pytest.raises(FusionError, match=f"(?s)^{fusion.name} could not be compiled.*: {fusion.name}, forward"):
            fusion(x.t())


def test_a_fault_in_a_shared_kernel_carries_the_repro_of_its_caller(planned):
    g = GraphBuilder()
    graph = g.build(g.take(g.input((8,), torch.float32), g.input((1,), torch.int64), axis=0))
    Fusion("first", graph, "cpu")(torch.ones(8), torch.tensor([7]))
    with pytest.raises(FusionError, match=r"(?s): second, forward.*values=\[8\]"):
        Fusion("second", graph, "cpu")(torch.ones(8), torch.tensor([8]))
    assert len(planned) == 1


def test_each_fusion_keeps_its_own_fast_guard(x, monkeypatch):
    """`TensorMatcher` compares `requires_grad`, which equal layers need not agree on."""
    misses, learn = [], torch_calls.TensorMatcher.learn
    monkeypatch.setattr(torch_calls.TensorMatcher, "learn", lambda *args: misses.append(None) or learn(*args))
    calls = [(Executable(scaled(), x.device), x.clone().requires_grad_(grad)) for grad in (False, True)]
    for executable, arg in calls * 5:
        executable(arg)
    assert len(misses) == 2 and calls[0][0].last_plan is calls[1][0].last_plan


def test_threads_that_need_one_plan_at_once_make_it_once(planned, x):
    barrier = threading.Barrier(4)

    def work(number):
        add, y = adding(x.device), torch.full_like(x, number)
        barrier.wait()
        return {value for _ in range(50) for value in add(y, y)[0].unique().tolist()}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{0}, {2}, {4}, {6}]
    assert len(planned) == 1


@contextlib.contextmanager
def while_another_thread_plans(x):
    started, may_finish, make_plan = threading.Event(), threading.Event(), planner.make_plan

    def stalled(*args):
        if not started.is_set():
            started.set()
            may_finish.wait()
        return make_plan(*args)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(planner, "make_plan", stalled)
        pool.submit(plan_of, x)
        try:
            assert started.wait(60)
            yield
        finally:
            may_finish.set()


def test_planning_one_graph_does_not_hold_up_another(x):
    with while_another_thread_plans(x):
        assert torch.equal(Executable(scaled(3.0), x.device)(x)[0], 3 * x)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    x = torch.ones(8, 8)
    with while_another_thread_plans(x), plan_cache._entries_lock:
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                os._exit(0 if Executable(scaled(), "cpu")(x)[0].sum() == 128 else 2)
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [jit, fx])
def test_a_transformer_plans_each_distinct_fusion_once(wrap, planned, device, monkeypatch):
    def identity(graph, layouts):
        return format_graph(graph), layouts

    def call_and_note(executable, *args):
        outputs = call(executable, *args)
        calls[identity(executable.graph, executable.last_plan.layouts)] += 1
        return outputs

    calls, call, layers = Counter(), Executable.__call__, 3
    monkeypatch.setattr(Executable, "__call__", call_and_note)
    torch._dynamo.reset()
    config = nanogpt_model.GPTConfig(block_size=8, vocab_size=50, n_layer=layers, n_head=2, n_embd=32, dropout=0.0)
    model, tokens = nanogpt_model.GPT(config).to(device), torch.randint(50, (2, 8), device=device)
    expected = torch.autograd.grad(model(tokens, tokens)[1], list(model.parameters()))

    compiled = wrap(model)
    loss = compiled(tokens, tokens)[1]
    forward = set(calls)
    actual = torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)
    assert Counter(identity(request.graph, request.layouts) for request in planned) == Counter(set(calls))
    assert calls.total() == len(fusions(compiled))
    for direction in (forward, set(calls) - forward):
        assert max(calls[fusion] for fusion in direction) >= layers
