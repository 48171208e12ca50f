"""OpInfos of our own, for the scans, scatters and windows that Thunder's suite lacks or does not differentiate."""

from itertools import product

import torch
import torch.nn.functional as F
from thunder.core import dtypes
from thunder.tests.opinfos import OpInfo, SampleInput

MORE_OPINFOS = []
_ALONG = [((), 0), ((7,), 0), ((5, 33), 1), ((33, 5), 0), ((3, 1, 4), 1), ((2, 9, 8), -2), ((3, 0), 0)]


def opinfo(*functions, takes=(dtypes.floating,)):
    """Decorates a generator of arguments, which is given a maker of tensors and one of indices."""

    def register(arguments):
        def samples(op, device, dtype, requires_grad):
            def make(*shape):
                values = torch.randn(shape) if dtype.is_floating_point else torch.randint(-2, 3, shape)
                return values.to(device, dtype).requires_grad_(requires_grad)

            def index(below, *shape, distinct=False):
                return (torch.randperm(below)[: shape[0]] if distinct else torch.randint(below, shape)).to(device)

            return (SampleInput(*args) for args in arguments(make, index))

        for function in functions:
            details = {"dtypes": takes, "supports_grad": True, "sample_input_generator": samples}
            MORE_OPINFOS.append(OpInfo(function, torch_reference=function, **details))

    return register


def cummax(x, axis):
    return tuple(torch.cummax(x, axis))


def cummin(x, axis):
    return tuple(torch.cummin(x, axis))


@opinfo(torch.logcumsumexp)
def _(make, index):
    return ((make(*shape), axis) for shape, axis in _ALONG)


@opinfo(torch.cumsum, torch.cumprod, cummax, cummin, takes=(dtypes.floating, dtypes.signedinteger, dtypes.bool8))
def _(make, index):
    yield from ((make(*shape), axis) for shape, axis in _ALONG)
    x = make(6, 9)  # The gradient of a product has a formula of its own at a zero, and that of a maximum meets ties.
    yield x.detach().clamp(min=0).to(x.dtype).requires_grad_(x.requires_grad), 1


def scatter_reduce(base, axis, index, values, how, include_self):
    return base.scatter_reduce(axis, index, values, how, include_self=include_self)


@opinfo(scatter_reduce, takes=(dtypes.floating, dtypes.signedinteger))
def _(make, index):
    for how, include_self in product(("sum", "prod", "mean", "amax", "amin"), (True, False)):
        yield make(9, 4), 0, index(9, 12, 4), make(12, 4), how, include_self
        yield make(3, 6), -1, index(6, 2, 5), make(2, 5), how, include_self


@opinfo(torch.index_add, torch.index_copy)
def _(make, index):
    yield make(20, 4), 0, index(20, 12, distinct=True), make(12, 4)
    yield make(2, 5, 3), -2, index(5, 2, distinct=True), make(2, 2, 3)


@opinfo(torch.index_fill, takes=(dtypes.floating, dtypes.signedinteger))
def _(make, index):
    yield make(20, 4), 0, index(20, 12), 2
    yield make(2, 5, 3), -2, index(5, 2), -1


@opinfo(F.adaptive_max_pool2d, F.adaptive_avg_pool2d)
def _(make, index):
    return ((make(*shape), size) for shape in ((2, 3, 8, 6), (3, 7, 5)) for size in (1, (4, 3), (5, None), (9, 2)))


def resize(x, size, factor, mode, align_corners):
    return F.interpolate(x, size, factor, mode, align_corners)


@opinfo(resize)
def _(make, index):
    modes = {"linear": (2, 3, 7), "bilinear": (2, 3, 5, 6), "bicubic": (1, 2, 6, 5), "trilinear": (1, 2, 3, 4, 3)}
    for (mode, shape), (size, factor), corners in product(modes.items(), ((4, None), (None, 2), (None, 1.7)), (0, 1)):
        yield make(*shape), size, factor, mode, bool(corners)


def pad_with_mode(x, widths, mode):
    return F.pad(x, widths, mode)


@opinfo(pad_with_mode)
def _(make, index):
    cases = [((2, 7), (3, 1)), ((2, 3, 5, 6), (2, 0, 1, 4)), ((3, 5, 6), (-1, 2, 2, -1)), ((1, 2, 3, 4, 3), (1,) * 6)]
    for (shape, widths), mode in product(cases, ("reflect", "replicate", "circular")):
        yield make(*shape), widths, mode


@opinfo(F.pixel_shuffle, F.pixel_unshuffle, takes=(dtypes.floating, dtypes.signedinteger))
def _(make, index):
    return (make(2, 8, 4, 6), 2), (make(9, 3, 6), 3)


@opinfo(F.unfold)
def _(make, index):
    return (make(2, 3, 6, 5), 2), (make(1, 2, 7, 8), (3, 2), (1, 2), (1, 0), (2, 1))


@opinfo(F.fold)
def _(make, index):
    return (make(2, 12, 20), (6, 5), 2), (make(1, 12, 24), (7, 8), (3, 2), (1, 2), (1, 0), (2, 1))


def depthwise_conv(x, weight, bias, stride, padding):
    return (F.conv1d if x.ndim == 3 else F.conv2d)(x, weight, bias, stride, padding, 1, len(weight))


@opinfo(depthwise_conv)
def _(make, index):
    for stride, padding in product((1, 2), (0, 2)):
        yield make(2, 3, 16), make(3, 1, 4), None, stride, padding
        yield make(2, 4, 6, 5), make(4, 1, 3, 3), make(4), stride, padding
