"""Turns a trace's symbols into steps: ours become prims, through our own rules where we have them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from thunder.core import prims
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.pytree import tree_flatten
from thunder.core.symbol import BoundSymbol, BoundSymbolTag
from thunder.core.trace import get_tracectx
from torch._C import DispatchKey

from .claims import DETACH, RENAMES, refusal, rule_for, runs_on_host
from .layouts import lay_out
from .proxies import device_of, tensors
from .random import DISTRIBUTIONS, Draws, original_name, philox
from .steps import Source, Step, renamed
from .storage import viewed_by, written_by
from .translate import VIEWS
from .unseen_layouts import relax_unseen_layouts


def flatten(bsyms: Sequence[BoundSymbol], returned: Iterable[Proxy]) -> list[Step]:
    """Needs a trace context, for the names of new proxies."""
    returned = list(returned)
    written = (target for bsym in bsyms for target in written_by(bsym))
    flattener = _Flattener(viewed_by((*returned, *written), bsyms))
    for bsym in bsyms:
        flattener.add(bsym)
    steps = flattener.steps
    for position, draws in sorted(flattener.draws.values(), key=lambda entry: -entry[0]):
        steps.insert(position, Step(draws.bind(), claimed=False))
    relax_unseen_layouts(steps, returned)
    return steps


@cache
def _returns_new_tensor(name: str) -> bool:
    """Whether ATen has an op of that name with a kernel of its own, and a schema in which nothing is aliased."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    pure = [op for op in overloads if not op._schema.is_mutable and torch._C._dispatch_has_kernel(op.name())]
    is_composite = any(op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd) for op in pure)
    return bool(pure) and not is_composite and not any(op.is_view for op in pure)


class _Flattener:
    def __init__(self, escaping: set[str]) -> None:
        self._escaping = escaping
        self.steps: list[Step] = []
        self.draws: dict[torch.device, tuple[int, Draws]] = {}
        self._defined: set[str] = set()
        self._renames: dict[str, Proxy] = {}
        self._source: Source | None = None
        self._backward = False
        self._outermost: BoundSymbol | None = None
        self._draws_within = 0

    def add(self, bsym: BoundSymbol) -> None:
        self._backward = BoundSymbolTag.BACKWARD in bsym.tags
        line = bsym.source_positions and bsym.source_positions.lineno
        # Autodiff gives every backward symbol the position of the return statement.
        self._source = (bsym.source_filename, line) if bsym.source_filename and line and not self._backward else None
        self._renames = {}
        self._outermost, self._draws_within = bsym, 0
        if bsym.sym.name in RENAMES or refusal(bsym) is None:
            self._expand(bsym)
        else:
            self._emit(bsym, claimed=False)

    def _expand(self, bsym: BoundSymbol) -> None:
        if bsym.sym.id == DETACH and bsym.output.name in self._escaping:
            self._emit(bsym, claimed=False)  # Where it is returned or written, it is more than a new name.
        elif bsym.sym.name in RENAMES or bsym.sym.id == DETACH:
            for old, new in zip(bsym.flat_proxy_args, bsym.flat_proxy_outs, strict=True):
                self._alias(old, new)
        elif bsym.sym.id == lay_out.id and self._backward:
            self._alias(bsym.args[0], bsym.output)
        elif bsym.sym.id in DISTRIBUTIONS:
            device = device_of(bsym.output)
            if device not in self.draws:
                self.draws[device] = len(self.steps), Draws(device)
            # A rule's own names are new each time that it is traced, so they would not identify a recomputed draw.
            self._draws_within += 1
            identity = original_name(self._outermost), self._draws_within
            self._retrace(bsym, partial(self.draws[device][1].trace, identity, bsym))
        elif rule := rule_for(bsym):
            self._retrace(bsym, partial(rule.forward, *bsym.args, **bsym.kwargs))
        elif bsym.sym.is_prim:
            self._emit(bsym, claimed=bsym.sym.id == philox.id or refusal(bsym) is None)
        else:
            self._decompose(bsym)

    def _decompose(self, bsym: BoundSymbol) -> None:
        first = len(self.steps)
        for part in bsym.subsymbols:
            if runs_on_host(part):
                self._emit(part, claimed=False)
            else:
                self._expand(part)
        if all(step.id in VIEWS for step in self.steps[first:]) and _returns_new_tensor(bsym.sym.name):
            self._copy_last_result()

    def _copy_last_result(self) -> None:
        last = self.steps[-1]
        result = last.bsym.output
        view = TensorProxy(like=result)
        last.bsym = last.bsym.from_bsym(output=view)
        self._defined.discard(result.name)
        self._emit(prims.clone.bind(view, output=result), claimed=True)

    def _retrace(self, bsym: BoundSymbol, function: Callable[[], Any]) -> None:
        trace = get_tracectx()
        trace.push_scope([])
        try:
            result = langctx(Languages.TORCH)(function)()
        finally:
            parts = trace.pop_scope()
        for part in parts:
            self._expand(part)
        for new, old in zip(tensors(tree_flatten(result)[0]), tensors(bsym.flat_outs), strict=True):
            self._alias(new, old)

    def _alias(self, old: Proxy, new: Proxy) -> None:
        if old.name != new.name:
            bsym = prims.shallow_copy.bind(old, output=new)
            self._emit(bsym, claimed=refusal(bsym) is None)

    def _emit(self, bsym: BoundSymbol, *, claimed: bool) -> None:
        step = Step(bsym, claimed, self._source, self._backward)
        # A checkpoint repeats a composite in the backward, with the same names inside it.
        for result in tensors(step.results):
            if result.name in self._defined:
                self._renames[result.name] = TensorProxy(like=result)
            self._defined.add(result.name)
        if self._renames:
            step.bsym = renamed(bsym, self._renames, results_too=True)
        self.steps.append(step)
