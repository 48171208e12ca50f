"""The passes that split, drop, merge and rewrite statements where nothing is written."""

from dataclasses import replace

import pytest
import torch

from thunder_fuser.program import Call, Region, Scalar, Value, interpreter, passes
from thunder_fuser.program.ops import CONTIGUOUS, PRESERVED
from thunder_fuser.program.statements import Attention, AttentionBackward, Convolution

from .support import CPU, assert_prints, assert_unchanged, call, start, start_backward, tensor, write

META = torch.device("meta")


def test_the_forward_is_what_results_and_effects_need():
    b, x = start((4,))
    y, slope, _ = b.exp(x), b.cos(x), b.tan(x)
    call(b, "print", b.neg(x), is_effect=True)
    grad = start_backward(b, y)
    call(b, "print", x, is_effect=True)
    b.backward = False
    call(b, "print", grad, is_effect=True)
    expected = """
        forward(in0):
          t0 = exp(in0)
          t1 = neg(in0)
          t2 = call print(t1)
          return t0
        backward(grad0):
          # saved: in0
          t3 = cos(in0)
          t4 = call print(in0)
          t5 = call print(grad0)
          t6 = mul(grad0, t3)
          return t6
    """
    assert_prints(passes.split_directions(b.build([y], [b.mul(grad, slope)])), expected)


def test_a_backward_that_is_compiled_by_itself_is_a_forward():
    b, x = start((4,))
    b.backward = True
    write(b, b.exp(x), x)
    assert len(passes.split_directions(b.build([])).forward) == 2


def test_dead_code_goes_and_effects_stay():
    b, x = start((4,))
    call(b, "matmul", b.exp(x))
    call(b, "random", x, is_pure=False)
    call(b, "print", b.sin(x), is_effect=True)
    call(b, "sort_", x, writes=(0,))
    write(b, b.cos(x), x)
    expected = """
        forward(in0):
          t0 = sin(in0)
          t1 = call print(t0)
          t2 = call sort_(in0)  # writes in0
          t3 = cos(in0)
          t4 = write(t3, in0)
          return
    """
    assert_prints(passes.remove_dead_code(b.build([])), expected)


def test_a_region_loses_its_dead_ops_results_and_operands():
    b, x, unread = start((4,), (4,))
    inner, dead = b.exp(x), b.sin(unread)
    y = b.cos(inner)
    program = b.build([y]).with_statements([Region.of(b.statements, [inner, dead, y])])
    expected = """
        forward(in0, in1):
          t1 = region(in0):
            t0 = exp(in0)
            t1 = cos(t0)
          return t1
    """
    assert_prints(passes.remove_dead_code(program), expected)


def test_draws_of_one_identity_share_an_offset_across_directions():
    b, x = start((4,))
    b.begin_draws("dropout")
    first, second = b.next_draw((4,), CPU), b.next_draw((4,), CPU)
    start_backward(b, x)
    b.begin_draws("dropout")
    again = b.next_draw((4,), CPU)
    program = passes.seed_draws(b.build([first, second], [again]))
    expected = """
        forward(in0):
          t0, t1, t2 = call draw_seed(device=device(type='cpu'), count=2)
          t3 = uniform(t0, t1)
          t4 = uniform(t0, t2)
          return t3, t4
        backward(grad0):
          # saved: t0, t1
          t5 = uniform(t0, t1)
          return t5
    """
    assert_prints(program, expected)
    one, other = (interpreter.run(program.statements, {}) for _ in range(2))
    assert torch.equal(one[first], one[again])
    assert not torch.equal(one[first], one[second]) and not torch.equal(one[first], other[first])


def test_each_device_has_its_own_seed():
    (b,) = start()
    program = passes.seed_draws(b.build([b.next_draw((4,), device) for device in (CPU, META, CPU)]))
    seeds = [statement.attrs for statement in program.statements if isinstance(statement, Call)]
    assert seeds == [{"device": CPU, "count": 2}, {"device": META, "count": 1}]


def test_equal_ops_merge_and_a_widening_is_read_through():
    b, x = start(tensor(dtype=torch.bfloat16))
    first, second = b.cast(x, dtype=torch.float32), b.cast(x, dtype=torch.float32)
    program = b.build([b.exp(first), b.cos(second), b.sin(b.cast(second, dtype=torch.bfloat16))])
    expected = """
        forward(in0):
          t0 = cast(in0, dtype=torch.float32)
          t1 = exp(t0)
          t2 = cos(t0)
          t3 = sin(in0)
          return t1, t2, t3
    """
    assert_prints(passes.eliminate_common_subexpressions(program), expected)


def _across_a_write(b, x):
    before = b.exp(x)
    write(b, before, x)
    return b.build([b.add(before, b.exp(x))])


def _one_is_written(b, x):
    kept, written = b.exp(x), b.exp(x)
    return b.build([b.add(kept, write(b, x, written))])


def _across_directions(b, x):
    y = b.exp(x)
    return b.build([y], [b.mul(start_backward(b, y), b.exp(x))])


def _views_as_gradients(b, x):
    grad = start_backward(b, x)
    return b.build([], [b.permute(b.neg(grad), order=(1, 0)) for _ in range(2)])


@pytest.mark.parametrize(
    "make",
    [
        lambda b, x: b.build([b.add(b.mul(x, 0.0), b.mul(x, -0.0))]),
        lambda b, x: b.build([b.add(b.sum(x, axes=(0,)), b.sum(x, axes=(1,)))]),
        lambda b, x: b.build([b.exp(x), b.exp(x)]),
        lambda b, x: b.build([b.exp(x), b.permute(b.exp(x), order=(1, 0))]),
        lambda b, x: b.build([b.add(call(b, "matmul", x), call(b, "matmul", x))]),
        lambda b, x: b.build([b.exp(b.cast(b.cast(x, dtype=torch.bfloat16), dtype=torch.float32))]),
        lambda b, x: b.build([b.exp(b.full(Scalar(1.0, x.dtype), shape=(4,), device=on)) for on in (CPU, META)]),
        _across_a_write,
        _one_is_written,
        _across_directions,
        _views_as_gradients,
    ],
    ids=["zeros", "axes", "results", "result_view", "calls", "narrowing", "devices", *[None] * 4],
)
def test_what_is_not_merged(make):
    assert_unchanged(passes.eliminate_common_subexpressions, make(*start((4, 4))))


def _layouts(program):
    return [s.attrs.get("layout", "alias") for s in program.statements if s.name in ("lay_out", "alias")]


@pytest.mark.parametrize(
    ("use", "layout"),
    [
        (lambda b, y: b.sum(y, axes=(0,)), "alias"),
        (lambda b, y: b.contiguous(y, order=(0, 1)), "alias"),
        (lambda b, y: call(b, "shape", y, sees_strides=False), "alias"),
        (lambda b, y: y, PRESERVED),
        (lambda b, y: b.exp(y), PRESERVED),
        (lambda b, y: b.sum(call(b, "matmul", y), axes=(0,)), PRESERVED),
        (lambda b, y: b.sum(write(b, b.exp(y), y), axes=(0,)), PRESERVED),
    ],
)
def test_a_layout_stays_only_if_it_can_be_seen(use, layout):
    b, x = start((4, 4))
    program = b.build([use(b, b.lay_out(b.neg(x), x, layout=PRESERVED))])
    assert _layouts(passes.relax_unseen_layouts(program)) == [layout]


def test_nobody_sees_the_layouts_of_the_backward():
    b, x = start((4, 4))
    program = b.build([], [b.lay_out(b.neg(start_backward(b, x)), layout=CONTIGUOUS)])
    assert _layouts(passes.relax_unseen_layouts(program)) == ["alias"]


def test_what_only_a_convolution_sees_is_laid_out_after_its_stored_weight():
    b, x, weight = start((2, 4, 3, 3), tensor((4, 4, 1, 1), torch.bfloat16))
    image = b.lay_out(b.neg(x), layout=CONTIGUOUS)
    y = call(b, "conv2d", image, b.cast(weight, dtype=torch.float32), kind=Convolution)
    expected = """
        forward(in0, in1):
          t0 = neg(in0)
          t1 = lay_out(t0, in1, layout='suggested')
          t2 = cast(in1, dtype=torch.float32)
          t3 = call conv2d(t1, t2)
          return t3
    """
    assert_prints(passes.relax_unseen_layouts(b.build([y])), expected)
    assert_unchanged(passes.relax_unseen_layouts, b.build([y, image]))
    assert_unchanged(passes.relax_unseen_layouts, b.build([y, call(b, "conv2d", image, b.exp(x), kind=Convolution)]))


def _attention(b, *operands, **traits):
    results = operands[0].like(), Value()
    return b.append(Attention(name="attention", operands=operands, results=results, **traits))


def _attention_backward(b, grad, tape, count=3):
    results = tuple(grad.like() for _ in range(count))
    return b.append(AttentionBackward(name="attention_backward", operands=(grad, tape), results=results))


@pytest.mark.parametrize(("draws", "is_reused"), [((1, 1), True), ((1, 2), False), ((None, None), False)])
def test_a_recomputed_attention_with_dropout_is_the_original(draws, is_reused):
    b, q = start((4, 4))
    y, tape = _attention(b, q, q, q, draw=draws[0])
    grad = start_backward(b, y)
    _, second_tape = _attention(b, q, q, q, draw=draws[1])
    program = passes.reuse_attention_with_dropout(b.build([y], _attention_backward(b, grad, second_tape)))
    assert program.saved() == [tape if is_reused else q]


def test_attention_without_a_backward_keeps_no_tape():
    b, q = start((4, 4))
    y, _ = _attention(b, q, q, q, q, has_mask=True, mask_gradient=True)
    (attention,) = passes.drop_unread_attention_gradients(b.build([y])).statements
    assert attention.results == (y,) and not attention.mask_gradient


@pytest.mark.parametrize("returned", [3, 4])
def test_a_mask_gets_a_gradient_only_if_that_is_read(returned):
    b, q = start((4, 4))
    y, tape = _attention(b, q, q, q, q, has_mask=True, mask_gradient=True)
    gradients = _attention_backward(b, start_backward(b, y), tape, 4)
    attention, _ = passes.drop_unread_attention_gradients(b.build([y], gradients[:returned])).statements
    assert attention.results == (y, tape) and attention.mask_gradient == (returned == 4)


def _triangle(b, compare="le", shape=(4, 4)):
    rows, columns = (
        b.broadcast(b.iota(length=size, start=0, step=1, dtype=torch.int64, device=CPU), shape=shape, axes=(axis,))
        for axis, size in enumerate(shape)
    )
    return b.apply(compare, columns, rows)


def _additive(b, hidden, dtype=torch.float32):
    return b.where(_triangle(b), Scalar(0.0, dtype), Scalar(hidden, dtype))


def _ones():
    return (torch.ones(4, 4, dtype=torch.bool),)


def _from_call(b, **traits):
    return call(b, "ones", like=tensor(dtype=torch.bool), **traits)


def _overwritten(b):
    mask = _triangle(b)
    write(b, b.argument(mask.like()), mask)
    return mask


MASKS = {
    "causal": (_triangle, "causal"),
    "infinite": (lambda b: _additive(b, -torch.inf), "causal"),
    "lowest": (lambda b: _additive(b, torch.finfo(torch.float32).min), "causal"),
    "zeros": (lambda b: _additive(b, 0.0), "dropped"),
    "pure call": (lambda b: _from_call(b, function=_ones), "dropped"),
    "impure call": (lambda b: _from_call(b, function=_ones, is_pure=False), "kept"),
    "unknown call": (_from_call, "kept"),
    "lowest of float16": (lambda b: _additive(b, -65504.0, torch.float16), "kept"),
    "bias": (lambda b: _additive(b, -1e4), "kept"),
    "strictly causal": (lambda b: _triangle(b, "lt"), "kept"),
    "oblong": (lambda b: _triangle(b, shape=(2, 4)), "kept"),
    "argument": (lambda b: b.argument(tensor(dtype=torch.bool)), "kept"),
    "of an argument": (lambda b: b.bitwise_and(_triangle(b), b.argument(tensor(dtype=torch.bool))), "kept"),
    "overwritten": (_overwritten, "kept"),
}


@pytest.mark.parametrize(("make", "fate"), MASKS.values(), ids=MASKS)
def test_constant_masks(make, fate):
    b, k = start((4, 8))
    mask = make(b)
    q = b.argument(tensor((mask.shape[0], 8)))
    y, _ = _attention(b, q, k, k, mask, has_mask=True)
    folded = passes.fold_constant_masks(b.build([y])).statements[-1]
    assert folded.operands == ((q, k, k, mask) if fate == "kept" else (q, k, k))
    assert (folded.has_mask, folded.is_causal) == (fate == "kept", fate == "causal")


@pytest.mark.parametrize("trait", ["mask_gradient", "is_causal"])
def test_a_mask_stays_if_it_has_a_gradient_or_the_call_is_causal_too(trait):
    b, q = start((4, 8))
    y, _ = _attention(b, q, q, q, _additive(b, 0.0), has_mask=True)
    b.statements[-1] = replace(b.statements[-1], **{trait: True})
    assert_unchanged(passes.fold_constant_masks, b.build([y]))
