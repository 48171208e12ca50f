"""A call as compressed JSON, for the flight recorder.

Reading builds the graph through its type rules, and a script is printed from that. So no recorded text becomes code.
"""

from __future__ import annotations

import json
import operator
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ..indexing.sizes import Size, parsed
from ..ir import Graph, GraphBuilder, Node
from ..ir.graph import STORABLE, by_symbol
from ..runtime.flight.records import DamagedRecord
from ..scheduling.target import Target
from .arguments import Argument, CpuScalar, Input
from .call_spec import CallSpec

_MOST_BYTES = 256 * 2**20
_DTYPES = {str(dtype): dtype for dtype in STORABLE}


@dataclass(frozen=True)
class TitledCall:
    """All that a repro script is printed from."""

    call: CallSpec
    title: str
    comments: Sequence[str]


def encode(titled: TitledCall) -> bytes:
    call = titled.call
    data = {
        "title": titled.title,
        "comments": titled.comments,
        "graph": _graph_data(call.graph),
        "args": [asdict(arg) if isinstance(arg, Input | CpuScalar) else arg for arg in call.args],
        "target": asdict(call.target),
        "device": call.device,
        "enable": call.enable,
        "disable": call.disable,
        "overrides": [(position, dict(override)) for position, override in call.overrides.items()],
    }
    return zlib.compress(json.dumps(data, default=_as_data).encode(), 1)


def decode(description: bytes) -> TitledCall:
    try:
        data = json.loads(zlib.decompressobj().decompress(description, _MOST_BYTES), object_hook=_dtype_or_dict)
        call = CallSpec(
            _graph(**data["graph"]),
            args=list(map(_argument, data["args"])),
            target=Target(**data["target"]),
            device=str(data["device"]),
            enable=list(map(str, data["enable"])),
            disable=list(map(str, data["disable"])),
            overrides={operator.index(position): dict(override) for position, override in data["overrides"]},
        )
        return TitledCall(call, str(data["title"]), list(map(str, data["comments"])))
    except (
        zlib.error,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RecursionError,
        SyntaxError,
        ArithmeticError,
    ) as error:
        raise DamagedRecord(f"a call's description cannot be read ({error!a})") from None


def _as_data(value: Any) -> dict[str, str]:
    if isinstance(value, Size):
        return {"size": str(value)}
    if not isinstance(value, torch.dtype):
        raise TypeError(f"a {type(value).__name__} cannot be recorded")
    return {"torch.dtype": str(value)}


def _dtype_or_dict(data: dict[str, Any]) -> Any:
    return _DTYPES[data["torch.dtype"]] if "torch.dtype" in data else data


def _graph_data(graph: Graph) -> dict[str, Any]:
    sizes, graph = graph.sizes, graph.template or graph
    nodes = dict.fromkeys((*graph.inputs, *graph.nodes))
    number = {node: position for position, node in enumerate(nodes)}
    return {
        "sizes": sizes,
        "nodes": [(node.op, [number[arg] for arg in node.args], dict(node.attrs)) for node in nodes],
        "outputs": [number[node] for node in graph.outputs],
        "updates": [(number[target], number[value]) for target, value in graph.updates],
    }


def _graph(sizes: Any, nodes: Any, outputs: Any, updates: Any) -> Graph:
    g = GraphBuilder()
    symbols = by_symbol(map(g.size, sizes))
    made: list[Node] = []

    def attribute(data: Any) -> Any:
        if isinstance(data, dict):
            return parsed(data["size"], symbols)
        return list(map(attribute, data)) if isinstance(data, list) else data

    for op, args, attrs in nodes:
        if not all(map(str.isidentifier, attrs)):
            raise ValueError("an attribute has no name")
        made.append(
            g.apply(op, *(made[arg] for arg in args), **{name: attribute(data) for name, data in attrs.items()})
        )
    for target, value in updates:
        g.update(made[target], made[value])
    return g.build(*(made[output] for output in outputs))


def _argument(data: Any) -> Argument:
    if not isinstance(data, dict):
        return _number(data)
    dtype = _DTYPES[str(data["dtype"])]
    if "value" in data:
        return CpuScalar(dtype, _number(data["value"]))
    shape, strides = (tuple(map(operator.index, data[key])) for key in ("shape", "strides"))
    storage = None if data["storage"] is None else operator.index(data["storage"])
    if len(shape) != len(strides):
        raise ValueError("an input lacks strides")
    return Input(shape, strides, dtype, offset=operator.index(data["offset"]), storage=storage)


def _number(data: Any) -> bool | int | float:
    if not isinstance(data, bool | int | float):
        raise TypeError("an argument is no number")
    return data
