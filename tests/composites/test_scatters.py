import pytest
import torch
import torch.nn.functional as F

from thunder_fuser.composites import COMPOSITES
from thunder_fuser.composites.indexing import with_item

from .support import assert_as_eager, takes
from .test_indexing import random_indexing

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int16, torch.bool], ids=str)
REPEATED, DISTINCT = torch.tensor([2, 0, 2, 2, 1]), torch.tensor([3, 0])


def few_values(dtype, *shape):
    """There are zeros and ties among them."""
    return torch.randint(-1, 3, shape).to(dtype).requires_grad_(dtype.is_floating_point)


def is_declined(function, *args, **kwargs):
    return not takes(function, args, kwargs)


def check(function, *args, **kwargs):
    assert takes(function, args, kwargs)
    assert_as_eager(function, COMPOSITES[function].define, args, kwargs)


@DTYPES
def test_whole_slices(dtype):
    x, alpha = few_values(dtype, 2, 4, 3), 1 if dtype == torch.bool else 3
    check(torch.index_add, x, -2, REPEATED.int(), few_values(dtype, 2, 5, 3), alpha=alpha)
    check(torch.index_add, x, 0, torch.tensor(1), few_values(dtype, 1, 4, 3))
    check(torch.index_copy, x, 1, DISTINCT, few_values(dtype, 2, 2, 3))
    check(torch.index_fill, x, 1, REPEATED - 3, 1)
    check(torch.index_fill, x, 2, REPEATED, few_values(dtype))


@DTYPES
def test_single_elements(dtype):
    x, index = few_values(dtype, 3, 6), torch.rand(2, 6).argsort(1)[:, :4]
    check(torch.scatter, x, 1, index, few_values(dtype, 2, 4))
    check(torch.scatter, x, -1, index, value=1)
    check(torch.scatter_add, x, 0, torch.randint(3, (9, 5)), few_values(dtype, 9, 5))
    check(torch.scatter_add, x.detach(), 1, index, few_values(dtype, 3, 9).detach())


@DTYPES
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin"])
def test_reductions(reduce, include_self, dtype):
    args = few_values(dtype, 5, 12), 0, torch.randint(4, (6, 11)), few_values(dtype, 6, 11), reduce
    if reduce != "mean" or dtype.is_floating_point:
        check(torch.scatter_reduce, *args, include_self=include_self)


@DTYPES
def test_index_put(dtype):
    x = few_values(dtype, 4, 3, 2)
    check(torch.index_put, x, (REPEATED - 2,), few_values(dtype, 5, 1, 2), accumulate=True)
    check(torch.index_put, x, (REPEATED[:, None], REPEATED[:3]), few_values(dtype), True)
    check(torch.index_put, x, [DISTINCT, torch.tensor(-1)], few_values(dtype, 1, 2))


@DTYPES
def test_one_value_under_a_mask(dtype):
    x = few_values(dtype, 4, 3, 2)
    check(with_item, x, torch.rand(4, 3) < 0.5, 1)
    check(torch.index_put, x, (torch.rand(4, 3, 2) < 0.5,), few_values(dtype))


def test_assignment_by_random_keys():
    for seed in range(150):
        x, key = random_indexing(seed)
        positions = torch.arange(x.numel()).view(x.shape)[key]
        if not positions.numel():
            continue
        check(with_item, x, key, torch.randn((), dtype=x.dtype, requires_grad=True))
        if positions.unique().numel() == positions.numel():  # Else any of the values may stay.
            check(with_item, x, key, torch.randn_like(x[key]).requires_grad_())


@pytest.mark.parametrize("options", [{}, {"padding_idx": -2}, {"padding_idx": 0, "scale_grad_by_freq": True}], ids=str)
def test_embedding(options):
    for index in (torch.randint(4, (3, 5)), torch.tensor(2, dtype=torch.int32)):
        check(F.embedding, index, few_values(torch.float64, 4, 3), **options)


def test_what_eager_rejects_is_left_to_it():
    x, index = torch.ones(4, 3), torch.zeros(2, 3, dtype=torch.int64)
    assert is_declined(torch.index_add, x, 0, DISTINCT, torch.ones(2, 1))
    assert is_declined(torch.index_add, x, 0, DISTINCT, torch.ones(2, 3).double())
    assert is_declined(torch.index_add, x.int(), 0, DISTINCT, torch.ones(2, 3).int(), alpha=0.5)
    assert is_declined(torch.index_copy, x, 2, DISTINCT, torch.ones(2, 3))
    assert is_declined(torch.index_fill, x.half(), 0, DISTINCT, 1e9)
    assert is_declined(torch.scatter, x, 0, index, torch.ones(1, 3))
    assert is_declined(torch.scatter_reduce, x, 0, index, x, "median")
    assert is_declined(torch.index_put, x, (DISTINCT,), torch.ones(3).double())
    assert is_declined(F.embedding, DISTINCT, x, padding_idx=4)
