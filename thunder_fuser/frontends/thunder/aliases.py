"""Which results of a symbol may share memory with its operands, and which operands it writes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from thunder.core.prims import OpTags
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol

from . import internals
from .eager_aliases import shared_with_operands
from .proxies import tensors


def written_by(bsym: BoundSymbol) -> list[Proxy]:
    if internals.is_copy(bsym):
        return [bsym.args[1]]
    if internals.is_in_place_collective(bsym) or _is_tagged_in_place(bsym):
        return tensors(bsym.flat_proxy_args)[:1]
    inner = written_names(_parts(bsym))
    return [arg for arg in bsym.flat_proxy_args if arg.name in inner] if inner else []


def bases(bsym: BoundSymbol) -> dict[str, Proxy]:
    """By name, for each result that may share memory with an operand, that operand."""
    operands, results = tensors(bsym.flat_proxy_args), bsym.flat_proxy_outs
    if not operands:
        return {}
    if internals.only_renames(bsym):
        return {result.name: operand for result, operand in zip(results, operands, strict=True)}
    if internals.is_copy(bsym):
        return {bsym.output.name: bsym.args[1]}
    if internals.may_return_view(bsym) or _is_tagged_in_place(bsym):
        return {result.name: operands[0] for result in results}
    known: dict[str, Proxy] = {operand.name: operand for operand in operands}
    for part in (parts := _parts(bsym)):
        known.update((name, known[base.name]) for name, base in bases(part).items() if base.name in known)
    found = {result.name: known[result.name] for result in results if result.name in known}
    if not parts:
        found.update((result.name, operand) for result, operand in shared_with_operands(bsym))
    return found


def viewed_by(values: Iterable[Proxy], bsyms: Sequence[BoundSymbol]) -> set[str]:
    """The names of `values`, and of each tensor that one of them may be a view or a new name of."""
    names = {value.name for value in values}
    for bsym in reversed(bsyms):
        if any(result.name in names for result in bsym.flat_proxy_outs):
            names.update([base.name for name, base in bases(bsym).items() if name in names])
    return names


def written_names(bsyms: Sequence[BoundSymbol]) -> set[str]:
    """The names of the tensors that the symbols write, directly or through a view."""
    targets = [target for bsym in bsyms for target in written_by(bsym)]
    return viewed_by(targets, bsyms) if targets else set()


def _is_tagged_in_place(bsym: BoundSymbol) -> bool:
    return OpTags.IN_PLACE in (bsym.sym.tags or ())


def _parts(bsym: BoundSymbol) -> Sequence[BoundSymbol]:
    """What the symbol does. A fusion that has to look opaque to a later executor keeps its parts aside."""
    return bsym.subsymbols or getattr(bsym.sym.meta, "hidden_parts", ())
