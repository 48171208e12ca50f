"""Skips AOTAutograd's wrappers around a graph without a backward, once a call has shown that they do nothing."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....runtime.torch_calls import call_as_traced

Boxed = Callable[[list[Any]], list[Any]]  # It empties its list of arguments.


class IdleWrappers:
    """The wrappers are made at compile time and Dynamo's guards hold, so they act alike in every call."""

    def __init__(self, run_graph: Boxed) -> None:
        self._run_graph = run_graph
        self._seen: list[tuple[Sequence[Any], Sequence[Any]]] | None = None

    def inner(self, args: list[Any]) -> list[Any]:
        """What AOTAutograd is given to wrap."""
        if (seen := self._seen) is None:
            return self._run_graph(args)
        given, results = tuple(args), self._run_graph(args)
        seen.append((given, tuple(results)))
        return results

    def outer(self, wrapped: Callable[..., Any]) -> Callable[..., Any]:
        """What Dynamo is given in place of `wrapped`."""
        are_idle: bool | None = None
        run_graph = self._run_graph

        def run(*args: Any) -> Any:
            nonlocal are_idle
            if are_idle:
                return call_as_traced(run_graph, list(args))
            if are_idle is not None:
                return wrapped(*args)
            had_gradients = torch.is_grad_enabled()
            seen = self._seen = []
            try:
                results = wrapped(*args)
            finally:
                self._seen = None
            # A graph with a backward does not go through `inner`. Nor does DDP's first call, with fake tensors.
            keeps_mode = torch.is_grad_enabled() == had_gradients
            are_idle = keeps_mode and len(seen) == 1 and _only_passed_on(args, results, *seen[0])
            return results

        return run


def _only_passed_on(args: Sequence[Any], results: Sequence[Any], given: Sequence[Any], made: Sequence[Any]) -> bool:
    """The wrappers mark a result's dynamic axes in its attributes."""
    is_marked = any(getattr(result, "__dict__", None) for result in results)
    return _are_same(args, given) and _are_same(results, made) and not is_marked


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
