"""A call that takes a short way on the host sees every change that the long way would."""

import sys

import pytest
import thunder
import torch
from torch.autograd import forward_ad

from tests.backend.support import backend
from thunder_fuser import fusions, options

from .support import jit, randn


def python_calls(call, *args):
    """The file of each Python function that runs in one call, once it is warm."""
    for _ in range(4):
        call(*args)
    files = []
    sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename) if event == "call" else None)
    try:
        call(*args)
    finally:
        sys.setprofile(None)
    return files


def test_repeated_calls_see_what_changes_between_them(device, capsys):
    model, scale = torch.nn.LayerNorm(4).to(device), [2.0]

    def fn(x):
        return model(x) * scale[0]

    jitted, x = jit(fn), randn(device, 3, 4)
    for change in (lambda: None, lambda: scale.__setitem__(0, 3.0), lambda: model.weight.detach().mul_(2)):
        change()
        for _ in range(5):
            results = [f(x) for f in (jitted, fn)]
            torch.testing.assert_close(*((y, torch.autograd.grad(y[:, 0].sum(), x)) for y in results))
    assert (thunder.cache_misses(jitted), thunder.cache_hits(jitted)) == (2, 13)
    thunder.compile_stats(jitted).interpreter_cache.clear()
    for _ in range(4):
        jitted(x)
    assert thunder.cache_misses(jitted) == 3
    with options(debug="print_repros"):
        jitted(x)
    assert "Repro(" in capsys.readouterr().out
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        jitted(forward_ad.make_dual(x, x.detach()))
    with torch.no_grad():
        assert not jitted(x).requires_grad and not torch.is_grad_enabled()


def with_default_dtype(call):
    torch.set_default_dtype(torch.float64)
    try:
        return call()
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_hit_follows_torchs_global_state(device):
    def fn(x, w):
        return (x @ w).sin(), torch.ones(2) * 2

    def results(function):
        x = torch.ones(12, 12, device=device, requires_grad=True)
        states = [
            lambda call: call(),
            lambda call: torch.no_grad()(call)(),
            lambda call: torch.autocast(device, torch.bfloat16)(call)(),
            lambda call: torch.autocast(device, torch.float16)(call)(),
            with_default_dtype,
        ]
        found = (state(lambda: function(x, x.detach().clone())) for state in states * 2)
        return [(y.dtype, y.requires_grad, constant.dtype) for y, constant in found]

    jitted = jit(fn)
    assert results(jitted) == results(fn) and fusions(jitted)
    assert (thunder.cache_misses(jitted), thunder.cache_hits(jitted)) == (5, 5)


def test_a_hit_follows_the_default_device(device):
    jitted, x = jit(lambda x: (x.sin(), torch.empty(2))), randn(device, 2, grad=False)
    assert [jitted(x)[1].device.type for _ in range(3)] == ["cpu"] * 3
    with torch.device("meta"):
        assert jitted(x)[1].is_meta


@pytest.mark.parametrize("other", [torch.ones(3), torch.ones(2, 1), torch.ones(2).double(), 2, 2.0, True], ids=repr)
def test_other_arguments_get_another_trace(other, device):
    jitted, x = jit(lambda x, y: x.sum() * y), torch.ones(2, dtype=torch.int64, device=device)
    is_tensor = isinstance(other, torch.Tensor)
    for y in [torch.ones(2, device=device) if is_tensor else 1] * 3 + [other.to(device) if is_tensor else other]:
        torch.testing.assert_close(jitted(x, y), x.sum() * y)
    assert thunder.cache_misses(jitted) == 2


def test_arguments_that_begin_to_share_memory(device):
    def fn(a, b):
        a.add_(1)
        return b * 2

    jitted = jit(fn)
    for shares in (False, False, False, True, False):
        a = torch.ones(4, device=device)
        assert jitted(a, a.view(4) if shares else a.clone()).tolist() == [4 if shares else 2] * 4


def in_aot_autograd(files):
    return any("runtime_wrappers" in file for file in files)


def test_aot_autograd_is_skipped_where_it_only_passes_things_on(device):
    compiled, x = backend(lambda x: x.mul_(1).sin()), randn(device, 4, grad=False)
    assert not in_aot_autograd(python_calls(compiled, x))
    version = x._version
    torch.testing.assert_close(compiled(x), x.sin())
    assert x._version > version and fusions(compiled)


def switches_gradients_off(x):
    y = x.sin()
    torch.set_grad_enabled(False)
    return y


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (lambda x: (x.sin(), x[1:]), {}),
        (switches_gradients_off, {}),
        (lambda x: x.sin(), {"dynamic": True}),
    ],
    ids=["view", "grad mode", "dynamic axes"],
)
def test_it_is_not_skipped_where_it_has_work(fn, options, device):
    def observed(function):
        with torch.enable_grad():
            x = torch.ones(4, device=device)
            results = function(x)
            return results, x, torch.is_grad_enabled()

    compiled = backend(fn, **options)
    assert in_aot_autograd(python_calls(observed, compiled))
    torch.testing.assert_close(observed(compiled), observed(fn))


def test_each_compiled_function_has_its_own_last_call(device):
    def fn(x, twice):
        return x.sin().sin() if twice else x.sum()

    first, second, x = backend(fn), backend(fn), randn(device, 4, grad=False)
    for _ in range(2):
        for twice in (True, False):
            first(x, twice), second(x, not twice)
            sums = [any(node.op == "sum" for node in fusions(each)[0].graph.nodes) for each in (first, second)]
            assert sums == [not twice, twice]


def test_the_backend_refuses_a_tangent_in_any_call(device):
    compiled, x = backend(lambda x: x.sin()), randn(device, 4, grad=False)
    for _ in range(3):
        compiled(x)
    with forward_ad.dual_level():
        torch.testing.assert_close(compiled(x), x.sin())
        with pytest.raises(NotImplementedError, match="forward-mode"):
            compiled(forward_ad.make_dual(x, torch.ones_like(x)))
