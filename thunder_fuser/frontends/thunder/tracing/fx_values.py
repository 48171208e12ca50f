"""Leaves only tensors and symbolic numbers to pass between the nodes of dynamo's graph.

thunderfx may cut between any two nodes, and neither Thunder's trial of a call nor Inductor takes any other operand.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.backends.cuda import SDPAParams

from .checkpoints import CHECKPOINT
from .fx_graphs import bodies, recompile

_CONSTANTS = (int, bool, type(None))
_QUERY = re.compile("_?(get_|is_|are_|can_use_|element_size|SDPAParams)")
_Sizes = dict[Any, fx.Node]  # By its expression, a node that has computed a symbolic size.


def spell_out_sequences(module: fx.GraphModule) -> None:
    """A reader of a tuple or a `torch.Size` gets its elements, which are taken out right after it is made.

    Before: `size = x.size(); ...; y.view(size)`. After: `size = x.size(); n = size[1]; ...; y.view((2, n))`.
    """
    sizes: _Sizes = {}
    for node in module.graph.nodes:
        for body in bodies(node):
            spell_out_sequences(body)
        example = node.meta.get("example_value")
        if isinstance(example, torch.SymInt):
            sizes.setdefault(example.node.expr, node)
        elif isinstance(example, int) and node.op != "placeholder":
            _replace(node, example)
        elif isinstance(example, tuple | list):
            _spell_out(node, example, sizes)
    for node in reversed(module.graph.nodes):
        is_size = node.op.startswith("call") and isinstance(node.meta.get("example_value"), torch.Size)
        # Dynamo leaves an unread `sym_sum` behind a slice, and Thunder would cut the graph there.
        if (is_size or is_element(node) or node.target is torch.sym_sum or _is_answered(node)) and not node.users:
            module.graph.erase_node(node)
    recompile(module)


def _is_answered(node: fx.Node) -> bool:
    """Whether it asks something like a card's capability. Dynamo uses the answer, but leaves the call in its graph."""
    example, name = node.meta.get("example_value"), getattr(node.target, "__name__", "")
    answers = example if isinstance(example, tuple) else (example,)
    return bool(_QUERY.match(name)) and all(isinstance(x, int | float | SDPAParams) for x in answers)


def is_element(node: fx.Node) -> bool:
    """Whether it takes one element out of a sequence. It has to stay in the piece that makes the sequence."""
    if node.target is not operator.getitem or type(node.args[1]) is not int:
        return False
    source = node.args[0]
    return isinstance(source, fx.Node) and isinstance(source.meta.get("example_value"), tuple | list)


def _spell_out(sequence: fx.Node, examples: Sequence[Any], sizes: _Sizes) -> None:
    readers = list(sequence.users)
    kind = list if isinstance(examples, list) else tuple
    elements = kind(_element(sequence, position, example, sizes) for position, example in enumerate(examples))
    for reader in readers:
        if reader.target is operator.getitem and reader.args[0] is sequence and len(reader.all_input_nodes) == 1:
            _replace(reader, elements[reader.args[1]])  # type: ignore[index]
            if not reader.users:
                sequence.graph.erase_node(reader)
        else:
            _replace_in(reader, sequence, elements)


def _element(sequence: fx.Node, position: int, example: object, sizes: _Sizes) -> Any:
    if type(example) in _CONSTANTS:
        return example
    if isinstance(example, torch.SymInt) and example.node.expr in sizes:
        return sizes[example.node.expr]
    graph = sequence.graph
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1] if sequence.op == "placeholder" else sequence):
        element = graph.call_function(operator.getitem, (sequence, position))
    element.meta.update(example_value=example, stack_trace=sequence.meta.get("stack_trace"))
    return element


def _replace(node: fx.Node, value: Any) -> None:
    for reader in list(node.users):
        _replace_in(reader, node, value)


def _replace_in(reader: fx.Node, node: fx.Node, value: Any) -> None:
    if isinstance(value, fx.Node) or not _needs_node(reader, node):
        reader.args, reader.kwargs = fx.map_arg((reader.args, reader.kwargs), lambda x: value if x is node else x)


def _needs_node(reader: fx.Node, node: fx.Node) -> bool:
    """A result keeps its own type, as does the owner of a method. Of higher-order ops, only a checkpoint takes all."""
    if reader.op == "call_method" or reader.target is getattr:
        return reader.args[0] is node
    return reader.op == "output" or (any(bodies(reader)) and reader.target is not CHECKPOINT)
