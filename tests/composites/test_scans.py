import math

import pytest
import torch

from thunder_fuser.composites import COMPOSITES

from .support import assert_as_eager, by_program

SCANS = {
    "cumsum": torch.cumsum,
    "cumprod": torch.cumprod,
    "logcumsumexp": torch.logcumsumexp,
    "cummax": torch.cummax,
    "cummin": torch.cummin,
}


def check(name, x, *args, **kwargs):
    x = x.requires_grad_(x.is_floating_point())
    assert_as_eager(SCANS[name], COMPOSITES[SCANS[name]].define, (x, *args), kwargs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", SCANS)
def test_a_scan_is_as_in_eager(name, dtype):
    for shape, dim in [((3, 40), 1), ((6, 2, 3), -3), ((), 0), ((1,), -1)]:
        check(name, torch.randn(shape).to(dtype), dim)


@pytest.mark.parametrize("name", SCANS)
def test_an_empty_tensor_gives_empty_results(name):
    results, _, (gradient,) = by_program(COMPOSITES[SCANS[name]].define, (torch.empty(2, 0), 1), {})
    torch.testing.assert_close(results, SCANS[name](torch.empty(2, 0), 1))
    assert gradient.shape == (2, 0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32], ids=str)
@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax", "cummin"])
def test_integers(name, dtype):
    check(name, torch.randint(3, (4, 9)).to(dtype), 1)


def test_the_operand_is_converted_first():
    check("cumsum", torch.full((5,), 100), 0, dtype=torch.int8)
    check("cumsum", torch.tensor([300, 300]), 0, dtype=torch.uint8)
    check("cumprod", torch.randn(5).bfloat16(), 0, dtype=torch.float64)


def test_the_gradient_of_cumprod_is_right_at_zeros():
    check("cumprod", torch.tensor([[2, 0, 3, 4], [0, 2, 0, 5], [2, 3, 4, 0], [0, 0, 0, 0]]).double(), 1)


def test_the_gradient_of_logcumsumexp_does_not_overflow():
    check("logcumsumexp", torch.tensor([-900, -899, 0, -math.inf, 900, 901, -5]).double(), 0)


@pytest.mark.parametrize("name", ["cummax", "cummin"])
def test_the_position_is_that_of_the_latest_tie_or_nan(name):
    check(name, torch.tensor([1, 1, 0, 2, 0, 2, math.nan, 5, math.nan]).double(), 0)
