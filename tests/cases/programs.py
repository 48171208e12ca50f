"""Ordinary programs that a compiler's tracing easily gets wrong. Each case returns (fn, calls).

Where state must change between two calls, `calls` is a generator.
"""

import collections
import contextvars

import torch
import torch.nn.functional as F
from torch import nn

# What Thunder's own tracing cannot follow may be reported under thunder.jit, in words that name a way in that can.
MAY_REPORT = {
    "case_module_backward_hook": (("jit",), r"thunderfx|torch\.compile"),
    "case_loss_over_boolean_selection": (("jit",), r"thunderfx|torch\.compile"),
    "case_hook_on_an_intermediate": (("jit",), r"thunderfx|torch\.compile"),
    "case_optimizer_step_with_schedule": (("jit",), r"thunderfx|torch\.compile"),
    "case_gradient_penalty": (("jit", "thunderfx", "backend", "aot_eager"), r"double backward|torch\.compile"),
}


def _leaf(device, *shape, dtype=torch.float32):
    return torch.randn(*shape, device=device, dtype=dtype, requires_grad=True)


def _data(device, *shape, dtype=torch.float32):
    return torch.randn(*shape, device=device, dtype=dtype)


def _written_through(same, device):
    def fn(x):
        a = x * 2
        same(a).relu_()
        return a + 1

    return fn, [(torch.randn(4, 4, device=device),)]


def case_rare_op_inside_no_grad(device):
    """A no_grad block that holds a rare op ends where it is written to end."""

    def fn(x):
        early = x.cos()
        with torch.no_grad():
            window = torch.special.i0e(x * 2) + 1
        return early * window + x

    return fn, [(_leaf(device, 4, 8),)]


def case_write_through_alpha_dropout_in_eval(device):
    """An op that torch runs whole may return its operand, and a write to the result then reaches the operand."""
    return _written_through(lambda a: F.alpha_dropout(a, 0.5, False), device)


def case_norm_of_a_transposed_input_is_contiguous(device):
    """Eager's layer norm returns a contiguous result whatever it is given, and callers rely on it with `view`."""
    return (lambda x: F.layer_norm(x.flatten(2).transpose(1, 2), (3,))), [(_leaf(device, 2, 3, 4, 4),)]


def case_two_draws_differ_whatever_they_are_called(device):
    """The names of the user's variables mean nothing."""

    def fn(x):
        noise = torch.randn_like(x)
        bw_noise = torch.randn_like(x)
        return (noise == bw_noise).all()

    return fn, [(_data(device, 64),)]


def case_exponential_noise_is_finite_in_16_bits(device):
    """A distribution is drawn from float32 uniforms, whatever the dtype of its result."""
    return (lambda x: (x * 1).exponential_().isfinite().all()), [(_data(device, 16384, dtype=torch.bfloat16),)]


def case_hstack_passes_gradients(device):
    """An op that torch runs whole, and that takes its tensors in a list, is differentiated."""
    return (lambda x, y: torch.hstack([x, y]).sin().sum() + (x * y).sum()), [(_leaf(device, 4, 4), _leaf(device, 4, 4))]


def case_gradient_of_the_infinity_norm(device):
    """`torch.norm` is not differentiated as `torch.linalg.norm`, which is a matrix norm."""
    x = torch.tensor([[1.0, -3.0, 2.0], [0.5, 2.5, -0.25]], device=device, requires_grad=True)
    return (lambda x: torch.norm(x * 2, float("inf"))), [(x,)]


def case_write_through_einsum_diagonal(device):
    return _written_through(lambda a: torch.einsum("ii->i", a), device)


def case_named_tuple_result(device):
    """A named tuple, and the named fields of max, can be built and returned."""
    Prediction = collections.namedtuple("Prediction", "confidence label")

    def fn(logits):
        best = logits.softmax(-1).max(-1)
        return Prediction(confidence=best.values, label=best.indices)

    return fn, [(_leaf(device, 4, 8),)]


def case_tokens_sorted_by_expert(device):
    """Routing by sort, integer division and gather trains as in eager."""

    def fn(tokens, scores):
        weight, expert = scores.topk(2, dim=-1)
        order = expert.reshape(-1).sort(stable=True)[1]
        source = torch.div(order, 2, rounding_mode="trunc")
        routed = tokens[source] * weight.softmax(-1).reshape(-1)[order].unsqueeze(1)
        return torch.zeros_like(tokens).index_add(0, source, routed.tanh())

    return fn, [(_leaf(device, 6, 8), _leaf(device, 6, 4))]


def case_average_pool_with_overhanging_window(device):
    """With ceil_mode, the last window is divided by its clipped size, forward and backward."""

    def fn(x):
        return F.avg_pool2d(x.tanh(), 3, 2, ceil_mode=True), F.avg_pool1d(x[0], 3, 2, 1, ceil_mode=True) * 2

    return fn, [(_leaf(device, 2, 3, 6, 8),)]


def case_reflection_pad_with_a_crop(device):
    """Reflection padding that also crops sends each gradient back to its source."""

    def fn(x):
        return F.pad(x.sin(), (2, -1, 4, 3), mode="reflect") * 2

    return fn, [(_leaf(device, 2, 3, 5, 6),)]


def case_branch_on_dtype_membership(device):
    """Testing a tensor's dtype against a tuple of torch dtypes takes the branch that eager takes."""

    def fn(x):
        floor = 0.5 if x.dtype in (torch.float16, torch.bfloat16) else 1e-6
        return x.abs().clamp(min=floor)

    return fn, [(_data(device, 4, 8, dtype=d),) for d in (torch.bfloat16, torch.float32)]


def case_dtype_argument_changes(device):
    """A dtype passed as an argument is honoured on each call."""

    def fn(x, dtype):
        return (x * 4).to(dtype)

    return fn, [(_data(device, 4, 8), d) for d in (torch.float16, torch.float64, torch.int32, torch.bfloat16)]


def case_buffer_is_rebound_each_call(device):
    """A running average kept by assigning to a buffer carries over from call to call."""

    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.zeros(8, device=device))

        def forward(self, x):
            self.level = 0.75 * self.level + 0.25 * x.abs().mean(0)
            return x / (1 + self.level)

    return Smoother(), [(_data(device, 6, 8),) for _ in range(3)]


def case_python_step_counter_in_module(device):
    """An integer attribute that forward increments has its new value in the next call."""

    class WarmUp(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = 0

        def forward(self, x):
            self.steps += 1
            return x.sigmoid() * min(1.0, self.steps / 4)

    return WarmUp(), [(_data(device, 4, 8),) for _ in range(3)]


def case_context_variable_changes(device):
    """A setting read from a context variable is read again on each call."""
    temperature = contextvars.ContextVar("temperature")

    def fn(logits):
        return (logits / temperature.get()).softmax(-1)

    def calls():
        for value in (1.0, 0.25):
            temperature.set(value)
            yield (_data(device, 4, 8),)

    return fn, calls()


def case_branch_on_is_contiguous(device):
    return (lambda x: x * 2 if x.is_contiguous() else x * 3), [(torch.randn(4, 5, device=device).t(),)]


def case_module_backward_hook(device):
    model = nn.Sequential(nn.Tanh(), nn.Sigmoid())
    model[1].register_full_backward_hook(lambda module, grads, _: (grads[0] * 2,))
    return model, [(_leaf(device, 4, 4),)]


def case_loss_over_boolean_selection(device):
    """A boolean mask selects the valid elements, for the value and for the gradient."""

    def fn(depth, truth):
        valid = truth > 0
        return (depth[valid] - truth[valid]).square().mean()

    return fn, [(_leaf(device, 5, 7), _data(device, 5, 7)) for _ in range(2)]


def case_hook_on_an_intermediate(device):
    """A hook that reverses an intermediate's gradient is applied."""

    def fn(x):
        features = x.tanh()
        features.register_hook(lambda g: -0.5 * g)
        return features * features + x

    return fn, [(_leaf(device, 4, 8),)]


def case_gradient_penalty(device):
    """A loss built from autograd.grad with create_graph is differentiated again."""

    def fn(x, w):
        score = (x * w).tanh().sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return score + (slope.square().sum(1) - 1).square().mean()

    return fn, [(_leaf(device, 4, 8), _leaf(device, 8))]


def case_optimizer_step_with_schedule(device):
    """A compiled AdamW step follows a learning rate that changes each step."""
    weight = nn.Parameter(_data(device, 4, 8))
    optimizer = torch.optim.AdamW([weight], lr=0.1)

    def fn():
        optimizer.step()
        return weight.detach() * 2

    def calls():
        for rate in (0.1, 0.05, 0.2):
            weight.grad = _data(device, 4, 8)
            optimizer.param_groups[0]["lr"] = rate
            yield ()

    return fn, calls()
