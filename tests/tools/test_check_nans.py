"""`check_nans` names the op, the line and the element at which a NaN begins."""

import math
import re
from pathlib import Path

import pytest
import thunder
import torch
import torch.nn.functional as F

from tests.backend.support import backend
from tests.frontend.support import jit
from thunder_fuser import FusionError, fusions, options
from thunder_fuser.fusion import Fusion

from .support import graph_of, loaded, plant_here


@pytest.fixture
def checked():
    with options(debug="check_nans"):
        yield


def complaint(call, *args):
    with pytest.raises(FusionError) as raised:
        call(*args)
    return raised.value.args[0]


def line_of(text):
    (number,) = (n for n, line in enumerate(Path(__file__).read_text().splitlines(), 1) if line.strip() == text)
    return f"test_check_nans.py:{number}: {text}"


class PlantedRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, radicand):
        ctx.save_for_backward(radicand)
        return x * 2

    @staticmethod
    def backward(ctx, cotangent):
        (radicand,) = ctx.saved_tensors
        root = torch.sqrt(radicand)
        return cotangent * root, None


class FourLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, radicand):
        for number, layer in enumerate(self.layers):
            x = x + torch.tanh(layer(x))
            if number == 1:
                x = PlantedRoot.apply(x, radicand)
        return x


def test_a_planted_root_in_the_backward_of_four_layers(way, device, checked):
    compiled, x = way(FourLayers().to(device)), torch.randn(4, 8, device=device)
    radicand = torch.ones(4, 8, device=device)
    compiled(x, radicand).sum().backward()
    radicand[2, 5] = -4
    message = complaint(compiled(x, radicand).sum().backward)
    if "Inductor" in message:  # Under thunderfx, Thunder cannot trace the function.
        assert way.__name__ == "fx" and "backward" in message and "element [2, 5]" in message
        assert "(`x = PlantedRoot.apply(x, radicand)`)" in message
    else:
        assert "backward, makes a NaN: sqrt(-4), at element [2, 5] of shape [4, 8]" in message
        has_inner_lines = way.__name__ != "backend" or torch.__version__ >= "2.11"
        assert (
            line_of("root = torch.sqrt(radicand)" if has_inner_lines else "x = PlantedRoot.apply(x, radicand)")
            in message
        )


def test_a_forward_names_the_op_that_makes_it_and_not_those_that_pass_it_on(way, device, checked):
    def fn(x):
        shifted = x - 1
        logarithm = shifted.log()
        return (logarithm * 2).sum(0).exp()

    x = torch.full((3, 4), 2.0, device=device)
    x[1, 2] = 0.5
    message = complaint(way(fn), x)
    assert "forward, makes a NaN: log(-0.5), at element [1, 2] of shape [3, 4]" in message
    assert message.endswith(line_of("logarithm = shifted.log()"))


def test_a_gradient_is_named_with_the_line_of_its_forward(way, device, checked):
    def fn(x):
        squares = x * x
        norms = squares.sum(1).sqrt()
        return norms + 1

    x = torch.tensor([[1.0, 2], [0, 0]], device=device, requires_grad=True)
    message = complaint(way(fn)(x).sum().backward)
    assert re.search(r"backward, makes a NaN: mul\((0, inf|inf, 0)\), at element \[1, 0\]", message)
    assert line_of("squares = x * x") in message


def test_a_nan_that_is_discarded_is_no_error_and_no_cause(way, device, checked):
    def fn(x, y):
        safe = torch.where(x > 0, x.sqrt(), 0)
        return safe + y.acos()

    compiled, x = way(fn), torch.tensor([-1.0, 4], device=device)
    compiled(x, torch.ones(2, device=device))
    assert fusions(compiled)
    assert "acos(3), at element [1]" in complaint(compiled, x, torch.tensor([1.0, 3], device=device))


def test_infinities_in_a_mask_are_no_error_unless_a_whole_row_is_masked(way, device, checked):
    def attend(scores, mask):
        return F.softmax(scores + mask, -1)

    compiled, scores = way(attend), torch.randn(4, 4, device=device, requires_grad=True)
    mask = torch.full((4, 4), -math.inf, device=device).triu(1)
    compiled(scores, mask).square().sum().backward()
    assert len(fusions(compiled)) == 2
    mask[2] = -math.inf
    message = complaint(compiled, scores, mask)
    assert "sub(-inf, -inf), at element [2, 0]" in message and line_of("return F.softmax(scores + mask, -1)") in message


def project(x, w):
    product = x @ w
    return product.tanh()


def test_a_nan_from_outside_is_reported_as_such(way, device, checked):
    x = torch.ones(2, 2, device=device)
    x[1, 0] = math.nan
    message = complaint(way(lambda x: x.sin() * 2), x)
    assert "was given a NaN, at element [1, 0]" in message and "came from outside the compiled code" in message
    assert "most likely from outside" in complaint(way(project), x, torch.ones(2, 2, device=device))


def test_a_nan_from_a_library_call_is_reported_as_such(way, device, checked):
    x, w = torch.full((2, 2), math.inf, device=device), torch.zeros(2, 2, device=device)
    message = complaint(way(project), x, w)
    assert re.search("came from the library call (matmul|mm)", message) and line_of("product = x @ w") in message


def test_a_nan_that_a_last_library_call_makes_is_reported(way, device, checked):
    def fn(x, w):
        return x.exp() @ w

    x, w = torch.full((2, 2), 1000.0, device=device), torch.zeros(2, 2, device=device)
    message = complaint(compiled := way(fn), x, w)
    assert "forward returns a NaN, at element [0, 0] of shape [2, 2]" in message
    assert re.search("from the library call (matmul|mm)", message) and line_of("return x.exp() @ w") in message
    result = compiled(x * 0, w.requires_grad_())
    message = complaint(result.backward, torch.tensor([[math.inf, 0], [-math.inf, 0]], device=device))
    assert re.search("backward returns a NaN.* library call .*(matmul|mm)", message)


def test_a_nan_in_a_cotangent_is_from_outside(way, device, checked):
    result = way(lambda x: x.sin())(torch.ones(2, device=device, requires_grad=True))
    message = complaint(result.backward, torch.tensor([0, math.nan], device=device))
    assert "backward, was given a NaN, at element [1]" in message and "from outside" in message


@pytest.mark.parametrize(
    "wrap",
    [
        lambda fn, **entries: jit(fn, debug_options=thunder.DebugOptions(**entries)),
        lambda fn, **entries: backend(fn, options=entries),
    ],
)
def test_the_saved_repro_has_the_inputs_from_before_an_update_and_fails_alike(wrap, device, tmp_path):
    x = torch.tensor([4.0, 1, -9], device=device)
    message = complaint(wrap(lambda x: x.sqrt_(), check_nans=True, save_repros=tmp_path), x)
    path = Path(message.rpartition("Its repro with the real inputs is ")[2])
    assert "sqrt(-9), at element [2]" in complaint(loaded(path.read_text(), path).check)


def test_a_nan_that_only_the_kernel_makes_is_not_blamed_on_an_op(device, checked, monkeypatch):
    plant_here(monkeypatch, "nan")
    x = torch.ones(4, device=device)
    assert "do not make one by one" in complaint(Fusion("f", graph_of(lambda g, x: g.erf(x), x), x.device), x)


def test_off_a_nan_is_a_result(way, device):
    assert way(lambda x: x.sqrt())(-torch.ones(2, device=device)).isnan().all()


@pytest.mark.gpu
def test_nothing_is_read_under_graph_capture(way, checked):
    compiled, x = way(lambda x: x.sqrt()), torch.ones(4, device="cuda")
    compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(x)
    x.fill_(4)
    graph.replay()
    assert result.eq(2).all()


def attention_with_a_hidden_row(x, v, hidden):
    return F.softmax(x.masked_fill(hidden, -math.inf), -1).masked_fill(hidden, 0.0) @ v


def test_a_nan_that_is_only_saved_and_then_dropped_is_no_error(way, device, checked):
    x, v = torch.randn(2, 4, 4, device=device)
    hidden = (torch.arange(4, device=device) == 1)[:, None].expand(4, 4)
    compiled = way(attention_with_a_hidden_row)
    compiled(x.requires_grad_(), v, hidden).sum().backward()
    assert fusions(compiled) and x.grad.isfinite().all()


def test_a_nan_that_is_only_saved_is_named_once_it_spoils_a_gradient(way, device, checked):
    def guarded(x):
        root = torch.sqrt(x.sum(1))
        return torch.where(root.isnan(), 0.0, root)

    result = way(guarded)(torch.full((4, 64), -1.0, device=device, requires_grad=True))
    assert "makes a NaN: sqrt(-64)" in complaint(result.sum().backward)


def test_old_nans_in_an_updated_buffer_are_no_error(way, device, checked):
    def append(cache, x):
        cache[:2].copy_(x.sqrt())
        return cache[:2].sum(0)

    compiled, x = way(append), torch.ones(2, 8, device=device)
    cache = torch.full((4, 8), math.nan, device=device)
    assert compiled(cache, x).tolist() == [2.0] * 8 and fusions(compiled)
    assert "sqrt(-1)" in complaint(compiled, cache, -x)


def test_a_nan_that_another_one_selects(device, checked):
    def fallback(x):
        root = (x - 5).sqrt()
        return torch.where(root.isnan(), (x - 7).log(), root)

    assert "makes a NaN: log(-6)" in complaint(backend(fallback), torch.ones(8, device=device))
