"""Each row of the table of silent differences in docs/limits.md is true, for each way in that it names.

A program takes the function that compiles, and returns what it has seen. Its docstring starts its row.
When one comes to match eager or to warn, delete it and its row.
"""

import collections
import io
import os
import re
import tempfile
import types
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cases.check import compile_with
from tests.cases.python_state import module_with

PAGE = (Path(__file__).parents[2] / "docs/limits.md").read_text()
TABLE = [line.split(" | ") for line in PAGE.partition("## Silent differences")[2].splitlines() if line.startswith("| ")]
WAYS_IN = {case.removeprefix("| "): re.findall("jit|thunderfx|backend", ways) for case, ways, *_ in TABLE[1:]}
PROGRAMS = []


def row(program):
    PROGRAMS.append(program)
    return program


def only_in_torch_2_11():
    if torch.__version__ >= "2.12":
        pytest.skip("the row is about torch 2.11")


def before_and_after(compiled, change, *args):
    first = compiled(*args)
    change()
    return first, compiled(*args)


@row
def method_is_replaced(wrap, x):
    """A method, or a function of an imported module, is replaced"""
    model = module_with(lambda self, x: x + 1)
    return before_and_after(wrap(model), lambda: setattr(type(model), "forward", lambda self, x: x), x)


@row
def parameter_is_added(wrap, x):
    """A parameter is added"""
    model = module_with(lambda self, x: len(list(self.parameters())), first=nn.Parameter(x))
    return before_and_after(wrap(model), lambda: setattr(model, "second", nn.Parameter(x)), x)


@row
def file_changes(wrap, x):
    """The function reads a file"""
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        return before_and_after(wrap(lambda path: os.path.getsize(path)), lambda: file.write(b"0"), file.name)


@row
def printing(wrap, x):
    """`print` and logging"""
    printed = io.StringIO()
    before_and_after(wrap(lambda: print("called", file=printed)), lambda: None)
    return len(printed.getvalue())


@row
def shape_is_a_size(wrap, x):
    """`isinstance(x.shape, torch.Size)`"""
    return wrap(lambda x: isinstance(x.shape, torch.Size))(x)


@row
def grad_mode_in_a_custom_function(wrap, x):
    """`torch.is_grad_enabled()` inside a custom"""

    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + torch.is_grad_enabled()

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent

    return wrap(lambda x: Asking.apply(x))(x)


@row
def inference_mode_block(wrap, x):
    """An `inference_mode` block"""

    def fn(x):
        with torch.inference_mode():
            return x + 1

    return wrap(fn)(x).is_inference()


@row
def hook_is_added(wrap, x):
    """A first hook is added to a submodule"""
    model = module_with(lambda self, x: self.inner(x) + 1, inner=nn.Identity())
    return before_and_after(wrap(model), lambda: model.inner.register_forward_hook(lambda *call: call[-1] + 1), x)


@row
def state_that_dynamo_does_not_guard(wrap, x):
    """An attribute of a local class"""
    only_in_torch_2_11()

    class Settings:
        shift = 1

    return before_and_after(wrap(lambda x: x + Settings.shift), lambda: setattr(Settings, "shift", 2), x)


@row
def write_through_data(wrap, x):
    """An input is written through `.data`"""
    result = wrap(lambda x: (x + 1).square())(x.requires_grad_())
    x.data.add_(1)
    return torch.autograd.grad(result.sum(), x)


@row
def parameter_is_unfrozen(wrap, x):
    """A parameter is unfrozen"""
    only_in_torch_2_11()
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Tanh()).to(x.device)
    return before_and_after(wrap(model), model.requires_grad_, x)[1].requires_grad


@row
def bounded_deque(wrap, x):
    """The function appends to an outer `deque`"""
    only_in_torch_2_11()
    recent = collections.deque(maxlen=2)
    compiled = wrap(lambda x: recent.append(x * 2) or torch.stack(list(recent)).mean(0))
    return [compiled(x + step) for step in range(4)]


@row
def dirty_result_is_dropped(wrap, x):
    """The function drops the result of a custom"""

    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.mul_(2))
            return x

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * 5

    def fn(x):
        Doubling.apply(y := x + 1)
        return y * 3

    return torch.autograd.grad(wrap(fn)(x.requires_grad_()).sum(), x)


@row
def gradient_of_a_returned_intermediate(wrap, x):
    """One result is computed from another"""
    hidden, loss = wrap(lambda x: (hidden := x.sin(), hidden.square().sum()))(x.requires_grad_())
    hidden.retain_grad()
    (loss + hidden.sum()).backward()
    return hidden.grad


@row
def padded_encoder(wrap, x):
    """`nn.TransformerEncoder` gets a padding mask"""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).to(x.device).eval()
    padding = torch.tensor([[False, False, True], [False, True, True]], device=x.device)
    with torch.no_grad():
        return wrap(encoder)(torch.randn(2, 3, 8, device=x.device), src_key_padding_mask=padding)


@row
def operands_in_different_orders(wrap, x):
    """Torch's meta kernel gives other strides"""
    a, b = (x.new_ones(shape).movedim(0, -1) for shape in ((5, 10, 1), (5, 1, 10)))
    return wrap(lambda a, b: torch.copysign(a, b))(a, b).stride()


@row
def list_as_index(wrap, x):
    """A permuted tensor that needs a gradient is indexed"""
    return wrap(lambda x: x[[0, 3], ...])(x.new_ones(5, 5, 5).mT.requires_grad_()).stride()


@row
def parameter_of_an_unused_result(wrap, x):
    """Only results that the loss does not use depend on a tensor"""
    y = x.clone().requires_grad_()
    wrap(lambda x, y: (x.sin(), y.cos()))(x.requires_grad_(), y)[0].sum().backward()
    return y.grad is None


@row
def hooked_parameter_of_an_unused_result(wrap, x):
    """Only such results depend on a parameter that has a hook"""
    y, calls = x.clone().requires_grad_(), []
    y.register_hook(calls.append)
    wrap(lambda x, y: (x.sin(), y.cos()))(x.requires_grad_(), y)[0].sum().backward()
    return len(calls)


@row
def own_term_behind_an_unused_result(wrap, x):
    """A custom backward adds a term of its own"""

    class Decay(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, g):
            return g + 0.1

    used, _ = wrap(lambda x: (x.sin(), Decay.apply(x)))(x.requires_grad_())
    return torch.autograd.grad(used.sum(), x)


@row
def gradient_for_a_spent_result(wrap, x):
    """`autograd.grad` with `allow_unused=True`"""
    y = wrap(lambda x: x.sin())(x.requires_grad_())
    y.sum().backward()
    return torch.autograd.grad(wrap(lambda y: (y * y).sum())(y), y, allow_unused=True)[0] is None


@row
def unused_result_of_an_infinite_input(wrap, x):
    """The slope of an unused or stored result"""
    used, _ = wrap(lambda x, y: (x + 1, x * y))(x.requires_grad_(), torch.full_like(x, torch.inf))
    return torch.autograd.grad(used.sum(), x)


@row
def stored_object(wrap, x):
    """The function stores a new object"""

    def forward(self, x):
        self.counts = types.SimpleNamespace(calls=0)
        return x + 1

    model = module_with(forward)
    before_and_after(wrap(model), lambda: setattr(model.counts, "calls", 1), x)
    return model.counts.calls


@row
def overwritten_by_copy(wrap, x):
    """`copy_` overwrites all"""
    first, second = x.requires_grad_(), x.detach().clone().requires_grad_()
    wrap(lambda a, b: a.sin().copy_(b) * 2)(first, second).sum().backward()
    return first.grad is None


@row
def batch_norm_in_a_checkpoint(wrap, x):
    """Batch norm inside a checkpoint"""

    def fn(x, mean, variance):
        return checkpoint(lambda x: F.batch_norm(x, mean, variance, training=True).sin(), x, use_reentrant=False)

    mean = torch.zeros_like(x)
    wrap(fn)(x.repeat(2, 1).requires_grad_(), mean, x.clone()).sum().backward()
    return mean


SLOW = (dirty_result_is_dropped, padded_encoder)


def ways_in(program):
    return next((ways for case, ways in WAYS_IN.items() if case.startswith(program.__doc__)), [])


def test_each_row_has_its_program():
    assert len(WAYS_IN) == len(PROGRAMS) and all(map(ways_in, PROGRAMS))


@pytest.mark.xfail(strict=True, raises=AssertionError)
@pytest.mark.parametrize(
    ("program", "way_in"),
    [
        pytest.param(program, way, marks=[pytest.mark.slow] if position or program in SLOW else [])
        for program in PROGRAMS
        for position, way in enumerate(ways_in(program))
    ],
)
def test_it_matches_eager_or_warns(program, way_in, device):
    torch.manual_seed(0)
    expected = program(lambda fn: fn, torch.ones(2, device=device))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            actual = program(lambda fn: compile_with(way_in, fn), torch.ones(2, device=device))
        except AssertionError as error:  # An error is no silent difference.
            raise RuntimeError from error
    if not any(warning.category is RuntimeWarning for warning in caught):
        torch.testing.assert_close(actual, expected)
