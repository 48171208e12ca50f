"""The judge must pass every right way to compute a graph, and fail small faults. Torch stands in for the kernel."""

import math
import runpy
from pathlib import Path

import pytest
import torch

from thunder_fuser.diagnostics import replay
from thunder_fuser.diagnostics.validation import MismatchError, Validated, validate
from thunder_fuser.ir import GraphBuilder

from .support import graph_of


def judge(function, kernel, *args):
    def run(*args):
        outputs = kernel(*args)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    return validate(graph_of(function, *args), args, args[0].device, run)


def rows(g, value, like):
    return g.broadcast(value, shape=like.shape, axes=(0,))


def norm(g, x):
    wide = g.cast(x, dtype=torch.float32)
    centred = g.sub(wide, rows(g, g.mean(wide, axes=(1,)), x))
    scale = g.rsqrt(g.add(g.var(wide, axes=(1,), correction=0), 1e-5))
    return g.cast(g.mul(centred, rows(g, scale, x)), dtype=x.dtype)


def off_by_an_ulp(x):
    return torch.nextafter(x, x + torch.randn_like(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mean", [0, 100])
def test_another_algorithm_passes(device, dtype, mean):
    x = (torch.randn(64, 1000, device=device) + mean).to(dtype)
    judge(norm, lambda x: torch.nn.functional.layer_norm(x.float(), (1000,)).to(dtype), x)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.0001), (torch.float16, 1.01), (torch.bfloat16, 1.04)])
def test_one_element_that_is_slightly_off_fails(device, dtype, factor):
    def kernel(x):
        y = torch.nn.functional.layer_norm(x.float(), (1000,))
        y[3, 7] *= factor
        return y.to(dtype)

    x = torch.randn(16, 1000, device=device).to(dtype)
    x[3, 7] = 1
    with pytest.raises(MismatchError, match=r"1 of 16000 elements are wrong. At \[3, 7\]"):
        judge(norm, kernel, x)


@pytest.mark.parametrize("length", [3, 4096, 200_000])
def test_a_sum_may_be_reordered_but_not_lose_an_element(device, length):
    x = torch.randn(4, length, device=device)
    x[:, -1] = 0.5
    total = lambda g, x: g.sum(x, axes=(1,))  # noqa: E731
    judge(total, lambda x: sum(part.sum(1) for part in x.flip(1).tensor_split(200, 1)), x)
    with pytest.raises(MismatchError):
        judge(total, lambda x: x[:, :-1].sum(1), x)


def test_float64_is_held_to_float64(device):
    x = torch.randn(1000, dtype=torch.float64, device=device)
    judge(lambda g, x: g.sub(g.exp(x), 1.0), lambda x: off_by_an_ulp(x.exp()) - 1, x)
    with pytest.raises(MismatchError):
        judge(lambda g, x: g.exp(x), lambda x: x.float().exp().double(), x)


JUMPS = {
    "floor": (lambda g, y: g.floor(y), torch.floor),
    "comparison": (lambda g, y: g.ge(y, 3.0), lambda y: y >= 3),
    "cast": (lambda g, y: g.cast(y, dtype=torch.int32), lambda y: y.int()),
    "argmax": (lambda g, y: g.argmax(y, axes=(1,)), lambda y: y.argmax(1)),
    "sum of a jump": (lambda g, y: g.sum(g.floor(y), axes=(1,)), lambda y: y.floor().sum(1)),
    "pole": (lambda g, y: g.reciprocal(g.sub(y, 3.0)), lambda y: 1 / (y - 3)),
    "edge of a domain": (lambda g, y: g.log(g.sub(y, 3.0)), lambda y: (y - 3).log()),
}


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_that_rounding_tips_passes_and_any_other_fails(device, name):
    jump, eager = JUMPS[name]
    function = lambda g, x: jump(g, g.exp(x))  # noqa: E731
    at_the_jump = off_by_an_ulp(torch.full((200, 9), math.log(3), device=device))
    judge(function, lambda x: eager(off_by_an_ulp(x.exp())), at_the_jump)
    with pytest.raises(MismatchError):
        judge(function, lambda x: eager(x.exp() + torch.randn_like(x) / 20), torch.rand(200, 9, device=device) + 0.6)


def difference_of_exponentials(outer):
    """With equal inputs it is zero, or within a rounding of zero."""
    return lambda g, a, b: getattr(g, outer)(g.sub(g.exp(a), g.exp(b)))


@pytest.mark.parametrize(
    ("outer", "wrong"),
    [
        *((outer, value) for outer in ("sqrt", "log", "rsqrt", "reciprocal") for value in (1e30, -1e30)),
        ("sqrt", 1.0),
        ("sqrt", math.inf),
    ],
)
def test_an_edge_or_a_pole_excuses_no_arbitrary_value(device, outer, wrong):
    x = torch.rand(50, device=device)
    with pytest.raises(MismatchError, match="50 of 50"):
        judge(difference_of_exponentials(outer), lambda a, b: torch.full_like(a, wrong), x, x.clone())


@pytest.mark.parametrize("outer", ["sqrt", "log", "rsqrt", "reciprocal"])
def test_an_edge_or_a_pole_excuses_what_rounding_gives_there(device, outer):
    x = torch.rand(5000, device=device) + 1
    kernel = lambda a, b: getattr(torch, outer)(off_by_an_ulp(a.exp()) - b.exp())  # noqa: E731
    judge(difference_of_exponentials(outer), kernel, x, off_by_an_ulp(x))


def test_excused_elements_are_counted(device):
    a = torch.rand(50, device=device) + 1
    b = torch.cat([a[:20], a[20:] - 1])
    function = difference_of_exponentials("reciprocal")
    assert judge(function, lambda a, b: 1 / (a.exp() - b.exp()), a, b).excused == 0
    assert judge(function, lambda a, b: -1 / (b.exp() - a.exp()), a, b).excused == 20


def test_a_repro_says_how_many_elements_it_excused(monkeypatch, capsys):
    monkeypatch.setattr(replay, "validate", lambda *_: Validated([], nans=0, excused=7))
    runpy.run_path(str(Path(__file__).parent / "samples" / "format1_norm_backward.repro"), run_name="__main__")
    assert "Excused 7 elements" in capsys.readouterr().out


def test_a_jump_on_exact_values_is_checked_strictly(device):
    x = torch.arange(10.0, device=device)
    with pytest.raises(MismatchError):
        judge(lambda g, x: g.gt(g.mul(x, 2.0), 6.0), lambda x: x * 2 >= 6, x)
    with pytest.raises(MismatchError):  # Ties go to the first.
        judge(lambda g, x: g.argmax(x, axes=(0,)), lambda x: torch.tensor(9, device=device), torch.ones_like(x))


@pytest.mark.parametrize(("right", "wrong"), [(math.nan, 0), (math.inf, -math.inf), (math.inf, 3e38), (1, math.nan)])
def test_nan_and_infinity_must_be_where_they_belong(device, right, wrong):
    x = torch.tensor([2.0, right], device=device)
    judge(lambda g, x: g.mul(x, 1.1), lambda x: x * 1.1, x)
    with pytest.raises(MismatchError, match="1 of 2"):
        judge(lambda g, x: g.mul(x, 1.1), lambda x: torch.tensor([2.2, wrong], device=device), x)


def test_overflow_of_the_native_dtype_is_right(device):
    x = torch.full((4,), 300.0, dtype=torch.float16, device=device)
    assert judge(lambda g, x: g.div(g.mul(x, x), x), lambda x: x * x / x, x).outputs[0].isinf().all()


def test_large_integers_are_compared_exactly(device):
    x = torch.tensor([2**62], device=device)
    with pytest.raises(MismatchError):
        judge(lambda g, x: g.add(x, 1), lambda x: x + 2, x)


def test_undefined_integer_results_are_not_checked_but_their_neighbours_are(device):
    a, b = torch.tensor([7, 7, -(2**63)], device=device), torch.tensor([2, 0, -1], device=device)
    judge(lambda g, a, b: g.div(a, b), lambda a, b: a.new_tensor([3, 12345, -(2**63)]), a, b)
    with pytest.raises(MismatchError, match=r"At \[0\]"):
        judge(lambda g, a, b: g.div(a, b), lambda a, b: a.new_tensor([4, 12345, -(2**63)]), a, b)
    x = torch.tensor([1.5, math.nan, 1e30], device=device)
    judge(lambda g, x: g.cast(x, dtype=torch.int32), lambda x: x.new_tensor([1, 5, 6], dtype=torch.int32), x)


def test_an_index_out_of_range_must_not_pass_silently(device):
    x, index = torch.randn(4, device=device), torch.tensor([1, 4], device=device)
    with pytest.raises(MismatchError, match="out of range"):
        judge(lambda g, x, i: g.take(x, i, axis=0), lambda x, i: x[i.clamp(max=3)], x, index)


def test_updates_views_and_stray_writes(device):
    g = GraphBuilder()
    x, y = g.input((2, 3), torch.float32), g.input((2, 3), torch.float32)
    g.update(x, g.add(x, y))
    graph = g.build(g.permute(x, order=(1, 0)))

    def check(kernel):
        validate(graph, [torch.randn(2, 3, device=device) for _ in range(2)], device, kernel)

    check(lambda x, y: [x.add_(y).t()])
    for kernel, complaint in [
        (lambda x, y: [x.t()], "the update of in0"),
        (lambda x, y: [x.add_(y).view(3, 2)], "not the right view"),
        (lambda x, y: [x.add_(y).t(), y.zero_()][:1], "in1 was overwritten"),
        (lambda x, y: [x.add_(y)], "the outputs are"),
    ]:
        with pytest.raises(MismatchError, match=complaint):
            check(kernel)


def test_judging_leaves_the_random_state_alone():
    x = torch.randn(100)
    state = torch.get_rng_state()
    with pytest.raises(MismatchError):
        judge(lambda g, x: g.exp(x), torch.sin, x)
    assert torch.equal(state, torch.get_rng_state())
