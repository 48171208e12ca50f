"""AOTAutograd merges arguments that may overlap a written one into their base, and keeps the first call's offsets."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import fx
from torch._C._dynamo.guards import compute_overlapping_tensors

from ....runtime.unwrapping import PLAIN_TYPES
from .dynamo_graphs import example_of, is_plain_tensor

Function = Callable[..., Any]


def guard_of_merged_arguments(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[[Function], Function]:
    """A wrapper for the compiled graph. Where those arguments have moved, it runs `module` as that is now, in eager."""
    examples = list(map(example_of, module.graph.find_nodes(op="placeholder")))
    if not (merged := _merged(examples, inputs)):
        return lambda compiled: compiled
    places = partial(_places, merged, is_static=not any(examples[at]._has_symbolic_sizes_strides for at in merged))
    eager, traced = copy.deepcopy(module), places(inputs)

    def guarded(compiled: Function) -> Function:
        def run(*args: Any) -> Any:
            if places(args) == traced:
                return compiled(*args)
            warnings.warn(
                "thunder_fuser runs a graph in eager: it writes a view that shared memory with another of its inputs "
                "in the first call, and these lie elsewhere now. Pass their base and index it inside, or pass a clone.",
                stacklevel=1,
            )
            return eager(*args)

        return run

    return guarded


def _merged(examples: Sequence[Any], inputs: Sequence[Any]) -> list[int]:
    sharing = defaultdict(list)
    for position, (x, example) in enumerate(zip(inputs, examples, strict=False)):
        if type(x) in PLAIN_TYPES and is_plain_tensor(example):
            sharing[x.untyped_storage()].append(position)
    written = (group for group in sharing.values() if len(group) > 1 and any(examples[at]._version for at in group))
    return [group[at] for group in written for at in compute_overlapping_tensors([inputs[x] for x in group], False)]


def _places(positions: Sequence[int], args: Sequence[Any], *, is_static: bool) -> list[tuple[int, int, int]]:
    """For each, the first of them that has its storage, its offset, and that storage's size unless sizes may change."""
    first: dict[object, int] = {}
    places = []
    for at in positions:
        storage = args[at].untyped_storage()
        places.append((first.setdefault(storage, at), args[at].storage_offset(), storage.nbytes() if is_static else 0))
    return places
