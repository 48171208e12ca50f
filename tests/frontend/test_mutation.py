import gc
import weakref

import pytest
import thunder
import torch
import torch.nn.functional as F

from tests.frontend.support import assert_matches_eager, copies, fx, jit, launches, observe, randn, work
from thunder_fuser import fusions


def view_made_before_the_write(x, y):
    view = x.t()
    x.add_(y)
    return view * 2


def view_made_after_the_write(x, y):
    x.mul_(y)
    view = x.t()
    view.add_(1)
    return view


def equal_tensors_written_apart(x, y):
    a, b = torch.zeros_like(x), torch.zeros_like(x)
    a[0].add_(y[0])
    return a + 2 * b


def shifted_onto_itself(x, y):
    x[1:].copy_(x[:-1] * 2)
    return x + y


def swapped(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return x - y


def read_by_a_matmul_between_writes(x, y):
    x.add_(1)
    product = x @ y
    x.mul_(2)
    return product + x


def source_is_written_afterwards(x, y):
    x.copy_(y)
    y.add_(1)
    return x * y


@pytest.mark.parametrize(
    "fn",
    [
        view_made_before_the_write,
        view_made_after_the_write,
        equal_tensors_written_apart,
        shifted_onto_itself,
        swapped,
        read_by_a_matmul_between_writes,
        source_is_written_afterwards,
    ],
)
def test_writes_follow_eager(fn, device):
    assert_matches_eager(fn, randn(device, 4, 4, grad=False), randn(device, 4, 4, grad=False))


VIEWS = {
    "T": lambda x, row: x.T,
    "mT": lambda x, row: x.mT,
    "narrow": lambda x, row: x.narrow(0, 1, 2),
    "diagonal": lambda x, row: x.diagonal(),
    "rank_0_index": lambda x, row: x[row, :],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_the_backward_sees_a_write_through_or_under_any_view(view, device):
    def fn(x, w, row):
        under, through = x * 2, x * 3
        older = view(under, row)
        under.add_(1)
        view(through, row).add_(1)
        return older * w, through * w, view(x * w, row).sin()

    assert_matches_eager(fn, randn(device, 4, 4, grad=False), randn(device, 4), torch.tensor(1, device=device))


@pytest.mark.parametrize(
    "update",
    [
        lambda h, y: h.cumsum_(0),
        lambda h, y: h.copy_(h.i0()),
        lambda h, y: h.copy_(y + h),
        lambda h, y: h.copy_(h @ y),
        lambda h, y: h.masked_fill_(y > 0, 1),
        lambda h, y: h.copy_(h.gather(0, (y > 0).long())),
    ],
    ids=["scan", "call", "second_operand", "matmul", "mask", "gather"],
)
def test_a_write_to_an_intermediate_keeps_its_strides(update, device):
    def fn(x, y):
        h = x.t() * 2
        update(h, y)
        h.t().view(-1).add_(1)
        return h

    args = randn(device, 4, 4, grad=False), randn(device, 4, 4, grad=False)
    assert assert_matches_eager(fn, *args)(*args).stride() == (1, 4)


def test_a_write_stays_after_a_read_under_thunderfx(device):
    def fn(x, y):
        read = x + (y @ y).sin() @ y
        x.copy_(y)
        return read

    args = randn(device, 4, 4, grad=False), randn(device, 4, 4, grad=False)
    assert_matches_eager(fn, *args, wrap=fx)


@pytest.mark.parametrize("second", [slice(4, 8), slice(2, 6), slice(0, 4)])
def test_arguments_on_one_storage(second, device):
    def fn(a, b):
        before = b * 2
        a.add_(1)
        return before + b

    ours, theirs = (torch.arange(8.0, device=device) for _ in range(2))
    jitted = jit(fn)
    torch.testing.assert_close(jitted(ours[:4], ours[second]), fn(theirs[:4], theirs[second]))
    torch.testing.assert_close(ours, theirs)
    assert fusions(jitted)


def test_a_gradient_through_a_written_view_gets_a_warning(device):
    def fn(x, y):
        t = x * 2
        t[1:].mul_(y)
        return t * 2

    with pytest.warns(RuntimeWarning, match="in-place op on a view or its base at .*test_mutation.py"):
        jit(fn)(randn(device, 4), randn(device, 3))


def test_the_backward_sees_an_input_as_it_was_before_the_write(device):
    def fn(state, w):
        result = (state * 2) * w
        state.add_(1)
        return result

    assert_matches_eager(fn, randn(device, 4, grad=False), randn(device, 4))


def test_gradients_pass_through_in_place_ops(device):
    def fn(x, w):
        h = x @ w
        h.mul_(x)
        h += w
        return F.silu(h, inplace=True).relu_()

    assert_matches_eager(fn, randn(device, 4, 4), randn(device, 4, 4))


def test_an_optimizer_step_is_one_kernel(device):
    def step(*state):
        with torch.no_grad():
            for p, g, m, v in zip(*[iter(state)] * 4, strict=False):
                p.mul_(0.99)
                m.lerp_(g, 0.1)
                v.mul_(0.999).addcmul_(g, g, value=0.001)
                p.addcdiv_(m, v.sqrt().add_(1e-8), value=-0.01)

    shapes = [(8, 8), (12,)]
    state = [torch.rand(shape, device=device).requires_grad_(i == 0) for shape in shapes for i in range(4)]
    expected = [x.detach().clone() for x in state]
    jitted = jit(step)
    jitted(*state)
    step(*expected)
    torch.testing.assert_close(state, expected)
    assert work(jitted) == ["fusion"] and launches(jitted) == 1


def test_writing_a_leaf_that_requires_grad_raises_as_in_eager(device):
    with pytest.raises(RuntimeError, match="leaf"):
        jit(lambda x: x.add_(1) * 2)(randn(device, 4))


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_is_one_region_with_its_running_statistics(training, device):
    def fn(x, mean, variance, w, b):
        return F.batch_norm(x, mean, variance, w, b, training=training).relu()

    statistics = randn(device, 3, grad=False), torch.rand(3, device=device) + 0.5
    jitted = assert_matches_eager(fn, randn(device, 4, 3, 5), *statistics, randn(device, 3), randn(device, 3))
    assert work(jitted) == work(jitted, backward=True) == ["fusion"]
    assert len(fusions(jitted)[0].graph.updates) == 2 * training


def test_a_gradient_through_a_view_of_a_tensor_that_is_then_written_gets_a_warning(device):
    def fn(x, y):
        t = x * 2
        row = t[1]
        t.add_(y)
        return row * 2

    with pytest.warns(RuntimeWarning, match="in-place op on a view or its base at .*test_mutation.py"):
        jit(fn)(randn(device, 4), randn(device, 4))


def clipped_parameter(x, w):
    before = x + w
    with torch.no_grad():
        w.clamp_(-0.5, 0.5).mul_(2)
    return before * w


def clipped_intermediate(x, w):
    h = x + w
    with torch.no_grad():
        h.clamp_(0, 1)
    return h * x


def replaced_parameter(x, w):
    with torch.no_grad():
        w.copy_(x * 2)
    return x * w


def cleared_row(x, w):
    with torch.no_grad():
        w[0].zero_()
    return x * w


def returned_twice(x, w):
    h = same = x * 2
    h += w
    return same, h


@pytest.mark.filterwarnings("error:Thunder does not differentiate")
@pytest.mark.parametrize("wrap", [jit, pytest.param(fx, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fn", [clipped_parameter, clipped_intermediate, replaced_parameter, cleared_row])
def test_a_write_under_no_grad_keeps_the_gradient(fn, wrap, device):
    assert_matches_eager(fn, randn(device, 4, 3), randn(device, 4, 3), wrap=wrap)


DETACHED_WRITES = [
    lambda x, h, y: x.data.add_(y),
    lambda x, h, y: h.detach().add_(y.detach()),
    pytest.param(lambda x, h, y: h.data.clamp_(-0.5, 0.5), marks=pytest.mark.slow),
    pytest.param(lambda x, h, y: x.data[0].mul_(0.9).add_(y.data[0]), marks=pytest.mark.slow),
]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("write", DETACHED_WRITES)
def test_a_write_through_a_detached_tensor_loses_no_gradient(write, device):
    def fn(x, y):
        write(x, h := x * 2, y)
        return (h.sin() * x * y).sum()

    assert_matches_eager(fn, randn(device, 4, 3), randn(device, 4, 3))


def test_a_write_through_data_to_what_the_backward_reads_warns(device):
    def fn(x, y):
        product = x * y
        x.data.add_(1)
        return product

    with pytest.warns(RuntimeWarning, match="changes a tensor that the backward reads"):
        jit(fn)(randn(device, 3), randn(device, 3))


def test_a_tracked_write_to_a_view_of_a_detached_tensor_warns(device):
    def fn(x, y):
        (constant := (x * 2).detach())[0].mul_(y)
        return constant * x

    with pytest.warns(RuntimeWarning, match="does not differentiate"):
        jit(fn)(randn(device, 2, 3), randn(device, 3))


def test_a_written_tensor_that_is_returned_twice_has_its_gradient(device):
    assert_matches_eager(returned_twice, randn(device, 4), randn(device, 4))


def test_a_written_argument_has_the_gradient_of_its_old_value(device):
    def inner(h):
        return h.mul_(3).sin()

    jitted, x = jit(inner), randn(device, 4)
    torch.testing.assert_close(*(torch.autograd.grad(fn(x * 2).sum(), x) for fn in (jitted, inner)))
    assert fusions(jitted)


@pytest.mark.parametrize("wrap", [jit, fx])
def test_a_parameter_on_the_memory_of_another_argument(wrap, device):
    def fn(a, b):
        a.mul_(2)
        return b + 1

    compiled = wrap(fn)
    p, q = (torch.nn.Parameter(torch.ones(2, device=device), requires_grad=False) for _ in range(2))
    assert compiled(p.data, p).tolist() == [3, 3] and compiled(p.data, q).tolist() == [2, 2] and fusions(compiled)


def test_a_closure_on_the_memory_of_another(device):
    flat, weights = torch.ones(4, device=device), torch.zeros(2, device=device)
    gradient = flat[1::2]

    def step():
        flat.mul_(0.5)
        weights.sub_(gradient)

    (jitted := jit(step))()
    assert weights.tolist() == [-0.5, -0.5] and fusions(jitted)


def test_overlap_that_begins_at_a_later_call(device):
    class Decay(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", torch.ones(2, device=device))

        def forward(self, x):
            self.state.mul_(0.5)
            return x + self.state

    jitted, other = jit(module := Decay()), torch.ones(2, device=device)
    results = [jitted(x)[0].item() for x in (other, module.state, other, module.state)]
    assert results == [1.5, 0.5, 1.125, 0.125] and thunder.cache_misses(jitted) == 2 and fusions(jitted)


def test_parameters_side_by_side_in_one_buffer_are_updated_by_one_kernel(device):
    jitted, flat = jit(lambda *parts: [part.add_(1) for part in parts]), torch.zeros(32, device=device)
    jitted(*flat.split(8))
    assert flat.tolist() == [1] * 32 and work(jitted) == ["fusion"]


def test_the_backward_sees_a_write_that_came_through_another_argument(device):
    def fn(a, b, w):
        a.mul_(2)
        return b * w

    z, w, jitted = torch.tensor([1.0, 2.0], device=device), randn(device, 2), jit(fn)
    assert torch.autograd.grad(jitted(z, z, w).sum(), w)[0].tolist() == [2, 4] and fusions(jitted)


SAME_TENSOR = {
    "alpha_dropout": lambda a: F.alpha_dropout(a, 0.5, False),
    "feature_alpha_dropout": lambda a: F.feature_alpha_dropout(a, 0.5, False),
    "dropout": lambda a: F.dropout(a, 0.5, False),
    "dropout2d": lambda a: F.dropout2d(a, 0.5, False),
    "to": lambda a: a.to(a.dtype),
    "whole slice": lambda a: a[:],
    "reshape": lambda a: a.reshape(1, 2, 4, 4),
    "reshape_as": lambda a: a.reshape_as(a),
    "view": lambda a: a.view(a.shape),
    "flatten of one axis": lambda a: a.flatten(3),
    "transpose of one axis": lambda a: a.transpose(2, 2),
    "cpu or cuda": lambda a: a.to(a.device),
    "type_as": lambda a: a.type_as(a),
    "resolve_conj": lambda a: a.resolve_conj(),
    "conj_physical": lambda a: torch.conj_physical(a),
    "atleast_2d": lambda a: torch.atleast_2d(a),
    "sum_to_size": lambda a: a.sum_to_size(a.shape),
    "positive": lambda a: torch.positive(a),
}
OTHER_VIEWS = {
    "linalg.diagonal": lambda a: torch.linalg.diagonal(a),
    "second of broadcast_tensors": lambda a: torch.broadcast_tensors(a * 3, a)[1],
    "second of meshgrid": lambda a: torch.meshgrid(a[0, 0, 0, :1] * 3, a[0, 0, 1], indexing="ij")[1],
    "unsafe_chunk": lambda a: torch.unsafe_chunk(a, 2, -1)[1],
    "ravel": lambda a: a.ravel(),
    "dsplit": lambda a: torch.dsplit(a, 2)[0],
}


def written_through(same):
    def fn(x):
        a, twin = x * 2, x * 2
        other = same(a)
        other.relu_()
        before = a + twin
        a.mul_(3)
        return before, other + 1

    return fn


@pytest.mark.parametrize("name", SAME_TENSOR | OTHER_VIEWS)
def test_a_write_through_an_op_that_torch_runs_reaches_its_operand(name, device):
    assert_matches_eager(written_through((SAME_TENSOR | OTHER_VIEWS)[name]), randn(device, 1, 2, 4, 4, grad=False))


@pytest.mark.filterwarnings("error:Thunder does not differentiate")
@pytest.mark.parametrize("name", SAME_TENSOR)
def test_a_write_through_an_op_that_returns_its_operand_has_its_gradient(name, device):
    def fn(x):
        a = x * 2
        other = SAME_TENSOR[name](a)
        other.mul_(x.detach())
        before = a + 1
        a.mul_(3)
        return before, other + 1

    assert_matches_eager(fn, randn(device, 1, 2, 4, 4))


WRITES_TO_AN_ARGUMENT = {
    "product": lambda x, y: (x.mul_(y), y * 2)[1],
    "returned": lambda x, y: x.mul_(y),
    "saved": lambda x, y: torch.nn.functional.relu(x, inplace=True) * y,
    "item": lambda x, y: (x.__setitem__(0, y[1] * 3), y.sin())[1],
    "copy": lambda x, y: (x.copy_(y.sin()), y * 2)[1],
    "detached": lambda x, y: (x.detach().add_(y.detach()), y * 2)[1],
    "statistics": lambda x, y: torch.nn.functional.batch_norm(y, *x.detach(), training=True),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "activation") for name in ("returned", "saved", "item")),
        *(
            pytest.param(name, "activation", marks=pytest.mark.slow)
            for name in ("product", "copy", "detached", "statistics")
        ),
        ("product", "view"),
        ("copy", "constant"),
    ],
)
def test_the_caller_differentiates_through_a_write_to_its_argument(name, kind, device):
    def step(fn):
        def run(source, y):
            base = source.detach().clone() if kind == "constant" else source * 2
            result = fn(base[:2] if kind == "view" else base, y)
            return result.cos().sum() + base.square().sum() + source.sum()

        return run

    args = randn(device, 3 if kind == "view" else 2, 2), randn(device, 2, 2)
    compiled = jit(WRITES_TO_AN_ARGUMENT[name])
    expected = observe(step(WRITES_TO_AN_ARGUMENT[name]), copies(args))
    torch.testing.assert_close(observe(step(compiled), copies(args)), expected)
    assert fusions(compiled)


def test_a_written_argument_that_the_backward_saves_is_freed_without_a_backward(device):
    written = randn(device, 2, 2) * 2
    jit(WRITES_TO_AN_ARGUMENT["saved"])(written, randn(device, 2, 2))
    memory = weakref.ref(written.untyped_storage())
    del written
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("write", [lambda total, y: total.add_(y), lambda total, y: total[:2].copy_(y[:2])])
def test_a_tracked_value_in_a_running_total_does_not_tie_later_steps_to_it(write, device):
    def fn(w, total):
        y = w.sin()
        write(total, y)
        return y.sum()

    def steps(function):
        w, total = torch.ones(4, device=device, requires_grad=True), torch.zeros(4, device=device)
        for _ in range(3):
            function(w, total).backward()
        return w.grad, total.detach()

    torch.testing.assert_close(steps(compiled := jit(fn)), steps(fn))
    assert fusions(compiled)


def test_a_gradient_for_a_call_whose_backward_is_over_raises(device):
    compiled, w = jit(lambda w, state: (w * state).tanh()), randn(device, 4)
    state = compiled(w, randn(device, 4))
    state.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        compiled(w, state).sum().backward()


def test_a_hook_on_the_jitted_module_may_read_its_own_numbers(device):
    model, x, factor = torch.nn.Tanh(), randn(device, 4), 2.0
    model.register_forward_hook(lambda module, args, result: result * factor)
    assert_matches_eager(model, x)


@pytest.mark.parametrize("part", [lambda total: total[:4], lambda total: total.view(2, 4)[1]])
def test_a_running_total_in_a_view_does_not_tie_later_steps_to_it(part, device):
    def fn(w, total):
        total.add_(y := w.sin())
        return y.sum()

    def steps(function):
        w, totals = torch.ones(4, device=device, requires_grad=True), torch.zeros(8, device=device)
        for _ in range(3):
            function(w.exp(), part(totals)).backward()  # The node of `exp` frees what it has saved.
        return w.grad, totals.detach()

    torch.testing.assert_close(steps(compiled := jit(fn)), steps(fn))
    assert fusions(compiled)
