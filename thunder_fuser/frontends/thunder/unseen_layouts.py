"""Relaxes each `lay_out` whose strides the caller cannot see."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy, TensorProxy

from .attention import attention, attention_forward
from .layouts import CONTIGUOUS, SUGGESTED, in_any_layout, lay_out
from .proxies import tensors
from .steps import Step, producers
from .storage import written_by
from .translate import INDIRECT, REDUCTIONS

_CONVOLUTIONS = ("convolution", "conv2d", "conv3d")
_FORGET_STRIDES = REDUCTIONS | INDIRECT | {PrimIDs.STRIDE_ORDER}
# Who sees a tensor's strides: a convolution, given by the name of its weight, or anyone.
_ANYONE = ""


def relax_unseen_layouts(steps: list[Step], returned: Iterable[Proxy]) -> None:
    """A `zeros_like` that nobody sees needs no operand, and so may be part of a constant attention mask.

    A convolution with a channels-last weight converts its operand to that. So what only such convolutions see need not
    become contiguous first, as a group norm's result does in eager on CUDA.
    """
    made_by, position = producers(steps), {step: at for at, step in enumerate(steps)}
    viewers: dict[str, set[str]] = defaultdict(set, {result.name: {_ANYONE} for result in returned})
    weights: dict[str, TensorProxy] = {}
    for step in reversed(steps):
        if step.backward or step.id is PrimIDs.SHAPE:
            continue
        seen_by = set().union(*(viewers[result.name] for result in step.results))
        if step.id == lay_out.id and not seen_by:
            step.bsym = in_any_layout(step.bsym) if step.bsym.args[1] != CONTIGUOUS else step.bsym
        elif step.id == lay_out.id and step.bsym.args[1] == CONTIGUOUS and _ANYONE not in seen_by:
            a, like = step.bsym.args[0], tuple(weights[name] for name in sorted(seen_by))
            makers = (made_by[weight.name] for weight in like if weight.name in made_by)
            are_ready = all(position[maker] < position[step] for maker in makers)
            if are_ready and all(weight.ndim == a.ndim for weight in like):
                step.bsym = step.bsym.from_bsym(args=(a, SUGGESTED, like))
        elif step.bsym.sym.name in _CONVOLUTIONS and len(step.bsym.args) > 1:
            a, weight = step.bsym.args[:2]
            viewers[weight.name].add(_ANYONE)
            while (maker := made_by.get(weight.name)) and maker.id in (
                PrimIDs.CONVERT_ELEMENT_TYPE,
                PrimIDs.SHALLOW_COPY,
            ):
                weight = maker.operands[0]
            weights[weight.name] = weight
            viewers[a.name].add(weight.name)
            continue
        for operand in _deciding_operands(step):
            viewers[operand.name] |= seen_by if step.claimed and not written_by(step.bsym) else {_ANYONE}


def _deciding_operands(step: Step) -> Iterator[TensorProxy]:
    """Those whose strides may decide the result's."""
    if step.id == lay_out.id:
        yield from step.bsym.args[2]
    elif step.id in (attention.id, attention_forward.id):
        yield from step.bsym.args[:3]
    elif not (step.claimed and step.id in _FORGET_STRIDES):
        yield from tensors(step.operands)
