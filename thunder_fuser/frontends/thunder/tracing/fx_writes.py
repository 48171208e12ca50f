"""Finds the calls of dynamo's graph that Thunder must not get, since a write that needs a gradient lies beyond a cut.

Thunder would make such a write inside its autograd function. The tensor would keep its old history, and whoever reads
it after the piece would get no gradient through the write. Nor does a view stay tied to its base in autograd if
Thunder or Inductor makes it in one piece and another piece writes either. So torch has to run those calls itself.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.utils._pytree import tree_leaves

from .fx_graphs import recompile
from .fx_values import is_element

_OPERATOR_NAMES = ("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul")
_OPERATORS = frozenset(getattr(operator, name) for name in _OPERATOR_NAMES)
_DATA_OF = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]


class Refusals(NamedTuple):
    """It knows nodes by name, so that it does not keep the graph alive."""

    writes: set[str]  # Those to a tensor from before their piece.
    eager: set[str]  # The calls that view, read or write such a tensor, if torch has to run them.


def refusals(graph: fx.Graph, is_taken: Callable[[fx.Node], bool]) -> Refusals:
    """`is_taken` says whether Thunder would otherwise get a call. It is asked only in a graph with such writes."""
    found = Refusals(set(), set())
    if not (written := _written_tensors(graph)):
        return found
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    taken = {node for node in calls if is_taken(node)}
    while True:  # Each refusal is a new cut, which may lie between another tensor and its writes.
        pieces, count = _pieces(calls, taken), len(taken)
        for tensor in written:
            piece = pieces.get(tensor.nodes[0])
            if outside := [write for write in tensor.writes if piece is None or pieces.get(write) != piece]:
                eager = tensor.eager_calls()
                found.writes.update(node.name for node in outside)
                found.eager.update(node.name for node in eager)
                taken.difference_update(outside, eager)
            views = tensor.views_over_detached_writes(pieces)
            found.eager.update(node.name for node in views)
            taken.difference_update(views)
        if len(taken) == count:
            return found


def with_counted_writes(piece: fx.GraphModule) -> fx.GraphModule:
    """For a piece that torch runs. A write through `.data` must fail a compiled backward that reads the tensor."""
    for node in piece.graph.find_nodes(op="call_function", target=_DATA_OF):
        node.target = torch.detach
    recompile(piece)
    return piece


class _Written(NamedTuple):
    """A base tensor that has a history."""

    nodes: list[fx.Node]  # Those that return it or a view of it, from the one that makes it on.
    writes: list[fx.Node]
    detached_writes: list[fx.Node]  # Those to its memory through `.data` or `detach`.

    def views_over_detached_writes(self, pieces: dict[fx.Node, int]) -> set[fx.Node]:
        """Autograd refuses a view that comes out of a piece, once its memory has been written."""
        views = [x for x in self.nodes[1:] if x.op.startswith("call") and x not in self.writes]
        for write in reversed(self.detached_writes):
            earlier = [view for view in views if view < write]
            cut_off = (view for view in earlier if write not in pieces or pieces.get(view) != pieces[write])
            if any(user > write for view in cut_off for user in view.users):
                return {view for view in earlier if not is_element(view)}
        return set()

    def eager_calls(self) -> set[fx.Node]:
        """Its uses up to the last write, unless all are plain writes, which Inductor gets right.

        A compiled reader might save the tensor where eager does not, and the write would then fail the backward.
        """
        first, last = self.nodes[0], self.writes[-1]
        users = {user for node in self.nodes for user in node.users if not is_element(user)}
        calls = {user for user in users if user in self.writes or (user < last and _examples(user))}
        if first.target is _DATA_OF and max(users) > last:
            return {first, *calls}  # Inductor would return it without its new history.
        is_given_twice = any(node.op == "placeholder" for node in self.nodes[1:])
        return calls if is_given_twice or len(calls) > len(self.writes) else set()


def _written_tensors(graph: fx.Graph) -> list[_Written]:
    """An example shows the tensor as the whole graph leaves it."""
    by_id: dict[int, _Written] = defaultdict(lambda: _Written([], [], []))
    by_memory: dict[torch.UntypedStorage, set[int]] = defaultdict(set)
    for node in graph.nodes:
        for key, base in _tracked_bases(node).items():
            by_id[key].nodes.append(node)
            if _has_memory(base):
                by_memory[base.untyped_storage()].add(key)
        targets = list(_targets(node))
        written = {key for target in targets for key in _tracked_bases(target)}
        memories = (x.untyped_storage() for target in targets for x in _examples(target) if _has_memory(x))
        for key in written.union(*(by_memory[memory] for memory in memories)):
            (by_id[key].writes if key in written else by_id[key].detached_writes).append(node)
    return [tensor for tensor in by_id.values() if tensor.writes or tensor.detached_writes]


def _has_memory(x: Tensor) -> bool:
    """A sparse tensor has none of its own, nor has one that a transform of `torch.func` wraps."""
    return x.layout is torch.strided and torch._C._has_storage(x) and not is_functorch_wrapped_tensor(x)


def _pieces(calls: list[fx.Node], taken: set[fx.Node]) -> dict[fx.Node, int]:
    """For each call that Thunder gets, a number that only the calls of its piece share."""
    pieces, cuts = {}, 0
    for node in calls:
        if node in taken and (not is_element(node) or node.args[0] in taken or node.args[0] not in calls):
            pieces[node] = cuts
        else:
            cuts += 1
    return pieces


def _examples(node: fx.Node) -> list[Tensor]:
    return [x for x in tree_leaves(node.meta.get("example_value")) if isinstance(x, Tensor)]


def _tracked_bases(node: fx.Node) -> dict[int, Tensor]:
    bases = (x if x._base is None else x._base for x in _examples(node))
    return {id(base): base for base in bases if base.grad_fn is not None}


def _targets(node: fx.Node) -> Iterator[fx.Node]:
    if node.op.startswith("call") and node.all_input_nodes and _writes(node):
        is_list = bool(node.args) and isinstance(node.args[0], list | tuple)
        targets = node.args[0] if is_list else node.all_input_nodes[:1]
        yield from (x for x in targets if isinstance(x, fx.Node))  # type: ignore[union-attr]


def _writes(node: fx.Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if node.target in _OPERATORS or name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        return True
    # A function such as `relu` takes `inplace` by name or by position, and then returns its operand.
    returns_operand = node.meta.get("example_value") is node.all_input_nodes[0].meta.get("example_value")
    last = node.kwargs.get("inplace", node.args[-1] if node.args else None)
    return returns_operand and last is True
