"""Translates a trace: the symbols that we claim become ops, and all others become calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from thunder.core import prims
from thunder.core.prims import OpTags, PrimIDs
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol, BoundSymbolTag, has_tags
from thunder.core.trace import TraceCtx
from thunder.extend import get_always_executors
from torch._C import DispatchKey

from ...program import Call, Program, Value
from ...program.ops import may_be_view
from ...program.products import product_maker
from ...program.statements import Convolution, Source
from . import internals
from .aliases import bases, viewed_by, written_by
from .bindings import composite_for
from .claims import refusal, runs_on_host
from .ending import Ending
from .execution import attention
from .execution.convolution import convolution_gradients, only_those_read
from .layouts import reshape_new
from .operators import apply_op, op_name
from .overlap import overlapping_arguments
from .prims import TRANSLATIONS, translate_prim
from .proxies import new_results, new_value
from .sources import source_of
from .torch_statements import TorchStatements
from .torch_symbols import role_of
from .tracing.grad_mode import is_grad_enabled
from .translator import Translator


@dataclass(frozen=True)
class Translation:
    """A trace's program, and what it takes to make a trace of it again."""

    program: Program
    translator: Translator
    ending: Ending
    unpacking: list[BoundSymbol]  # They define the program's arguments.
    get_grads: list[BoundSymbol]  # One for each of its cotangents.
    detached: set[Value]  # The results of `detach`.


def to_program(trace: TraceCtx) -> Translation:
    *body, last = trace.bound_symbols
    ending = Ending(last, trace)
    written = (target for bsym in body for target in written_by(bsym))
    reader = _Reader(viewed_by((*ending.results, *written), body), trace.bound_symbols)
    t = reader.translator
    unpacking, get_grads = [], []
    for bsym in body:
        if internals.unpacks_arguments(bsym) and reader.are_arguments(bsym.flat_proxy_args):
            unpacking.append(bsym)
            for proxy in new_results(bsym):
                t.value(proxy)
        elif bsym.sym.id is PrimIDs.GET_GRAD and ending.is_joint:
            get_grads.append(bsym)
            t.define(bsym.output, t.builder.cotangent(new_value(bsym.output)))
        else:
            reader.add(bsym)
    results, gradients = ([t.value(proxy) for proxy in proxies] for proxies in (ending.results, ending.gradients))
    overlapping = [[t.value(proxy) for proxy in group] for group in overlapping_arguments(trace)]
    detached = {t.value(bsym.output) for bsym in body if bsym.sym.id == internals.DETACH}
    return Translation(t.builder.build(results, gradients, overlapping), t, ending, unpacking, get_grads, detached)


class _Reader:
    """Adds symbols to a program, one by one. `escaping` names the tensors whose memory is returned or written."""

    def __init__(self, escaping: set[str], bsyms: list[BoundSymbol]) -> None:
        self.translator = Translator()
        self._torch_statements = TorchStatements(self.translator, bsyms)
        self._builder = self.translator.builder
        self._builder.grad_enabled = is_grad_enabled()
        self._escaping = escaping
        self._read = {x.name for bsym in bsyms for x in bsym.flat_proxy_args}
        self._sources: dict[str, Source] = {}  # By the name of a gradient, the line that it is computed for.

    def are_arguments(self, proxies: Iterable[Proxy]) -> bool:
        return all(self.translator.value(proxy) in self._builder.arguments for proxy in proxies)

    def add(self, bsym: BoundSymbol) -> None:
        builder = self._builder
        builder.backward = BoundSymbolTag.BACKWARD in bsym.tags
        builder.source = self._backward_source(bsym) if builder.backward else source_of(bsym)
        if role_of(bsym.sym):
            self._torch_statements.add(bsym)
        elif bsym.sym.id == convolution_gradients.id:
            self._leave_whole(only_those_read(bsym, self._read))
        elif bsym.sym.id == reshape_new.id and bsym.output.name not in self._escaping:
            self._expand(prims.reshape.bind(*bsym.args, output=bsym.output))
        elif internals.only_renames(bsym) or refusal(bsym) is None:
            if bsym.flat_proxy_outs:
                builder.begin_draws(internals.original_name(bsym))
            self._expand(bsym)
        else:
            self._leave_whole(bsym)

    def _backward_source(self, bsym: BoundSymbol) -> Source | None:
        """The sum of a tensor's gradients belongs to no op, so it takes the line of one of its terms."""
        of_operands = (self._sources[x.name] for x in bsym.flat_proxy_args if x.name in self._sources)
        if source := source_of(bsym) or next(of_operands, None):
            self._sources.update((result.name, source) for result in bsym.flat_proxy_outs)
        return source

    def _expand(self, bsym: BoundSymbol) -> None:
        """Translates a symbol that we have claimed, or a part of one."""
        t, is_detach = self.translator, bsym.sym.id == internals.DETACH
        if is_detach and bsym.output.name in self._escaping:
            self._leave_whole(bsym)  # Where it is returned or written, it is more than a new name.
        elif is_detach or internals.only_renames(bsym):
            for old, new in zip(bsym.flat_proxy_args, bsym.flat_proxy_outs, strict=True):
                if old.name != new.name:
                    t.define(new, self._builder.alias(t.value(old)))
        elif name := op_name(bsym):
            t.define(bsym.output, apply_op(self._builder, name, bsym.args, bsym.kwargs, self._value_or_literal))
        elif entry := composite_for(bsym):
            results, _ = entry.trace(t.traced(bsym.args), t.traced(bsym.kwargs))
            for proxy, result in zip(bsym.flat_proxy_outs, results, strict=True):
                t.define(proxy, result.value)
        elif bsym.sym.id in TRANSLATIONS:
            translate_prim(t, bsym)
        else:
            self._decompose(bsym)

    def _value_or_literal(self, x: Any) -> Any:
        return self.translator.value(x) if isinstance(x, Proxy) else x

    def _decompose(self, bsym: BoundSymbol) -> None:
        statements = self._builder.statements
        first = len(statements)
        for part in bsym.subsymbols:
            if runs_on_host(part):
                self._leave_whole(part)
            else:
                self._expand(part)
        if all(map(may_be_view, statements[first:])) and _returns_new_tensor(bsym.sym.name):
            for result in new_results(bsym):
                self.translator.define(result, self._builder.clone(self.translator.value(result)))

    def _leave_whole(self, bsym: BoundSymbol) -> None:
        t = self.translator
        operands = tuple(map(t.value, bsym.flat_proxy_args))
        if internals.is_copy(bsym):
            *_, grad_enabled = bsym.flat_args
            t.define(bsym.output, t.builder.write(*operands, differentiable=grad_enabled, fusible=False))
            return
        results = tuple(t.define(proxy, new_value(proxy)) for proxy in new_results(bsym))
        self._builder.append(_call(bsym, operands, results))


def _call(bsym: BoundSymbol, operands: tuple[Value, ...], results: tuple[Value, ...]) -> Call:
    operand_at = {proxy.name: position for position, proxy in enumerate(bsym.flat_proxy_args)}
    result_at = {proxy.name: position for position, proxy in enumerate(new_results(bsym))}
    make_call: Callable[..., Call] = Convolution if internals.is_convolution(bsym) else attention.call_maker(bsym)
    if internals.is_plain_product(bsym):
        make_call = product_maker(bsym.sym.name, operands, results)
    return make_call(
        name=bsym.sym.name,
        origin=bsym,
        operands=operands,
        results=results,
        function=partial(_run, bsym) if bsym.sym.executor in get_always_executors() else None,
        writes=tuple(operand_at[target.name] for target in written_by(bsym)),
        aliases=tuple((result_at[name], operand_at[x.name]) for name, x in bases(bsym).items() if name in result_at),
        is_pure=internals.is_pure(bsym),
        is_effect=has_tags(bsym, {OpTags.DONT_DCE}),
        sees_strides=bsym.sym.id is not PrimIDs.SHAPE,
    )


def _run(bsym: BoundSymbol, *operands: Any) -> tuple[Any, ...]:
    given = {proxy.name: (proxy, operand) for proxy, operand in zip(bsym.flat_proxy_args, operands, strict=True)}
    ending = prims.python_return.bind(tuple(new_results(bsym)), output=None)
    function = internals.run_by_torch([bsym, ending], [proxy for proxy, _ in given.values()])
    return function(*(operand for _, operand in given.values()))


@cache
def _returns_new_tensor(name: str) -> bool:
    """Whether ATen has an op of that name with a kernel of its own, and a schema in which nothing is aliased."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    pure = [op for op in overloads if not op._schema.is_mutable and torch._C._dispatch_has_kernel(op.name())]
    is_composite = any(op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd) for op in pure)
    return bool(pure) and not is_composite and not any(op.is_view for op in pure)
