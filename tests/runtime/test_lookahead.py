"""The kernels of a graph's later fusions compile while the first is waited for."""

import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from thunder_fuser import FusionError, fusions, options
from thunder_fuser.runtime import guesses, kernels
from thunder_fuser.scheduling.arguments import ArgumentLayout

from ..backend.support import assert_same, backend, randn
from ..frontend.support import jit


def three_fusions(x, w):
    return ((x.sin() @ w).t().exp() @ w).tanh()


@pytest.fixture
def args(device):
    return [randn(device, 8, 8, grad=False) / 4 for _ in "xw"]


@pytest.fixture(autouse=True)
def many_cores_and_no_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "_usable_cores", lambda: 4)
    monkeypatch.setattr(kernels, "_modules", type(kernels._modules)())
    monkeypatch.setattr(kernels, "_started", type(kernels._started)())
    torch.compiler.reset()


def before_compiling(monkeypatch, action):
    compiled = kernels.Build.compiled
    monkeypatch.setattr(kernels.Build, "compiled", lambda build, *rest: (action(build), compiled(build, *rest))[1])


@pytest.mark.parametrize("way", [backend, jit])
def test_all_kernels_of_a_direction_compile_at_once(way, args, scheduled, monkeypatch):
    barrier = threading.Barrier(3, timeout=30)
    before_compiling(monkeypatch, lambda _: barrier.wait())
    assert_same(compiled := way(three_fusions), three_fusions, args)
    assert len(fusions(compiled)) == len(scheduled) == 3 and not kernels._started


def test_so_do_those_of_the_backward(args, scheduled, monkeypatch):
    loss = backend(three_fusions)(args[0].requires_grad_(), args[1]).sum()
    barrier = threading.Barrier(3, timeout=30)
    before_compiling(monkeypatch, lambda _: barrier.wait())
    actual, expected = (torch.autograd.grad(each, args[0]) for each in (loss, three_fusions(*args).sum()))
    torch.testing.assert_close(actual, expected)
    assert len(scheduled) == 6 and not kernels._started


def test_nothing_is_compiled_ahead_where_that_is_disabled(args, monkeypatch):
    threads = set()
    before_compiling(monkeypatch, lambda _: threads.add(threading.current_thread()))
    with options(disable="parallel_compile"):
        assert_same(backend(three_fusions), three_fusions, args)
    assert threads == {threading.current_thread()}


def test_a_wrong_guess_costs_only_a_plan(args, scheduled, monkeypatch):
    monkeypatch.setattr(guesses, "layouts_of", lambda guessed: tuple(ArgumentLayout((0, 1)) for _ in guessed))
    assert_same(backend(three_fusions), three_fusions, args)
    assert len(scheduled) > 3


def test_a_failure_ahead_of_need_is_reported_by_its_own_fusion(args, monkeypatch):
    def fail(build):
        if "tanh" in build.source:
            raise FusionError("planted")

    before_compiling(monkeypatch, fail)
    with pytest.raises(FusionError, match="planted") as caught:
        backend(three_fusions)(*args)
    assert "g.tanh(" in caught.value.repro and "g.sin(" not in caught.value.repro


def test_a_dispatch_mode_sees_no_guess(args, scheduled):
    devices = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            devices.add(getattr(result, "device", None))
            return result

    compiled = jit(three_fusions)
    with Watch():
        compiled(*args)
    assert len(scheduled) == 3 and args[0].device in devices and torch.device("meta") not in devices


def test_kernels_still_compile_once_the_main_thread_has_ended(args, monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert_same(backend(three_fusions), three_fusions, args)
