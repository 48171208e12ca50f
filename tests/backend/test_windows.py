"""Windows and resampling in kernels, through both ways in."""

import pytest
import torch
import torch.nn.functional as F

from thunder_fuser import fusions, why_unfused

from ..frontend.support import assert_as_accurate_as_eager, fx, jit
from .support import assert_same, backend, copies, launches, observe, randn, saved_by

WAYS = pytest.mark.parametrize("way", [jit, backend])


def relu_max_pool(x):
    return F.max_pool2d(x.relu(), 3, 2, 1)


def upsample_add(low, skip):
    return F.interpolate(low, scale_factor=2, mode="bilinear") + skip


def causal_conv(x, weight, bias):
    return F.silu(F.conv1d(x, weight, bias, padding=3, groups=weight.shape[0])[..., : x.shape[-1]])


def channels_last(x):
    return x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()


def assert_fused(way, fn, *args):
    compiled = way(fn)
    assert_same(compiled, fn, args)
    assert launches(compiled) and not why_unfused(compiled)
    return compiled


@WAYS
def test_a_max_pool_keeps_one_byte_for_each_result(way, device):
    x = channels_last(randn(device, 2, 8, 10, 12))
    compiled = assert_fused(way, relu_max_pool, x)
    assert launches(compiled) == 2
    result, saved = saved_by(lambda: way(lambda x: F.max_pool2d(x, 3, 2, 1))(x))
    assert [(kept.dtype, kept.stride()) for kept in saved if kept.numel() > 1] == [(torch.int8, result.stride())]
    assert torch.autograd.grad(result, x, torch.ones_like(result))[0].stride() == x.stride()


@WAYS
def test_an_enlargement_is_one_kernel_each_way(way, device):
    assert launches(assert_fused(way, upsample_add, randn(device, 2, 3, 4, 8), randn(device, 2, 3, 8, 16))) == 2


@WAYS
def test_a_causal_convolution(way, device):
    assert_fused(way, causal_conv, randn(device, 2, 3, 32), randn(device, 3, 1, 4), randn(device, 3))


def test_16_bits_are_as_accurate_as_in_eager(device):
    shapes = (2, 3, 32), (3, 1, 4), (3,)
    assert_as_accurate_as_eager(causal_conv, *(randn(device, *shape, dtype=torch.bfloat16) for shape in shapes))


IMAGES = {
    "indices": lambda x: (*F.max_pool2d(x, 2, 1, 1, 2, True, True), *F.adaptive_max_pool2d(x, (4, 5), True)),
    "averages": lambda x: (F.avg_pool2d(x, 3, 2, 1, True, False), F.adaptive_avg_pool2d(x, (4, 5))),
    "large windows": lambda x: (F.avg_pool2d(x, 7, 1, 3), F.max_pool2d(x, 6, 3), F.adaptive_avg_pool2d(x, 1)),
    "sequences": lambda x: (F.avg_pool1d(x.flatten(2), 3), *F.max_pool1d(x.flatten(2), 3, return_indices=True)),
    "resampling": lambda x: (F.interpolate(x, (9, 5), mode="bicubic"), F.interpolate(x, scale_factor=(3, 0.5))),
    "padding": lambda x: (F.pad(x.contiguous(), (2, 2, 1, 0), "reflect"), F.pad(x, (1, 2, 3, 0), "circular")),
    "patches": lambda x: (F.pixel_shuffle(x, 2), F.fold(F.unfold(x, 2).sin(), x.shape[2:], 2)),
    "depthwise": lambda x: F.conv2d(x, x[0, :, None, :3, :3], padding=1, groups=4),
}


@pytest.mark.parametrize("way", [jit, pytest.param(backend, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", IMAGES)
def test_images_with_their_channels_last(way, name, device):
    """Values come from the CPU, since on a GPU torch's own gradient of such an average ignores the padding."""
    fn, x = IMAGES[name], channels_last(randn(device, 2, 4, 6, 8))
    compiled = way(fn)
    seen, eager = (observe(each, copies([x])) for each in (compiled, fn))
    values = {key: tensor for key, tensor in observe(fn, copies([x.cpu()])).items() if "strides" not in key}
    torch.testing.assert_close(seen, eager | values, check_device=False)
    assert launches(compiled) and not why_unfused(compiled)


def test_a_pool_inside_another_function(device):
    assert_fused(backend, lambda x: F.lp_pool2d(x, 2, 3, 2), randn(device, 2, 3, 7, 7))


def test_thunderfx_keeps_modules_in_its_graph(device):
    layers = torch.nn.ReplicationPad2d(1), torch.nn.Upsample(scale_factor=2), torch.nn.AdaptiveMaxPool2d(4)
    model = torch.nn.Sequential(*layers, torch.nn.PixelUnshuffle(2), torch.nn.AvgPool2d(2))
    assert_fused(fx, lambda x: model(x).unfold(1, 3, 2).sin(), randn(device, 2, 3, 6, 6))


@WAYS
def test_autocast_narrows_a_convolution(way, device):
    def fn(x, weight):
        with torch.autocast(device, torch.bfloat16):
            return F.conv1d(x, weight, groups=3)

    args = (torch.randint(-3, 4, shape, device=device).float() for shape in [(2, 3, 16), (3, 1, 2)])
    assert_fused(way, fn, *args)


@WAYS
@pytest.mark.parametrize(("dim", "size", "step"), [(-1, 4, 2), (0, 2, 3), (1, 30, 1)])
def test_unfolding_a_tensor(way, dim, size, step, device):
    assert_fused(way, lambda x: x.sin().unfold(dim, size, step).cos(), randn(device, 6, 40))


@WAYS
def test_an_unfolded_tensor_is_a_view(way, device):
    def fn(x):
        y = x.sin()
        windows = y.unfold(0, 3, 2)
        y.mul_(2)
        return windows * 3, x.unfold(0, 2, 2)

    x = randn(device, 9, grad=False)
    compiled = way(fn)
    assert_same(compiled, fn, [x])
    assert compiled(x)[1].data_ptr() == x.data_ptr()


def test_a_pool_of_sizes_that_change(device, compilations):
    compiled = backend(relu_max_pool, dynamic=True)
    for shape in (2, 3, 10, 22), (2, 3, 12, 26):  # Torch traces a pool again if its stride starts to divide a size.
        assert_same(compiled, relu_max_pool, [randn(device, *shape)])
    assert not why_unfused(compiled) and compilations.count("regions of a graph") == 1


RESIZABLE = {
    "pooling": lambda x: (relu_max_pool(x), F.avg_pool2d(x, 2, ceil_mode=True), F.adaptive_avg_pool2d(x, 1)),
    "resampling": lambda x: (upsample_add(x, 1), F.interpolate(x, scale_factor=1.5), F.interpolate(x, (7, 9))),
    "patches": lambda x: (F.adaptive_max_pool2d(x, 1), F.unfold(x, 3, padding=1)),
    "padding": lambda x: F.pad(x, (2, 1, 1, 2), "reflect"),
    "depthwise": lambda x: causal_conv(x[0].transpose(0, 1)[:2], x[0, :, :1, :4], None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESIZABLE)
def test_other_sizes_need_no_new_translation(name, device, compilations):
    compiled = backend(RESIZABLE[name], dynamic=True, fullgraph=True)
    assert_same(compiled, RESIZABLE[name], [randn(device, 2, 3, 10, 22)])
    assert fusions(compiled) and not why_unfused(compiled)
    compilations.clear()
    assert_same(compiled, RESIZABLE[name], [randn(device, 2, 3, 12, 26)])
    assert not compilations
