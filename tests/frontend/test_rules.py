"""Composites and corrected gradients under Thunder: their accuracy, their edge cases and their launches."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.frontend.support import assert_as_accurate_as_eager, assert_matches_eager, jit, launches, randn, work
from tests.frontend.test_regions import rms_norm
from thunder_fuser import fusions, why_unfused

ACTIVATIONS = [
    F.gelu,
    lambda x: F.gelu(x, approximate="tanh"),
    F.silu,
    torch.sigmoid,
    F.relu,
    lambda x: F.leaky_relu(x, 0.2),
    lambda x: F.elu(x, 0.7),
    lambda x: F.celu(x, 0.7),
    F.selu,
    lambda x: F.softplus(x, 2.0, 5.0),
    F.mish,
    F.logsigmoid,
    F.hardsigmoid,
    F.hardswish,
    F.glu,
    F.relu6,
    lambda x: x.clamp(0, 3),
    lambda x: torch.add(x, x.abs(), alpha=0.3),
]


def every_activation(*xs):
    return [activation(x) for activation, x in zip(ACTIVATIONS, xs, strict=False)]


def test_activations_are_as_accurate_as_eager(device):
    xs = [(torch.randn(8, 64, device=device) * 2).bfloat16().requires_grad_() for _ in ACTIVATIONS]
    assert_as_accurate_as_eager(every_activation, *xs)


def test_activations_follow_eager_at_the_edges(device):
    values = [0.0, -0.0, 3.0, -3.0, 30.0, -30.0, 200.0, -200.0, 1e-20, 0.5]
    assert_matches_eager(every_activation, *(torch.tensor(values, device=device).requires_grad_() for _ in ACTIVATIONS))


def test_a_clamp_with_crossed_bounds_has_no_gradient(device):
    x = torch.tensor([0.0, 1.0, 2.0, 3.0], device=device, requires_grad=True)
    assert_matches_eager(lambda x: x.clamp(2.0, 1.0), x)


@pytest.mark.parametrize("order", [0, 1, 2, 5])
def test_polygamma_of_either_sign(order, device):
    x = torch.tensor([-2.75, -0.25, 0.5, 3.0, 40.0], device=device, dtype=torch.float64, requires_grad=True)
    assert_matches_eager(lambda x: torch.polygamma(order, x), x)


@pytest.mark.parametrize("training", [True, False])
def test_instance_norm_with_running_statistics(training, device):
    def fn(x, mean, variance, w, b):
        return F.instance_norm(x, mean, variance, w, b, use_input_stats=training, momentum=0.3)

    statistics = [torch.rand(4, device=device) + 0.5 for _ in range(2)]
    jitted = assert_matches_eager(fn, randn(device, 3, 4, 5, 6), *statistics, randn(device, 4), randn(device, 4))
    assert not why_unfused(jitted)


FROM_THE_END = 3 if torch.__version__ >= "2.11" else 0  # Eager in torch 2.9 rejects negative positions.


@pytest.mark.parametrize("pick", [torch.gather, lambda x, dim, at: torch.take_along_dim(x, at - FROM_THE_END, dim)])
@pytest.mark.parametrize("dim", [0, -1])
def test_the_gradient_of_one_pick_from_each_row_needs_no_scatter(pick, dim, device):
    index = torch.randint(6, (1, 7) if dim == 0 else (6, 1), device=device)
    jitted = assert_matches_eager(lambda x, index: pick(x.log_softmax(dim), dim, index), randn(device, 6, 7), index)
    assert not why_unfused(jitted) and launches(jitted) <= 3


def test_a_total_over_softmaxes_reads_their_logits_once(device):
    def divergence(a, b):
        return (b.softmax(-1) * (b.log_softmax(-1) - a.log_softmax(-1))).sum()

    a, b = (torch.randn(300, 64, device=device) for _ in range(2))
    (fusion,) = fusions(assert_matches_eager(divergence, a, b))
    assert sum(segment.bytes_moved for segment in fusion.segments) < 1.1 * (a.nbytes + b.nbytes)


@pytest.mark.parametrize("inplace", [False, True])
def test_hardtanh_at_a_bound_that_was_rounded(inplace, device):
    x = torch.tensor([0.05, 0.1, 0.3, 0.7, 0.9], device=device, dtype=torch.bfloat16, requires_grad=True)
    jitted = jit(lambda x: F.hardtanh(x * 1, 0.1, 0.7, inplace))
    (gradient,) = torch.autograd.grad(jitted(x).sum(), x)
    assert gradient.tolist() == [0, 1, 1, 1, 0] and fusions(jitted)


def test_activations_keep_nan(device):
    x = torch.tensor([math.nan, 1.0], device=device)
    assert all(result[0].isnan() for result in jit(every_activation)(*(x.clone() for _ in ACTIVATIONS)))


@pytest.mark.parametrize(
    ("fn", "inferring", "training"),
    [
        (rms_norm, 1, 3),
        (lambda x, w: F.rms_norm(x, w.shape, w), 1, 3),
        (lambda x, w: F.layer_norm(x, w.shape, w, w), 1, 3),
        (lambda x, w: x.softmax(-1), 1, 2),
        (lambda x, w: x.log_softmax(-1), 1, 2),
    ],
)
def test_row_ops_are_accurate_in_few_launches(fn, inferring, training, device):
    x, w = randn(device, 96, 256, dtype=torch.bfloat16), randn(device, 256, dtype=torch.bfloat16)
    jitted = jit(fn)
    jitted(x.detach(), w.detach())
    assert launches(jitted) == inferring
    torch.testing.assert_close(jitted(x, w), fn(x, w), atol=0.04, rtol=0.02)
    assert launches(assert_as_accurate_as_eager(lambda x, w: (fn(x, w), w.t()), x, w)) <= training


def test_rope_is_one_launch_in_each_direction(device):
    def rope(q, k, cos, sin):
        def rotate(x):
            low, high = x.chunk(2, dim=-1)
            return x * cos + torch.cat((-high, low), dim=-1) * sin

        return rotate(q.transpose(1, 2)), rotate(k.transpose(1, 2))

    q, k = (randn(device, 2, 8, heads, 32, dtype=torch.bfloat16) for heads in (4, 2))
    tables = (randn(device, 8, 32, dtype=torch.bfloat16, grad=False) for _ in range(2))
    assert launches(assert_as_accurate_as_eager(rope, q, k, *tables)) == 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, b: F.silu(F.group_norm(x, 2, w, b)),
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        lambda x, w, b: F.layer_norm(x, (6, 5), None, None) + F.softmax(x, 1, dtype=torch.float64).float(),
    ],
)
def test_norms_over_other_axes(fn, device):
    assert_matches_eager(fn, randn(device, 3, 6, 5), randn(device, 6), randn(device, 6))


def test_cross_entropy_is_accurate_in_few_launches(device):
    def fn(logits, labels):
        return F.cross_entropy(logits.float(), labels)

    logits, labels = randn(device, 24, 301, dtype=torch.bfloat16), torch.randint(301, (24,), device=device)
    jitted = jit(fn)
    jitted(logits.detach(), labels)
    assert launches(jitted) <= 2
    assert launches(assert_as_accurate_as_eager(fn, logits, labels)) <= 4


@pytest.mark.parametrize(
    ("shape", "weighted", "settings"),
    [
        ((6, 7), True, {"label_smoothing": 0.2, "ignore_index": 3}),
        ((6, 7), False, {"label_smoothing": 0.2, "reduction": "sum"}),
        ((3, 7, 2), True, {"reduction": "none"}),
        ((7,), False, {}),
    ],
)
def test_cross_entropy_options(shape, weighted, settings, device):
    labels = torch.randint(7, shape[:1] + shape[2:] if len(shape) > 1 else (), device=device)
    if labels.ndim:
        labels[1] = settings.get("ignore_index", -100)
    weight = torch.rand(7, device=device) if weighted else None
    jitted = assert_matches_eager(
        lambda x, labels, weight: F.cross_entropy(x, labels, weight, **settings), randn(device, *shape), labels, weight
    )
    assert work(jitted) == work(jitted, backward=True) == ["fusion"]


def test_nll_loss_ignores_minus_100_by_default(device):
    labels = torch.tensor([1, -100, 0], device=device)
    assert_matches_eager(lambda x, labels: F.nll_loss(x, labels), randn(device, 3, 4), labels)


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the fault ends the process's CUDA context")
@pytest.mark.parametrize("label", [7, -1])
def test_a_bad_label_is_an_error(label):
    with pytest.raises(RuntimeError, match="range"):
        jit(F.cross_entropy)(torch.randn(2, 7), torch.tensor([0, label]))


@pytest.mark.parametrize("settings", [{"stride": 2, "padding": 1}, {"groups": 2, "dilation": 2, "padding": "same"}])
def test_convolution_gradients(settings, device):
    weight = randn(device, 4, 4 // settings.get("groups", 1), 3, 3, dtype=torch.float64)
    x, bias = randn(device, 2, 4, 6, 6, dtype=torch.float64), randn(device, 4, dtype=torch.float64)
    jitted = assert_matches_eager(lambda x, w, b: F.conv2d(x, w, b, **settings), x, weight, bias)
    assert work(jitted, backward=True).count("convolution_gradients") == 1


def test_ties_share_the_gradient_of_an_extreme(device):
    x = torch.tensor([[1.0, 1.0, 3.0], [2.0, 2.0, 2.0]], device=device, requires_grad=True)
    assert_matches_eager(lambda x: (x.amin(1), x.amax()), x)


def test_the_gradient_of_a_tensor_of_rank_0(device):
    def fn(x, y):
        return x.var((0, 1), keepdim=True) / (y.square() + 1)

    assert_matches_eager(fn, randn(device, 8, 1), randn(device))


def test_functions_that_thunder_lacks(device):
    def fn(x, w, b):
        steps = torch.diff(x, prepend=x.new_zeros(3, 1)) + x.diff(2, 0, append=x[:2]) * x.new_full((4,), 0.5)
        return (
            torch.addmm(b, steps.mm(w), w, beta=0.5, alpha=2.0),
            x.new_ones((), dtype=torch.bool),
            x.flip(0).minimum(x).double(),
        )

    assert_matches_eager(fn, randn(device, 3, 4), randn(device, 4, 4), randn(device, 4))
