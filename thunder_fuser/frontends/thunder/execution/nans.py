"""`check_nans` around a trace, and around a piece that thunderfx gives to Inductor."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ....diagnostics.nan_boundary import cause_of, check_results, checks_nans, note_inputs
from ....program.sources import Producer, with_text
from ..internals import unpacks_arguments
from ..sources import GeneratedLines, source_of

_MOST_CALLS = 8


class CheckedTrace:
    """Its references are weak, since the function of a backward trace is the key under which it is kept."""

    def __init__(self, compile_data: Any, trace: TraceCtx) -> None:
        self._debug_options = compile_data.debug_options
        self._compile_data, self._trace = weakref.ref(compile_data), weakref.ref(trace)

    def forward(self, run: Callable[..., Any], has_backward: bool, *args: Any) -> Any:
        def results(returned: Any) -> list[Any]:
            return tree_leaves(returned[0]["flat_output"] if has_backward else returned)

        note_inputs(args)
        returned = run(*args)
        check_results("The compiled forward", results(returned), lambda position: self._cause(results, position))
        return returned

    def backward(self, run: Callable[..., Any], saved: Sequence[Any], cotangents: list[Any]) -> Any:
        if not checks_nans(self._debug_options):
            return run(saved, cotangents)
        note_inputs(cotangents)
        gradients = run(saved, cotangents)
        check_results("The compiled backward", gradients, lambda position: self._cause(list, position))
        return gradients

    def _cause(self, results: Callable[[Any], list[Any]], position: int) -> str:
        trace, compile_data = self._trace(), self._compile_data()
        if trace is None or compile_data is None:
            return "came from a library call, or from outside the compiled code."
        calls = list(_calls_behind(results(trace.output)[position], trace))
        if not calls:
            return cause_of(Producer())
        source = source_of(calls[0])
        line = source and with_text(GeneratedLines(compile_data.fn).users_source(source))
        name, *earlier = dict.fromkeys(call.sym.name for call in calls[:_MOST_CALLS])
        return cause_of(Producer(name, line, after=tuple(earlier)))


def _calls_behind(result: TensorProxy, trace: TraceCtx) -> Iterator[BoundSymbol]:
    """The symbols that lead to `result` with no fusion in between, from the last one back."""
    needed = {result.name}
    for bsym in reversed(trace.bound_symbols):
        if bsym.sym.is_fusion or unpacks_arguments(bsym):
            continue
        if any(made.name in needed for made in bsym.flat_proxy_outs):
            needed.update(x.name for x in bsym.flat_proxy_args if isinstance(x, TensorProxy))
            yield bsym


def checked_piece(run: Callable[..., Any], reason: str, *args: Any) -> Any:
    """Inductor's kernels are closed to us, so the piece as a whole is the cause."""

    def check(subject: str, was_given_nan: bool, results: Sequence[Any]) -> None:
        cause = "came from outside the piece." if was_given_nan else f"was made in that piece, which holds {reason}."
        check_results(f"The {subject} of a piece that went to Inductor", results, lambda _: cause)

    was_given_nan = note_inputs(args)
    returned = run(*args)
    results = [x for x in tree_leaves(returned) if isinstance(x, Tensor) and not any(x is arg for arg in args)]
    check("forward", was_given_nan, results)
    for node in {x.grad_fn for x in results if x.grad_fn is not None}:
        node.register_hook(lambda gradients, cotangents: check("backward", note_inputs(cotangents), gradients))
    return returned
