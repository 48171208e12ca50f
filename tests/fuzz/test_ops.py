"""Every op of the table in every dtype, on every combination of special values, against eager."""

import math

import pytest
import torch

from thunder_fuser import options
from thunder_fuser.diagnostics.validation import validate
from thunder_fuser.ir import OPS, GraphBuilder, GraphError, Kind
from thunder_fuser.ir.graph import COMBINERS, DTYPES, FLOAT8S, FLOATS, INTEGERS, NARROW_FLOATS, STORABLE, WIDE_NUMBERS
from thunder_fuser.ir.interpreter import evaluate
from thunder_fuser.runtime.executable import Executable

ELEMENTWISE = [name for name, op in OPS.items() if op.kind is Kind.ELEMENTWISE and name not in ("cast", "where")]
REDUCTIONS = [name for name, op in OPS.items() if op.kind is Kind.REDUCTION]
SCANS = [name for name, op in OPS.items() if op.kind is Kind.SCAN]
DIVISIONS = ("div", "fmod", "remainder")
# Eager's own CPU and CUDA kernels differ on which of two equal zeros these return.
EITHER_ZERO = ("maximum", "minimum", "amax", "amin", "lerp", "cummax", "cummin", "scatter")
WITH_ROOTS = ("lgamma", "digamma")  # Near those, eager too is only accurate in absolute terms.
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def special_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        edges = [limits.min, limits.min + 1, limits.max, limits.max - 1, limits.bits - 1, limits.bits]
        return torch.tensor([0, 1, -1, 2, -2, 3, -3, 7, -7, 100, *edges]).to(dtype)
    limits = torch.finfo(dtype)
    sizes = [0.0, limits.tiny * limits.eps, limits.tiny, 1e-3, 0.3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 11.0, 87.0, 100.0]
    sizes += [limits.max, math.inf]
    return torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=torch.float64).to(dtype)


def combinations(dtype, arity, device):
    grids = torch.meshgrid(*[special_values(dtype)] * arity, indexing="ij")
    return [grid.flatten().to(device) for grid in grids]


def check(g, results, args, device, *, may_sort=False):
    """Holds each result to eager's: its NaNs, infinities and signs of zero exactly, and other values closely."""
    graph = g.build(*results)
    executable = Executable(graph, device)
    outputs, (expected, _) = executable(*args), evaluate(graph, args, device)
    exact, _ = evaluate(graph, args, device, float64=True)
    assert may_sort or all(segment.cuda_source for segment in executable.last_plan.kernel_plan.segments)
    problems = []
    for node, actual, eager, wide in zip(results, outputs, expected, exact, strict=True):
        right = agrees(node, actual, eager) | agrees(node, actual, wide.to(node.dtype)) | beyond_aten(node, args)
        for at in (~right).flatten().nonzero().flatten().tolist()[:3]:
            operands = [arg[at].item() if arg.ndim == 1 else arg[at].tolist() for arg in args]
            numbers = [arg.attrs["value"] for arg in node.args if arg.op == "constant"]
            problems.append(f"{node} of {operands} {numbers} is {actual[at].item()}, not {eager[at].item()}")
    assert not problems, "\n".join(problems)


def beyond_aten(node, args):
    """Where the float64 reference itself overflows or underflows on the way."""
    if node.dtype == torch.float64 and node.op in ("fmod", "remainder") and len(args) == 2 and not args[0].is_cuda:
        return args[0].isfinite() & (args[1] != 0) & (args[0] / args[1]).isinf()
    if node.op == "zeta":
        return (args[0] > 1e30) & (args[1] > 1)  # The sum is 0, and eager's series overflows to NaN.
    return (args[0] != 0) & (args[0].double() / 2 == 0) if node.op == "erfcinv" else False


def agrees(node, actual, expected):
    if node.dtype not in FLOATS:
        return actual == expected
    limits = torch.finfo(node.dtype)
    last_places = 0 if OPS[node.op].exact or node.op == "cast" else 1 if node.dtype in NARROW_FLOATS else 8
    size = expected.double().abs()
    tolerance = last_places * limits.eps * size.clamp(min=1 if node.op in WITH_ROOTS else limits.tiny)
    close = (actual == expected) | (((actual.double() - expected.double()).abs() <= tolerance) & size.isfinite())
    if node.op not in EITHER_ZERO:
        close &= (actual.signbit() == expected.signbit()) | (actual != 0) | (expected != 0)
    return close | (actual.isnan() & expected.isnan())


def applied(g, names, *operands, **attrs):
    """Each of the ops that takes such operands."""
    for name in names:
        try:
            yield g.apply(name, *operands, **attrs)
        except GraphError:
            continue


def inputs_like(args):
    g = GraphBuilder()
    return g, *(g.input(tuple(arg.shape), arg.dtype) for arg in args)


@each_dtype
def test_unary_ops(dtype, device):
    g, x = inputs_like(args := combinations(dtype, 1, device))
    check(g, list(applied(g, ELEMENTWISE, x)), args, device)


@each_dtype
def test_binary_ops(dtype, device):
    g, a, b = inputs_like(args := combinations(dtype, 2, device))
    names = [name for name in ELEMENTWISE if dtype in FLOATS or name not in DIVISIONS]
    check(g, [*applied(g, names, a, b), g.where(g.lt(a, b), b, a)], args, device)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_divisions(dtype, device):
    a, b = combinations(dtype, 2, device)
    defined = (b != 0) & ((a != torch.iinfo(dtype).min) | (b != -1))
    g, x, y = inputs_like(args := [a[defined], b[defined]])
    check(g, list(applied(g, DIVISIONS, x, y)), args, device)
    g, x, y = inputs_like([a, b])
    graph = g.build(*applied(g, DIVISIONS, x, y))
    validate(graph, [a, b], device, Executable(graph, device))  # Nor may the others trap.


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_lerp(dtype, device):
    ends = torch.tensor([0.0, -0.0, 1.0, -3.0, 8.0, math.inf, -math.inf, math.nan], dtype=dtype, device=device)
    weights = torch.tensor([0.0, 0.25, 0.5, 1.0, -0.5, 2.0, math.inf, math.nan], dtype=dtype, device=device)
    g, *operands = inputs_like(args := [x.flatten() for x in torch.meshgrid(ends, ends, weights, indexing="ij")])
    check(g, [g.lerp(*operands)], args, device)


@each_dtype
def test_ops_with_constants(dtype, device):
    """Constants become literals, and some ops are rewritten for them."""
    g, x = inputs_like(args := combinations(dtype, 1, device))
    numbers = special_values(dtype).tolist() + [0.1, 1e39, 1e-50, 65520.0] * (dtype in FLOATS)
    results = [node for n in numbers for node in applied(g, ("add", "lt"), n, x)]
    results += [node for n in (2, 3, 7) for node in applied(g, ("sub", "mul", *DIVISIONS), x, n)]
    results += [node for n in (0, 1, 2, 3, -1, -2) for node in applied(g, ("pow",), x, n)]
    results += [g.div(x, n) for n in (0.0, -0.0, -0.25, 1e-38, 3e38, math.inf) if dtype in FLOATS]
    check(g, results, args, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("exponent", [0.5, -0.5])
def test_roots_as_powers(dtype, exponent, device):
    """With a number as the exponent eager takes a root, which differs from pow() at -0.0 and at minus infinity."""
    g, x = inputs_like(args := combinations(dtype, 1, device))
    node = g.pow(x, exponent)
    assert agrees(node, Executable(g.build(node), device)(*args)[0], args[0] ** exponent).all()


@each_dtype
def test_casts(dtype, device):
    g, x = inputs_like(args := combinations(dtype, 1, device))
    check(g, [g.cast(x, dtype=to) for to in DTYPES if dtype not in FLOATS or to not in INTEGERS], args, device)
    if dtype in FLOATS:
        args = [torch.tensor([0.0, -0.0, 0.9, -0.9, 1.5, 2.5, 100.0, 127.0], dtype=dtype, device=device)]
        g, x = inputs_like(args)
        signed = [g.cast(g.neg(x), dtype=to) for to in INTEGERS if to.is_signed]
        check(g, [*signed, *(g.cast(x, dtype=to) for to in INTEGERS)], args, device)


def special_rows(dtype, length, device):
    """A row holds two special values among copies of the first. No order of adding them rounds."""
    first, second = combinations(dtype, 2, device)
    ordinary = (first.double().abs() <= 3) & (second.double().abs() <= 100) & (first.double() % 0.5 == 0)
    kept = ordinary & (second.double() % 0.5 == 0) | ~first.isfinite() | (~second.isfinite() & (first == 1))
    rows = (first[kept] if dtype in FLOATS else first).unsqueeze(1).repeat(1, length)
    rows[:, length // 2] = second[kept] if dtype in FLOATS else second
    return rows


@each_dtype
@pytest.mark.parametrize("length", [1, 2, 40])
def test_reductions(dtype, length, device):
    g, x = inputs_like([rows := special_rows(dtype, length, device)])
    ordered = ["amax", "amin", "argmax", "argmin"]
    names = ["sum", *ordered, *["prod"] * (length < 3 or dtype not in FLOATS)]
    for layout in (rows, rows.t().contiguous().t()):
        check(g, list(applied(g, names, x, axes=[1])), [layout], device)
        if rest := [
            *applied(g, set(REDUCTIONS) - {*names, "prod"}, x, axes=[1]),
            *applied(g, ["var"], x, axes=[1], correction=1),
        ]:
            graph = g.build(*sorted(rest, key=lambda node: node.op))
            validate(graph, [layout], device, Executable(graph, device))


def validated(g, results, args, device):
    graph = g.build(*results)
    return validate(graph, args, device, Executable(graph, device))


@pytest.mark.parametrize("dtype", WIDE_NUMBERS, ids=str)
@pytest.mark.parametrize("length", [2, 70])
def test_scans(dtype, length, device):
    g, x = inputs_like([rows := special_rows(dtype, length, device)])
    for layout in (rows, rows.t().contiguous().t()):
        check(g, list(applied(g, ["cummax", "cummin"], x, axis=1)), [layout], device)
        validated(g, applied(g, [name for name in SCANS if not OPS[name].exact], x, axis=1), [layout], device)


@pytest.mark.parametrize("dtype", WIDE_NUMBERS, ids=str)
@pytest.mark.parametrize("disable", ["", "atomics"])
def test_scatters(dtype, disable, device):
    """Each special value meets each other one: first as the base, and then as a second value for its position."""
    first, second = combinations(dtype, 2, device)
    index = torch.arange(len(first), device=device)
    with options(disable=disable):
        g, *operands = inputs_like(args := [first, second, index])
        results = [g.scatter(*operands, axes=[0], combine=how, ordered=False) for how in COMBINERS]
        check(g, results, args, device, may_sort=bool(disable))
        g, *operands = inputs_like(args := [torch.cat([first, second]), index.repeat(2)])
        bases = {how: g.full(g.constant(how == "mul", dtype), shape=first.shape) for how in COMBINERS}
        results = [g.scatter(base, *operands, axes=[0], combine=how, ordered=False) for how, base in bases.items()]
        validated(g, results, args, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
@pytest.mark.parametrize("length", [3, 70])
def test_top_k(dtype, length, device):
    first, second = combinations(dtype, 2, device)
    rows = first.unsqueeze(1).repeat(1, length)
    rows[:, length // 2] = second
    g, x = inputs_like([rows])
    for layout in (rows, rows.t().contiguous().t()):
        best = [node for way in (True, False) for node in applied(g, ["topk", "argtopk"], x, axis=1, k=3, largest=way)]
        check(g, best, [layout], device)


def check_bits(x, dtypes, device):
    """Runs both the vector and the scalar form. A NaN has torch's bits too, where those are the same on each device."""
    g, node = inputs_like([x])
    executable = Executable(g.build(*(g.cast(node, dtype=dtype) for dtype in dtypes)), device)
    for layout in (x, x.repeat_interleave(3)[::3]):
        for dtype, actual in zip(dtypes, executable(layout), strict=True):
            expected = x.to(dtype)
            wrong = (actual.view(torch.uint8) != expected.view(torch.uint8)).view(len(x), -1).any(1)
            if dtype in FLOATS or (dtype in FLOAT8S and x.dtype in (torch.float16, *FLOAT8S)):
                wrong &= ~(actual.isnan() & expected.isnan())
            shown = [tensor[wrong][:4].tolist() for tensor in (x.double(), actual.double(), expected.double())]
            assert not wrong.any(), "{} as {} is {}, not {}".format(shown[0], dtype, *shown[1:])


def every_code(dtype, device):
    codes = torch.arange(256**dtype.itemsize, device=device)
    return codes.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_casts_of_every_float8(dtype, device):
    codes = every_code(dtype, device)
    check_bits(codes, [to for to in STORABLE if to not in INTEGERS], device)
    check_bits(codes[(codes.float() > -1) & (codes.float() < 128)], INTEGERS, device)


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_casts_of_every_16_bit_float_to_float8(dtype, device):
    check_bits(every_code(dtype, device), FLOAT8S, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_casts_to_float8_on_both_sides_of_every_tie(dtype, device):
    """Each code, and each point halfway between two, is a bfloat16."""
    ties = every_code(torch.bfloat16, device)[::8].to(dtype)
    around = [ties, *(ties.nextafter(ties.new_tensor(end)) for end in (-math.inf, math.inf))]
    check_bits(torch.cat([*around, special_values(dtype).to(device)]), FLOAT8S, device)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64], ids=str)
def test_casts_of_integers_to_float8(dtype, device):
    check_bits(torch.cat([torch.arange(-500, 500).to(dtype), special_values(dtype)]).to(device), FLOAT8S, device)


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_moving_a_float8_keeps_its_code(dtype, device):
    codes, index = every_code(dtype, device), torch.randperm(256, device=device)
    g, x, at = inputs_like([codes, index])
    moved = [g.clone(x), g.flip(x, axes=[0]), g.take(x, at, axis=0), g.where(g.ge(at, 0), x, 0.0), g.cat(x, x, axis=0)]
    moved.append(g.scatter(x, x, at, axes=[0], combine="set", ordered=False))
    bits = codes.view(torch.uint8)
    expected = [bits, bits.flip(0), bits[index], bits, bits.repeat(2), bits.scatter(0, index, bits)]
    for node, actual, right in zip(moved, Executable(g.build(*moved), device)(codes, index), expected, strict=True):
        is_nan = right.view(dtype).isnan() & actual.isnan()
        assert ((actual.view(torch.uint8) == right) | is_nan).all(), node
