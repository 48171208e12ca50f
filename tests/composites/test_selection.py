import pytest
import torch

from thunder_fuser.composites import COMPOSITES

from .support import assert_as_eager


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8, torch.bool], ids=str)
@pytest.mark.parametrize("function", [torch.max, torch.min], ids=["max", "min"])
def test_an_extreme_along_an_axis_is_as_in_eager(function, dtype):
    for shape, *args in [((3, 7), 1), ((4, 1, 2), -3, True), ((), 0), ((), -1, True)]:
        x = torch.randint(3, shape).to(dtype).requires_grad_(dtype.is_floating_point)
        assert_as_eager(function, COMPOSITES[function].define, (x, *args), {})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8], ids=str)
def test_topk_is_as_in_eager(dtype):
    for shape, *args in [((3, 20), 16), ((9, 2, 3), 2, 0, False), ((), 1)]:
        x = (torch.randperm(torch.Size(shape).numel()).view(shape) - 20).to(dtype)
        assert_as_eager(torch.topk, COMPOSITES[torch.topk].define, (x.requires_grad_(x.is_floating_point()), *args), {})
