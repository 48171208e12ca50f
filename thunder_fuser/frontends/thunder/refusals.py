"""Keeps, for each compiled function, the reasons why ops were left to other executors."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from thunder.common import CompileData
from thunder.core.compile_data import get_compile_data
from thunder.core.prims import PrimIDs
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, get_tracectx

from .claims import runs_on_host
from .proxies import device_of, tensors

_reasons: WeakKeyDictionary[CompileData, dict[str, None]] = WeakKeyDictionary()


def note(reason: str) -> None:
    if (data := get_compile_data()) is not None:
        _reasons.setdefault(data, {})[reason] = None


def note_refusal(bsym: BoundSymbol, reason: str) -> None:
    is_work = tensors(bsym.flat_outs) and bsym.sym.executor is None and bsym.sym.id is not PrimIDs.GET_GRAD
    # Arithmetic on the CPU scalars of a GPU's work belongs on the host.
    if is_work and not (runs_on_host(bsym) and _has_cuda_operands(get_tracectx())):
        note(reason)


def _has_cuda_operands(trace: TraceCtx | None) -> bool:
    return trace is not None and any(device_of(x).type == "cuda" for x in tensors(trace.args or ()))


def noted(data: CompileData | None) -> list[str]:
    return [] if data is None else list(_reasons.get(data, ()))
