"""A result that the loss does not use leaves the gradients alone, even where its slope is infinite."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.backend.support import backend
from tests.frontend.support import fake, fx, jit, traced, work
from thunder_fuser import fusions

slow = pytest.mark.slow


def gradients(fn, used, device):
    x = torch.tensor([[0.0, 0.0, 0.0], [1.0, 2.0, 3.0]], device=device, requires_grad=True)
    w = torch.eye(3, device=device, requires_grad=True)
    results = fn(x, w)
    return torch.autograd.grad(sum(results[at].sum() for at in used), (x, w), allow_unused=True)


@pytest.mark.parametrize("wrap", [jit, fx, backend])
def test_a_stored_tensor_has_a_gradient_only_if_the_loss_uses_it(wrap, device):
    class Logging(torch.nn.Module):
        def forward(self, x, w):
            y = x * w[0]
            self.root = y.square().sum(1).sqrt()
            return y + 1

    torch._dynamo.reset()
    ours, eager = Logging(), Logging()
    compiled = wrap(ours)
    for used in ([0], [0, 1], [0], [1], [0]):  # From its second call on, a backward has a launcher of its own.
        expected = gradients(lambda *args: (eager(*args), eager.root), used, device)
        actual = gradients(lambda *args: (compiled(*args), ours.root), used, device)
        torch.testing.assert_close(actual, expected, equal_nan=True)
    assert fusions(compiled) and actual[0].isfinite().all()


STATISTICS = {
    "two of one root": lambda y: ((root := y.sqrt()).mean(), root.amax()),
    "behind a matmul": lambda y: ((y @ y.T).log(),),
    "empty mask": lambda y: ((y * (y > 9)).sum() / (y > 9).sum(),),
    "entropy of a saturated softmax": lambda y: (((p := (y * 200).softmax(1)) * p.log()).sum(),),
    "log of a saturated sigmoid": lambda y: ((-y * 100).sigmoid().log(),),
    "a constant that is no epsilon": lambda y: ((1 + -y / 3).log(), (2 - y * 2 / 3).sqrt()),
    "a ratio": lambda y: ((y * 50 - y.detach()).exp(),),
    "exp": lambda y: ((y.sum() * 100).exp(),),
    "power": lambda y: (y**0.3,),
    "std": lambda y: (y.var(1).sqrt(),),
    "rsqrt": lambda y: (y.rsqrt(),),
    "reciprocal": lambda y: (1 / y,),
    "acos": lambda y: ((y / 3).acos(),),
    "entropy": lambda y: ((y * y.log()).sum(),),
    "16 bits": lambda y: (y.bfloat16().sqrt(),),
    "checkpoint": lambda y: (checkpoint(lambda y: y.sqrt() * 2, y, use_reentrant=False),),
    "run by torch": lambda y: (torch.special.i0(y * 100),),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[slow] if at > 2 else []) for at, n in enumerate(STATISTICS)])
@pytest.mark.parametrize("wrap", [jit, backend])
def test_an_unused_result_with_an_infinite_slope(wrap, name, device):
    torch._dynamo.reset()
    statistics = STATISTICS[name]

    def fn(x, w):
        y = x @ w
        return y.sin(), *statistics(y)

    compiled = wrap(fn)
    for used in ([0], [0, 1]):
        ours, eagers = gradients(compiled, used, device), gradients(fn, used, device)
        assert all(x.isfinite().all() for x in eagers) or used != [0]
        torch.testing.assert_close(*([x.nan_to_num(0, 0, 0) for x in each] for each in (ours, eagers)))
        assert [x.isfinite().tolist() for x in ours] == [x.isfinite().tolist() for x in eagers]
    assert fusions(compiled)


def test_a_call_whose_only_result_a_later_call_leaves_unused(device):
    def chained(wrap):
        first, second = wrap(lambda x: x.sqrt()), wrap(lambda root, w: (w.sin(), root * 2))
        return gradients(lambda x, w: second(first(x), w), [0], device)

    torch.testing.assert_close(chained(jit), chained(lambda fn: fn))


class AuxiliaryLoss(torch.autograd.Function):
    """As in mixtures of experts, whose balancing loss is trained although only the logs read it."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g, torch.ones((), device=g.device)


def with_auxiliary_loss(x, w):
    loss = (x @ w).exp().sum()
    return AuxiliaryLoss.apply(x * 2, loss), loss


def with_loss_on_eigenvalues(x, w):
    values, vectors = torch.linalg.eigh(w * w.new_tensor([1.0, 2.0, 3.0]))
    return AuxiliaryLoss.apply(x * 2, values.square().sum()), vectors.square()


REACHES = {
    "one argument each": lambda x, w: (x.sin(), w.cos()),
    "through a matmul and a slice": lambda x, w: (x[0].sin(), (x @ w)[:, 1:].tanh()),
    "a gradient of zeros": lambda x, w: (x + w.floor()[0], w.cos()),
    "an auxiliary loss": with_auxiliary_loss,
    "an auxiliary loss on one result of a library": with_loss_on_eigenvalues,
}


@pytest.mark.parametrize("name", REACHES)
@pytest.mark.parametrize("wrap", [jit, pytest.param(fx, marks=slow), backend])
def test_a_gradient_is_none_exactly_where_eagers_is(wrap, name, device):
    """The backend has zeros in its place."""
    torch._dynamo.reset()
    compiled = wrap(REACHES[name])
    for used in ([0], [0, 1], [0], [0]):
        actual, expected = gradients(compiled, used, device), gradients(REACHES[name], used, device)
        if wrap is backend:
            expected = [torch.zeros_like(a) if e is None else e for a, e in zip(actual, expected, strict=True)]
        torch.testing.assert_close(actual, expected)
    assert fusions(compiled)


@pytest.mark.parametrize("wrap", [jit, backend])
def test_a_hook_on_a_parameter_that_only_an_unused_result_reads_gets_a_tensor(wrap, device):
    def step(parameter):
        parameter.data -= parameter.grad

    x, clipped, stepped, used = (torch.ones(4, device=device, requires_grad=at > 0) for at in range(4))
    clipped.register_hook(lambda g: g.clamp(-1, 1))
    stepped.register_post_accumulate_grad_hook(step)
    compiled = wrap(lambda x, a, b, c: ((x * a * b).sum(), c.sin().sum()))
    compiled(x, clipped, stepped, used)[1].backward()
    assert not clipped.grad.any() and stepped.tolist() == [1] * 4 and used.grad.all() and fusions(compiled)


def test_the_backends_gates_serve_changing_sizes(device):
    def fn(x):
        return x.sin(), x.square().mean(0).sqrt()

    compiled = backend(fn, dynamic=True)
    for rows, used in ((3, 1), (5, 2), (4, 1), (4, 1), (4, 2), (4, 1), (4, 1)):
        x = torch.arange(6.0, device=device).repeat(rows, 1).requires_grad_()
        found = [torch.autograd.grad(sum(y.sum() for y in f(x)[:used]), x)[0] for f in (compiled, fn)]
        torch.testing.assert_close(*found, equal_nan=True)
        assert found[0].isfinite().all() == (used == 1)
    assert fusions(compiled)


def test_a_loss_beside_its_logits_and_hidden_states_needs_no_select():
    def fn(x, w, labels):
        hidden = F.silu(F.layer_norm(x, (64,))) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        logits = hidden @ w
        return F.cross_entropy(logits.float(), labels), logits, hidden, x.sin()

    assert "are_used" not in work(traced(fn, fake(32, 64), fake(64, 96), fake(32, dtype=torch.int64)), backward=True)
