"""Two ways to have the logits and their gradient in one direction, which a loop over chunks needs."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

import torch

from ...builder import ProgramBuilder
from ...dataflow import downstream, needed, producers, zeros_of
from ...ops import COPIES, is_op
from ...statements import Op, Operand, Product, Program, Scalar, Statement, Value, new_statement_id
from ...storage import Storage
from ..dead_code import remove_dead_code
from .logits import LogitsFlow
from .rows import NotRowwise, require

_LINEAR = (*COPIES, "broadcast", "reshape", "permute", "slice", "cast", "neg", "sum", "mean", "full")


def with_early_gradients(program: Program, flow: LogitsFlow) -> Program:
    """The forward makes the gradients for a cotangent of 1, and the backward scales them. That repeats no product.

    backward: s = div(grad, count)            forward:  early = call product(df(z) * 1, w)
              dx = call product(df(z) * s, w)    ->     backward: s = div(grad, count);  dx = mul(early, s)
    """
    ends = [end for end in flow.ends if end.backward]
    scaled = downstream(program.backward, program.cotangents)
    scale = _common_scale(program.backward, ends, scaled, {*flow.statements}, flow.logits.device)
    moved = needed([s for s in program.backward if scale not in s.results], (), ends)
    storage = Storage(program)
    for statement in moved:
        require(statement.recomputable and (statement.fusible or statement in ends), "the gradient needs a call")
        require(not any(map(storage.is_written, statement.inputs)), "the gradient reads memory that is written")

    builder = ProgramBuilder()
    assert scale.dtype is not None
    early = {scale: builder.full(Scalar(1, scale.dtype), shape=(), device=scale.device)}
    for statement in moved:
        (result,) = statement.results
        is_rounded = isinstance(statement, Product) and result.dtype == torch.bfloat16
        # It is rounded once, after it has been scaled.
        early[result] = replace(result.like(), dtype=torch.float32) if is_rounded else result.like()
        builder.statements.append(_copy(statement, early, backward=False))
    builder.backward = True
    for statement in program.backward:
        if statement not in ends:
            builder.statements.append(statement)
            continue
        (result,), builder.source = statement.results, statement.source
        builder.cast(_times(builder, early[result], scale) if result in scaled else early[result], dtype=result.dtype)
        builder.name_last(result)
    return remove_dead_code(program.with_statements([*program.forward, *builder.statements]))


def with_logits_again(program: Program, flow: LogitsFlow) -> tuple[Program, Product]:
    """The backward repeats the product, which is also returned. It still reads each row's numbers from the forward."""
    readers = [statement for statement in flow.statements if statement.backward]
    wide_makers = [flow.product, *(s for s in flow.statements if not s.backward and s not in flow.ends)]
    originals = needed(
        [*_padding_of_weight(program, flow.product), *wide_makers],
        (value for reader in readers for value in reader.inputs),
    )
    again = {statement.results[0]: statement.results[0].like() for statement in originals}
    copies = [_copy(statement, again, backward=True) for statement in originals]
    statements = list(program.forward)
    for statement in program.backward:
        if statement is readers[0]:
            statements += copies
        statements.append(statement.reading(again))
    return program.with_statements(statements), next(copy for copy in copies if isinstance(copy, Product))


def _padding_of_weight(program: Program, product: Product) -> list[Statement]:
    """The backward pads the weight for its own products anyway, so it need not save the forward's padded copy."""
    made_by = producers(program.forward)
    views = [view] if is_op(view := made_by.get(product.right), "permute") else []
    pad = made_by.get(views[0].inputs[0] if views else product.right)
    can_repeat = is_op(pad, "pad") and pad.recomputable and not Storage(program).is_written(pad.inputs[0])
    return [pad, *views] if pad and can_repeat else []


def _copy(statement: Statement, new: dict[Value, Value], *, backward: bool) -> Statement:
    results = tuple(new[result] for result in statement.results)
    return replace(statement.reading(new), results=results, backward=backward, id=new_statement_id())


def _times(builder: ProgramBuilder, gradient: Value, scale: Value) -> Value:
    """A zero stays one. If all targets are ignored, the scale is 1 / 0, and eager's gradients are still zero."""
    assert gradient.dtype is not None
    return builder.where(builder.eq(gradient, 0), gradient, builder.mul(gradient, Scalar(scale, gradient.dtype)))


def _common_scale(
    backward: Sequence[Statement],
    ends: Sequence[Statement],
    scaled: Container[Value],
    on_logits: Container[Statement],
    device: torch.device | None,
) -> Value:
    """The last tensor of rank 0 through which alone the cotangents reach `ends`. They are proportional to it."""
    zeros = zeros_of(backward)
    frontier = {end.results[0] for end in ends if end.results[0] in scaled}
    for statement in reversed(backward):
        if frontier.isdisjoint(statement.results):
            continue
        if len(frontier) == 1 and statement not in on_logits and not any(value.shape for value in frontier):
            break
        require(_is_linear(statement, scaled, zeros), "the gradient is not proportional to the cotangent")
        # Its range is so narrow that only the true scale, which a GradScaler tunes, keeps the gradient inside it.
        require(statement.results[0].dtype != torch.float16, "the gradient is float16")
        frontier.difference_update(statement.results)
        frontier.update(value for value in statement.inputs if value in scaled)
    match list(frontier):
        case [scale] if scale.is_float and not scale.shape and scale.device == device:
            return scale
    raise NotRowwise("the rows have cotangents of their own")


def _is_linear(statement: Statement, scaled: Container[Value], zeros: Container[Operand]) -> bool:
    """Whether it is linear in its `scaled` operands. The backward of an `autograd.Function` need not be."""

    def is_scaled(operand: Operand) -> bool:
        return (operand.source if isinstance(operand, Scalar) else operand) in scaled

    operands = statement.operands
    marks = [is_scaled(operand) for operand in operands]
    if not all(result.is_float for result in statement.results):
        return False
    if isinstance(statement, Product) or is_op(statement, "mul"):
        return len(marks) == 2 and sum(marks) == 1
    if not isinstance(statement, Op):
        return False
    is_scattered_sum = statement.name == "scatter" and statement.attrs["combine"] in ("add", "set")
    if is_scattered_sum or statement.name in ("add", "sub", "pad", "where"):
        terms = operands[1:] if statement.name == "where" else operands[:2]
        return all(is_scaled(term) or term in zeros for term in terms)
    return statement.name in (*_LINEAR, "div") and marks[0] and not any(marks[1:])
