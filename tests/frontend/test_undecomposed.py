"""Functions for which Thunder has no decomposition, a wrong one or a wrong gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.frontend.support import (
    assert_as_accurate_as_eager,
    assert_matches_eager,
    fake,
    fx,
    jit,
    launches,
    randn,
    traced,
    work,
)
from tests.fuzz.judge import function_of
from thunder_fuser import fusions, why_unfused

pytestmark = pytest.mark.filterwarnings(
    "ignore:reduction. 'mean' divides", "ignore:Using a target size", "ignore:reduction=.elementwise_mean"
)

REDUCTIONS = ("'none'", "'mean'", "'sum'")
NORMS = [
    "a.norm()", "a.norm(dim=-1)", "a.norm(1, 0, True)", "torch.norm(a, p=2, dim=(0, 2), keepdim=True)",
    "a.norm(p='fro', dim=[1, 2])", "a.norm(dim=1, dtype=torch.float64)", "a.sum().norm()", "a.norm(2, dim=())",
    "torch.linalg.vector_norm(a, 1)", "torch.linalg.vector_norm(a, ord=2.0, dim=-2, keepdim=True)",
    "torch.linalg.norm(a)", "torch.linalg.norm(a, 1, -1)", "torch.linalg.norm(a, 'fro', (2, 0))",
    "F.cosine_similarity(a, b)", "F.cosine_similarity(a, c, -1)", "torch.cosine_similarity(a[:, :1], b, eps=2.0)",
    "F.cosine_similarity(a[:, None], b, dim=-1)",
]  # fmt: skip
LOSSES = [
    *(f"F.kl_div(a, b.sigmoid(), reduction={how})" for how in (*REDUCTIONS, "'batchmean'")),
    "F.kl_div(a, b, reduction='sum', log_target=True)", "F.kl_div(c, b.exp(), reduction='batchmean')",
    *(f"F.binary_cross_entropy_with_logits(a, b.sigmoid(), reduction={how})" for how in REDUCTIONS),
    "F.binary_cross_entropy_with_logits(a, b.sigmoid(), c.detach().abs(), pos_weight=b[0].detach().abs())",
    "F.binary_cross_entropy_with_logits(a, b.sigmoid(), pos_weight=c.detach().abs())",
    *(f"F.{name}_loss(a, b, reduction={how})" for name in ("l1", "smooth_l1", "huber") for how in REDUCTIONS),
    "F.l1_loss(a, c)", "F.smooth_l1_loss(c, b, beta=0.0)", "F.smooth_l1_loss(a, b, beta=0.5)",
    "F.huber_loss(a, b, delta=0.5)", "F.l1_loss(a.sum(), b.sum())",
]  # fmt: skip
ORDERS = [
    "a.min()", "torch.min(a, b)", "a.min(c)", "a.min(1)[0]", "torch.min(a, dim=-1, keepdim=True)[1]", "a.max(1)[0]",
    "torch.max(a, dim=-1, keepdim=True)[0]", "a.max()", "a.clip(-1, 1)", "torch.clip(a, max=1)", "a.clamp_min(0)",
    "torch.clamp_max(a, b)", "a.clamp_min(c)", "a.clamp(b, c)", "a.clamp(max=c.sum())",
]  # fmt: skip
SHAPES = [
    "a.narrow(1, 1, 2) + 1", "torch.narrow(a, -1, -3, 3) + 1", "a.roll(1)", "a.roll(-7, 1)", "a.roll(3, 0)",
    "torch.roll(a, shifts=(1, 2), dims=(-1, 0))", "a.tile(2)", "a.tile((2, 1, 1, 3))", "torch.tile(c, dims=(2, 2))",
    "a.swapaxes(0, 2) + 1", "torch.swapdims(a, -1, 1) + 1", "a.moveaxis(0, -1) + 1", "a.reshape_as(b.mT) + 1",
]  # fmt: skip
SYNONYMS = [
    "a.absolute()", "torch.negative(a)", "a.multiply(b)", "torch.divide(a, other=4)", "a.subtract(2)", "a.greater(b)",
    "torch.less_equal(a, 0)", "a.not_equal(c)", "a.arctan()", "torch.arcsinh(a)", "torch.special.erf(a)",
    "torch.special.expm1(a)", "a.arctan2(b + 0.25)",
]  # fmt: skip
STEPS = [
    "a.round() * b", "(a / 3).floor() + a", "(a / 3).ceil()", "(a / 3).fix()", "torch.remainder(a, b.abs() + 0.75)",
    "torch.remainder(a, 0.75)", "torch.lerp(a, b, c)", "torch.lerp(a, b, 0.25)", "a + ((a / 3).round() - a).detach()",
    "a * a.detach()",
]  # fmt: skip
MISREAD = [
    "a.var(False)", "torch.std(a, False)", "a.var(1, False, True)", "torch.var_mean(a, True)[0]",
    "a.var(unbiased=False)", "a.std(dim=(0, 2), correction=2)", "(a > 0).masked_fill(b > 0, 1)",
    "a.long().masked_fill(c > 0, 2.5)", "a.long().new_full((2,), 2.5) + 1", "a.masked_fill(b > 0, c.sum())",
]  # fmt: skip
AT_ZERO = [
    "F.normalize(a, dim=-1) / 1e12", "F.normalize(a, 1, (1, 2), 0.5)", "a.prod(1)", "(a + 0.25).prod(-1, keepdim=True)",
    "a ** 0", "a.abs() ** b.abs().ceil()", "a.round() * 2", "a.clamp(min=b.long())",
    "a.sum(), a.long()",
]  # fmt: skip
FAMILIES = {"norms": NORMS, "losses": LOSSES, "orders": ORDERS, "shapes": SHAPES, "synonyms": SYNONYMS, "steps": STEPS}
FAMILIES |= {"misread": MISREAD, "at zero": AT_ZERO}


def separately(expressions):
    """A function of three arguments for each expression, so that each has gradients of its own."""
    lines = (f"    a, b, c = args[{3 * n}:{3 * n + 3}]\n    r{n} = {text}\n" for n, text in enumerate(expressions))
    results = "".join(f"r{n}, " for n in range(len(expressions)))
    return function_of(f"def program(*args):\n{''.join(lines)}    return {results}\n")


def operands(expressions, make):
    return [make(shape) for _ in expressions for shape in ((3, 4, 5), (3, 4, 5), (5,))]


def with_ties(device):
    """Few distinct values, and a row of zeros."""

    def make(shape):
        x = torch.randint(-4, 5, shape, device=device) / 2
        x[0] = 0
        return x.requires_grad_()

    return make


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients_match_eager_at_ties_and_zeros(family, device):
    expressions = FAMILIES[family]
    args = operands(expressions, with_ties(device))
    assert not why_unfused(assert_matches_eager(separately(expressions), *args, rtol=1e-5, atol=1e-5))


@pytest.mark.parametrize("family", ["norms", "losses"])
def test_bfloat16_is_as_accurate_as_eager(family, device):
    expressions = [text for text in FAMILIES[family] if "float64" not in text and "sum()" not in text]
    args = operands(expressions, lambda shape: randn(device, *(4 * size for size in shape), dtype=torch.bfloat16))
    assert not why_unfused(assert_as_accurate_as_eager(separately(expressions), *args))


def test_integers_and_bools_keep_their_dtype_and_order(device):
    def fn(a, mask):
        return a.min(1), a.byte().min(0), mask.min(), a.min(), a.clip(0.5), a.clamp_max(3), mask.roll(1, 0), a.tile(2)

    a = torch.tensor([[-(2**63), 0, 7], [5, 2, 2]], device=device)
    assert not why_unfused(assert_matches_eager(fn, a, a > 0))


def test_special_values(device):
    def fn(a, b):
        losses = F.l1_loss, F.huber_loss, F.kl_div, F.binary_cross_entropy_with_logits
        pairs = torch.stack((a, b), 1)
        return [loss(a, b, reduction="none") for loss in losses], pairs.norm(dim=1), pairs.min(1), a.clamp_min(b)

    values = torch.tensor([0.0, -1.0, 0.5, 1.0, 200.0, -200.0, math.inf, -math.inf, math.nan], device=device)
    assert_matches_eager(fn, *torch.cartesian_prod(values, values).T.contiguous())


def test_calls_that_no_composite_takes_get_torchs_definition(device):
    def fn(a, b):
        norms = a.norm(3), torch.linalg.norm(a, 1), torch.linalg.vector_norm(a, math.inf), a[:0].norm()
        mixed = F.l1_loss(a, b.double()), F.l1_loss(a, b, weight=b.detach().abs() + 1), F.huber_loss(a, b, "sum")
        mixed += (F.l1_loss(a, b, reduction="elementwise_mean"),)
        return norms, mixed, torch.divide(a, 2, rounding_mode="floor"), (a > 0).min(1), a + b

    with torch.no_grad():
        assert not why_unfused(assert_matches_eager(fn, *(randn(device, 4, 6, grad=False) for _ in range(2))))


@pytest.mark.parametrize(
    ("fn", "cause"),
    [(lambda a: a.narrow(0, 3, 2), "exceeds dimension size"), (lambda a: a.diff(-1), "must be non-negative")],
)
def test_bad_arguments_name_their_cause(fn, cause, device):
    with pytest.raises(RuntimeError, match=cause):
        jit(fn)(torch.ones(4, 4, device=device))


@pytest.mark.parametrize("wrap", [jit, fx])
def test_a_distillation_loss_is_one_region(wrap, device):
    def fn(student, teacher):
        soft = F.kl_div(student.log_softmax(-1), teacher.detach().softmax(-1), reduction="batchmean")
        return soft + F.cosine_similarity(student, teacher).mean() + student.norm(dim=-1).clamp_min(1).mean()

    compiled = assert_matches_eager(fn, randn(device, 64, 128), randn(device, 64, 128), wrap=wrap)
    assert len(fusions(compiled)) == 2 and launches(compiled) <= 4


@pytest.mark.parametrize("wrap", [jit, fx])
def test_a_detached_result_leaves_its_source_differentiable(wrap, device):
    def fn(x):
        y = x.sin()
        return y, y.detach().float(), x.detach()

    x, compiled = randn(device, 8), wrap(fn)
    y, same, source = compiled(x)
    assert same.data_ptr() == y.data_ptr() and source.data_ptr() == x.data_ptr() and fusions(compiled)
    torch.testing.assert_close(torch.autograd.grad((y + same + source).sum(), x)[0], x.cos())


@pytest.mark.parametrize("wrap", [jit, fx])
def test_writes_reach_the_base_of_a_rewritten_view_and_not_of_a_copy(wrap, device):
    def fn(a, b, c):
        a.narrow(0, 1, 2).mul_(2)
        b.detach().swapaxes(0, 1).add_(1)
        return a + b, c.roll(0, 0).add_(1), c.tile(1).add_(1)

    assert_matches_eager(fn, *(randn(device, 4, 4, grad=False) for _ in range(3)), wrap=wrap)


@pytest.mark.parametrize("wrap", [jit, pytest.param(fx, marks=pytest.mark.slow)])
def test_einsum_takes_two_diagonals_of_one_operand(wrap, device):
    def fn(a, b):
        return torch.einsum("iijj->", a).sin(), torch.einsum("ijij,jk->ik", a, b)

    assert_matches_eager(fn, randn(device, 3, 3, 3, 3), randn(device, 3, 2), wrap=wrap)


def test_addcmul_of_integers_rounds_its_value(device):
    def fn(a, b):
        return torch.addcmul(a, a, b, value=1.5) + 1

    a, b = torch.arange(4, device=device), torch.arange(2, 6, device=device)
    assert_matches_eager(lambda a, b: (fn(a, b), b.addcmul_(a, a, value=-2.5)), a, b)
    assert torch.equal(torch.compile(fn, backend="thunder_fuser")(a, b), fn(a, b))


def test_ldexp_does_not_overflow_on_the_way(device):
    args = torch.tensor([1e-30], device=device), torch.tensor([130], device=device)
    assert_matches_eager(lambda a, b: torch.ldexp(a, b) + 1, *args)


@pytest.mark.parametrize("wrap", [jit, fx])
def test_interpolate_picks_the_elements_that_eager_does(wrap, device):
    def fn(line, image):
        sized = [
            F.interpolate(line, size=n, mode=mode) for n in (4, 11, 15, 22) for mode in ("nearest", "nearest-exact")
        ]
        scaled = [F.interpolate(image, scale_factor=factor) for factor in (2, 2.1, (1.0, 4.0), 3)]
        smooth = (
            F.interpolate(image, scale_factor=0.5, mode="bilinear"),
            F.interpolate(image, (3, 9), None, "bicubic", True),
        )
        return [result * 2 for result in (*sized, *scaled, *smooth)]

    assert_matches_eager(fn, randn(device, 2, 3, 11), randn(device, 2, 3, 4, 5), wrap=wrap)


def test_doubling_an_image_is_fused_and_rounds_its_gradient_once(device):
    def fn(x):
        return F.interpolate(x, scale_factor=2.0)

    compiled = assert_as_accurate_as_eager(lambda x: -fn(x), randn(device, 2, 8, 16, 16, dtype=torch.bfloat16))
    assert work(compiled) == work(compiled, backward=True) == ["fusion"]


@pytest.mark.parametrize(
    ("dropout", "shape", "kept"),
    [
        (F.dropout1d, (8, 16, 3), 2),
        (F.dropout1d, (128, 3), 1),
        (F.dropout2d, (8, 16, 3, 2), 2),
        (F.dropout3d, (128, 2, 2, 2), 1),
    ],
)
def test_channel_dropout_has_one_mask_for_both_directions(dropout, shape, kept, device):
    x, jitted = torch.ones(shape, device=device, requires_grad=True), jit(lambda x: dropout(x, 0.25))
    y = jitted(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    channels = y.flatten(kept).flatten(0, -2)
    torch.testing.assert_close(channels, (channels[:, :1] > 0).expand_as(channels) / 0.75)
    assert 0.1 < (channels == 0).float().mean() < 0.4 and not why_unfused(jitted)


def test_gumbel_softmax_samples_from_its_logits_and_keeps_its_noise(device):
    chances = torch.tensor([0.1, 0.2, 0.7], device=device)
    x, jitted = chances.log().repeat(4000, 1).requires_grad_(), jit(F.gumbel_softmax)
    hard = jitted(x, hard=True)
    assert hard.unique().tolist() == [0, 1] and not why_unfused(jitted)
    torch.testing.assert_close(hard.mean(0), chances, atol=0.03, rtol=0)
    soft = jitted(x)
    expected = soft * ((torch.arange(3, device=device) == 0).float() - soft[:, :1])
    torch.testing.assert_close(torch.autograd.grad(soft[:, 0].sum(), x)[0], expected)


def test_a_roll_computes_what_came_before_once(device):
    compiled = assert_matches_eager(lambda x: x.sin().roll((-3, -3), (0, 1)), randn(device, 14, 14, 32))
    assert launches(compiled) == 2 and fusions(compiled)[0].segments[0].cuda_source.count("sinf(") == 1


def test_a_checkpoint_under_thunderfx_has_our_rewrites(device):
    def block(x):
        return F.normalize(F.interpolate(x, size=4) * 2).var(1)

    assert_matches_eager(lambda x: checkpoint(block, x, use_reentrant=False), randn(device, 2, 3, 11), wrap=fx)


def test_on_a_gpu_a_division_by_a_constant_is_eagers_product():
    (fusion,) = fusions(traced(lambda x, y: (x / 448, x / y), *[fake(8, dtype=torch.float32, grad=False)] * 2))
    assert sorted(node.op for node in fusion.graph.nodes if node.op in ("mul", "div")) == ["div", "mul"]
