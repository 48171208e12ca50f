"""Every composite and every gradient of an op, against eager."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from thunder_fuser.composites import COMPOSITES, GRADIENTS, distributions
from thunder_fuser.ir import OPS

from .support import assert_as_eager, by_program, cotangent_for, takes

DTYPES = pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)


class Inputs:
    def __init__(self, dtype):
        self.dtype = dtype

    def __call__(self, *shape):
        return self.of(torch.randn(shape) * 2)

    def of(self, values):
        return torch.as_tensor(values, dtype=torch.float64).to(self.dtype).requires_grad_()

    def positive(self, *shape):
        return self.of(torch.rand(shape) * 0.8 + 0.1)

    def buffer(self, *shape):
        return self.positive(*shape).detach()

    def corners(self):
        """With the points at which some activation changes its formula."""
        return self.of([-30, -6, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 30, *torch.randn(9).tolist()])


def call(*args, **kwargs):
    return args, kwargs


def labels(*shape):
    return torch.arange(math.prod(shape)).reshape(shape) * 3 % 5


def activation(*options):
    """In place too, by name and by position."""
    return lambda t: [
        call(t.corners()),
        call(t(3, 4), *options),
        call(t(3, 4), inplace=True),
        call(t(3, 4), *options, True),
    ]


def loss(*variants):
    def calls(t):
        plain = [call(t(3, 4), t.positive(3, 4), reduction=reduction) for reduction in ("none", "mean", "sum")]
        return plain + [call(t(3, 4), t.positive(3, 4), **options) for options in variants]

    return calls


def class_losses(t):
    return [
        call(t(6, 5), labels(6)),
        call(t(5), torch.tensor(2)),
        call(t(6, 5), labels(6), t.buffer(5), ignore_index=3),
        call(t(2, 5, 3), labels(2, 3), t.buffer(5), reduction="none", ignore_index=0),
        call(t(3, 5), torch.tensor([1, -100, 4]), reduction="sum"),
    ]


def softmaxes(t):
    return [
        call(t(3, 5), -1),
        call(t(3, 4, 2), 1),
        call(t(3, 5), 0, dtype=torch.float64),
        call(t.of([-math.inf, 1, 2]), 0),
    ]


def scaled(t):
    return [call(t(3, 4), t(4) if t.dtype.itemsize == 2 else torch.arange(4), alpha=3)]


# For each torch function, from a maker of tensors to the calls to try.
CASES = {
    F.gelu: lambda t: [call(t.corners()), call(t.corners(), approximate="tanh")],
    F.silu: activation(),
    F.leaky_relu: activation(0.2),
    F.elu: activation(0.5),
    F.celu: activation(0.5),
    F.selu: activation(),
    F.mish: activation(),
    F.hardsigmoid: activation(),
    F.hardswish: activation(),
    F.relu: activation(),
    F.relu6: activation(),
    F.hardtanh: activation(-0.5, 1.5),
    F.rrelu: activation(0.1, 0.3, False),
    F.softplus: lambda t: [call(t.corners()), call(t.corners(), 2.0, 5.0)],
    F.logsigmoid: lambda t: [call(t.corners())],
    torch.sigmoid: lambda t: [call(t.corners()), call(t())],
    F.glu: lambda t: [call(t(3, 4)), call(t(4, 3), 0)],
    torch.add: scaled,
    torch.sub: scaled,
    torch.polygamma: lambda t: [call(1, t.positive(5)), call(2, t.of([0.5, 1.5, 7]))],
    torch.roll: lambda t: [call(t(3, 4), 5), call(t(3, 4), (1, -6), (0, -1)), call(t(3, 4), 3, 0)],
    torch.Tensor.repeat: lambda t: [call(t(2, 3), 2, 1), call(t(2, 3), (2, 1, 3)), call(t(), 3)],
    torch.repeat_interleave: lambda t: [call(t(2, 3), 2), call(t(2, 3), 3, 0), call(t(2, 3), 2, dim=-1)],
    torch.flip: lambda t: [call(t(), (0,)), call(t(3), ())],
    F.pad: lambda t: [call(t(4, 5), (-1, -2)), call(t(2, 4, 5), (0, -1, -2, 0))],
    torch.stack: lambda t: [call([t(2, 3, 4), t(2, 3, 4)]), call([t(2, 3, 4, 2) for _ in range(3)], -2)],
    torch.clamp: lambda t: [
        call(t.corners(), -1, 3),
        call(t.corners(), max=0.5),
        call(t.corners(), t.of(0.5)),
        call(t.corners(), None, t.of([1])),
        call(t.of([0, 1, 2, 3, 1, 0]), t.of([1, 1, 1, 1, 1, 3]), t.of([2, 2, 2, 2, 1, 2])),
    ],
    torch.linalg.vector_norm: lambda t: [
        call(t(3, 4)),
        call(t(3, 4), 1, -1, True),
        call(t.of([[0, 0], [1, 2]]), dim=1, dtype=torch.float64),
    ],
    torch.norm: lambda t: [call(t(3, 4)), call(t(3, 4, 2), 1, (0, 2), True)],
    torch.linalg.norm: lambda t: [call(t(3, 4)), call(t(3, 4), 1, 0), call(t(3, 4), "fro", keepdim=True)],
    F.cosine_similarity: lambda t: [call(t(3, 4), t(3, 4)), call(t(2, 1, 4), t(3, 4), -1)],
    F.kl_div: loss({"reduction": "batchmean"}, {"log_target": True}),
    F.binary_cross_entropy_with_logits: lambda t: [
        *loss({"weight": t.buffer(4)}, {"pos_weight": t.buffer(4)})(t),
        call(t(3, 4), t.positive(3, 4), t.buffer(3, 1), pos_weight=t.buffer(4), reduction="none"),
    ],
    F.l1_loss: loss(),
    F.smooth_l1_loss: loss({"beta": 0.5}, {"beta": 0.0}),
    F.huber_loss: loss({"delta": 2.0}),
    F.nll_loss: class_losses,
    F.cross_entropy: lambda t: [
        *class_losses(t),
        call(t(6, 5), labels(6), label_smoothing=0.25),
        call(t(2, 5, 3), labels(2, 3), t.buffer(5), ignore_index=3, label_smoothing=0.25),
    ],
    torch.softmax: softmaxes,
    torch.log_softmax: softmaxes,
    F.layer_norm: lambda t: [
        call(t(3, 8), (8,)),
        call(t(2, 3, 4), (3, 4), t(3, 4), t(3, 4), 0.1),
        call(t(8), (8,), t(8)),
    ],
    F.rms_norm: lambda t: [call(t(3, 8), (8,)), call(t(2, 3, 4), (3, 4), t(3, 4), 0.1)],
    F.group_norm: lambda t: [call(t(2, 6, 3), 2), call(t(2, 6, 3, 2), 3, t(6), t(6)), call(t(3, 8), 2, t(8), t(8))],
    F.batch_norm: lambda t: [
        call(t(4, 3, 2), t.buffer(3), t.buffer(3), t(3), t(3), True, 0.3),
        call(t(4, 3, 2, 2), t.buffer(3), t.buffer(3), t(3), t(3)),
        call(t(6, 3), None, None, training=True),
    ],
    F.instance_norm: lambda t: [
        call(t(2, 3, 5)),
        call(t(2, 3, 5), t.buffer(3), t.buffer(3), t(3), t(3)),
        call(t(2, 3, 2, 2), t.buffer(3), t.buffer(3), t(3), t(3), False),
    ],
    torch.Tensor.__getitem__: lambda t: [
        call(t(5, 3), labels(2, 4)),
        call(t(5, 2, 5), (labels(4), ..., labels(4) - 5)),
    ],
}
# In float64, eager's own are right to only eight digits.
REFERENCES = {
    F.hardsigmoid: lambda x, inplace=False: x.copy_(F.relu6(x + 3) / 6) if inplace else F.relu6(x + 3) / 6,
    torch.polygamma: lambda n, x: torch.special.zeta(2, x.double()).to(x.dtype) if n == 1 else torch.polygamma(n, x),
}
TESTED_BELOW = {torch.nextafter, torch.bernoulli, torch.ops.aten.exponential.default, F.dropout}

# For each op, from a maker of tensors to its operands and attributes.
GRADIENT_CASES = {
    "flip": lambda t: [call(t(3, 4), axes=(1,))],
    "minimum": lambda t: [call(t.of([0, 1, 2]), t.of([1, 1, 1])), call(t.corners(), 0.5)],
    "ceil": lambda t: [call(t(5))],
    "floor": lambda t: [call(t(5))],
    "round": lambda t: [call(t(5))],
    "trunc": lambda t: [call(t(5))],
    "remainder": lambda t: [call(t(9), t(9)), call(t.of([4, -4, 5]), t.of([2, 2, -2])), call(t(5), 0.75)],
    "lerp": lambda t: [call(t(5), t(5), t.positive(5)), call(t(5), t(5), 0.25)],
    "pow": lambda t: [
        call(t.positive(5), t.positive(5)),
        call(t.of([0, 0, 0, 2]), t.of([0, 1, 2, 0])),
        call(t(5), 3.0),
        call(t.of([0, 1]), 0.0),
    ],
    "atan2": lambda t: [call(t(5), t(5))],
    "amax": lambda t: [call(t(3, 4), axes=(1,)), call(t.of([[2, 2], [1, 2]]), axes=(0, 1))],
    "amin": lambda t: [call(t.of([[1, 1, 3], [2, 0, 1]]), axes=(1,))],
    "prod": lambda t: [call(t(3, 4), axes=(0,)), call(t.of([[2, 0, 3], [0, 0, 3], [1, 2, 3]]), axes=(1,))],
    "mantissa": lambda t: [call(t.of([0.3, -5, 40]))],
}


def test_every_entry_has_a_case():
    """Or else a file of tests names it."""
    texts = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert [f for f in set(COMPOSITES) - {*CASES, *TESTED_BELOW} if f.__name__ not in texts] == []
    assert set(GRADIENTS) == set(GRADIENT_CASES)


@DTYPES
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_a_composite_is_as_in_eager(function, dtype):
    for args, kwargs in CASES[function](Inputs(dtype)):
        assert takes(function, args, kwargs)
        assert_as_eager(REFERENCES.get(function, function), COMPOSITES[function].define, args, kwargs)


@DTYPES
@pytest.mark.parametrize("op", GRADIENT_CASES)
def test_the_gradient_of_an_op_is_as_in_eager(op, dtype):
    def define(first, *others, **attrs):
        result = first.apply(op, *others, **attrs)
        return result, lambda g: GRADIENTS[op](g, result, first, *others, **attrs)

    def eager(first, *others, **attrs):
        return OPS[op].aten(first, *(x if torch.is_tensor(x) else first.new_tensor(x) for x in others), **attrs)

    for args, kwargs in GRADIENT_CASES[op](Inputs(dtype)):
        assert_as_eager(eager, define, args, kwargs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wrong", ["result", "gradient", "argument"])
def test_an_error_of_a_few_last_places_is_found(wrong, dtype):
    factor = 1 + max(4 * torch.finfo(dtype).eps, 1e-10)

    def define(a):
        result, backward = COMPOSITES[F.silu].define(a)
        if wrong == "argument":
            a.copy_(a * factor)
        if wrong == "result":
            result = result * factor
        return result, lambda g: backward(g * factor if wrong == "gradient" else g)

    with pytest.raises(AssertionError, match=wrong):
        assert_as_eager(F.silu, define, *call(Inputs(dtype)(20)))


def test_calls_that_a_composite_would_get_wrong_are_declined():
    t = Inputs(torch.bfloat16)
    declined = [
        (F.gelu, call(torch.arange(3))),
        (F.gelu, call(t(0))),
        (F.pad, call(t(4), (1, -1))),
        (F.l1_loss, call(t(4), t(4), reduce=False)),
        (F.l1_loss, call(t(4), t(4).float())),
        (F.l1_loss, call(t(4), t(4), weight=t(4))),
        (F.cross_entropy, call(t(4, 5), t(4, 5))),
        (F.cross_entropy, call(t(4, 5), labels(4), size_average=False)),
        (F.nll_loss, call(t(4, 5), labels(4), reduction="elementwise_mean")),
        (torch.bernoulli, call(t(4), generator=torch.Generator())),
        (torch.norm, call(t(4), out=t())),
        (torch.norm, call(t(4), t())),
        (torch.softmax, call(t(4, 4), 7)),
        (F.dropout, call(t(4), 1.0)),
        (F.dropout, call(t(4), training=False)),
        (torch.linalg.norm, call(t(4, 4), 2)),
        (torch.linalg.vector_norm, call(t(4), 3)),
        (torch.nextafter, call(t(4), t(4))),
        (torch.polygamma, call(13, t(4))),
        (torch.repeat_interleave, call(t(5), labels(5))),
        (torch.sigmoid, call(t(4), out=t(4))),
    ]
    assert [function for function, arguments in declined if takes(function, *arguments)] == []


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_nextafter(dtype):
    a, b = torch.tensor([[1, 1, 1], [2, 1, 0]], dtype=dtype)
    result, _, (to_a, to_b) = by_program(COMPOSITES[torch.nextafter].define, (a, b), {})
    assert torch.equal(result, a.nextafter(b))
    assert torch.equal(to_a, cotangent_for((3,), dtype) * (a != b)) and not to_b.any()


@pytest.mark.parametrize("formula", [lambda x: x * (x == 1), lambda x: x * (x != 1), lambda x: 2 / x])
def test_operators_are_a_tensors(formula):
    x = torch.tensor([1.0, 4.0])
    assert torch.equal(by_program(lambda x: (formula(x), lambda g: []), (x,), {})[0], formula(x))


COUNT = 20_000


def assert_same_distribution(ours, eager):
    """The Kolmogorov-Smirnov test, at a level of one in a million."""
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
    samples = [x.double().sort().values for x in (ours, eager)]
    below = [torch.searchsorted(x, torch.cat(samples), right=True) for x in samples]
    assert (below[0] - below[1]).abs().max() / COUNT < 2.7 * math.sqrt(2 / COUNT)


@DTYPES
@pytest.mark.parametrize(
    ("function", "value", "args"),
    [
        (torch.bernoulli, 0.3, ()),
        (torch.ops.aten.exponential.default, 0.0, (2.0,)),
        (F.dropout, 1.0, (0.75,)),
        (F.dropout, 1.0, (0.5, True, True)),
        (F.rrelu, -1.0, (0.25, 0.5, True)),
    ],
)
def test_a_random_composite_has_eagers_distribution_and_its_gradient_the_same_draw(function, value, args, dtype):
    x = torch.full((COUNT,), value, dtype=dtype)
    assert takes(function, (x, *args), {})
    result, _, (gradient,) = by_program(COMPOSITES[function].define, (x, *args), {})
    assert_same_distribution(result, function(x.double(), *args).to(dtype))
    slope = result / value if function in (F.dropout, F.rrelu) else 0
    torch.testing.assert_close(gradient, cotangent_for(x.shape, dtype) * slope)


@DTYPES
def test_uniform_and_normal(dtype):
    def drawn(sample):
        return by_program(lambda like: (sample(like), lambda g: []), (torch.empty(COUNT, dtype=dtype),), {})[0]

    uniform = drawn(lambda like: distributions.uniform(like, -1.0, 3.0))
    assert uniform.min() >= -1 and uniform.max() < 3
    assert_same_distribution(uniform, (torch.rand(COUNT) * 4 - 1).to(dtype))
    assert_same_distribution(drawn(distributions.normal), torch.randn(COUNT).to(dtype))
