"""Finds the in-place ops of dynamo's graph that write to a tensor from before their piece, and need a gradient.

Thunder would make such a write inside its autograd function. The tensor would keep its old history, and whoever reads
it after the piece would get no gradient through the write.
"""

from __future__ import annotations

import operator

from torch import Tensor, fx

_OPERATOR_NAMES = ("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul")
_OPERATORS = frozenset(getattr(operator, name) for name in _OPERATOR_NAMES)


class Piece:
    """Follows the calls of one graph in order, and knows which tensors Thunder's current piece has made.

    It knows nodes by name, so that it does not keep the graph alive.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self._calls: set[str] = set()
        self._verdicts: dict[str, bool] = {}
        self._last: str | None = None
        self._previous: dict[str, str | None] = {}
        self._made_by: dict[int, str] = {}  # By the id of each base tensor.
        previous = None
        for node in graph.nodes:
            if (base := _base(node)) is not None:
                self._made_by.setdefault(id(base), node.name)
            if node.op.startswith("call"):
                self._previous[node.name], previous = previous, node.name

    def loses_gradient_at(self, node: fx.Node) -> bool:
        """In a graph that switches grad mode or autocast, torch asks about each node several times."""
        if node.name not in self._verdicts:
            if self._previous.get(node.name) != self._last:
                self._calls.clear()
            base = _base(node.all_input_nodes[0]) if node.all_input_nodes and _writes(node) else None
            is_tracked = base is not None and base.grad_fn is not None
            self._verdicts[node.name] = is_tracked and self._made_by.get(id(base)) not in self._calls
        return self._verdicts[node.name]

    def add(self, node: fx.Node) -> None:
        self._calls.add(node.name)
        self._last = node.name


def _base(node: fx.Node) -> Tensor | None:
    """An example shows the tensor as the whole graph leaves it."""
    example = node.meta.get("example_value")
    if not isinstance(example, Tensor):
        return None
    return example if example._base is None else example._base


def _writes(node: fx.Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if node.target in _OPERATORS or name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        return True
    # A function such as `relu` takes `inplace` by name or by position, and then returns its operand.
    returns_operand = node.meta.get("example_value") is node.all_input_nodes[0].meta.get("example_value")
    last = node.kwargs.get("inplace", node.args[-1] if node.args else None)
    return returns_operand and last is True
