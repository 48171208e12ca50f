"""Simplifies the calls of attention, once the whole program is known."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from enum import Enum, auto

import torch
from torch._guards import active_fake_mode

from ...indexing.sizes import evaluated
from ...ir import Kind
from .. import interpreter
from ..dataflow import needed, symbols_of
from ..interpreter import Sizes
from ..ops import contiguous_after, has_kind, is_op
from ..statements import UNKNOWN_SIZE, Attention, AttentionBackward, Call, Program, Statement, Value
from ..storage import Storage


def reuse_attention_with_dropout(program: Program) -> Program:
    """A checkpoint runs attention again in the backward, where its dropout would draw other numbers.

    y, tape = attention(q, k, v)                y, tape = attention(q, k, v)
    y2, tape2 = attention(q2, k2, v2)    ->
    attention_backward(grad, tape2)             attention_backward(grad, tape)
    """
    originals: dict[Hashable, Attention] = {}
    replacements: dict[Value, Value] = {}
    statements = []
    for statement in program.statements:
        if isinstance(statement, Attention) and statement.draw is not None:
            original = originals.setdefault(statement.draw, statement)
            if original is not statement:
                replacements.update(zip(statement.results, original.results, strict=True))
                continue
        statements.append(statement.reading(replacements))
    return program.with_statements(statements, replacements)


def drop_unread_attention_gradients(program: Program) -> Program:
    """Attention keeps no tape if it has no backward, and gives its mask a gradient only if that is read.

    y, tape = attention(q, k, v, mask)    ->    y = attention(q, k, v, mask)
    """
    read = {*program.returned, *(value for statement in program.statements for value in statement.inputs)}
    backwards = {call.tape: call for call in program.statements if isinstance(call, AttentionBackward)}

    def trimmed(call: Attention) -> Attention:
        if call.tape is None or call.tape not in backwards:
            return replace(call, results=call.results[:1], mask_gradient=False)
        return replace(call, mask_gradient=backwards[call.tape].mask_gradient in read)

    return program.with_statements(trimmed(s) if isinstance(s, Attention) else s for s in program.statements)


class MaskPattern(Enum):
    HIDES_NOTHING = auto()
    CAUSAL = auto()
    OTHER = auto()


def fold_constant_masks(program: Program) -> Program:
    """Drops each mask that hides nothing, or only the future. Without a mask, torch can choose its fastest back end.

    mask = le(columns, rows)
    y = attention(q, k, v, mask)    ->    y = attention(q, k, v, is_causal=True)

    Hugging Face's models build such a mask whenever they are traced.
    """
    storage = Storage(program)
    patterns: dict[tuple[Value, tuple[int, int]], MaskPattern] = {}

    def folded(call: Attention) -> Attention:
        is_static = all(UNKNOWN_SIZE not in value.shape for value in call.inputs)
        if (mask := call.mask) is None or call.mask_gradient or call.is_causal or not is_static:
            return call
        query, key, _ = call.query_key_value
        scores = query.shape[-2], key.shape[-2]
        if (mask, scores) not in patterns:
            patterns[mask, scores] = mask_pattern(mask, scores, program, storage, {})
        if (pattern := patterns[mask, scores]) is MaskPattern.OTHER:
            return call
        return call.without_mask(is_causal=pattern is MaskPattern.CAUSAL)

    return program.with_statements(folded(s) if isinstance(s, Attention) else s for s in program.statements)


def lay_out_masks(program: Program) -> Program:
    """Writes a computed bias row by row, since only the math back end takes other strides.

    mask = add(permute(bias), padding)          mask = add(permute(bias), padding)
    y = attention(q, k, v, mask)          ->    y = attention(q, k, v, contiguous(mask))
    """
    masks = {
        call.mask for call in program.statements if isinstance(call, Attention) and call.mask and call.mask.is_float
    }
    if not masks:
        return program
    storage, laid_out, statements = Storage(program), dict[Value, Value](), []
    for statement in program.statements:
        statements.append(statement.reading(laid_out) if isinstance(statement, Attention) else statement)
        is_computed = has_kind(statement, Kind.ELEMENTWISE) and statement.fusible and statement.result in masks
        if is_computed and not storage.is_written(statement.results[0]):
            statements.append(copy := contiguous_after(statement))  # type: ignore[arg-type]
            laid_out[statement.results[0]] = copy.result
    return program.with_statements(statements)


def share_additive_masks(program: Program) -> Program:
    """Converts a boolean mask once for all the layers that have it, where torch would do so in each.

                                                bias = additive_mask(mask, q, k, v)
    y = attention(q, k, v, mask)          ->    y = attention(q, k, v, bias)
    y2 = attention(q2, k2, v2, mask)            y2 = attention(q2, k2, v2, bias)
    """
    storage, groups = Storage(program), defaultdict[Hashable, list[Attention]](list)
    for call in program.statements:
        if isinstance(call, Attention) and call.make_additive and call.mask and call.mask.dtype == torch.bool:
            types = tuple((x.shape, x.dtype) for x in call.query_key_value)
            if len(call.inputs) == 4 and not storage.is_written(call.mask) and all(x.fusible for x in call.inputs):
                groups[call.mask, call.make_additive, call.backward, call.tape is None, types].append(call)
    replacements: dict[Statement, list[Statement]] = {}
    for first, *others in (calls for calls in groups.values() if len(calls) > 1):
        *query_key_value, mask = first.inputs
        bias = replace(mask.like(), dtype=query_key_value[0].dtype)
        replacements |= {call: [call.reading({mask: bias})] for call in (first, *others)}
        conversion = Call(
            name="additive_mask",
            function=first.make_additive,
            attrs={"is_tracked": first.tape is not None},
            operands=(mask, *query_key_value),
            results=(bias,),
            backward=first.backward,
            source=first.source,
        )
        replacements[first].insert(0, conversion)
    return program.with_statements(new for old in program.statements for new in replacements.get(old, [old]))


def mask_pattern(mask: Value, scores: tuple[int, int], program: Program, storage: Storage, sizes: Sizes) -> MaskPattern:
    """What the mask hides in every call with these `sizes`. `scores` are the lengths of the scores' last two axes."""
    return _pattern(_constant(mask, program, storage, sizes), evaluated(scores, sizes))


def _constant(value: Value, program: Program, storage: Storage, sizes: Sizes) -> torch.Tensor | None:
    """The tensor, if it is the same in every such call and can be computed now."""
    statements = needed(program.statements, [value])
    made = {result for statement in statements for result in statement.results}
    if value not in made or any(map(storage.is_written, made)):
        return None
    numbers = {x: program.formulas[x] for statement in statements for x in statement.inputs if x in program.formulas}
    known = made | numbers.keys()
    if not all(_is_computable(statement) and known.issuperset(statement.inputs) for statement in statements):
        return None
    if any(name not in sizes for statement in statements for name in symbols_of(statement, program)):
        return None
    is_cuda = value.device is not None and value.device.type == "cuda"
    if active_fake_mode() or (is_cuda and (not torch.cuda.is_available() or torch.cuda.is_current_stream_capturing())):
        return None
    return interpreter.run(statements, evaluated(numbers, sizes), sizes)[value]


def _is_computable(statement: Statement) -> bool:
    if isinstance(statement, Call):
        return statement.is_pure and statement.function is not None
    return statement.fusible and not is_op(statement, "draw")


def _pattern(mask: torch.Tensor | None, scores: tuple[int, int]) -> MaskPattern:
    if mask is None or mask.numel() == 0:
        return MaskPattern.OTHER
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    is_bool = mask.dtype == torch.bool
    shown = mask if is_bool else mask == 0
    if shown.all():
        return MaskPattern.HIDES_NOTHING
    # float16's lowest value is not low enough to hide every score.
    lowest = -torch.inf if is_bool or mask.dtype == torch.float16 else torch.finfo(mask.dtype).min
    if scores[0] != scores[1] or not (is_bool or (shown | (mask <= lowest)).all()):
        return MaskPattern.OTHER
    causal = torch.ones(scores, dtype=torch.bool, device=mask.device).tril()
    return MaskPattern.CAUSAL if (shown == causal).all() else MaskPattern.OTHER
