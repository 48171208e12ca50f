"""What eager would know of a tensor, found from the trace so far."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from thunder.core import devices, dtypes
from thunder.core.proxies import NumberProxy, ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import get_tracectx

from ..aliases import bases, written_by
from ..eager_aliases import returned_operands
from ..internals import DETACH, may_return_view
from ..proxies import dtype_of, is_inexact, tensors


def as_in_torch(value: Any) -> Any:
    """Thunder's dtypes and devices are equal to none of torch's."""
    if isinstance(value, dtypes.dtype):
        return dtypes.to_torch_dtype(value)
    return devices.to_torch_device(value) if isinstance(value, devices.Device) else value


def requires_grad(tensor: TensorProxy) -> bool:
    """What eager would answer at this point of the trace. Thunder knows it only of the inputs."""
    return _is_tracked(tensor, _tracked_so_far()[0])


def inputs_with_tracked_writes() -> list[TensorProxy]:
    """The inputs to which eager would have given a new history."""
    if not any(written_by(bsym) for bsym in get_tracectx().bound_symbols):
        return []
    firsts = {(first := first_proxy(x)).name: first for x in _tracked_so_far()[1].values()}
    return [x for x in firsts.values() if is_input(x)]


def _tracked_so_far() -> tuple[set[str], dict[str, TensorProxy]]:
    tracked: set[str] = set()
    written: dict[str, TensorProxy] = {}
    for scope in get_tracectx().scopes:
        _track(scope or (), tracked, written)
    return tracked, written


def is_of_legacy_type(tensor: TensorProxy, kind: Any) -> bool:
    """For a class such as `torch.FloatTensor`."""
    is_legacy = type(kind) is type(torch.FloatTensor) and not kind.is_sparse
    return is_legacy and (kind.dtype, "cuda" if kind.is_cuda else "cpu") == (dtype_of(tensor), tensor.device.type)


def is_input(tensor: TensorProxy) -> bool:
    return tensor.history is not None


def _is_tracked(tensor: TensorProxy, tracked: set[str]) -> bool:
    return tensor.name in tracked or (is_input(tensor) and tensor.requires_grad)


def _track(bsyms: Iterable[BoundSymbol], tracked: set[str], written: dict[str, TensorProxy]) -> None:
    """Adds the tensors that autograd would track, and those that a tracked op writes."""
    for bsym in bsyms:
        operands = tensors(bsym.flat_proxy_args)
        targets = [x for x in tensors(written_by(bsym)) if _is_result(x, bsym)]
        if may_return_view(bsym) and not targets:
            operands = operands[:1]  # The others give only a shape.
        if bsym.sym.id == DETACH or not any(_is_tracked(x, tracked) for x in operands):
            continue
        results = [x for x in tensors(bsym.flat_proxy_outs) if ProxyTag.DETACHED_AUTOGRAD_GRAPH not in x.tags]
        if bsym.subsymbols:  # A function such as `zeros_like` reads only the shape of its operand.
            inner: dict[str, TensorProxy] = {}
            _track(bsym.subsymbols, tracked, inner)
            tracked.difference_update(inner.keys() - {x.name for x in targets} - {x.name for x in results})
            written.update((x.name, x) for x in targets if inner)
        elif results:
            tracked.update(x.name for x in (*results, *targets) if is_inexact(x))
            written.update((x.name, x) for x in targets if is_inexact(x))


def _is_result(target: TensorProxy, bsym: BoundSymbol) -> bool:
    """Otherwise the write is a side effect, as that of batch norm to its statistics, and has no gradient."""
    return not tensors(bsym.flat_proxy_outs) or any(base is target for base in bases(bsym).values())


def is_made_contiguous(tensor: TensorProxy) -> bool:
    """Whether its layout is certain without knowing the strides of any other tensor."""
    if all(size == 1 for size in tensor.shape):
        return True
    maker = _maker(tensor)
    formats = (str(x) for x in maker.flat_args) if maker else ()
    return maker is not None and maker.sym.name == "contiguous" and not any("channels_last" in x for x in formats)


def first_proxy(tensor: TensorProxy) -> TensorProxy:
    """Thunder makes a new proxy where eager returns the operand itself, as in-place ops and `to` do."""
    while not is_input(tensor) and (maker := _maker(tensor)) is not None:
        written = [(tensor, x) for x in written_by(maker) if bases(maker).get(tensor.name) is x]
        pairs = written or returned_operands(maker)
        is_view = not written and may_return_view(maker) and maker.sym.name not in ("to", "contiguous")
        if is_view or (operand := next((x for result, x in pairs if result is tensor), None)) is None:
            break
        tensor = operand
    return tensor


def depends_on_data(value: object) -> bool:
    """Whether it is, or holds, a number such as `item` returns."""
    if type(value) in (tuple, list):
        return any(map(depends_on_data, value))  # type: ignore[call-overload]
    return isinstance(value, NumberProxy) and value.value is None


def _maker(tensor: TensorProxy) -> BoundSymbol | None:
    bsyms = (bsym for scope in reversed(get_tracectx().scopes) for bsym in reversed(scope or ()))
    return next((bsym for bsym in bsyms if any(x.name == tensor.name for x in bsym.flat_proxy_outs)), None)
