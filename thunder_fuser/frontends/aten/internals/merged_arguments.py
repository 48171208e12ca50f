"""AOTAutograd merges arguments that may overlap a written one into their base, and keeps the first call's offsets."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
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
    places = partial(_places, {at: examples[at] for at in merged})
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
    return [at for group in sharing.values() if _is_merged(group, examples, inputs) for at in group]


def _is_merged(group: Sequence[int], examples: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """If any two of them may overlap, all of them are. The example of an inference tensor starts at version 1."""
    is_written = any(examples[at]._version > inputs[at].is_inference() for at in group)
    return len(group) > 1 and is_written and bool(compute_overlapping_tensors([inputs[at] for at in group], False))


def _places(examples: Mapping[int, Any], args: Sequence[Any]) -> list[tuple[int, int, int]]:
    """For each, the first that has its storage, and its offset and that storage's size unless these are symbolic."""
    first: dict[object, int] = {}
    places = []
    for at, example in examples.items():
        storage = args[at].untyped_storage()
        offset = args[at].storage_offset() if type(example.storage_offset()) is int else 0
        size = 0 if example._has_symbolic_sizes_strides else storage.nbytes()
        places.append((first.setdefault(storage, at), offset, size))
    return places
