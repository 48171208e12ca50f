"""Pooling, resampling, padding, patches and depthwise convolutions as programs, against eager."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from thunder_fuser.composites import COMPOSITES
from thunder_fuser.program import ProgramBuilder

from .support import assert_as_eager, by_eager, by_program, takes, traced


def image(*shape):
    """Stands for a tensor."""
    return torch.Size(shape)


def call(function, *args, **kwargs):
    return function, args, kwargs


def made(args, make):
    return [make(x).requires_grad_() if isinstance(x, torch.Size) else x for x in args]


def name_of(case):
    function, args, kwargs = case
    given = ["x".join(map(str, x)) if isinstance(x, torch.Size) else str(x) for x in args]
    return f"{function.__name__}({','.join([*given, *(f'{k}={v}' for k, v in kwargs.items())])})".replace(" ", "")


MAXIMA = [
    call(F.max_pool1d, image(2, 3, 11), 3, 2, 1),
    call(F.max_pool1d, image(3, 11), 2, ceil_mode=True, return_indices=True),
    call(F.max_pool1d, image(1, 2, 90), 61, 2, 30),
    call(F.max_pool1d_with_indices, image(1, 2, 90), 31, 1, 9, 2),
    call(torch.max_pool1d, image(2, 3, 11), [2], []),
    call(F.max_pool2d, image(2, 3, 8, 9), 3, 2, 1, return_indices=True),
    call(F.max_pool2d, image(3, 8, 9), (2, 3), (3, 1), (1, 0), (2, 3), True, True),
    call(F.max_pool2d, image(1, 2, 5, 5), 2, 2, 1, ceil_mode=True),
    call(F.max_pool2d, image(1, 2, 5, 5), 1),
    call(F.max_pool2d, image(1, 2, 6, 7), 5, 1, 2),
    call(F.max_pool2d_with_indices, image(1, 2, 26, 25), 12, 7, 5),
    call(F.max_pool3d, image(1, 2, 5, 6, 7), 3, 2, 1, return_indices=True),
    call(F.max_pool3d_with_indices, image(2, 5, 6, 7), (1, 2, 3), ceil_mode=True),
    call(F.adaptive_max_pool1d, image(2, 3, 10), 4),
    call(F.adaptive_max_pool1d_with_indices, image(3, 4), 7),
    call(F.adaptive_max_pool2d, image(2, 3, 7, 7), 1, return_indices=True),
    call(F.adaptive_max_pool2d, image(2, 3, 8, 6), (4, None)),
    call(F.adaptive_max_pool2d_with_indices, image(2, 3, 9, 11), (4, 3)),
    call(F.adaptive_max_pool3d, image(2, 4, 5, 6), (3, 2, 6)),
    call(F.adaptive_max_pool3d_with_indices, image(1, 2, 4, 4, 6), 2),
]
AVERAGES = [
    call(F.avg_pool1d, image(2, 3, 11), 3, 2, 1, True, False),
    call(F.avg_pool1d, image(2, 90), 61, 2, 30),
    call(F.avg_pool2d, image(2, 3, 8, 9), 2),
    call(F.avg_pool2d, image(2, 3, 8, 9), 3, 1, 1, count_include_pad=False),
    call(F.avg_pool2d, image(3, 8, 9), (3, 4), (2, 3), (1, 2), ceil_mode=True),
    call(F.avg_pool2d, image(1, 2, 8, 9), 2, 3, divisor_override=-3),
    call(F.avg_pool2d, image(1, 2, 15, 17), 7),
    call(F.avg_pool2d, image(1, 2, 15, 17), 9, 1, 4, count_include_pad=False),
    call(F.avg_pool2d, image(1, 2, 25, 27), 13, 2, 3),
    call(F.avg_pool3d, image(1, 2, 5, 6, 7), (2, 3, 3), 2, (0, 1, 1), True, False),
    call(F.adaptive_avg_pool1d, image(2, 3, 10), 4),
    call(F.adaptive_avg_pool2d, image(2, 3, 7, 7), 1),
    call(F.adaptive_avg_pool2d, image(3, 8, 6), (None, 3)),
    call(F.adaptive_avg_pool2d, image(2, 3, 14, 3), (6, 7)),
    call(F.adaptive_avg_pool3d, image(1, 2, 4, 5, 6), (3, 2, 6)),
    call(F.interpolate, image(1, 2, 9, 8), scale_factor=0.6, mode="area"),
]
SIZES = [{"scale_factor": factor} for factor in (1, 2, 3, 4, 12, 0.5, 0.25, 1.7, 0.6)]
SIZES += [{"size": 1}, {"size": 11}, {"scale_factor": 1.7, "recompute_scale_factor": True}]
MODES = [{"mode": "nearest"}, {"mode": "nearest-exact"}]
MODES += [{"mode": mode, "align_corners": corners} for mode in ("bilinear", "bicubic") for corners in (False, True)]
RESAMPLINGS = [
    *(call(F.interpolate, image(1, 2, 6, 9), **size, **mode) for size, mode in itertools.product(SIZES, MODES)),
    *(call(F.interpolate, image(1, 2, 1, n), (3, 2 * n), **mode) for n, mode in itertools.product((1, 2), MODES)),
    call(F.interpolate, image(2, 3, 7), scale_factor=2.0, mode="linear"),
    call(F.interpolate, image(1, 2, 3, 4, 5), (6, 7, 10), mode="trilinear"),
    call(F.interpolate, image(1, 2, 3, 4, 5), scale_factor=(1, 2, 1.5)),
]
MOVES = [
    *(
        call(F.pad, x, pad, mode)
        for mode in ("reflect", "replicate", "circular")
        for x, pad in [
            (image(2, 3, 7), (3, 2)),
            (image(3, 7), (0, 6)),
            (image(2, 3, 5, 6), (1, 1, 4, 2)),
            (image(3, 5, 6), (-1, 3, 2, -2)),
            (image(1, 2, 3, 4, 5), (2, 0, 1, 3, 2, 2)),
        ]
    ),
    call(F.pad, image(2, 3, 2), (5, 7), "replicate"),
    call(F.pad, image(2, 3, 4), (-4, 5), "replicate"),
    call(F.pixel_shuffle, image(2, 8, 3, 5), 2),
    call(F.pixel_shuffle, image(9, 3, 5), 3),
    call(F.pixel_unshuffle, image(2, 1, 3, 4, 6), 2),
    call(F.unfold, image(2, 3, 7, 8), 3, padding=1),
    call(F.unfold, image(3, 9, 8), (2, 3), (3, 1), (2, 0), (2, 3)),
    call(F.unfold, image(1, 2, 12, 13), 7, (1, 2), 1, (1, 2)),
    call(F.fold, image(2, 12, 12), (4, 5), 2),
    call(F.fold, image(18, 16), 8, 3, 1, 1, 2),
]
CONVOLUTIONS = [
    call(F.conv1d, image(2, 3, 9), image(3, 1, 4), image(3), padding=3, groups=3),
    call(F.conv1d, image(3, 9), image(3, 1, 4), None, 1, "same", 2, 3),
    call(F.conv1d, image(2, 3, 9), image(3, 1, 1), None, 2, "valid", 1, 3),
    call(F.conv2d, image(2, 3, 6, 7), image(3, 1, 3, 3), image(3), padding=1, groups=3),
    call(F.conv2d, image(2, 3, 6, 7), image(3, 1, 2, 3), None, 1, (4, 0), (1, 2), 3),
    call(F.conv2d, image(2, 3, 6, 7), image(3, 1, 3, 3), image(3), (2, 1), 1, 1, 3),
]


@pytest.mark.parametrize("case", MAXIMA + AVERAGES + RESAMPLINGS + MOVES + CONVOLUTIONS, ids=name_of)
def test_values_and_gradients(case):
    function, args, kwargs = case
    args = made(args, lambda shape: torch.randn(shape, dtype=torch.float64))
    assert takes(function, args, kwargs)
    assert_as_eager(function, COMPOSITES[function].define, args, kwargs)


@pytest.mark.parametrize("case", [MAXIMA[5], AVERAGES[3], RESAMPLINGS[8], MOVES[2], CONVOLUTIONS[3]], ids=name_of)
def test_16_bits_are_rounded_once(case):
    function, args, kwargs = case
    assert_as_eager(function, COMPOSITES[function].define, made(args, lambda s: torch.randn(s).bfloat16()), kwargs)


@pytest.mark.parametrize("case", MAXIMA, ids=name_of)
@pytest.mark.parametrize("values", [(0, 1), (-math.inf,), (1, 2, 3, 4, math.nan, math.inf, -math.inf)], ids=str)
def test_a_maximum_picks_eagers_element_among_ties_and_nans(case, values):
    function, args, kwargs = case
    args = made(args, lambda shape: torch.tensor(values, dtype=torch.float64)[torch.randint(len(values), shape)])
    ours, theirs = by_program(COMPOSITES[function].define, args, kwargs), by_eager(function, args, kwargs)
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("special", [math.inf, math.nan])
def test_an_enlargement_spreads_what_is_not_finite_as_far_as_eager(mode, special):
    x = torch.eye(25, dtype=torch.float64).reshape(1, 25, 5, 5)
    options = {"scale_factor": 2, "mode": mode}
    x = x.masked_fill(x == 1, special)
    ours, *_ = by_program(COMPOSITES[F.interpolate].define, (x,), options)
    assert torch.equal(ours.isfinite(), F.interpolate(x, **options).isfinite())


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(("length", "count"), [(2, 82), (3, 141), (26, 22), (14, 46), (100, 333), (333, 111)])
def test_the_nearest_element_is_that_of_float32(mode, length, count):
    x, options = torch.randn(1, 4, 2, length).requires_grad_(), {"size": (2, count), "mode": mode}
    ours, _, gradients = by_program(COMPOSITES[F.interpolate].define, (x,), options)
    theirs, _, expected = by_eager(F.interpolate, (x,), options)
    assert torch.equal(ours, theirs)
    torch.testing.assert_close(gradients, expected)


WRONG = [
    call(F.max_pool2d, image(2, 3, 4, 4), 5),
    call(F.max_pool2d, image(2, 3, 4, 4), 2, 0),
    call(F.max_pool2d, image(2, 3, 4, 4), 2, 2, 2),
    call(F.max_pool2d, image(2, 3, 4, 4), (2, 2, 2)),
    call(F.max_pool2d, image(4, 4), 2),
    call(F.avg_pool2d, image(2, 3, 4, 4), 2, divisor_override=0),
    call(F.avg_pool3d, image(2, 2, 4, 4), 3, 1, 1),
    call(F.adaptive_avg_pool2d, image(2, 3, 4, 4), (2,)),
    call(F.adaptive_avg_pool2d, image(2, 3, 4, 4), -1),
    call(F.interpolate, image(2, 3, 4, 4)),
    call(F.interpolate, image(2, 3, 4, 4), 8, 2),
    call(F.interpolate, image(2, 3, 4, 4), scale_factor=0.1),
    call(F.interpolate, image(2, 3, 4, 4), 8, mode="linear"),
    call(F.interpolate, image(2, 3, 4, 4), 8, align_corners=False),
    call(F.pad, image(2, 3, 4), (4, 0), "reflect"),
    call(F.pad, image(2, 3, 4), (5, 0), "circular"),
    call(F.pad, image(2, 3, 4), (1, 1), "reflect", 2.0),
    call(F.pad, image(2, 3, 4, 4), (1, 1), "replicate"),
    call(F.pad, image(2, 3, 4, 4), (0, -1), "replicate"),
    call(F.pixel_shuffle, image(2, 3, 4, 4), 2),
    call(F.unfold, image(2, 3, 4, 4), 5),
    call(F.fold, image(2, 12, 11), (4, 5), 2),
    call(F.conv1d, image(2, 3, 9), image(3, 1, 4), image(2), groups=3),
    call(F.conv1d, image(2, 3, 9), image(3, 1, 4), None, 2, "same", 1, 3),
    call(F.conv1d, image(2, 3, 3), image(3, 1, 4), groups=3),
]


@pytest.mark.parametrize("case", WRONG, ids=name_of)
def test_what_eager_rejects_is_declined(case):
    function, args, kwargs = case
    args = made(args, torch.randn)
    with pytest.raises((RuntimeError, ValueError, NotImplementedError)):
        function(*args, **kwargs)
    assert not takes(function, args, kwargs)


@pytest.mark.parametrize(
    "case",
    [
        call(F.avg_pool2d, image(1, 1, 300, 300), 101, 1, 50),
        call(F.max_pool1d, image(1, 1, 3000), 1001, 1, 500),
        call(F.max_pool2d, image(1, 1, 300, 300), 100),
        call(F.interpolate, image(1, 1, 4, 4), scale_factor=128, mode="bicubic"),
        call(F.unfold, image(1, 1, 300, 300), 101),
    ],
    ids=name_of,
)
def test_a_large_window_takes_few_ops(case):
    function, args, kwargs = case
    builder = ProgramBuilder()
    results, pullback = COMPOSITES[function].trace(*traced(builder, (made(args, torch.empty), kwargs)))
    pullback(results)
    assert len(builder.statements) < 300
