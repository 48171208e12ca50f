"""The hooks on thunderfx's splitter that several patches share: the whole split, and its question about each node."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder.extend import Executor, resolve_executors
from torch import fx

from ..executor_list import lists_us
from .registry import Hook

Options = dict[str, Any]  # Those that the user gave to thunderfx.
Compiler = Callable[..., Any]
Split = Callable[..., tuple[fx.GraphModule, Any]]
Verdict = tuple[bool, Any]  # Whether a node stays with Thunder, and otherwise any `SplitReason` of Thunder's.
IsSupported = Callable[[fx.Node, Options], Verdict]

SPLIT_RELIES_ON = ("dynamo/compiler.py:ThunderCompiler", "dynamo/splitter.py:_splitter")
SUPPORT_RELIES_ON = ("dynamo/splitter.py:_splitter", "dynamo/utils.py:is_node_supported_by_thunder")


def on_split(replacement: Split) -> Hook:
    """The replacement takes the original, the graph, the two compilers, the example inputs and Thunder's options."""
    return Hook("thunder.dynamo.compiler:_splitter", replacement, _options_list_us)


def on_support(replacement: Callable[[IsSupported, fx.Node, Options], Verdict]) -> Hook:
    return Hook("thunder.dynamo.splitter:is_node_supported_by_thunder", replacement, _options_list_us)


def executors_in(options: Options) -> list[Executor]:
    return resolve_executors(options.get("executors"))


def _options_list_us(*args: Any) -> bool:
    """Thunder's options are the last argument of each function that has this gate."""
    return lists_us(executors_in(args[-1]))
