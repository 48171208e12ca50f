"""Which tensors may share memory, and which steps write to it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import thunder.torch as ltorch
from thunder.core.prims import OpTags, PrimIDs
from thunder.core.proxies import FutureTensorProxy, Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol

from .steps import Joint
from .translate import VIEWS

# By name, since by now they are bound to the torch executor, under ids of its own.
_MAY_RETURN_VIEWS = frozenset(
    {symbol.name for symbol in (*ltorch._syms_returning_views, *ltorch._syms_that_may_return_views)}
    | {view.name.lower() for view in VIEWS}
    | {"slice_prim", "torch_slice_prim_impl", "torch_stride_order_prim_impl", "bitcast", "bitcast_impl", "ravel"}
    | {"broadcast_tensors", "meshgrid", "moveaxis", "dsplit", "view_as_complex", "conj", "positive", "device_put"}
)
_IN_PLACE_COLLECTIVES = ("all_reduce", "broadcast")


def is_copy(bsym: BoundSymbol) -> bool:
    """`copy_(source, target)`, as the prim or as the torch executor's operator."""
    return bsym.sym.id in (PrimIDs.COPY_, "copy_")


def written_by(bsym: BoundSymbol) -> list[Proxy]:
    if is_copy(bsym):
        return [bsym.args[1]]
    name = bsym.sym.name
    is_collective = any(word in name for word in _IN_PLACE_COLLECTIVES)
    is_collective = is_collective and any(isinstance(out, FutureTensorProxy) for out in bsym.flat_outs)
    if is_collective or OpTags.IN_PLACE in (bsym.sym.tags or ()):
        return [arg for arg in bsym.flat_proxy_args if isinstance(arg, TensorProxy)][:1]
    inner = {target.name for part in bsym.subsymbols for target in written_by(part)}
    return [arg for arg in bsym.flat_proxy_args if arg.name in inner] if inner else []


def _aliased_operand(bsym: BoundSymbol) -> Proxy | None:
    """The operand whose memory the results may share."""
    if is_copy(bsym):
        return bsym.args[1]
    operands = [arg for arg in bsym.flat_proxy_args if isinstance(arg, TensorProxy)]
    if not operands:
        return None
    if bsym.sym.name in _MAY_RETURN_VIEWS or OpTags.IN_PLACE in (bsym.sym.tags or ()):
        return operands[0]
    bases = {operand.name: operand for operand in operands}
    for part in bsym.subsymbols:
        if (base := _aliased_operand(part)) is not None and base.name in bases:
            bases.update((out.name, bases[base.name]) for out in part.flat_proxy_outs)
    return next((bases[out.name] for out in bsym.flat_proxy_outs if out.name in bases), None)


def viewed_by(values: Iterable[Proxy], bsyms: Sequence[BoundSymbol]) -> set[str]:
    """The names of `values`, and of each tensor that one of them may be a view or a new name of."""
    names = {value.name for value in values}
    for bsym in reversed(bsyms):
        if any(result.name in names for result in bsym.flat_proxy_outs):
            bases = bsym.flat_proxy_args if bsym.sym.id is PrimIDs.UPDATE_ALIASES else [_aliased_operand(bsym)]
            names.update(base.name for base in bases if base is not None)
    return names


class Storage:
    """Names each tensor's memory after the tensor that brought it into the trace."""

    def __init__(self, joint: Joint) -> None:
        self._roots = {argument.name: group[0].name for group in joint.overlapping for argument in group}
        self.written: set[str] = set()
        for step in joint.steps:
            if step.id is not PrimIDs.GET_GRAD and (base := _aliased_operand(step.bsym)) is not None:
                self._roots.update((result.name, self.root(base)) for result in step.results)
            self.written.update(map(self.root, written_by(step.bsym)))

    def root(self, value: Proxy) -> str:
        return self._roots.get(value.name, value.name)

    def is_written(self, value: Proxy) -> bool:
        return self.root(value) in self.written
