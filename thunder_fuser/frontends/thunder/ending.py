"""A trace's return statement, which also tells Thunder how to split a joint trace into a forward and a backward."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from thunder.core.proxies import Proxy
from thunder.core.pytree import tree_flatten_with_dataclass, tree_unflatten
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx


class Ending:
    """Thunder returns a dict. "flat_args" holds the arguments under their latest names, and "output" the results.

    In a joint trace "output" holds the gradient of each of those arguments, and "fw_flat_out" the forward's results.
    """

    def __init__(self, bsym: BoundSymbol, trace: TraceCtx) -> None:
        self._bsym = bsym
        self._given = {proxy.name for proxy in _proxies((trace.args, trace.kwargs))}
        value = bsym.args[0] if len(bsym.args) == 1 else None
        self._fields = value if isinstance(value, dict) and "flat_args" in value else None
        self.is_joint = self._fields is not None and "fw_flat_out" in self._fields
        fields = self._fields or {"output": bsym.args}
        self._results_key = "fw_flat_out" if self.is_joint else "output"
        self.results = _proxies(fields[self._results_key])
        self.gradients = _proxies(fields["output"]) if self.is_joint else []
        self.arguments = _proxies(fields.get("flat_args", ()))

    def bind(
        self, results: list[Proxy], gradients: list[Proxy], arguments: list[Proxy | None], pinned: list[Proxy]
    ) -> BoundSymbol:
        """The statement with these proxies in place of its own. Thunder keeps in the forward what makes `pinned`."""
        if self._fields is None:
            return self._bsym.from_bsym(args=_refilled(self._bsym.args, results))
        fields = dict(self._fields)
        # Beside another fusion executor, Thunder lists an argument that shares memory as a reshape, which is gone.
        given = (proxy if proxy is not None and proxy.name in self._given else None for proxy in arguments)
        fields["flat_args"] = _refilled(fields["flat_args"], given)
        fields[self._results_key] = _refilled(fields[self._results_key], results)
        if self.is_joint:
            fields["flat_args"] = [*fields["flat_args"], *pinned]
            fields["output"] = (*_refilled(fields["output"], gradients), *(None for _ in pinned))
        return self._bsym.from_bsym(args=(fields,))


def _proxies(tree: object) -> list[Proxy]:
    return [leaf for leaf in tree_flatten_with_dataclass(tree)[0] if isinstance(leaf, Proxy)]


def _refilled(tree: object, proxies: Iterable[Proxy | None]) -> Any:
    leaves, spec = tree_flatten_with_dataclass(tree)
    fill = iter(proxies)
    return tree_unflatten([next(fill) if isinstance(leaf, Proxy) else leaf for leaf in leaves], spec)
