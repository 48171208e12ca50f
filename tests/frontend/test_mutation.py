import pytest
import torch
import torch.nn.functional as F
from thunder.dynamo import thunderfx

from tests.frontend.support import assert_matches_eager, jit, launches, randn, work
from thunder_fuser import fuser_ex, fusions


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


def test_a_write_stays_after_a_read_under_thunderfx(device):
    def fn(x, y):
        read = x + (y @ y).sin() @ y
        x.copy_(y)
        return read

    args = randn(device, 4, 4, grad=False), randn(device, 4, 4, grad=False)
    assert_matches_eager(fn, *args, wrap=lambda fn: thunderfx(fn, executors=[fuser_ex]))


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

    with pytest.warns(RuntimeWarning, match="in-place op on a view at .*test_mutation.py"):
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
