"""Another process finds a traced graph on disk, but only if it would have traced the same one."""

import contextlib
import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import thunder_fuser
from thunder_fuser import FusionError, fusions, options, source, why_unfused
from thunder_fuser.frontends.aten import graph_store, internals
from thunder_fuser.program.passes.chunks import sizing
from thunder_fuser.runtime import disk_cache

from . import counting_job
from .support import assert_same, backend, copies, observe, randn


@pytest.fixture
def traced(monkeypatch, restart):
    """Each graph that AOTAutograd traces from here on."""
    graphs, fresh = [], graph_store.FreshGraph
    monkeypatch.setattr(graph_store, "FreshGraph", lambda *args: graphs.append(None) or fresh(*args))
    return graphs


@pytest.fixture
def x(device):
    return randn(device, 8, 8, grad=False)


def sine(x):
    return x.sin() @ x


def stored_graphs():
    return [path for path in disk_cache.folder().iterdir() if b"graph_store:_Entry" in path.read_bytes()]


def test_a_second_process_traces_plans_and_compiles_nothing(restart):
    def job():
        """Both are new processes, since torch's switches are in the key, and earlier tests may have changed them."""
        command = [sys.executable, "-m", counting_job.__name__]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    (first, cold), (second, warm) = job(), job()
    assert all(cold.values()) and warm == dict.fromkeys(cold, 0)
    assert second == first and len(first["repros"]) == 2


def written(x, w):
    x.detach().mul_(2)
    return w.sum()


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, g: 2 * g)


def attended(x, w):
    q, at = x.view(1, 2, 4, 8), torch.arange(4, device=x.device)
    return F.scaled_dot_product_attention(q, q, w.view_as(q), at <= at[:, None])


PROGRAMS = {
    "views and constants": lambda x, w: (x[1:].t(), (x @ w) * x.new_tensor([1.0, -2.0] * 4), 3),
    "dropout": lambda x, w: F.dropout(x @ w),
    "norm": lambda x, w: F.layer_norm(x, (8,), w[0]) @ w,
    "write": written,
    "checkpoint": lambda x, w: checkpoint(lambda x: F.dropout(x.sin()) @ w, x, use_reentrant=False),
    "function": lambda x, w: Doubled.apply(x) @ w,
    "attention": attended,
    "unfused op": lambda x, w: (x.sort().values.exp(), w.median()),
}
QUICK = ("views and constants",)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PROGRAMS]
)
def test_a_stored_graph_does_the_same(name, dynamic, restart, traced, scheduled, device):
    def run():
        restart()
        torch.manual_seed(1)
        compiled = backend(PROGRAMS[name], fullgraph=True, dynamic=dynamic)
        seen = observe(compiled, copies(args))
        return seen, [each.repro() for each in fusions(compiled)], why_unfused(compiled), len(scheduled)

    args = [randn(device, 8, 8), randn(device, 8, 8)]
    (fresh, *fresh_account), (stored, *stored_account) = run(), run()
    torch.testing.assert_close(stored, fresh, rtol=0, atol=0)
    assert len(traced) == 1 and stored_account == fresh_account


def test_a_function_that_torchs_own_call_may_be_replaced(restart, traced, device, monkeypatch):
    layer, x = torch.nn.MultiheadAttention(8, 2, device=device), randn(device, 4, 2, 8, grad=False)
    attention = F.scaled_dot_product_attention
    for replacement in (attention, lambda *args: attention(*args, scale=2.0)):
        restart()
        monkeypatch.setattr(F, "scaled_dot_product_attention", replacement)
        with torch.no_grad():
            assert_same(*(wrap(lambda x: layer(x, x, x, need_weights=False)) for wrap in (backend, lambda f: f)), [x])
    assert len(stored_graphs()) == 1


def test_a_loss_in_chunks_is_stored(restart, traced, device, monkeypatch):
    def fn(x, w, labels):
        return F.cross_entropy(x @ w, labels)

    monkeypatch.setattr(sizing, "_MIN_ROWS", 56)
    monkeypatch.setattr(sizing, "_MIN_BYTES", 2**14)
    args = [randn(device, 249, 16), randn(device, 16, 200), torch.randint(200, (249,), device=device)]
    for _ in range(2):
        restart()
        assert_same(backend(fn), fn, args, rtol=1e-4, atol=1e-4)
    assert len(traced) == 1 and b"sum_over_rows" in stored_graphs()[0].read_bytes()


@pytest.mark.slow
def test_a_result_that_is_not_used_gets_no_cotangent(restart, traced, device):
    x = randn(device, 8, 8)
    for _ in range(2):
        restart()
        (gradient,) = torch.autograd.grad(backend(lambda x: (x.sin(), x.exp()))(x)[0].sum(), x)
        torch.testing.assert_close(gradient, x.cos())
    assert len(traced) == 1


@contextlib.contextmanager
def patched(owner, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        yield


STATES = {
    "source": lambda x: patched(source, "digest", lambda: "another"),
    "torch": lambda x: patched(torch.version, "git_version", "0"),
    "option": lambda x: options(disable="size_ranges"),
    "autocast": lambda x: torch.autocast(x.device.type, torch.bfloat16),
    "attention": lambda x: sdpa_kernel(SDPBackend.MATH),
    "cuDNN": lambda x: torch.backends.cudnn.flags(enabled=False),
    "AOTAutograd": lambda x: torch._functorch.config.patch(view_replay_for_aliased_outputs=False),
    "torch's caches": lambda x: torch.compiler.config.patch(force_disable_caches=True),
    "dump of the passes": lambda x: options(dump="program"),
}


@pytest.mark.parametrize("state", STATES)
def test_the_state_that_tracing_reads_is_in_the_key(state, restart, traced, x):
    backend(sine)(x)
    restart()
    with STATES[state](x):
        assert_same(backend(sine), sine, [x])
    assert len(traced) == 2


@pytest.mark.slow
def test_each_edit_of_one_line_is_another_graph(restart, traced, x):
    for text in ("x.abs() * 0", "x.abs() * 0.0", "x.abs() * -0.0", "x.neg() * -0.0"):
        restart()
        function = eval(f"lambda x: 1 / ({text})")
        assert_same(backend(function), function, [x])
    assert len(traced) == 4


def test_other_arguments_are_another_graph(restart, traced, x):
    for given in (x, x.t(), x[:4, :4], x.double(), x.clone().requires_grad_()):
        restart()
        assert_same(backend(lambda x: x @ x), lambda x: x @ x, [given])
    assert len(traced) == 5


@pytest.mark.slow
def test_arguments_that_share_memory_are_another_graph(restart, traced, x):
    def function(a, b):
        a.add_(1)
        return b * 2

    for shares in (False, True, False, True):
        restart()
        a = x.clone()
        b = a.view(8, 8) if shares else x.clone()
        torch.testing.assert_close(backend(function)(a, b), 2 * (x + shares))


def test_a_function_whose_code_may_change_unseen_is_not_stored(restart, traced, x):
    for factor in (2, 3):
        restart()
        opaque = torch.compiler.allow_in_graph(lambda x, factor=factor: x * factor)
        assert torch.equal(backend(lambda x: opaque(x))(x), x * factor)  # noqa: B023
    assert len(traced) == 2 and not stored_graphs()


def test_a_translation_under_other_switches_is_not_stored(restart, traced, x):
    def late(module, example_inputs):
        function = thunder_fuser.backend.thunder_fuser(module, example_inputs)
        return torch.backends.cudnn.flags(enabled=False)(function)

    backend(sine)(x)
    stored_graphs()[0].unlink()
    restart()
    torch.testing.assert_close(torch.compile(sine, backend=late)(x), sine(x))
    assert not stored_graphs()


def test_the_guards_that_a_trace_adds_hold_for_the_stored_graph(restart, traced, device, monkeypatch):
    fresh = graph_store.FreshGraph

    def fixing_the_sizes(*args):
        for node in args[-1].arguments:
            if isinstance(size := node.meta["val"], torch.SymInt):
                int(size)
        return fresh(*args)

    monkeypatch.setattr(graph_store, "FreshGraph", fixing_the_sizes)
    for lengths, traces in (((8,), 1), ((8,), 1), ((8, 9), 2)):
        restart()
        compiled = backend(sine, dynamic=True)
        for length in lengths:
            assert_same(compiled, sine, [randn(device, length, length, grad=False)])
        assert len(traced) == traces


def test_sizes_that_no_stored_translation_takes_are_traced_and_added(restart, traced, device):
    def windowed(q):
        at = torch.arange(q.shape[2], device=q.device)
        return F.scaled_dot_product_attention(q, q, q, (at <= at[:, None]) & (at > at[:, None] - 8))

    for lengths, traces in (((5,), 1), ((5, 7), 1), ((5, 12, 6), 2), ((5, 13), 2)):
        restart()
        compiled = backend(windowed, dynamic=True)
        for length in lengths:
            assert_same(compiled, windowed, [randn(device, 2, 3, length, 16, grad=False)], rtol=1e-3, atol=1e-3)
        assert len(traced) == traces


def with_text(path, old, new):
    text = disk_cache.read(path.name)
    assert old in text
    disk_cache.write(path.name, text.replace(old, new))


DAMAGES = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "no JSON": lambda path: disk_cache.write(path.name, b"\x80"),
    "an unknown class": lambda path: with_text(path, b":Translation", b":Interpretation"),
    "other wrappers": lambda path: with_text(path, b'"runtime_metadata"', b'"renamed"'),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_entry_is_a_miss_and_is_replaced(damage, restart, traced, x):
    backend(sine)(x)
    DAMAGES[damage](*stored_graphs())
    for _ in range(2):
        restart()
        assert_same(backend(sine), sine, [x])
        assert len(traced) == 2


def test_stored_guards_can_call_nothing(restart, traced, x, capsys):
    backend(sine, dynamic=True)(x)
    with_text(*stored_graphs(), b"L['t0']", b"(print('called') or L['t0'])")
    restart()
    assert_same(backend(sine, dynamic=True), sine, [x])
    assert len(traced) == 2 and "called" not in capsys.readouterr().out


def test_a_torch_without_the_private_parts_traces_each_time(restart, traced, x, monkeypatch):
    monkeypatch.delattr(internals, "aot_cache", raising=False)
    monkeypatch.setitem(sys.modules, f"{internals.__name__}.aot_cache", None)
    for _ in range(2):
        restart()
        assert_same(backend(sine), sine, [x])
    assert len(traced) == 2


def test_the_debugging_tools_see_a_stored_graph(restart, traced, x):
    def function(x):
        return x.log() @ x

    backend(function)(x)
    restart()
    with thunder_fuser.profile() as profile:
        backend(function)(x)
    loaded = {row.name for row in profile.rows if row.kind == "compilation" and "disk" in row.name}
    assert loaded == {"regions of a graph, from the disk cache", "kernels of Fusion0, from the disk cache"}
    assert any("return x.log() @ x" in line for row in profile.rows if row.kind == "kernel" for line in row.details)
    restart()
    with pytest.raises(FusionError, match=r"(?s)NaN.*return x\.log\(\) @ x"):
        backend(function, options={"check_nans": True})(x)
    assert len(traced) == 1


@pytest.mark.slow
def test_a_stored_graph_keeps_no_argument_alive(restart, traced, device):
    for _ in range(2):
        restart()
        compiled, x = backend(sine, dynamic=True), randn(device, 8, 8, grad=False)
        compiled(x)
        reference = weakref.ref(x)
        del x
        gc.collect()
        assert reference() is None
    assert len(traced) == 1
