"""Random graphs at several sizes, on both sides of their plans' guards, and the arithmetic of symbolic sizes."""

import itertools
import operator
import random
from contextlib import suppress

import pytest
import torch
from hypothesis import given, note

from thunder_fuser import options
from thunder_fuser.compiler import compile_graph
from thunder_fuser.diagnostics.validation import validate
from thunder_fuser.indexing import Var
from thunder_fuser.indexing.expr import Quotient
from thunder_fuser.indexing.sizes import Guards, divides, evaluated, lower, parsed, upper
from thunder_fuser.ir import GraphError
from thunder_fuser.ir.builder import resized
from thunder_fuser.ir.graph import by_symbol
from thunder_fuser.ir.interpreter import evaluate
from thunder_fuser.ir.printer import format_graph
from thunder_fuser.resizable_fusion import ResizableFusion
from thunder_fuser.runtime import emulator
from thunder_fuser.runtime.cuda import nvrtc
from thunder_fuser.runtime.planner import settings_of
from thunder_fuser.scheduling import size_ranges
from thunder_fuser.scheduling.arguments import ArgumentLayout
from thunder_fuser.scheduling.size_ranges import SizeRange
from thunder_fuser.scheduling.target import A100, H100

from .budget import salted, shard_examples, shards, step_seeds
from .resizable_graphs import ResizableGraph
from .tensors import LARGE_SIZES, random_layout
from .test_graphs import SWITCHES, TARGETS, check_memory

CALLS = 6


def around_guards(size_range, sizes):
    """Sizes inside the range, and for each guard the nearest that fail it. Each differs from `sizes` in one place."""
    inside, outside = [], {}
    tests = [compile(text, "guard", "eval") for text in size_range.guards.source()]
    for at, size in enumerate(sizes):
        for other in sorted(range(2 * size + 3), key=lambda other: abs(other - size))[1:]:
            changed = (*sizes[:at], other, *sizes[at + 1 :])
            values = size_range.values | by_symbol(changed)
            failed = next((number for number, test in enumerate(tests) if not eval(test, values)), None)
            inside.append(changed) if failed is None else outside.setdefault((failed, other > size), changed)
    return inside, list(outside.values())


def valid_graphs(graph, candidates, most):
    for sizes in candidates:
        try:
            other = resized(graph, sizes)
        except (GraphError, ZeroDivisionError):
            continue
        if all(node.numel <= most for node in other.nodes):
            yield other


def check_call(made, fusion, graph, device):
    """The first call may go by way of a plan for these very sizes, and the second to the launcher of the range."""
    for _ in range(2):
        args = made.arguments_at(graph, device)
        expected, _ = evaluate(graph, args, device)
        outputs = validate(graph, args, device, lambda *args: fusion(*args, *graph.sizes)).outputs
        check_memory(graph, args, outputs, expected)
    plan, values = fusion._last_launch()
    request, layouts = plan.request, plan.size_range.layouts_at(values)
    anew = SizeRange(graph, layouts)
    settings = settings_of(request.options, plan.overrides)
    rebuilt = compile_graph(anew.symbolic_graph(), anew.layouts, request.target, settings)
    assert [s.cuda_source for s in rebuilt.segments] == [s.cuda_source for s in fusion.segments], "a repro differs"
    return plan.size_range


def check_values(seeds, device, note, monkeypatch):
    rng = random.Random(f"{seeds[0]} setting")
    most = rng.choice((200, 2000, 2000, 8000))
    made = ResizableGraph(seeds, most=most)
    # Otherwise nearly all would be small, and have one plan that is the same for every alignment.
    monkeypatch.setattr(size_ranges, "_FEW_ELEMENTS", rng.choice((4, 4, 4, 2**15)))
    target, disabled = rng.choice(TARGETS), [name for name in (*SWITCHES, "atomics") if rng.random() < 0.08]
    note(f"{format_graph(made.graph)}\n{target}\ndisable={disabled} few={size_ranges._FEW_ELEMENTS}")
    fusion = ResizableFusion("fusion", made.graph, device)
    with options(disable=disabled), emulator.configured(target=target, reverse=rng.random() < 0.5):
        inside, outside = around_guards(check_call(made, fusion, made.graph, device), made.graph.sizes)
        rng.shuffle(outside)
        ends = [*sorted(inside)[:1], *sorted(inside)[-1:], *rng.sample(inside, len(inside))]
        for candidates, count in ((ends, CALLS - 2), (outside, 2)):
            for graph in itertools.islice(valid_graphs(made.graph, dict.fromkeys(candidates), 8 * most), count):
                note(f"sizes {graph.sizes}")
                check_call(made, fusion, graph, device)


def check_plan(seeds, note):
    rng = random.Random(f"{seeds[0]} setting")
    made = ResizableGraph(seeds, most=rng.choice((10**6, 10**8, 10**10)), sizes=LARGE_SIZES)
    graph, target = made.graph, rng.choice((H100, A100))
    layouts = [
        ArgumentLayout(random_layout(rng, node.shape, writable=True).strides) if node.op == "input" else None
        for node in graph.inputs
    ]
    note(f"{format_graph(graph)}\n{layouts}\n{target}")
    size_range = SizeRange(graph, layouts)
    plan = compile_graph(size_range.symbolic_graph(), size_range.layouts, target).at(size_range.values)
    assert size_range.guards.hold(size_range.values)
    for segment in (segment for segment in plan.segments if segment.cuda_source):
        assert all(0 < launch.grid < 2**31 and launch.grid % launch.cluster == 0 for launch in segment.launches)
        if rng.random() < 0.05:
            assert nvrtc.compile_source(segment.cuda_source, target.arch).kernels


@pytest.mark.parametrize(("shard", "count"), shards("FUZZ_RESIZED", 20 if torch.cuda.is_available() else 10))
def test_random_graphs_match_the_interpreter_on_both_sides_of_their_guards(shard, count, device, monkeypatch):
    @shard_examples(shard, count)
    @given(step_seeds)
    def check(seeds):
        check_values(salted(shard, seeds), device, note, monkeypatch)

    check()


@pytest.mark.parametrize(("shard", "count"), shards("FUZZ_RESIZED_PLANS", 60))
def test_large_random_graphs_have_a_plan_for_their_range(shard, count):
    @shard_examples(shard, count)
    @given(step_seeds)
    def check(seeds):
        check_plan(salted(shard, seeds), note)

    check()


def test_a_guard_that_is_lost_is_caught(device, monkeypatch):
    monkeypatch.setattr(Guards, "record", lambda *args: None)
    with pytest.raises((AssertionError, RuntimeError)):
        for number in range(40):
            check_values([f"{number} {step}" for step in range(3)], device, lambda text: None, monkeypatch)


def random_formula(rng, depth):
    """A function of two sizes."""
    if not depth:
        constant = rng.randint(-9, 17)
        return rng.choice((lambda n, m: n, lambda n, m: m, lambda n, m: constant))
    op = rng.choice((operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod))
    left, right = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    return lambda n, m: op(left(n, m), right(n, m))


def test_sizes_compute_as_ints_do_wherever_their_guards_hold():
    checked = 0
    for number in range(1500):
        rng, guards = random.Random(number), Guards()
        formula, first = random_formula(rng, 3), (rng.randint(2, 12), rng.randint(5, 9))
        try:
            size = formula(guards.symbol("n", first[0], 2, 12), guards.symbol("m", first[1], 5, 9))
        except ZeroDivisionError:
            continue
        for n, m in itertools.product(range(2, 13), range(5, 10)):
            if guards.hold(values := {"n": n, "m": m}):
                checked += 1
                assert evaluated(size, values) == parsed(str(size), values) == formula(n, m), (number, size)
                assert lower(size) <= formula(n, m) <= upper(size), (number, size)
                assert not divides(4, size) or formula(n, m) % 4 == 0
    assert checked > 40_000


def test_counts_compute_as_ints_do_unless_that_took_a_guess():
    checked = 0
    for number in range(1500):
        formula, guards = random_formula(random.Random(number), 3), Guards()
        with suppress(ZeroDivisionError):
            size = formula(guards.count("n"), guards.count("m"))
            for n, m in itertools.product(range(4), repeat=2) if not guards.guesses else ():
                checked += 1
                assert evaluated(size, {"n": n, "m": m}) == formula(n, m) >= lower(size), (number, size)
    assert checked > 5000


def value_of(expr, values, variables):
    def atom_value(atom):
        if isinstance(atom, Var):
            return variables[atom]
        operand = value_of(atom.operand, values, variables)
        assert operand >= 0, "C would round this quotient up"
        return divmod(operand, evaluated(atom.divisor, values))[not isinstance(atom, Quotient)]

    return evaluated(expr.constant, values) + sum(atom_value(a) * evaluated(c, values) for a, c in expr.terms)


def test_index_expressions_with_symbolic_sizes_keep_their_values():
    for number in range(600):
        rng, guards = random.Random(number), Guards()
        n, m = guards.symbol("n", rng.randint(2, 6), 2, 6), guards.symbol("m", rng.randint(3, 5), 3, 5)
        sizes = (2, 4, n, n, m, 2 * n, n * m, n + 1, 4 * m)
        a, b = Var("a", rng.choice(sizes)), Var("b", rng.choice(sizes))
        steps = [(rng.choice("*/%+ab-"), rng.choice(sizes)) for _ in range(rng.randint(2, 6))]

        def computed(x, y, number_of, steps=steps):
            value = x
            for op, size in ((op, number_of(size)) for op, size in steps):
                others = {"+": size, "-": -size, "a": x * size, "b": y}
                value = value + others[op] if op in others else _BY_SIZE[op](value, size)
            return value

        expr = computed(a.expr, b.expr, lambda size: size)
        for values in ({"n": n, "m": m} for n in range(2, 7) for m in range(3, 6)):
            for _ in range(4 if guards.hold(values) else 0):
                at = {var: rng.choice((0, top := evaluated(var.high, values), rng.randint(0, top))) for var in (a, b)}
                expected = computed(at[a], at[b], lambda size, values=values: evaluated(size, values))
                assert value_of(expr, values, at) == expected, (number, expr)
                assert evaluated(expr.low, values) <= expected <= evaluated(expr.high, values), (number, expr)
                assert abs(expected) <= evaluated(expr.magnitude, values)


_BY_SIZE = {"*": operator.mul, "/": operator.floordiv, "%": operator.mod}
