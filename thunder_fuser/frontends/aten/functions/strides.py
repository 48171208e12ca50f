"""Gives the results of an inlined call eager's strides, for operands whose own are not known yet.

Torch is asked with operands in several layouts, and the first rule that explains all its answers is taken.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ....indexing.strides import dense_strides, same_layout
from ....ir import GraphError, aten
from ....ir.graph import Shape
from ....program import ProgramBuilder, Value
from ....program.ops import CONTIGUOUS, PRESERVED, SUGGESTED
from ..internals.tracing import faking
from ..memory import axis_order
from .call import TorchCall
from .examples import TensorType, contiguous

Positions = tuple[int, ...]  # Among the operands.


class _Rule(NamedTuple):
    layout: str | tuple[int, ...]  # That of a `lay_out`, or a fixed order of the axes.
    like: Positions = ()


def laid_out_as_in_eager(
    call: TorchCall,
    builder: ProgramBuilder,
    operands: Sequence[Value],
    outputs: Sequence[Value],
    reads: Sequence[Positions],
) -> list[Value]:
    """`reads` has the operands that each output is made from."""
    arranged: list[Value] = []
    for at, output in enumerate(outputs):
        if at in call.bases:
            arranged.append(output)
            continue
        value = builder.clone(output) if output in outputs[:at] else output
        if _has_choice(call.outputs[at]):
            layout, like = _rule(call, at, reads[at])
            if isinstance(layout, tuple):
                value = builder.contiguous(value, order=layout)
            else:
                models = [operands[position] for position in like]
                if layout == PRESERVED:
                    models = [_broadcast(builder, x, value) for x in models]
                value = builder.lay_out(value, *models, layout=layout)
        arranged.append(value)
    return arranged


def _has_choice(kind: TensorType) -> bool:
    return sum(size > 1 for size in kind.shape) > 1 and 0 not in kind.shape


def _broadcast(builder: ProgramBuilder, x: Value, like: Value) -> Value:
    axes = range(len(like.shape) - len(x.shape), len(like.shape))
    return x if x.shape == like.shape else builder.broadcast(x, shape=like.shape, axes=tuple(axes))


@cache
def _rule(call: TorchCall, at: int, reads: Positions) -> _Rule:
    if (written := at - len(call.outputs)) >= -len(call.written):  # The last outputs are the written operands.
        return _Rule(PRESERVED, (call.written[written],))
    if call.is_pointwise and len(like := _fitting(call, reads, call.outputs[at].shape)) > 1:
        return _Rule(PRESERVED, like)  # Eager's iterator does this, but some of torch's meta kernels do not.
    trials = [(operands, outputs[at]) for operands, outputs in _trials(call)]
    for rule in _rules(call, reads, trials[0][1]):
        if all(_explains(rule, *trial) for trial in trials):
            return rule
    raise GraphError("it has a rule of its own for the strides of its result")


def _rules(call: TorchCall, reads: Positions, plain: Tensor) -> Iterator[_Rule]:
    shape = tuple(plain.shape)
    yield _Rule(CONTIGUOUS if plain.is_contiguous() else tuple(axis_order(shape, plain.stride())))
    fitting = _fitting(call, reads, shape)
    for like in dict.fromkeys((fitting, fitting[::-1], *((at,) for at in fitting))) if fitting else ():
        yield _Rule(PRESERVED, like)
    alike = tuple(at for at in reads if len(call.tensor(at).shape) == len(shape))
    if alike and len(shape) in (4, 5):
        yield from (_Rule(SUGGESTED, like) for like in dict.fromkeys((alike, *((at,) for at in alike))))


def _fitting(call: TorchCall, reads: Positions, shape: Sequence[int]) -> Positions:
    """The operands that have axes, and can be broadcast to `shape`."""
    return tuple(at for at in reads if (own := call.tensor(at).shape) and _expands(own, shape))


def _expands(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def _explains(rule: _Rule, operands: Sequence[Tensor], output: Tensor) -> bool:
    shape = tuple(output.shape)
    if isinstance(rule.layout, tuple) or rule.layout == CONTIGUOUS:
        strides = dense_strides(shape, rule.layout if isinstance(rule.layout, tuple) else range(len(shape)))
    else:
        like = tuple((tuple(operands[at].shape), operands[at].stride()) for at in rule.like)
        strides = _strides_by_rule(rule.layout, shape, like)
    return same_layout(shape, output.stride(), strides)


@cache
def _strides_by_rule(layout: str, shape: Shape, like: tuple[tuple[Shape, Shape], ...]) -> Shape:
    """`like` has shapes with their strides. An optimizer's calls ask the same for many tensors."""
    with faking():
        models = [torch.empty_strided(*each, device="cpu") for each in like]
        models = [x.expand(shape) for x in models] if layout == PRESERVED else models
        return aten.clone_like(torch.empty(shape, device="cpu"), *models, layout=layout).stride()


@cache
def _trials(call: TorchCall) -> list[tuple[list[Tensor], list[Tensor]]]:
    """The operands and the outputs for each layout that is tried. In the first, all operands are contiguous."""
    kinds = [call.tensor(at) for at in range(len(call.operands))]
    reverse, channels_last = partial(_permuted, lambda axes: axes[::-1]), partial(_permuted, _channels_last)
    layouts = [[contiguous] * len(kinds)]
    if choosy := [at for at, kind in enumerate(kinds) if _has_choice(kind)]:
        layouts.append([reverse] * len(kinds))
    if len(choosy) > 1:
        layouts.append([reverse if at == choosy[0] else contiguous for at in range(len(kinds))])
    if any(len(kind.shape) in (4, 5) for kind in kinds):
        layouts.append([channels_last] * len(kinds))
    trials = []
    for makers in layouts:
        with faking(), torch.no_grad():
            operands = [make(kind) for make, kind in zip(makers, kinds, strict=True)]
            try:
                trials.append((operands, call.pure(*operands)))
            except (RuntimeError, ValueError):  # It takes only some strides, as `view` does.
                continue
    return trials


def _channels_last(axes: list[int]) -> list[int]:
    return [0, *axes[2:], 1] if len(axes) in (4, 5) else axes


def _permuted(order: Callable[[list[int]], list[int]], kind: TensorType) -> Tensor:
    strides = dense_strides(kind.shape, order(list(range(len(kind.shape)))))
    return torch.empty_strided(kind.shape, strides, dtype=kind.dtype, device=kind.device)
