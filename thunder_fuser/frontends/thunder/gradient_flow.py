"""Which tensors a gradient reaches through some symbols, if Thunder's autodiff is given them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from thunder.core.proxies import Proxy, ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.extend import Executor

from . import gradients, internals
from .layouts import empty_like, lay_out
from .proxies import is_inexact, tensors
from .torch_symbols import call_of


class GradientFlow:
    """`sources` has, by a tensor's name, those of the given tensors that its gradient goes to.

    A symbol with a rule counts as linking each result to each operand, so there may be too many, but never too few.
    With `keeps_overwritten`, the old values of a copy's target count too, since eager gives them a gradient of zeros.
    """

    def __init__(
        self,
        given: Mapping[str, int],
        bsyms: Iterable[BoundSymbol],
        executors: Sequence[Executor],
        *,
        keeps_overwritten: bool = False,
    ) -> None:
        self.sources = {name: frozenset([source]) for name, source in given.items()}
        self.is_stuck = False  # Autodiff would raise at a prim that has no rule.
        self._executors, self._keeps_overwritten = executors, keeps_overwritten
        for bsym in bsyms:
            self._add(bsym)

    def of(self, values: Iterable[object]) -> frozenset[int]:
        return frozenset().union(*(self.sources.get(x.name, ()) for x in tensors(values)))

    def _add(self, bsym: BoundSymbol) -> None:
        results = tensors(bsym.flat_outs)
        if not self.of(bsym.flat_proxy_args) or any(ProxyTag.DETACHED_AUTOGRAD_GRAPH in x.tags for x in results):
            return
        if bsym.sym.id in (internals.DETACH, empty_like.id) or internals.is_constant_to_autodiff(bsym):
            return
        if call := call_of(bsym):
            for result, linked in zip(results, call.sources, strict=True):
                self._link(result, [bsym.args[0][at] for at in linked])
        elif self._keeps_overwritten and internals.is_copy(bsym):
            self._link(bsym.output, bsym.flat_proxy_args)
        elif internals.only_renames(bsym) or internals.is_copy(bsym) or bsym.sym.id == lay_out.id:
            for result, operand in zip(results, tensors(bsym.flat_args), strict=False):
                self._link(result, [operand])
        elif (has_rule := self._has_rule(bsym)) or not bsym.subsymbols:
            self.is_stuck |= not has_rule and bsym.sym.is_prim and bool(results)
            for result in results:
                self._link(result, bsym.flat_proxy_args)
        else:
            for part in bsym.subsymbols:
                self._add(part)

    def _link(self, result: TensorProxy, operands: Iterable[Proxy]) -> None:
        if is_inexact(result):
            self.sources[result.name] = self.of((result, *operands))

    def _has_rule(self, bsym: BoundSymbol) -> bool:
        if internals.has_thunders_gradient(bsym.sym) or internals.is_known_to_another(bsym.sym, self._executors):
            return True
        return gradients.has_gradient(bsym) or (bsym.sym.executor is not None and bool(bsym.subsymbols))
