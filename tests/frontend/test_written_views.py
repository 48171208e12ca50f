"""In-place ops that autograd has to follow across the edge of a compiled call, or across a cut of thunderfx."""

import pytest
import torch
import torch.nn.functional as F

from tests.frontend.support import assert_matches_eager, copies, fx, jit, observe, randn
from tests.frontend.test_host_time import python_calls
from thunder_fuser import fusions, why_unfused

pytestmark = pytest.mark.usefixtures("eager_for_inductor")
graph_break = torch._dynamo.graph_break
slow = pytest.mark.slow


def cases(table, quick):
    return [pytest.param(fn, id=name, marks=() if name in quick else slow) for name, fn in table.items()]


def add_to_slice(y, x):
    y[:, :2] += x[:, 2:].sin()


def replace_slice(y, x):
    y[:, :2] = y[:, :2].sigmoid() * 2


def list_then_slice(y, x):
    y[:, [0, 2]] *= 3
    y[:, 1::2].clamp_(0, 1)


def under_an_older_view(y, x):
    row = y[0]
    y.mul_(torch.special.i0e(x))
    return row * 3


def after_a_reader(y, x):
    read = (y + 1).sin()
    y.T[1].add_(x[:, 0])
    return read


def also_under_no_grad(y, x):
    with torch.no_grad():
        y[0].clamp_(0, 1)
    y[1] += x[0]


def beside_chunks(y, x):
    left, right = y.chunk(2, 1)
    y[:, :2] += left + right


def through_data(y, x):
    alias = y.data
    alias += x
    return alias * 2


def through_data_under_a_view(y, x):
    row = y[0]
    y.data.mul_(2)
    return row * row


WRITES = {fn.__name__: fn for fn in (add_to_slice, replace_slice, list_then_slice, under_an_older_view, after_a_reader)}
WRITES |= {fn.__name__: fn for fn in (also_under_no_grad, beside_chunks, through_data, through_data_under_a_view)}
WRITES |= {
    "copy": lambda y, x: y[:2].copy_(x[1:] * 2),
    "no view": lambda y, x: (y + 1).sin() * y.add_(x),
    "relu": lambda y, x: F.relu(y[:, 1:], inplace=True),
    "foreach": lambda y, x: torch._foreach_add_([x * 3, y[:2]], [x, x[1:]]),
}


def after_a_break(write):
    def fn(x):
        y = x * 2
        graph_break()
        result = write(y, x)
        return y * x, *([result] if isinstance(result, torch.Tensor) else [])

    return fn


@pytest.mark.filterwarnings("error:Thunder does not differentiate")
@pytest.mark.parametrize("write", cases(WRITES, ("add_to_slice", "copy", "under_an_older_view", "after_a_reader")))
def test_a_write_with_a_view_to_a_tensor_from_an_earlier_piece(write, device):
    compiled = assert_matches_eager(after_a_break(write), randn(device, 3, 4), wrap=fx)
    assert any("runs eagerly" in reason for reason in why_unfused(compiled))


@slow
@pytest.mark.parametrize("write", [add_to_slice, list_then_slice, through_data, through_data_under_a_view])
def test_such_a_write_beside_the_real_inductor(write, device, monkeypatch):
    monkeypatch.undo()
    assert_matches_eager(after_a_break(write), randn(device, 3, 4), wrap=fx)


def test_a_slice_of_a_buffer_takes_a_tracked_value(device):
    def fn(cache, x):
        cache[:2].copy_(x * 2)
        return (x @ cache.T).softmax(-1)

    assert_matches_eager(fn, randn(device, 5, 4, grad=False), randn(device, 2, 4), wrap=fx)


@slow
def test_a_written_argument_that_is_a_view_of_another(device):
    def write(row, whole, x):
        row.add_(x)
        return whole.sin()

    def step(function):
        return lambda w, x: function((whole := w * 2)[0], whole, x)

    args = randn(device, 3, 4), randn(device, 4)
    torch.testing.assert_close(observe(step(fx(write)), copies(args)), observe(step(write), copies(args)))


def test_a_view_after_the_last_write_stays_with_thunder(device):
    def write(y, x):
        y += x.sin()
        return y.flatten().sin()

    (reason,) = why_unfused(assert_matches_eager(after_a_break(write), randn(device, 3, 4), wrap=fx))
    assert "went to Inductor: iadd" in reason


RESULTS = {
    "linear": lambda x, w: (F.linear(x.sin(), w, w[0]),),
    "transposed": lambda x, w: ((x * 2).mT,),
    "slice": lambda x, w: ((x * 2)[:, -1],),
    "frozen": lambda x, w: (F.linear(x.detach().sin(), w.detach(), w[0].detach()),),
    "constant": lambda x, w: ((x > 0).float().view(-1), x.sin()),
    "twice": lambda x, w: (y := (x * 2).view(-1), y),
    "beside its detached self": lambda x, w: (y := (x * 2).view(-1), y.detach()),
}


@pytest.mark.parametrize("wrap", [jit, pytest.param(fx, marks=slow)])
@pytest.mark.parametrize("fn", cases(RESULTS, ("linear", "transposed")))
def test_the_caller_writes_to_a_view_of_an_intermediate(fn, wrap, device):
    def step(function):
        def run(x, w):
            results = function(x, w)
            results[0].add_(w.sum()).relu_()
            return results

        return run

    compiled, args = wrap(fn), [randn(device, 2, 3, 4), randn(device, 4, 4)]
    for _ in range(4):  # The later calls take shorter ways on the host.
        torch.testing.assert_close(observe(step(compiled), copies(args)), observe(step(fn), copies(args)))
    assert fusions(compiled)


def test_the_caller_adds_to_the_result_of_a_frozen_layer(device):
    x, w, bias = randn(device, 2, 3, 4, grad=False), randn(device, 4, 4, grad=False), randn(device, 4)
    result = jit(lambda x, w: F.linear(x.sin(), w, w[0]))(x, w)
    result += bias
    assert torch.autograd.grad(result.sum(), bias)[0].tolist() == [6] * 4


def test_a_write_to_a_view_of_what_the_backward_reads_raises(device):
    result = jit(lambda x: (x @ x).cumsum(0).exp().T)(randn(device, 4, 4))
    result.mul_(2)
    with pytest.raises(RuntimeError, match=r"(?s)modified by an inplace.*after `backward`"):
        result.sum().backward()


@pytest.mark.parametrize("fn", [lambda x: ((y := x * 2)[0], y), lambda x: (x[0], x * 2)], ids=["result", "input"])
def test_a_view_of_what_the_caller_holds_cannot_be_written(fn, device):
    view, _ = jit(fn)(randn(device, 2, 2) * 2)
    with pytest.raises(RuntimeError, match="is a view"):
        view.mul_(2)


def test_only_a_call_that_may_return_a_view_looks_for_one(device):
    def fn(x, w):
        product = F.linear(x.sin(), w, w[0])
        return product.mT if x.ndim == 3 else product, x.cos().sum(-1, keepdim=True)

    compiled, w = jit(fn), randn(device, 4, 4)
    for shape in ((3, 4), (2, 3, 4)):
        files = python_calls(compiled, randn(device, *shape), w)
        assert any(file.endswith("result_views.py") for file in files) == (len(shape) == 3)


def item_of_detached(h, x):
    (h := h.detach())[:, 0] = x[:, 1]
    return h * 2


def all_items(h, x):
    h[:] = x
    return h * x


REACHES = {
    "item": item_of_detached,
    "constant": lambda h, x: h.detach().add_(1) * 2,
    "all items": all_items,
    "floor": lambda h, x: h.floor() * x,
    "zeroed": lambda h, x: h.zero_() * x,
}


@pytest.mark.parametrize("wrap", [jit, pytest.param(fx, marks=slow)])
@pytest.mark.parametrize("rest", cases(REACHES, ("item", "all items", "floor")))
def test_a_gradient_is_none_or_zero_as_in_eager(rest, wrap, device):
    def fn(x, w):
        return rest(x @ w, x)

    def gradients(function):
        result = function(*args)
        return result.requires_grad and torch.autograd.grad(result.sum(), args, allow_unused=True)

    args = randn(device, 3, 4), randn(device, 4, 4)
    torch.testing.assert_close(gradients(compiled := wrap(fn)), gradients(fn))
    assert fusions(compiled)


def add_to(part, x):
    part.add_(x)
    return (x * 2).sum()


def tripled(part):
    return (part * 3).sum()


@pytest.mark.parametrize("reader", [jit, lambda fn: fn], ids=["compiled", "eager"])
@pytest.mark.parametrize("axis", [0, pytest.param(1, marks=slow)])
def test_a_gradient_passes_beside_the_writes_of_calls_whose_backward_is_over(axis, reader, device):
    def gradients(write, read):
        w, x = (torch.ones(shape, device=device, requires_grad=True) for shape in ((3, 3), 3))
        buffer = w + 1
        for at in range(2):
            write(buffer.select(axis, at), x).backward()
        read(buffer.select(axis, 2)).backward()
        return w.grad, x.grad

    torch.testing.assert_close(gradients(compiled := jit(add_to), reader(tripled)), gradients(add_to, tripled))
    assert fusions(compiled)


def test_a_gradient_for_a_written_view_whose_backward_is_over_raises(device):
    buffer = randn(device, 3, 3) + 1
    jit(add_to)(buffer[0], randn(device, 3)).backward()
    for read in (jit(tripled), tripled):
        with pytest.raises(RuntimeError, match="second time"):
            read(buffer[:, 0]).backward()


def test_a_row_for_each_step_does_not_tie_later_steps_to_it(device):
    def steps(function):
        w, rows = torch.ones(4, device=device, requires_grad=True), torch.zeros(3, 4, device=device)
        for at in (0, 1, 2, 0):
            function(rows[at], w.exp()).backward()  # The node of `exp` frees what it has saved.
        return w.grad, rows.detach()

    torch.testing.assert_close(steps(jit(add_to)), steps(add_to))


def test_a_write_through_data_in_a_later_piece_is_explained(device):
    def fn(x, scale):
        result = x * scale
        scale.data.add_(1)
        return result

    def counting(piece, args):
        """Inductor counts a write through `.data` as one to the tensor."""
        return lambda scale: (piece(scale), torch.autograd.graph.increment_version(scale))[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._inductor, "compile", counting)
        result = fx(fn)(randn(device, 4), randn(device, 4, grad=False))
    with pytest.raises(RuntimeError, match=r"even through `\.data`\. Write before the tensor is used"):
        result.sum().backward()
