import subprocess
import sys

import pytest
import thunder
import torch
from thunder.extend import FUEL_LEVEL

from tests.frontend.support import assert_matches_eager, fake, jit, randn, traced, work
from thunder_fuser import fuser_ex, fusions, options, why_unfused


def test_import_registers_the_executor_in_either_order_and_changes_nothing_else():
    script = """
import sys, torch, thunder_fuser
assert "thunder" not in sys.modules
import thunder
assert thunder.get_executor("thunder_fuser") is thunder_fuser.fuser_ex
assert thunder_fuser.fuser_ex not in thunder.get_default_executors()
assert thunder.DebugOptions(print_repros=True).print_repros
assert not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)


def test_cpu_tensors_need_the_emulator(monkeypatch):
    monkeypatch.delenv("THUNDER_FUSER_ENABLE", raising=False)
    jitted = jit(lambda x: x.sin() + 1)
    x = torch.randn(4, requires_grad=True)
    torch.testing.assert_close(jitted(x), x.sin() + 1)
    assert not fusions(jitted)
    assert all("THUNDER_FUSER_ENABLE=emulator" in reason for reason in why_unfused(jitted)) and why_unfused(jitted)


@pytest.mark.parametrize(
    ("fn", "dtype", "reason"),
    [
        (lambda x: x.i0(), torch.float32, "i0 has no kernel form"),
        (lambda x: x @ x, torch.float32, "THUNDER_FUSER_ENABLE=matmul"),
        (lambda x: x + x, torch.complex64, "complex64 is not supported"),
        (lambda x: x.diagonal(), torch.float32, "eager returns a view"),
    ],
)
def test_a_refusal_has_a_reason(fn, dtype, reason):
    jitted = traced(fn, fake(4, 4, dtype=dtype, grad=False))
    assert "fusion" not in work(jitted)
    assert any(reason in given for given in why_unfused(jitted))


def test_the_segments_dump_says_why_nothing_was_fused(capsys):
    with options(dump="segments"):
        traced(lambda x: x.i0(), fake(4, grad=False))
    assert "i0 has no kernel form" in "".join(capsys.readouterr())


def test_symbolic_shapes_are_declined(device):
    jitted = jit(lambda x: (x * 2).sum(-1), cache="symbolic values")
    for rows in (4, 5, 1):
        x = randn(device, rows, 3, grad=False)
        torch.testing.assert_close(jitted(x), (x * 2).sum(-1))
    assert not fusions(jitted)
    assert any("symbolic" in reason for reason in why_unfused(jitted))


def test_an_earlier_executor_keeps_its_ops():
    jitted = thunder.jit(lambda x: x.sin() + x.cos(), executors=["torch", fuser_ex])
    thunder.compile_data(jitted).get_computation_and_inputs(fake(4, grad=False))
    assert work(jitted) == ["sin", "cos", "add"]


@pytest.mark.parametrize("order", [1, -1])
def test_beside_another_fusion_executor(order, device):
    def fn(x, state):
        state.add_(1)
        return (x.sin() * state) @ x.cos() * 2

    def wrap(fn):
        return thunder.jit(fn, executors=[fuser_ex, "torchcompile_xentropy"][::order])

    assert_matches_eager(fn, randn(device, 4, 4), randn(device, 4, 4, grad=False), wrap=wrap)


def test_a_cpu_scalar_is_passed_by_value(monkeypatch):
    monkeypatch.delenv("THUNDER_FUSER_ENABLE", raising=False)
    jitted = traced(lambda x, gain: x * gain + (gain * 2), fake(4, grad=False), torch.tensor(2.0, dtype=torch.float64))
    (fusion,) = fusions(jitted)
    assert sorted(node.op for node in fusion.graph.inputs) == ["input", "scalar", "scalar"]


def test_matmuls_join_a_region_only_on_request(device):
    def fn(x, w):
        return torch.nn.functional.linear(x.sin(), w).relu() @ w

    args = randn(device, 12, 4), randn(device, 4, 4)
    with options(enable="matmul"):
        jitted = assert_matches_eager(fn, *args)
    assert work(jitted) == work(jitted, backward=True) == ["fusion"]
    assert "aten" in {segment.scheduler for segment in fusions(jitted)[0].segments}


@pytest.mark.parametrize("fuel", [0, 1, 2])
def test_fuel_limits_the_fusions_and_keeps_the_results(fuel, device):
    def fn(x, w):
        return torch.nn.functional.silu(x * 2) @ w + 1

    x, w = randn(device, 4, 4), randn(device, 4, 4)
    fuser_ex.set_fuel(fuel)
    try:
        jitted = jit(fn)
        actual = torch.autograd.grad(jitted(x, w).square().sum(), (x, w))
    finally:
        fuser_ex.set_fuel(FUEL_LEVEL.UNLIMITED)
    assert len(fusions(jitted)) == fuel and "the optimization fuel ran out" in why_unfused(jitted)
    torch.testing.assert_close(actual, torch.autograd.grad(fn(x, w).square().sum(), (x, w)))


def test_a_forgotten_executor_is_a_reason(device):
    jitted = thunder.jit(torch.sin, executors=[])
    jitted(torch.ones(4, device=device))
    assert why_unfused(jitted) == ["fuser_ex is not among the executors"]


def test_bad_fuel_is_an_error():
    with pytest.raises(ValueError, match="fuel"):
        fuser_ex.set_fuel(-1)


def test_signed_zeros_stay_apart(device):
    assert_matches_eager(lambda x: 1 / (x * 0.0) - 1 / (x * -0.0), torch.ones(4, device=device))


def test_results_have_eager_strides_and_aliases(device):
    def fn(x):
        return x.t().sin(), x.t(), x[0].expand(3, 6), x.t().contiguous(), x.repeat(1, 1), x + 1, x + 1

    x = randn(device, 4, 6, grad=False)
    jitted = jit(fn)
    ours, theirs = [x, *jitted(x)], [x, *fn(x)]

    def sharing(tensors):
        return [[a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a in tensors] for b in tensors]

    assert work(jitted) == ["fusion"]
    assert [a.stride() for a in ours] == [b.stride() for b in theirs]
    assert sharing(ours) == sharing(theirs)


def test_indexing_is_fused(device):
    def fn(x, rows, columns):
        embedded = torch.nn.functional.embedding(rows, x, padding_idx=0)
        return x[rows - 2], x.gather(1, columns), x.take_along_dim(columns, 1), embedded, x.argmax(1), x.std(0)

    rows, columns = torch.tensor([[3, 0], [1, 1]], device=device), torch.randint(6, (4, 2), device=device)
    assert work(assert_matches_eager(fn, randn(device, 4, 6, grad=False), rows, columns)) == ["fusion"]


def test_a_repro_names_the_users_line_in_both_directions(device):
    def fn(x):
        return x.sin() * x  # The line to find.

    for fusion in fusions(assert_matches_eager(fn, randn(device, 4))):
        assert "# The line to find." in fusion.repro()


def test_fusions_are_those_of_the_last_call(device):
    jitted = jit(lambda x: x.sin() * x)
    for size in (4, 5, 4):
        jitted(randn(device, size))
    assert [fusion.graph.outputs[0].shape for fusion in fusions(jitted)] == [(4,), (4,)]


def test_fusions_of_a_plain_function_is_an_error():
    with pytest.raises(TypeError, match="not compiled by Thunder"):
        fusions(lambda x: x)
