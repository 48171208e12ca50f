"""Which tensors may share memory, and which steps write to it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import thunder.torch as ltorch
from thunder.core.prims import OpTags, PrimIDs
from thunder.core.proxies import FutureTensorProxy, Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol

from .eager_aliases import shared_with_operands
from .proxies import tensors
from .steps import Joint
from .translate import VIEWS

# By name, since by now they are bound to the torch executor, under ids of its own.
_MAY_RETURN_VIEWS = frozenset(
    {symbol.name for symbol in (*ltorch._syms_returning_views, *ltorch._syms_that_may_return_views)}
    | {view.name.lower() for view in VIEWS}
    | {"slice_prim", "torch_slice_prim_impl", "torch_stride_order_prim_impl", "bitcast", "bitcast_impl", "device_put"}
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
    parts = _parts(bsym)
    targets = [target for part in parts for target in written_by(part)]
    inner = viewed_by(targets, parts) if targets else ()
    return [arg for arg in bsym.flat_proxy_args if arg.name in inner] if inner else []


def _parts(bsym: BoundSymbol) -> Sequence[BoundSymbol]:
    """What the symbol does. A fusion that has to look opaque to a later executor keeps its prims aside."""
    return bsym.subsymbols or getattr(bsym.sym.meta, "hidden_parts", ())


def _bases(bsym: BoundSymbol) -> dict[str, Proxy]:
    """By name, for each result that may share memory with an operand, that operand."""
    operands, results = tensors(bsym.flat_proxy_args), bsym.flat_proxy_outs
    if not operands:
        return {}
    if bsym.sym.name == "update_aliases":
        return {result.name: operand for result, operand in zip(results, operands, strict=True)}
    if is_copy(bsym) or bsym.sym.name in _MAY_RETURN_VIEWS or OpTags.IN_PLACE in (bsym.sym.tags or ()):
        return dict.fromkeys((result.name for result in results), bsym.args[1] if is_copy(bsym) else operands[0])
    bases: dict[str, Proxy] = {operand.name: operand for operand in operands}
    for part in (parts := _parts(bsym)):
        bases.update((name, bases[base.name]) for name, base in _bases(part).items() if base.name in bases)
    found = {result.name: bases[result.name] for result in results if result.name in bases}
    if not parts:
        found.update((result.name, operand) for result, operand in shared_with_operands(bsym))
    return found


def viewed_by(values: Iterable[Proxy], bsyms: Sequence[BoundSymbol]) -> set[str]:
    """The names of `values`, and of each tensor that one of them may be a view or a new name of."""
    names = {value.name for value in values}
    for bsym in reversed(bsyms):
        if any(result.name in names for result in bsym.flat_proxy_outs):
            names.update([base.name for name, base in _bases(bsym).items() if name in names])
    return names


class Storage:
    """Names each tensor's memory after the tensor that brought it into the trace."""

    def __init__(self, joint: Joint) -> None:
        self._roots = {argument.name: group[0].name for group in joint.overlapping for argument in group}
        self.written: set[str] = set()
        for step in joint.steps:
            if step.id is not PrimIDs.GET_GRAD:
                self._roots.update((name, self.root(base)) for name, base in _bases(step.bsym).items())
            self.written.update(map(self.root, written_by(step.bsym)))

    def root(self, value: Proxy) -> str:
        return self._roots.get(value.name, value.name)

    def is_written(self, value: Proxy) -> bool:
        return self.root(value) in self.written
