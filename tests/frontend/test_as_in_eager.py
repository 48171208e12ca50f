"""Calls for which Thunder's decomposition, or its gradient, departs from eager."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.frontend.support import assert_matches_eager, fx, jit, randn
from thunder_fuser import fusions


def test_max_pool1d_with_padding_infinities_and_ties(device):
    x = torch.tensor([[[1.0, 1.0, -math.inf, 0.0, 2.0, 2.0, -1.0]] * 2], device=device, requires_grad=True)
    pool = torch.nn.MaxPool1d(3, 2, 1)
    assert_matches_eager(lambda x: (pool(x) * 2, F.max_pool1d(x[0], (2,)), F.max_pool1d(x, 2, 1, dilation=2)), x)


@pytest.mark.parametrize("accumulate", [False, True])
def test_index_put_gives_its_values_their_gradient(accumulate, device):
    def fn(x, values, row, index):
        return x.index_put((index,), values, accumulate) * 2, x.index_put((index,), row, accumulate=accumulate)

    assert_matches_eager(
        fn, randn(device, 5, 3), randn(device, 2, 3), randn(device, 3), torch.tensor([3, -5], device=device)
    )


def test_a_negative_padding_index_gets_no_gradient(device):
    index = torch.tensor([0, 4, 4, 2], device=device)
    assert_matches_eager(lambda index, table: F.embedding(index, table, padding_idx=-1) * 2, index, randn(device, 5, 3))


def test_baddbmm_ignores_its_bias_at_a_beta_of_zero(device):
    def fn(bias, row, a, b):
        return torch.baddbmm(bias, a, b, beta=0, alpha=0.5).softmax(-1), row.baddbmm(a, b, beta=2)

    bias = torch.full((2, 3, 3), math.nan, device=device)
    assert_matches_eager(fn, bias, randn(device, 3), randn(device, 2, 3, 4), randn(device, 2, 4, 3))


def test_alpha_multiplies_in_the_dtype_of_the_sum(device):
    def fn(wide, half, small):
        updated = wide.clone().sub_(half, alpha=1e-8)
        return (
            torch.add(wide, half, alpha=1000),
            updated * 1e6,
            wide.add(small, alpha=2),
            small.int().add(small, alpha=2),
        )

    half = torch.tensor([100.0, 0.3], device=device, dtype=torch.float16, requires_grad=True)
    small = torch.tensor([200, 3], device=device, dtype=torch.uint8)
    assert_matches_eager(fn, torch.zeros(3, 2, device=device, requires_grad=True), half, small, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("grad", [False, True])
def test_a_tensor_of_rank_zero_indexes_as_a_number(grad, device):
    def fn(x, one, index):
        return x[one, :, index] * 2, x[None, index, ..., one] * 2, x[one, one, :, index] * 2, x[:, -one] * 2

    assert_matches_eager(
        fn, randn(device, 2, 3, 4, 5, grad=grad), *(torch.tensor(n, device=device) for n in (1, [1, 0]))
    )


def test_a_write_through_a_tensor_of_rank_zero_reaches_the_base(device):
    def fn(x, one):
        x[one].mul_(2)
        return x + 1

    assert_matches_eager(fn, randn(device, 3, 4, grad=False), torch.tensor(1, device=device))


def test_a_mask_is_never_taken_for_positions(device):
    assert_matches_eager(lambda x: (x[True] * 2, x[:, [True, False]] * 2), randn(device, 2, 2))
    with pytest.raises(NotImplementedError, match="depends on the data"):
        jit(lambda x: x[(x[0] > 0).byte()])(torch.ones(2, 2, device=device))


def test_thunderfx_runs_such_a_mask(device, eager_for_inductor):
    compiled = fx(lambda x: (x * 2)[True])
    assert compiled(torch.eye(2, device=device)).tolist() == [[[2, 0], [0, 2]]] and fusions(compiled)


def test_steps_and_integers_that_the_decomposition_would_spoil(device):
    def fn(x):
        return torch.arange(0, 1, 0.1, dtype=torch.float64, device=x.device) * 3, x.logsumexp(0).double() * 2

    assert_matches_eager(fn, torch.tensor([3, 30], dtype=torch.uint8, device=device), rtol=1e-12, atol=0)


def test_a_leaf_may_be_written_through_detach(device):
    def fn(x, y):
        x.detach().add_(y)
        return y * 2

    assert_matches_eager(fn, randn(device, 4), randn(device, 4, grad=False))


def test_rewrites_follow_symbolic_numbers(device):
    jitted, x = jit(lambda x, n: x.narrow(0, n, 2), cache="symbolic values"), torch.arange(6.0, device=device)
    assert [jitted(x, n).tolist() for n in (1, -2)] == [[1, 2], [4, 5]]


@pytest.mark.parametrize("update", [lambda centre: centre.add_(1), lambda centre: centre.data.add_(1)])
def test_a_buffer_that_eager_does_not_save_may_change_before_the_backward(update, device):
    x, centre = torch.full((4, 2), 4.0, device=device, requires_grad=True), torch.zeros(2, device=device)
    loss = (jitted := jit(lambda x, centre: (x - centre).pow(2).mean()))(x, centre)
    update(centre)
    assert torch.autograd.grad(loss, x)[0].unique().tolist() == [1] and fusions(jitted)


def test_an_expanded_buffer_stays_a_view(device):
    def fn(x, written, returned):
        expanded = written.expand(2, 2)
        written.mul_(2)
        return x + expanded, returned.expand(3, 2)

    x, written, returned = randn(device, 2, 2), torch.ones(2, device=device), torch.ones(2, device=device)
    total, view = jit(fn)(x, written, returned)
    assert torch.equal(total, x + 2) and view.data_ptr() == returned.data_ptr()


@pytest.mark.parametrize("fn", [lambda x: (x * 4).round() / 4, lambda x: x**0])
def test_a_backward_of_only_zeros(fn, device):
    assert_matches_eager(fn, randn(device, 4))


def test_one_upsampled_pixel_is_a_copy(device):
    assert_matches_eager(lambda x: F.interpolate(x, scale_factor=2.0).add_(1), randn(device, 1, 2, 1, 1, grad=False))


@pytest.mark.parametrize("wrap", [jit, fx])
def test_calls_that_return_their_operand(wrap, device):
    def fn(x):
        y = x.sin()
        with torch.no_grad():
            same = y.double()
        return F.dropout2d(y, 0.3, False), F.dropout2d(y, 0.5, False), same * y

    assert_matches_eager(fn, randn(device, 1, 2, 2, 2, dtype=torch.float64), wrap=wrap)


def test_a_backward_that_reads_no_cotangent(device):
    x, y = randn(device, 4), randn(device, 4)
    (jitted := jit(lambda x: x.sin().neg_().detach() * 2))(x).mul(y).sum().backward()
    torch.testing.assert_close(y.grad, -2 * x.sin())
    assert (x.grad is None or not x.grad.any()) and fusions(jitted)


def test_the_angle_of_the_origin_has_a_gradient_of_zero(device):
    y, x = (torch.tensor(values, device=device, requires_grad=True) for values in ([0.0, 1.0], [0.0, 1.0]))
    gradients = torch.autograd.grad((jitted := jit(torch.atan2))(y, x).sum(), (y, x))
    assert [gradient.tolist() for gradient in gradients] == [[0, 0.5], [0, -0.5]] and fusions(jitted)


@pytest.mark.parametrize(
    "shapes", [((1,), (1, 3)), ((3, 1), (1,)), ((1,), (1,)), ((2, 1, 4), (4,)), ((4,), (2, 4, 1)), ((1,), (2, 1, 1, 3))]
)
def test_a_product_with_a_vector_keeps_its_axes_of_size_one(shapes, device):
    assert_matches_eager(lambda a, b: (a @ b).sin(), *(randn(device, *shape) for shape in shapes))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_where_between_numbers_has_the_default_dtype(dtype, device):
    def fn(x):
        return torch.where(x > 0, 0.1, 2), torch.where(x > 0, 1, -0.3) * x, torch.where(x > 0, 1, 2)

    x = torch.arange(-2, 3, device=device)
    torch.set_default_dtype(dtype)
    try:
        assert_matches_eager(fn, x, atol=0, rtol=0)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_gradient_of_frexp(dtype, device):
    assert_matches_eager(lambda x: torch.frexp(x * 2)[0] * 2, randn(device, 4, 8, dtype=dtype))


def test_threshold_of_integers_stays_integer(device):
    assert_matches_eager(lambda x: F.threshold(x * 2, 0.5, 3.0), torch.arange(4, device=device))


def test_ops_on_an_empty_axis_and_their_gradients(device):
    def function(x, index):
        rows = x.softmax(-1), F.log_softmax(x, dim=1), x.log_softmax(0), x.logsumexp(1), x.prod(1), x.amax(0)
        pointwise = x.flip(0), torch.minimum(x, x * 2), x.floor(), torch.remainder(x, 2), x**x, torch.lerp(x, x, x)
        loads = x.gather(0, index), x.index_select(1, index[0]), x[[0, 0]], x.max(0)[0], x.t().reshape(0, 3)
        return *rows, *pointwise, *loads, x.sum() * 2

    x = torch.randn(3, 0, device=device, requires_grad=True)
    assert_matches_eager(function, x, torch.zeros(3, 0, dtype=torch.int64, device=device))


def test_a_group_norm_over_no_positions_gives_its_weight_no_gradient(device):
    # Eager is no guide here: depending on its version it raises, or multiplies an empty sum by a mean of NaN.
    x, weight = randn(device, 4, 6, 0), randn(device, 6)
    compiled = jit(lambda x, weight: F.group_norm(x, 3, weight).sum() + (weight * 2).sum())
    compiled(x, weight).backward()
    assert torch.equal(weight.grad, torch.full_like(weight, 2)) and fusions(compiled)


@pytest.mark.parametrize("mode", ["trunc", "floor"])
def test_a_rounded_quotient_has_no_slope_even_where_the_divisor_is_zero(mode, device):
    def fn(a, b):
        return a.div(b, rounding_mode=mode).clamp(-9, 9), a.clone().div_(b, rounding_mode=mode).clamp(-9, 9)

    assert_matches_eager(fn, *(torch.tensor(x, device=device, requires_grad=True) for x in ([-1.0, 5.0], [0.0, 2.0])))
