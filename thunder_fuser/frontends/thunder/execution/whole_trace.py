"""Runs a trace through one launcher, from its second call on. In outline, a backward becomes:

def backward_fn(saved, cotangents):
    x, y, = saved
    grad, = cotangents
    launch = find([x, y, grad])
    del x, y, grad
    if launch is None:
        return by_steps(saved, cotangents)
    clear_mutable_collection(saved)
    (dx,) = launch()
    return (dx, None)

The first and last lines are Thunder's own, and so is the line of each call in between.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable
from functools import cached_property, wraps
from itertools import takewhile
from typing import Any, NamedTuple

import thunder
import torch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, tracectx
from thunder.extend import get_always_executors

from ....host import Launchers, Listing, Step, StepKind
from ....runtime.launcher_source import listed
from ....runtime.torch_calls import call_as_traced
from .. import internals
from ..executor_list import NAME
from ..operators import is_own_symbol
from ..proxies import shape_of, tensors
from . import attention
from .convolution import convolution_gradients

_FIND, _LAUNCH, _BY_STEPS = (f"thunder_fuser_{name}" for name in ("find", "launch", "by_steps"))


def can_launch_whole(trace: TraceCtx) -> bool:
    """Another executor's symbols may need more than their own line, as the decorator of Transformer Engine's does."""
    others = (bsym for bsym in trace.bound_symbols if _fusion_of(bsym) is None and not is_own_symbol(bsym))
    known = (None, *get_always_executors())
    are_known = all(bsym.sym.executor in known and not bsym.sym.is_fusion for bsym in others)
    return are_known and any(map(_fusion_of, trace.bound_symbols))


def launching_whole(trace: TraceCtx, decorated: Callable[..., Any], debug: Any) -> Callable[..., Any]:
    """Takes the place of Thunder's function for the trace. Like that, it turns gradients and autocast off."""
    by_steps = inspect.unwrap(decorated)
    function: Callable[..., Any] | None = None

    def second_call(*args: Any) -> Any:
        nonlocal function
        function = _Parts(trace, by_steps).function(debug)
        return function(*args)

    @wraps(by_steps)
    def run(*args: Any) -> Any:
        nonlocal function
        if function is None:  # Many traces run only once.
            function = second_call
            return call_as_traced(by_steps, *args)
        return call_as_traced(function, *args)

    return run


class _Line(NamedTuple):
    """A symbol's Python, with the trace's variables that it reads and those that it assigns."""

    text: str
    reads: list[str]
    assigns: list[str]


class _Parts:
    """A trace as the symbols that unpack its arguments, those that compute, and the one that returns."""

    def __init__(self, trace: TraceCtx, by_steps: Callable[..., Any]) -> None:
        self._trace, self._by_steps = trace, by_steps
        self._variables = {*by_steps.__code__.co_varnames, *by_steps.__code__.co_cellvars}
        self._parameters = list(inspect.signature(by_steps).parameters)
        *bsyms, ending = (bsym for bsym in trace.bound_symbols if bsym.sym.id is not PrimIDs.DEL)
        opening = list(takewhile(lambda b: internals.unpacks_arguments(b) or internals.clears_collection(b), bsyms))
        self._unpacking = [self._line(bsym) for bsym in opening if not internals.clears_collection(bsym)]
        self._clearing = [self._line(bsym) for bsym in opening if internals.clears_collection(bsym)]
        self._body = [(bsym, self._line(bsym)) for bsym in bsyms[len(opening) :]]
        self._ending = self._line(ending)

        inputs: dict[str, None] = {}
        made: set[str] = set()
        for _, line in self._body:
            inputs.update(dict.fromkeys(name for name in line.reads if name not in made))
            made.update(line.assigns)
        self._inputs, self._outputs = list(inputs), [name for name in self._ending.reads if name in made]

    def function(self, debug: Any) -> Callable[..., Any]:
        unpacked = dict.fromkeys(name for line in self._unpacking for name in line.assigns)
        needed = {*self._parameters, *(name for line in (*self._clearing, self._ending) for name in line.reads)}
        lines = [
            *(line.text for line in self._unpacking),
            f"{_LAUNCH} = {_FIND}([{listed(self._inputs)}])",
            f"del ({listed(name for name in unpacked if name not in needed)})",
            f"if {_LAUNCH} is None:",
            f"    del ({listed(name for name in unpacked if name in needed and name not in self._parameters)})",
            f"    return {_BY_STEPS}({listed(self._parameters)})",
            *(line.text for line in self._clearing),
            f"({listed(self._outputs)}) = {_LAUNCH}()",
            self._ending.text,
        ]
        names = {_FIND: Launchers(self._listing, debug).find, _BY_STEPS: self._by_steps}
        return self._defined(self._by_steps.__name__, self._parameters, lines, self._globals | names)

    def _listing(self) -> Listing:
        steps, constants = [], dict[Any, Any]()
        for bsym, line in self._body:
            if fusion := _fusion_of(bsym):
                operands = [_name_of(arg) for arg in bsym.args]
                constants |= {name: x for name, x in zip(operands, bsym.args, strict=True) if not isinstance(x, Proxy)}
                steps.append(Step(fusion, operands, [_name_of(result) for result in bsym.flat_outs]))
            elif line.reads or line.assigns or ast.parse(line.text).body:
                lines = line.text, f"return ({listed(line.assigns)})"
                function = self._defined("thunder_fuser_step", line.reads, lines, self._globals)
                steps.append(Step(function, line.reads, line.assigns, _kind_of(bsym)))
        return Listing(self._inputs, steps, self._outputs, constants)

    @cached_property
    def _globals(self) -> dict[str, Any]:
        return self._by_steps.__globals__ | self._trace.python_ctx() | {"thunder": thunder, "torch": torch}

    def _line(self, bsym: BoundSymbol) -> _Line:
        with tracectx(self._trace):
            text = "\n".join(bsym.python(indent=0))
        names = [x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Name) and x.id in self._variables]
        reads, assigns = ([x.id for x in names if isinstance(x.ctx, use)] for use in (ast.Load, ast.Store))
        return _Line(text, list(dict.fromkeys(reads)), list(dict.fromkeys(assigns)))

    @staticmethod
    def _defined(name: str, parameters: Iterable[str], lines: Iterable[str], names: dict[str, Any]) -> Any:
        source = f"def {name}({listed(parameters)}):\n" + textwrap.indent("\n".join(lines), "    ")
        own: dict[str, Any] = {}
        exec(compile(source, "<thunder_fuser trace>", "exec"), names, own)
        return own[name]


def _fusion_of(bsym: BoundSymbol) -> Any:
    return internals.callables_of(bsym)[bsym.sym.name] if getattr(bsym.sym.executor, "name", None) == NAME else None


def _name_of(value: Any) -> Any:
    """A literal operand and a result that nothing reads each get a name that no other has."""
    return value.name if isinstance(value, Proxy) else object()


def _kind_of(bsym: BoundSymbol) -> StepKind:
    if internals.is_plain_product(bsym) or internals.is_convolution(bsym) or bsym.sym.id == convolution_gradients.id:
        return StepKind.PURE
    if internals.only_rearranges(bsym):
        return StepKind.VIEW
    sizes = (size for x in tensors(bsym.flat_outs) for size in shape_of(x))
    is_fixed = attention.is_attention(bsym) and all(type(size) is int for size in sizes)
    return StepKind.FIXED if is_fixed else StepKind.OPAQUE
