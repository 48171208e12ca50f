"""Partition and rematerialization."""

import pytest
import torch

from thunder_fuser.fusion import Fusion
from thunder_fuser.program import Region, interpreter, passes
from thunder_fuser.program.fusion_graph import fusion_graph
from thunder_fuser.program.ops import PRESERVED
from thunder_fuser.program.passes.partition import _MAX_WAIT
from thunder_fuser.program.storage import Storage
from thunder_fuser.program.verifier import verify

from .support import assert_prints, call, start, start_backward, tensor, write

HALF = tensor((64, 64), torch.bfloat16)


def partitioned(program):
    return passes.remove_dead_code(passes.form_regions(passes.order_writes(program)))


def outline(program):
    """As in "[exp add] matmul"."""
    verify(program)
    names = (f"[{' '.join(op.name for op in s.ops)}]" if isinstance(s, Region) else s.name for s in program.statements)
    return " ".join(names)


def test_all_that_a_call_waits_for_is_one_region():
    b, x = start((4, 4))
    early, product = b.exp(x), call(b, "matmul", x)
    expected = """
        forward(in0):
          t0 = call matmul(in0)
          t3 = region(in0, t0):
            t1 = exp(in0)
            t2 = add(t1, t0)
            t3 = sin(t2)
          t4 = call matmul(t3)
          return t4
    """
    assert_prints(partitioned(b.build([call(b, "matmul", b.sin(b.add(early, product)))])), expected)


@pytest.mark.parametrize(
    ("other_work", "expected"),
    [
        (lambda b, x, h: b.sum(x, axes=(0,)), "first [exp sum] second"),
        (lambda b, x, h: b.sin(h), "first [exp sin] second"),
        (lambda b, x, h: write(b, h, x), "first [exp write] second"),
        (lambda b, x, h: b.sin(x), "first [exp] second [sin]"),
        (lambda b, x, h: b.cast(b.sin(h), dtype=torch.float64), "first [exp] second [sin cast]"),
    ],
    ids=["reduces", "frees its operand", "writes", "frees nothing", "grows"],
)
def test_a_region_adopts_ready_work_unless_that_takes_memory(other_work, expected):
    b, x = start((4, 4))
    h = call(b, "first", x)
    y = call(b, "second", b.exp(h))
    assert outline(partitioned(b.build([y, other_work(b, x, h)]))) == expected


def test_ready_work_waits_only_so_long_for_a_region():
    b, x = start((4, 4))
    total = b.sum(x, axes=(0,))
    calls = [call(b, "f", x) for _ in range(_MAX_WAIT + 2)]
    assert outline(partitioned(b.build([total, *calls]))) == "f " * _MAX_WAIT + "[sum] f f"


def test_a_mean_stays_with_its_variance():
    b, x = start((4, 4))
    mean, variance = b.mean(x, axes=(0,)), b.var(x, axes=(0,), correction=0)
    assert outline(partitioned(b.build([b.add(call(b, "f", mean), variance)]))) == "[mean var] f [add]"


def test_views_are_left_to_torch_unless_they_copy_or_are_all_there_is():
    b, x = start((4, 4))
    transposed = b.permute(x, order=(1, 0))
    assert outline(partitioned(b.build([transposed]))) == "[permute]"
    assert outline(partitioned(b.build([call(b, "f", transposed)]))) == "permute f"
    b, x = start((4, 4))
    assert outline(partitioned(b.build([call(b, "f", b.reshape(x, shape=(16,)))]))) == "reshape f"
    b, x = start((4, 4))
    copied = b.reshape(b.permute(x, order=(1, 0)), shape=(16,))
    assert outline(partitioned(b.build([call(b, "f", copied)]))) == "[permute reshape] f"


def test_a_region_has_one_device_and_one_direction():
    b, number, x = start((), tensor((4,), device=torch.device("meta")))
    y = b.add(b.sin(x), b.exp(number))
    assert outline(partitioned(b.build([y], [b.neg(start_backward(b, y))]))) == "[sin] [exp] [add] [neg]"


def test_a_write_shares_a_region_only_with_readers_of_its_result():
    b, x, twin = start((4,), (4,))
    new = write(b, b.exp(x), x)
    program = b.build([b.sin(new), b.cos(twin)], overlapping=[(x, twin)])
    assert outline(partitioned(program)) == "[exp write sin] [cos]"


def test_the_backward_saves_the_narrow_input_and_computes_again():
    b, x = start(HALF)
    y = b.exp(b.cast(x, dtype=torch.float32))
    result = b.sum(y, axes=(0,))
    expected = """
        forward(in0):
          t2 = region(in0):
            t0 = cast(in0, dtype=torch.float32)
            t1 = exp(t0)
            t2 = sum(t1)
          return t2
        backward(grad0):
          # saved: in0
          t5 = region(in0, grad0):
            t3 = cast(in0, dtype=torch.float32)
            t4 = exp(t3)
            t5 = mul(grad0, t4)
          return t5
    """
    assert_prints(passes.run_passes(b.build([result], [b.mul(start_backward(b, y), y)])), expected)


def _overwritten_afterwards(b, x, wide):
    y = b.exp(wide)
    write(b, b.neg(x), x)
    return y


def _under_a_broadcast(b, x, wide):
    return b.broadcast(b.exp(wide), shape=(8, 64, 64), axes=(1, 2))


@pytest.mark.parametrize(
    ("make", "saved"),
    [
        (lambda b, x, wide: b.exp(b.sum(wide, axes=(0,))), "exp"),
        (lambda b, x, wide: b.add(b.add(wide, b.argument(wide.like())), b.argument(wide.like())), "add"),
        (lambda b, x, wide: b.exp(b.permute(wide, order=(1, 0))), "exp"),
        (lambda b, x, wide: b.exp(call(b, "matmul", wide)), "matmul"),
        (_overwritten_afterwards, "exp"),
        (_under_a_broadcast, "exp"),
    ],
    ids=["reduction", "more bytes", "transposed", "call", None, None],
)
def test_what_the_backward_does_not_compute_again(make, saved):
    b, x = start(HALF)
    y = make(b, x, b.cast(x, dtype=torch.float32))
    program = passes.run_passes(b.build([b.sum(y, axes=(0,))], [b.mul(start_backward(b, y), y)]))
    (value,) = program.saved()
    assert [statement.name for statement in program.flattened() if value in statement.results] == [saved]


def test_no_tensor_is_saved_for_the_sake_of_a_layout():
    b, x, like = start(HALF, HALF.like())
    y = b.lay_out(b.cast(x, dtype=torch.float32), like, layout=PRESERVED)
    assert passes.run_passes(b.build([b.exp(y)], [b.mul(start_backward(b, y), y)])).saved() == [x]


def test_a_later_region_of_the_forward_computes_again_too():
    b, x = start(HALF)
    wide = b.exp(b.cast(x, dtype=torch.float32))
    y = b.add(call(b, "matmul", b.neg(wide)), wide)
    assert outline(passes.run_passes(b.build([y]))) == "[cast exp neg] matmul [cast exp add]"


def test_a_result_is_not_computed_again_for_a_view_that_is_returned_too():
    b, x = start(HALF)
    wide = b.exp(b.cast(x, dtype=torch.float32))
    y = b.add(call(b, "matmul", b.neg(wide)), wide)
    program = passes.run_passes(b.build([y, wide, b.reshape(wide, shape=(wide.numel,))]))
    storage = Storage(program)
    assert storage.root(program.results[1]) is storage.root(program.results[2])


def test_a_program_runs_as_fusions(device):
    def product(a, b):
        return (a @ b,)

    x, w, total, grad = (torch.randn(shape, device=device) for shape in ((8, 8), (8, 8), (8,), (8, 8)))
    b, *arguments = start(*(tensor(tuple(given.shape), device=x.device) for given in (x, w, total)))
    (h,) = b.call(product, *arguments[:2], results=[arguments[0].like()])
    y = b.sin(h)
    write(b, b.add(arguments[2], b.sum(y, axes=(0,))), arguments[2])
    slope = b.cos(h)
    program = passes.run_passes(b.build([y], [b.mul(start_backward(b, y), slope)]))
    assert outline(program) == "product [sin sum add write] [cos mul]"

    expected = (x @ w).sin(), grad * (x @ w).cos(), total + (x @ w).sin().sum(0)
    values = dict(zip((*arguments, *program.cotangents), (x, w, total, grad), strict=True))
    for statement in program.statements:
        if isinstance(statement, Region):
            lowered = fusion_graph(statement)
            graph, inputs = lowered.graph, lowered.arguments
            outputs = Fusion("region", graph, statement.device)(*(values[value] for value in inputs))
            values.update(zip(statement.results, outputs, strict=True))
        else:
            values = interpreter.run([statement], values)
    torch.testing.assert_close((*(values[value] for value in program.returned), total), expected)
