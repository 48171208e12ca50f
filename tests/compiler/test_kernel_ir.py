"""The kernel IR by itself: its printer, its names, its verifier, and the op table's templates."""

import pytest
import torch

from thunder_fuser.codegen import intrinsics
from thunder_fuser.codegen.builder import KernelBuilder
from thunder_fuser.codegen.kernel_ir.expressions import (
    THREAD_INDEX,
    Binary,
    Literal,
    Placeholder,
    Unary,
    Variable,
    all_of,
    as_expression,
    binary,
    call,
    select,
    substitute,
)
from thunder_fuser.codegen.kernel_ir.printer import format_expression
from thunder_fuser.codegen.kernel_ir.statements import (
    Assign,
    Block,
    Declare,
    Evaluate,
    Function,
    If,
    Increment,
    Procedure,
    StridedLoop,
    UnrolledLoop,
)
from thunder_fuser.codegen.kernel_ir.types import (
    BOOL,
    COUNTER,
    DOUBLE,
    FLOAT,
    INDEX,
    INT32,
    INT64,
    UINT8,
    VOID,
    Accumulator,
    Packed,
    Pointer,
    Signature,
    Vec,
)
from thunder_fuser.codegen.kernel_ir.verifier import InvalidKernel, verify
from thunder_fuser.codegen.memory import Memory
from thunder_fuser.codegen.op_templates import instantiate
from thunder_fuser.indexing import Var
from thunder_fuser.ir import OPS, GraphBuilder
from thunder_fuser.ir.ops import elementwise
from thunder_fuser.runtime.cuda import nvrtc
from thunder_fuser.runtime.errors import FusionError
from thunder_fuser.scheduling.reducers import Reducer, state_words
from thunder_fuser.scheduling.target import H100

from . import patterns
from .support import f32, plan, run

i, j, k = (Variable(INDEX, name) for name in "ijk")
x, y = (Variable(FLOAT, name) for name in "xy")
byte, wide, double = Variable(UINT8, "byte"), Variable(INT64, "wide"), Variable(DOUBLE, "d")
data = Variable(Pointer(FLOAT), "data")
PARAMETERS = i, j, k, x, y, byte, wide, double, data


def verify_body(*body):
    verify(Function("kernel", PARAMETERS, frozenset([data]), list(body), INT32, threads=32))


# ---- The printer

PRINTED = {
    "i + j * 4 - k": i + j * 4 - k,
    "(i + j) * 4": (i + j) * 4,
    "i - (j - k)": i - (j - k),
    "i / 8 % 4 * 2": i // 8 % 4 * 2,
    "i * (j / 8)": i * (j // 8),
    "i - -3": i - -3,
    "i < j && j >= -1": all_of(i < j, None, j >= -1),
    "k - (i < j ? i : j - 1)": k - select(i < j, i, j - 1),
    "(data + i)[j]": (data + i)[j],
    "(x * y) + x": binary("+", binary("*", x, y), x),
    "-(-x)": Unary(FLOAT, "-", Unary(FLOAT, "-", x)),
    "-(-0.0f)": Unary(FLOAT, "-", Literal(FLOAT, -0.0)),
    "0.1f": Literal(FLOAT, 0.10000000149011612),
    "0.1": Literal(DOUBLE, 0.1),
    "5LL": Literal(INT64, 5),
    "load_if<4, 2>(i < j, data, i * 4)[3]": intrinsics.load(data, i * 4, (4, 2), i < j)[3],
}


@pytest.mark.parametrize("text", PRINTED)
def test_printing(text):
    assert format_expression(PRINTED[text]) == text


def test_a_substituted_value_keeps_its_meaning_and_leaves_names_alone():
    sum_u = Variable(INDEX, "sum_u")
    tree = intrinsics.load(data, select(i < j, sum_u, Placeholder(INDEX, "u") * 8), (), None)
    assert format_expression(substitute(tree, {"u": i + j}.get)) == "load(data, i < j ? sum_u : (i + j) * 8)"


def test_an_expression_is_not_mistaken_for_a_python_condition():
    with pytest.raises(TypeError, match="when the kernel runs"):
        bool(i < j)


# ---- Names


def new_builder():
    return KernelBuilder("kernel", Memory({}), H100, simplify=True)


def test_loops_side_by_side_share_a_name_and_nested_ones_do_not():
    builder, counter = new_builder(), Var("u", 4)
    with builder.unrolled_loop(counter) as first, builder.unrolled_loop(counter) as nested:
        assert builder.value_of(counter) is nested
    with builder.unrolled_loop(counter) as second:
        assert builder.value_of(counter) is second
    assert [first.name, nested.name, second.name] == ["u", "u0", "u"]
    builder.finish(1, 32)


def test_parameters_and_locals_avoid_each_others_names_in_either_order():
    builder = new_builder()
    with builder.block():
        early = builder.define("rows", 1)
    rows, steps = builder.size("rows", 7), builder.size("steps", 7)
    late = builder.define("steps", 1)
    numbered = builder.temporary("rows", rows)
    assert len({variable.name for variable in (early, rows, steps, late, numbered)}) == 5
    builder.finish(1, 32)


def test_an_index_has_no_value_outside_its_loop():
    builder, lane = new_builder(), Var("e", 4)
    with builder.unrolled_loop(lane):
        builder.index(lane.expr)
    with pytest.raises(InvalidKernel, match="e is used where it has no value"):
        builder.index(lane.expr)


# ---- The verifier

t = Variable(FLOAT, "t")
u = Variable(COUNTER, "u")
vector = Variable(Vec(FLOAT, 4), "vector", mutable=True)
packed = Variable(Packed(FLOAT, 4), "packed", mutable=True)
total = Variable(Accumulator("Sum", FLOAT, (), 4), "total", mutable=True)
procedure = Variable(Signature((COUNTER,), VOID), "procedure")


def store(value, shape=()):
    return Evaluate(intrinsics.store(data, i, shape, value))


def test_a_sound_kernel_passes():
    verify_body(
        Declare(vector),
        Declare(total),
        UnrolledLoop(u, 4, 4, body=[Declare(t, binary("*", x, y)), Assign(vector[u], t)]),
        Block(body=[Declare(Variable(FLOAT, "t"), x)]),
        Procedure(procedure, (Variable(COUNTER, "u"),), body=[If(i < j, body=[store(vector, (4,))])]),
        Evaluate(call(procedure, 0)),
        Evaluate(intrinsics.accumulate(total, vector)),
        Declare(Variable(INT64, "widened"), byte),
    )


FAULTS = {
    "used early": ("t is used before it is declared", [store(t), Declare(t, x)]),
    "its own value": ("t is used before it is declared", [Declare(t, t)]),
    "a namesake": ("x is used before it is declared", [store(Variable(FLOAT, "x"))]),
    "used after its block": ("t is used outside its scope", [Block(body=[Declare(t, x)]), store(t)]),
    "used after its loop": ("u is used outside its scope", [UnrolledLoop(u, 4, 4), If(u < 2)]),
    "declared twice": ("t is declared twice", [Block(body=[Declare(t, x)]), Declare(t, y)]),
    "shadows a parameter": ("i shadows", [StridedLoop(Variable(INDEX, "i"), j, k, j)]),
    "shadows a local": ("t shadows", [Declare(t, x), If(i < j, body=[Declare(Variable(FLOAT, "t"), y)])]),
    "a placeholder": ("never replaced", [If(Placeholder(INDEX, "u") < j)]),
    "no value": ("t has no value", [Declare(t)]),
    "assigns a constant": ("x cannot be assigned", [Assign(x, y)]),
    "increments a constant": ("i cannot be assigned", [Increment(i)]),
    "assigns a packed lane": ("cannot be assigned", [Declare(packed), Assign(packed[0], x)]),
    "narrows a double": ("d is double where float", [Declare(t, double)]),
    "narrows an integer": ("wide is int64 where uint8", [Declare(Variable(UINT8, "small"), wide)]),
    "narrows an index": ("i is index where int", [Declare(u, i)]),
    "narrows a loop's bound": ("i is index where int", [StridedLoop(u, as_expression(0), i, as_expression(1))]),
    "an index as a value": ("i is index where float", [store(i)]),
    "a value as an index": ("wide is int64 where index", [Declare(t, intrinsics.load(data, wide, (), None))]),
    "adds a value to an index": (r"types in i \+ wide", [If(i + wide < j)]),
    "mixes precisions": (r"types in x \* d", [Declare(Variable(DOUBLE, "product"), binary("*", x, double))]),
    "remainder of floats": ("types in x % y", [Declare(t, binary("%", x, y))]),
    "negates a pointer": ("types in -data", [Declare(t, Unary(FLOAT, "-", data))]),
    "a wrong result type": ("types in x < y", [Declare(t, Binary(FLOAT, "<", x, y))]),
    "no predicate": ("threadIdx.x is unsigned where bool", [If(THREAD_INDEX)]),
    "unlike branches": (r"types in i < j \? x : i", [Declare(t, select(i < j, x, i))]),
    "a vector of another width": ("Vec<float, 4> where Vec<float, 8>", [Declare(vector), store(vector, (8,))]),
    "a lane too many": (r"types in vector\[4\]", [Declare(vector), Assign(vector[4], x)]),
    "subscripts a scalar": (r"types in x\[0\]", [Declare(t, x[0])]),
    "feeds another type": ("d is double where float", [Declare(total), Evaluate(intrinsics.accumulate(total, double))]),
    "an argument too many": ("types in procedure", [Procedure(procedure, (u,)), Evaluate(call(procedure, 0, 1))]),
    "other parameters": ("does not match its parameters", [Procedure(procedure, (t,))]),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(name):
    complaint, body = FAULTS[name]
    with pytest.raises(InvalidKernel, match=complaint):
        verify_body(*body)


def test_every_compiled_kernel_is_verified(monkeypatch):
    monkeypatch.setattr("thunder_fuser.codegen.kernel_ir.names.Names.numbered", lambda self, stem: stem)
    with pytest.raises(InvalidKernel, match=r"in kernel normalization_\w+, in shadows"):
        plan(patterns.rms_norm, (64, 512), (512,))


# ---- The op table's templates


@pytest.mark.parametrize(
    ("template", "operands", "result", "text"),
    [
        ("hypot{f}({0}, {1})", (binary("+", x, y), y), FLOAT, "hypotf(x + y, y)"),
        ("{0} * {1}", (binary("+", x, y), y), FLOAT, "(x + y) * y"),
        ("{0} * exp{f}({1})", (binary("+", x, y), y), FLOAT, "float((x + y) * expf(y))"),
        ("{0} - {1} - 1.5e-3f * {0}", (x, y), FLOAT, "(x - y) - (0.0015f * x)"),
        ("{0} * 0.5", (x,), FLOAT, "float(double(x) * 0.5)"),
        ("{0} * ({0} > 0)", (x,), FLOAT, "x * float(x > 0)"),
        ("{0} > 0 ? 1 : {0} < 0 ? -1 : {0}", (x,), FLOAT, "(x > 0) ? float(1) : ((x < 0) ? float(-1) : x)"),
        ("!{0} || is_finite({1})", (x, y), BOOL, "(!bool(x)) || bool(is_finite(y))"),
        ("{0} & 0x0f", (byte,), UINT8, "uint8(int(byte) & 15)"),
        ("~{0} >> 1LL", (byte,), UINT8, "uint8((~byte) >> 1LL)"),
        ("(double){0} * LOG2_E", (x,), FLOAT, "float(double(x) * LOG2_E)"),
        ("static_cast<float>({0})", (wide,), FLOAT, "static_cast<float>(wide)"),
        ("true", (x,), BOOL, "true"),
    ],
)
def test_a_template_becomes_a_tree_that_the_verifier_accepts(template, operands, result, text):
    value = instantiate(template, operands, result, "f")
    assert format_expression(value) == text
    verify_body(Declare(Variable(result, "result"), value))


@pytest.mark.parametrize("template", ["", "{0} +", "f({0}", "f({0} {0})", "{0}; {0}", "{0} ? {0}", "table[{0}]"])
def test_a_template_that_is_no_expression_is_named_in_the_error(template):
    with pytest.raises(ValueError, match="cannot be parsed") as caught:
        instantiate(template, (x,), FLOAT)
    assert repr(template) in str(caught.value)


def test_a_new_op_whose_template_mixes_operators_and_calls_is_right(monkeypatch, device):
    op = elementwise(2, lambda a, b: a * torch.exp(b), "{0} * exp{f}({1})")
    monkeypatch.setitem(OPS, "times_exp", op)
    a, b = torch.randn(2, 40, dtype=f32, device=device)
    _, (result,) = run(lambda g, a, b: g.apply("times_exp", g.add(a, b), b), [a, b], device)
    torch.testing.assert_close(result, (a + b) * b.exp())


# ---- The sizes of reducers


def test_the_compiler_checks_the_size_that_scratch_memory_assumes(monkeypatch):
    monkeypatch.setattr(Reducer, "nbytes", 8)
    (segment,) = plan(patterns.reduce("var", [1], correction=1), (64, 4096), dtype=f32).segments
    with pytest.raises(FusionError, match="static assertion failed"):
        nvrtc.compile_source(segment.cuda_source, H100.arch)


@pytest.mark.parametrize(
    ("ops", "dtype", "registers"),
    [
        (["sum", "amax"], f32, 2),
        (["mean"], f32, 3),
        (["mean", "var"], torch.float64, 6),
        (["amax", "sum_exp"], f32, 2),
        (["argmin"], torch.int8, 3),
    ],
)
def test_reductions_that_share_a_reducer_count_its_registers_once(ops, dtype, registers):
    g = GraphBuilder()
    x = g.input((4, 8), dtype)
    units = [g.var(x, axes=[1], correction=0) if op == "var" else g.apply(op, x, axes=[1]) for op in ops]
    assert state_words(units) == registers
