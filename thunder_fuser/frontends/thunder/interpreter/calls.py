"""Calls of our own Python from a prologue or an epilogue, and the inputs that a prologue can find."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from thunder.core.interpreter import ProvenanceRecord, PseudoInst
from thunder.core.prims import OpTags, PrimIDs
from thunder.core.proxies import AnyProxy, TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx
from thunder.executors.pythonex import ex as python_executor

_FETCHED = "thunder_fuser_inputs"


def python_call(function: Callable[..., Any], *args: Any, output: Any = None) -> BoundSymbol:
    """The text of a generated function stands above the call in the printed trace."""
    name = function.__name__
    symbol = Symbol(name, _no_result, f"thunder_fuser.{name}", True, [OpTags.DONT_DCE], executor=python_executor)
    call = symbol.bind(*args, output=output, _call_ctx={name: function})
    call.header = getattr(function, "source", "")
    return call


def argument(key: int | str) -> AnyProxy:
    """The call's argument at this position or of this keyword, which the prologue will hand on."""
    given = ProvenanceRecord(PseudoInst.INPUT_ARGS if isinstance(key, int) else PseudoInst.INPUT_KWARGS, [])
    return AnyProxy(None, history=_step(PseudoInst.BINARY_SUBSCR, given, key))


def can_unpack(provenance: ProvenanceRecord) -> bool:
    """Thunder's prologue follows only attributes, and items whose key is a string or an integer."""
    if provenance.inst not in (PseudoInst.LOAD_ATTR, PseudoInst.BINARY_SUBSCR):
        return provenance.inst in (PseudoInst.INPUT_ARGS, PseudoInst.INPUT_KWARGS, PseudoInst.INPUT_FN)
    owner, key = provenance.inputs
    is_spelled = key.inst is PseudoInst.CONSTANT and isinstance(key.value, int | str)
    return can_unpack(owner) and (is_spelled or can_unpack(key))


def fetch_by_call(inputs: Sequence[TensorProxy]) -> None:
    """Has Thunder take the tensors from a tuple. `insert_calls` puts the call that makes it into the prologue."""
    fetched = _step(PseudoInst.LOAD_ATTR, ProvenanceRecord(PseudoInst.INPUT_ARGS, []), _FETCHED)
    for position, tensor in enumerate(inputs):
        tensor.history = _step(PseudoInst.BINARY_SUBSCR, fetched, position)


def insert_calls(prologue: TraceCtx, check: Callable[..., None] | None, fetch: Callable[..., Any]) -> None:
    """Both functions take the call's `args` and `kwargs`."""
    bsyms = prologue.bound_symbols
    given = [bsym.output for bsym in bsyms if bsym.sym.id is PrimIDs.UNPACK_TRIVIAL][:2]
    for position, bsym in enumerate(bsyms):
        if bsym.sym.id is PrimIDs.UNPACK_ATTR and bsym.args[1] == _FETCHED:
            bsyms[position] = python_call(fetch, *given, output=bsym.output)
    if check is not None:
        bsyms.insert(-1, python_call(check, *given))


def _step(instruction: PseudoInst, owner: ProvenanceRecord, key: int | str) -> ProvenanceRecord:
    return ProvenanceRecord(instruction, [owner, ProvenanceRecord(PseudoInst.CONSTANT, [], value=key)])


def _no_result(*args: Any) -> None:
    return None
