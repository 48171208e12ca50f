"""The judge on scans, scatters, top-k and float8. Torch stands in for the kernel, and each test plants a fault."""

import math

import numpy as np
import pytest
import torch

from thunder_fuser.diagnostics.validation import MismatchError, validate
from thunder_fuser.ir import GraphBuilder
from thunder_fuser.ir.graph import FLOAT8S

from .test_validation import judge, off_by_an_ulp


def refuted(function, kernel, *args, match=None):
    with pytest.raises(MismatchError, match=match):
        judge(function, kernel, *args)


def in_turn(join, x):
    """A scan of the last axis that rounds after each element. Torch's on the CPU accumulates in float64."""
    return torch.from_numpy(join.accumulate(x.cpu().numpy(), -1)).to(x.device)


def as_a_tree(join, x):
    for distance in (2**level for level in range((x.shape[-1] - 1).bit_length())):
        x = torch.cat([x[..., :distance], join(x[..., :-distance], x[..., distance:])], -1)
    return x


SCANS = {
    "cumsum": (np.add, torch.add, 0.0),
    "cumprod": (np.multiply, torch.mul, 1.0),
    "logcumsumexp": (np.logaddexp, torch.logaddexp, -math.inf),
    "cummax": (np.maximum, torch.maximum, -math.inf),
}


@pytest.mark.parametrize("op", SCANS)
@pytest.mark.parametrize("length", [5, 4096])
def test_a_scan_may_take_any_order_but_not_lose_an_element(device, op, length):
    serial, join, neutral = SCANS[op]
    function = lambda g, x: g.apply(op, x, axis=1)  # noqa: E731
    normal = torch.randn(16, length, device=device)  # Its products pass through the subnormals.
    for x in (normal, torch.full_like(normal[:1], 0.1), normal[:2] / 100 + 1):
        judge(function, lambda x: in_turn(serial, x), x)
        judge(function, lambda x: as_a_tree(join, x), x)
    x[:, -2] = 5
    lost = torch.tensor([length - 2], device=device)
    refuted(function, lambda x: as_a_tree(join, x.index_fill(1, lost, neutral)), x, match="4 of")


def test_a_scan_in_16_bits_fails(device):
    x = torch.rand(2, 300, device=device)
    refuted(lambda g, x: g.cumsum(x, axis=1), lambda x: as_a_tree(torch.add, x.half()).float(), x)


def scattered(combine, ordered=False):
    return lambda g, base, values, index: g.scatter(base, values, index, axes=(0,), combine=combine, ordered=ordered)


def one_by_one(join, base, values, index):
    """As atomics might, in an order of their own."""
    order, result = torch.randperm(len(values)), base.cpu().numpy().copy()
    join.at(result, index.cpu()[order].numpy(), values.cpu()[order].numpy())
    return torch.from_numpy(result).to(base.device)


@pytest.mark.parametrize(("combine", "join"), [("add", np.add), ("mul", np.multiply), ("maximum", np.maximum)])
def test_a_scatter_may_take_any_order_but_not_lose_a_value_or_touch_the_rest(device, combine, join):
    base, index = torch.randn(41, device=device), torch.randint(40, (6000,), device=device)
    normal, function = torch.randn(6000, device=device), scattered(combine)
    kernel = lambda *args: one_by_one(join, *args)  # noqa: E731
    judge(function, kernel, base, torch.full_like(normal, 0.1), torch.zeros_like(index))
    for values in (normal, normal / 100 + 1):
        judge(function, kernel, base, values, index)
    values[0] = 9
    refuted(function, lambda b, v, i: kernel(b, v[1:], i[1:]), base, values, index, match="1 of 41")
    stray = torch.ones_like(base).index_fill(0, index.new_tensor([40]), 1.000001)
    refuted(function, lambda *args: kernel(*args) * stray, base, values, index, match=r"At \[40\]")


def test_a_segment_may_not_lose_its_last_element(device):
    x, bounds = torch.randn(3000, device=device), torch.tensor([0, 1, 1, 40, 3000], device=device)
    x[-1] = 0.5
    function = lambda g, x, starts, stops: g.segment_sum(x, starts, stops, axis=0)  # noqa: E731

    def kernel(x, starts, stops):
        padded = (torch.cat([x.new_zeros(1), x[start:stop]]) for start, stop in zip(starts, stops, strict=True))
        return torch.stack([in_turn(np.add, piece)[-1] for piece in padded])

    judge(function, kernel, x, bounds[:-1], bounds[1:])
    refuted(function, lambda x, *ends: kernel(x[:-1], *ends), x, bounds[:-1], bounds[1:], match="1 of 4")


def colliding(device, dtype=torch.float32):
    values = torch.tensor([1, 2, 4, 8, 16, 32], device=device).to(dtype)
    return torch.zeros(4, device=device).to(dtype), values, torch.tensor([0, 2, 0, 0, 1, 0], device=device)


def giving(*results):
    return lambda base, *_: tuple(torch.tensor(result, device=base.device).to(base.dtype) for result in results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.float8_e4m3fn], ids=str)
def test_an_unordered_set_keeps_any_one_value_and_an_ordered_one_the_last(device, dtype):
    args = colliding(device, dtype)
    for kept in (1, 4, 8, 32):
        assert not judge(scattered("set"), giving([kept, 16, 2, 0]), *args).unchecked
    for other in (0, 2, 6):  # The base, another position's value, and one between two candidates.
        refuted(scattered("set"), giving([other, 16, 2, 0]), *args, match="1 of 4")
    judge(scattered("set", ordered=True), giving([32, 16, 2, 0]), *args)
    refuted(scattered("set", ordered=True), giving([8, 16, 2, 0]), *args, match="1 of 4")


def test_what_follows_an_unordered_set_must_agree_with_the_value_that_it_kept(device):
    def function(g, *args):
        return (kept := scattered("set")(g, *args)), g.sum(kept, axes=(0,))

    judge(function, giving([4, 16, 2, 0], 22), *colliding(device))
    refuted(function, giving([4, 16, 2, 0], 26), *colliding(device), match="output 1")


def test_only_what_depends_on_an_unseen_collision_is_left_out(device):
    def function(g, *args):
        return g.sum(g.reshape(g.neg(scattered("set")(g, *args)), shape=(2, 2)), axes=(1,))

    base, values, index = colliding(device)
    assert judge(function, giving([-20, -2]), base, values, index).unchecked == 1
    refuted(function, giving([-20, -3]), base, values, index, match=r"At \[1\]")
    refuted(function, giving([-3, -1]), base, torch.ones_like(values), index, match=r"At \[0\]")


def test_a_scatter_in_place_is_judged_by_its_target(device):
    g, args = GraphBuilder(), colliding(device)
    nodes = [g.input(tuple(arg.shape), arg.dtype) for arg in args]
    g.update(nodes[0], scattered("set")(g, *nodes))
    validate(g.build(), args, device, lambda base, *_: [base.copy_(base.new_tensor([4, 16, 2, 0]))][:0])
    with pytest.raises(MismatchError, match="the update of in0"):
        validate(g.build(), args, device, lambda base, *_: [base.fill_(4)][:0])


def test_a_scatter_out_of_range_must_not_pass_silently(device):
    base, values, index = colliding(device)
    refuted(scattered("add"), giving([45, 0, 16, 2]), base, values, index * 2, match="out of range")


def test_a_near_tie_of_top_k_may_go_either_way_and_a_clear_order_or_an_exact_tie_not(device):
    function = lambda g, x: g.argtopk(g.exp(x), axis=1, k=3, largest=True)  # noqa: E731
    x = torch.rand(300, 12, device=device)
    x[:, 2::3] = off_by_an_ulp(torch.full((300, 4), 1.5, device=device))
    judge(function, lambda x: off_by_an_ulp(x.exp()).topk(3).indices, x)
    refuted(function, lambda x: x.topk(3).indices.flip(1), torch.rand_like(x))
    values = lambda g, x: g.topk(g.exp(x), axis=1, k=3, largest=True)  # noqa: E731
    judge(values, lambda x: off_by_an_ulp(x.exp()).topk(3).values, x)
    refuted(values, lambda x: x.exp().topk(5).values[:, 2:], x, match="300 of 900")
    plain = lambda g, x: g.argtopk(x, axis=0, k=2, largest=False)  # noqa: E731
    refuted(plain, lambda x: torch.tensor([1, 0], device=device), torch.ones(5, device=device))


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_a_cast_to_float8_gives_torchs_code_unless_rounding_tips_it(device, dtype):
    def next_code(codes):
        return (codes.view(torch.uint8) + 1).view(dtype)

    cast = lambda g, x: g.cast(x, dtype=dtype)  # noqa: E731
    x = torch.rand(500, device=device) + 1
    judge(cast, lambda x: x.to(dtype), torch.cat([x, x * 400, x.new_tensor([math.inf, math.nan, 1e-3])]))
    refuted(cast, lambda x: next_code(x.to(dtype)), x, match="500 of 500")
    refuted(lambda g, x: g.cast(cast(g, x), dtype=x.dtype), torch.clone, x)  # The rounding may not be skipped.
    halfway = off_by_an_ulp(torch.full_like(x, math.log(1 + torch.finfo(dtype).eps / 2)))
    judge(lambda g, x: cast(g, g.exp(x)), lambda x: off_by_an_ulp(x.exp()).to(dtype), halfway)
    refuted(lambda g, x: cast(g, g.exp(x)), lambda x: next_code(x.exp().to(dtype)), x)
