"""The passes that deal with writes."""

import pytest
import torch

from thunder_fuser.program import passes

from .support import assert_prints, assert_unchanged, call, start, start_backward, tensor, write


def test_a_write_to_an_intermediate_becomes_a_name_and_the_backward_keeps_the_old_value():
    b, x = start((4, 4))
    h = call(b, "matmul", x)
    write(b, b.maximum(h, 0.0), h)
    y = b.exp(h)
    expected = """
        forward(in0):
          t0 = call matmul(in0)
          t1 = maximum(t0, 0.0)
          t2 = alias(t1)
          t3 = exp(t2)
          return t3, t2
        backward(grad0):
          # saved: t0
          t4 = mul(grad0, t0)
          return t4
    """
    assert_prints(passes.functionalize_writes(b.build([y, h], [b.mul(start_backward(b, y), h)])), expected)


def test_a_source_with_another_reader_is_copied_whatever_its_name():
    b, x = start((4, 4))
    h = b.exp(x)
    new = b.neg(h)
    program = passes.functionalize_writes(b.build([write(b, b.alias(new), h), new]))
    assert [statement.name for statement in program.statements] == ["exp", "neg", "alias", "clone"]


def test_a_source_that_another_operand_lays_out_is_given_the_targets_strides():
    b, x, other = start((4, 4), (4, 4))
    h = b.exp(x)
    expected = """
        forward(in0, in1):
          t0 = exp(in0)
          t1 = add(in1, t0)
          t2 = lay_out(t1, t0, layout='preserved')
          return t2
    """
    assert_prints(passes.functionalize_writes(b.build([write(b, b.add(other, h), h)])), expected)


def _through_an_older_view(b, x):
    h = b.exp(x)
    view = b.permute(h, order=(1, 0))
    return [write(b, b.neg(h), h), view]


def _to_a_view(b, x):
    h = b.exp(x)
    view = b.permute(h, order=(1, 0))
    write(b, b.neg(view), view)
    return [h]


def _to_a_slice(b, x):
    half = b.slice(b.exp(x), start=(0, 0), stop=(4, 2), step=(1, 1))
    return [write(b, b.neg(half), half)]


@pytest.mark.parametrize(
    "results",
    [
        lambda b, x: [write(b, b.neg(x), x)],
        lambda b, x: [write(b, b.neg(x), b.exp(x))],
        lambda b, x: [write(b, b.neg(b.permute(h := b.exp(x), order=(1, 0))), h)],
        _through_an_older_view,
        _to_a_view,
        _to_a_slice,
    ],
    ids=["argument", "unrelated_source", "transposed_source", None, None, None],
)
def test_a_write_stays_if_its_memory_or_strides_can_be_seen(results):
    b, x = start((4, 4))
    assert_unchanged(passes.functionalize_writes, b.build(results(b, x)))


def test_the_backward_gets_a_copy_of_what_is_overwritten_and_only_of_that():
    b, x, other = start((4,), (4,))
    y = b.mul(x, other)
    new = write(b, y, x)
    grad = start_backward(b, y)
    expected = """
        forward(in0, in1):
          t0 = clone(in0)
          t1 = mul(in0, in1)
          t2 = write(t1, in0)
          return t1
        backward(grad0):
          # saved: t0, t2, in1
          t3 = mul(grad0, t0)
          t4 = mul(t2, in1)
          return t3, t4, t0
    """
    assert_prints(passes.snapshot_overwritten_values(b.build([y], [b.mul(grad, x), b.mul(new, other), x])), expected)


def test_an_overlapping_argument_is_copied_at_its_last_read():
    b, x, twin, z = start((4,), (4,), (4,))
    write(b, z, twin)
    y = b.sin(x)
    write(b, y, twin)
    program = b.build([y], [b.mul(start_backward(b, y), x)], overlapping=[(x, twin)])
    expected = """
        forward(in0, in1, in2):
          # in0, in1 share memory
          t0 = write(in2, in1)
          t1 = clone(in0)
          t2 = sin(in0)
          t3 = write(t2, in1)
          return t2
        backward(grad0):
          # saved: t1
          t4 = mul(grad0, t1)
          return t4
    """
    assert_prints(passes.snapshot_overwritten_values(program), expected)


def test_a_view_taken_after_the_last_write_needs_no_copy():
    b, x = start((4, 4))
    write(b, b.exp(x), x)
    view = b.permute(x, order=(1, 0))
    assert_unchanged(passes.snapshot_overwritten_values, b.build([view], [b.mul(start_backward(b, x), view)]))


def test_aliases_go_and_reads_take_the_name_of_the_latest_write():
    b, x, z = start((4, 4), (4, 4))
    view, before = b.permute(x, order=(1, 0)), b.sin(b.alias(x))
    write(b, z, b.alias(x))
    expected = """
        forward(in0, in1):
          t0 = permute(in0)
          t1 = sin(in0)
          t2 = write(in1, in0)
          t3 = add(t2, t0)
          return t1, t3, t2
    """
    assert_prints(passes.resolve_aliases(b.build([before, b.add(x, view), x])), expected)


def _centred(centre, *, returns_broadcast=False, saves_broadcast=False, writes=False, has_backward=True):
    b, x, centre = start((4, 4), centre)
    wide = b.broadcast(centre, shape=(4, 4), axes=(0, 1)[-len(centre.shape) :])
    y = b.sub(x, wide)
    if writes:
        write(b, b.neg(centre), centre)
    gradients = [b.mul(start_backward(b, y), wide if saves_broadcast else y)] if has_backward else []
    return b.build([y, wide] if returns_broadcast else [y], gradients)


def test_a_broadcast_buffer_is_offered_as_a_copy():
    program = passes.snapshot_buffers(_centred(tensor((4,))))
    expected = """
        forward(in0, in1):
          t0 = clone(in1)
          t1 = broadcast(t0)
          t2 = sub(in0, t1)
          return t2
        backward(grad0):
          # saved: t2
          t3 = mul(grad0, t2)
          return t3
    """
    assert_prints(program, expected)
    assert not program.statements[0].recomputable


@pytest.mark.parametrize(
    ("centre", "options"),
    [
        (tensor((4,), requires_grad=True), {}),
        (tensor((4, 4)), {}),
        (tensor((4,)), {"returns_broadcast": True}),
        (tensor((4,)), {"saves_broadcast": True}),
        (tensor((4,)), {"writes": True}),
        (tensor((4,)), {"has_backward": False}),
    ],
)
def test_what_is_not_copied_as_a_buffer(centre, options):
    assert_unchanged(passes.snapshot_buffers, _centred(centre, **options))


def test_a_write_follows_the_old_readers_and_is_apart_from_readers_of_older_views():
    b, x, z = start((4, 4), (4, 4))
    view = b.permute(x, order=(1, 0))
    y = b.exp(view)
    new = write(b, z, x)
    program = passes.order_writes(
        b.build([y, b.sin(view), b.cos(b.permute(new, order=(1, 0))), b.reshape(new, shape=(16,))])
    )
    expected = """
        forward(in0, in1):
          t0 = permute(in0)
          t1 = exp(t0)
          t2 = write(in1, in0)  # after t0, t1
          t3 = sin(t0)  # after t2; apart from t2
          t4 = permute(t2)  # after t2
          t5 = cos(t4)  # after t2
          t6 = reshape(t2)  # after t2; apart from t2
          return t1, t3, t5, t6
    """
    assert_prints(program, expected)
    assert [statement.recomputable for statement in program.statements] == [False] * 3 + [True] * 4


def test_a_write_is_apart_from_what_makes_its_target():
    b, x, other = start((4,), tensor((4,), torch.bfloat16))
    program = passes.order_writes(b.build([write(b, x, b.exp(x)), b.neg(other)]))
    maker, writer, unrelated = program.statements
    assert set(writer.apart) == {maker.id} and not maker.recomputable
    assert unrelated is b.statements[-1]
