"""Simplifies attention calls once the whole trace is known."""

from __future__ import annotations

from enum import Enum, auto

import torch
from thunder.core import prims
from thunder.core.prims import OpTags
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import has_tags
from thunder.core.trace import TraceCtx, tracectx
from thunder.executors.passes import _transform_for_operator_executor_execution, del_last_used
from thunder.extend import get_always_executors
from torch._guards import active_fake_mode

from .attention import attention, attention_backward, attention_forward
from .attention_backends import own_blocks
from .proxies import device_of, is_static, shape_of
from .random import draw_seed
from .steps import Joint, Step, needed, producers
from .storage import Storage

_MASK, _DROPOUT_P, _IS_CAUSAL, _BLOCKS = 3, 4, 5, 8  # Positions among attention's arguments.
# Any op may be in a constant mask, but not these: their results differ from call to call.
_UNREPEATABLE = ("unpack", "empty", "rand", "uniform", "normal", "bernoulli", "dropout", "multinomial", "exponential")


class _Pattern(Enum):
    NOTHING = auto()
    CAUSAL = auto()
    OTHER = auto()


def reuse_dropped_attention(steps: list[Step]) -> list[Step]:
    """A checkpoint would run attention again in the backward, where its dropout would draw other numbers."""
    originals: dict[int, Step] = {}
    names: dict[str, Proxy] = {}
    kept = []
    for step in steps:
        step.rename(names)
        if step.id == attention_forward.id and step.bsym.args[_DROPOUT_P] != 0:
            original = originals.setdefault(step.bsym.kwargs["call"], step)
            if original is not step:
                names.update((new.name, old) for new, old in zip(step.results, original.results, strict=True))
                continue
        kept.append(step)
    return kept


def simplify_attention(joint: Joint, storage: Storage) -> None:
    """Drops masks that hide nothing or only the future, and gradients and tapes that nobody reads."""
    read = joint.returned | {operand.name for step in joint.steps for operand in step.operands}
    backwards = {step.bsym.args[1].name: step for step in joint.steps if step.id == attention_backward.id}
    patterns: dict[tuple[str, object], _Pattern] = {}
    for step in joint.steps:
        if step.id not in (attention.id, attention_forward.id):
            continue
        args, backward = list(step.bsym.args), backwards.get(step.results[-1].name)
        mask_gradient = backward is not None and any(result.name in read for result in backward.results[3:])
        args[_BLOCKS] = args[_BLOCKS] and own_blocks(args[_BLOCKS])
        mask = args[_MASK]
        if mask is not None and not mask_gradient and args[_IS_CAUSAL] is False and all(map(is_static, args[:4])):
            scores = shape_of(args[0])[-2], shape_of(args[1])[-2]
            if (mask.name, scores) not in patterns:
                patterns[mask.name, scores] = _pattern(_constant(mask, joint, storage), scores)
            if (pattern := patterns[mask.name, scores]) is not _Pattern.OTHER:
                args[_MASK], args[_IS_CAUSAL] = None, pattern is _Pattern.CAUSAL
        if backward is None:
            step.bsym = step.bsym.from_bsym(sym=attention, args=args, kwargs={}, output=step.bsym.flat_outs[0])
        else:
            step.bsym = step.bsym.from_bsym(args=args, kwargs={"mask_gradient": mask_gradient})


def _constant(value: TensorProxy, joint: Joint, storage: Storage) -> torch.Tensor | None:
    """The value of a tensor that depends on no argument of the trace. Hugging Face builds its masks so when traced."""
    steps = needed(joint.steps, [value], ())
    made_by = producers(steps)
    for step in steps:
        is_known = step.claimed or step.bsym.sym.executor in get_always_executors()
        is_random = step.id == draw_seed.id or has_tags(step.bsym, {OpTags.RANDOM_OP})
        if not is_known or is_random or any(word in step.bsym.sym.name for word in _UNREPEATABLE):
            return None
        if any(map(storage.is_written, step.results)) or any(operand.name not in made_by for operand in step.operands):
            return None
    is_cuda = device_of(value).type == "cuda"
    if active_fake_mode() or (is_cuda and (not torch.cuda.is_available() or torch.cuda.is_current_stream_capturing())):
        return None

    def constant_mask() -> None: ...

    trace = TraceCtx(constant_mask)
    trace.args, trace.kwargs = (), {}
    trace.names.update(made_by)
    trace.bound_symbols = [step.bsym for step in steps]
    with tracectx(trace):
        trace.bound_symbols.append(prims.python_return.bind(value, output=None))
    return del_last_used(_transform_for_operator_executor_execution(trace, get_always_executors())).python_callable()()


def _pattern(mask: torch.Tensor | None, scores: tuple[int, int]) -> _Pattern:
    if mask is None or mask.numel() == 0:
        return _Pattern.OTHER
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    is_bool = mask.dtype == torch.bool
    shown = mask if is_bool else mask == 0
    if shown.all():
        return _Pattern.NOTHING
    # float16's lowest value is not low enough to hide every score.
    lowest = -torch.inf if is_bool or mask.dtype == torch.float16 else torch.finfo(mask.dtype).min
    if scores[0] != scores[1] or not (is_bool or (shown | (mask <= lowest)).all()):
        return _Pattern.OTHER
    causal = torch.ones(scores, dtype=torch.bool, device=mask.device).tril()
    return _Pattern.CAUSAL if (shown == causal).all() else _Pattern.OTHER
