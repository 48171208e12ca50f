"""Results have the strides that eager gives them on the same device, and share memory only where eager's do."""

import pytest
import torch
import torch.nn.functional as F

from tests.frontend.support import assert_matches_eager, fake, fx, jit, launches, saved, traced
from thunder_fuser import fusions

SHAPE = (2, 4, 4, 6)
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "reversed": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "expanded": lambda x: x[:, :1].mT.contiguous().mT.expand(SHAPE),
}


def norms(x, y, mask, index, weight):
    running = weight.detach()
    return {
        "layer_norm": F.layer_norm(x, (6,)),
        "after layer_norm": F.layer_norm(y, (4, 6)).sin() + x,
        "rms_norm": F.rms_norm(x, (6,)),
        "group_norm": F.group_norm(x, 2),
        "batch_norm": F.batch_norm(x, None, None, training=True),
        "batch_norm in eval": F.batch_norm(x, running, running, weight, weight),
        "instance_norm": F.instance_norm(x),
        "softmax": x.softmax(-1),
        "log_softmax": x.log_softmax(1),
        "softmin": F.softmin(x, 1),
        "sum": x.sum(1),
    }


def losses(x, y, mask, index, weight):
    return {
        "cross_entropy": F.cross_entropy(x, index[:, 0], reduction="none"),
        "nll_loss": F.nll_loss(x, index[:, 0], reduction="none"),
        "huber_loss": F.huber_loss(x, y, reduction="none"),
        "mse_loss": F.mse_loss(x, y, reduction="none"),
        "kl_div": F.kl_div(x, y, reduction="none"),
    }


def pointwise(x, y, mask, index, weight):
    return {
        "masked_fill": x.masked_fill(mask, 1.0),
        "tril": x.tril(),
        "triu": torch.triu(mask),
        "logsigmoid": F.logsigmoid(x),
        "rrelu": F.rrelu(x),
        "glu": F.glu(x),
        "power of a number": 2**x,
        "copysign": torch.copysign(x, y),
        "floor division": x.detach() // y.detach(),
        "logical_and": torch.logical_and(x, y),
        "clamp": x.clamp(max=y),
        "isfinite": x.isfinite(),
        "isinf of integers": index.isinf(),
        "dropout of all": F.dropout(x, 1.0),
        "masked_fill_": (x * 2).masked_fill_(mask, 1.0),
        "tril_": (x * 3).tril_(1),
        "triu_": (x * 4).triu_(-1),
    }


def arrangements(x, y, mask, index, weight):
    return {
        "roll": x.roll(1, 1),
        "pad": F.pad(x, (1, 1)),
        "crop": F.pad(x, (-1, 0)),
        "cat": torch.cat([x, y], 1),
        "stack": torch.stack([x, x], 1),
        "interpolate": F.interpolate(x, scale_factor=2),
        "gather": x.gather(1, index),
        "index": x[index[0, 0, 0]],
        "index by a matrix": x[:, :, index[0, 0]],
        "indices apart": x[index[0, 0, 0], :, index[1, 0, 0]],
        "indices side by side": x[..., index[0, 0, 0], index[1, 0, 0], None],
    }


def copies(x, y, mask, index, weight):
    return {
        "tile": x.tile(1),
        "repeat along a new axis": x.repeat(2, 1, 1, 1, 1),
        "repeat_interleave": x[:1].repeat_interleave(2, 0),
        "repeat_interleave once": x.repeat_interleave(1),
        "flip of nothing": x.flip(()),
        "floor of integers": index.floor(),
        "cat of one": torch.cat([x]),
        "clone": x.clone(memory_format=torch.contiguous_format),
        "to": x.to(torch.float64, memory_format=torch.channels_last),
    }


def factories(x, y, mask, index, weight):
    return {
        "zeros_like": torch.zeros_like(x),
        "after ones_like": torch.ones_like(y) + x,
        "full_like": torch.full_like(x, 2, dtype=torch.int32),
        "in a format": torch.ones_like(x, memory_format=torch.channels_last),
        "empty_like": torch.empty_like(x).zero_(),
        "rand_like": torch.rand_like(x) < 1,
        "randn_like": torch.randn_like(x, memory_format=torch.contiguous_format) < 10,
        "bernoulli": torch.bernoulli(x.detach()) < 2,
        "dropout": F.dropout(x) < 10,
    }


def arguments(device, first, second, grad):
    x, y = torch.rand(2, *SHAPE, device=device) * 0.75 + 0.25
    mask, index = torch.rand(SHAPE, device=device) < 0.5, torch.randint(2, SHAPE, device=device)
    x, y = LAYOUTS[first](x.clone()).requires_grad_(grad), LAYOUTS[second](y.clone()).requires_grad_(grad)
    weight = (torch.rand(4, device=device) + 1).requires_grad_(grad)
    return x, y, LAYOUTS[second](mask), LAYOUTS[second](index), weight


def layouts_of(results, args):
    given = {arg.untyped_storage().data_ptr() for arg in args}
    return {
        name: (
            [stride for stride, size in zip(result.stride(), result.shape, strict=True) if size > 1],
            result.untyped_storage().data_ptr() in given,
        )
        for name, result in results.items()
    }


def assert_laid_out_as_in_eager(compiled, family, args):
    ours, eager = compiled(*args), family(*args)
    assert layouts_of(ours, args) == layouts_of(eager, args)
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=1e-4)
    assert fusions(compiled)


FAMILIES = [norms, losses, pointwise, arrangements, copies, factories]


@pytest.mark.parametrize("family", FAMILIES)
def test_results_are_laid_out_as_in_eager(family, device):
    compiled = jit(family)
    for pair in (("channels last", "transposed"), ("transposed", "channels last")):
        assert_laid_out_as_in_eager(compiled, family, arguments(device, *pair, grad=True))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("wrap", "grad"), [(jit, False), (fx, True)])
def test_results_of_every_layout(family, wrap, grad, device):
    compiled = wrap(family)
    for layout in LAYOUTS:
        assert_laid_out_as_in_eager(compiled, family, arguments(device, layout, layout, grad))


def test_repeats_have_eagers_gradients(device):
    x = torch.randn(2, 1, 3, device=device, requires_grad=True)

    def fn(x):
        return torch.cat([y.flatten() for y in (x.repeat(2, 1, 3, 2), x.repeat_interleave(3, -1), x.tile(1))])

    cotangent = torch.randn_like(fn(x))
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x, cotangent) for f in (jit(fn), fn)))


def test_a_layout_costs_no_launch(device):
    compiled = jit(lambda x: F.layer_norm(x, (6,)).sin())
    compiled(torch.randn(SHAPE, device=device))
    assert launches(compiled) == 1


def test_no_tensor_is_saved_for_its_strides():
    jitted = traced(lambda x, w, y: y * torch.rand_like(x @ w), fake(8, 16, grad=False), fake(16, 32), fake(8, 32))
    assert saved(jitted) == []


def test_only_a_result_that_the_caller_sees_leaves_channels_last():
    """On CUDA, eager's group norm is contiguous. A convolution would only convert it back."""

    def layout_ops(fn):
        forward = fusions(traced(fn, fake(2, 8, 4, 4), fake(8, 8, 3, 3)))[0]
        return [node.op for node in forward.graph.nodes if node.op in ("contiguous", "clone_like")]

    assert layout_ops(lambda x, w: F.conv2d(F.silu(F.group_norm(x, 2)), w)) == ["clone_like"]
    assert layout_ops(lambda x, w: F.silu(F.group_norm(x, 2))) == ["contiguous"]


@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
def test_a_convolution_after_a_norm_is_laid_out_as_in_eager(layout, device):
    def fn(x, weight):
        return {"result": F.conv2d(F.instance_norm(x).relu(), weight)}

    x, weight = torch.randn(SHAPE, device=device), torch.randn(4, 4, 3, 3, device=device)
    args = LAYOUTS["channels last"](x), LAYOUTS[layout](weight)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_laid_out_as_in_eager(jit(fn), fn, args)


def test_what_follows_a_copy_is_laid_out_after_its_target(device):
    def function(target, source):
        inner = target * 2
        return target.copy_(source * 2) + 1, inner.copy_(source.sin()) + 1, (source > 0).masked_fill(source < 1, 1)

    args = torch.randn(4, 6, device=device), torch.randn(6, 4, device=device).t()
    assert [result.stride() for result in assert_matches_eager(function, *args)(*args)] == [(6, 1)] * 3


@pytest.mark.parametrize("strides", [(27, 1, 27, 9), (27, 1, 1, 9), (27, 1, 9, 9), (27, 3, 1, 1), (27, 3, 99, 1)])
def test_the_stride_of_an_axis_of_one_decides_channels_last_as_in_eager(strides, device):
    def function(x):
        return torch.cat([x * 2, x * 3], 1), torch.cat([x.sin(), x + x], 2), torch.cat([x.clone(), x.double()], 1)

    x = torch.randn(2 * 27, device=device).as_strided((2, 9, 1, 3), strides)
    compiled = assert_matches_eager(function, x)
    assert [result.stride() for result in compiled(x)] == [result.stride() for result in function(x)]
