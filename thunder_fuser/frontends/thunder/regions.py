"""The fusion pass up to its last step: from a trace to regions with their graphs, arguments and results."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.pytree import tree_flatten_with_dataclass, tree_unflatten
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from .cse import merge_equal_steps
from .flatten import flatten
from .masks import reuse_dropped_attention, simplify_attention
from .mutation import order_accesses, resolve_names
from .operators import is_ours
from .overlap import overlapping_arguments
from .partition import Item, Region, partition
from .proxies import tensors
from .remat import copy_unsaved_buffers, rematerialize
from .steps import Joint, Source, Step, needed, producers, remove_dead, renamed
from .storage import Storage


@dataclass(frozen=True)
class Cluster:
    """What becomes one fusion."""

    prims: list[BoundSymbol]
    outputs: list[Proxy]
    device: torch.device
    backward: bool
    sources: list[Source]


def cluster(trace: TraceCtx) -> list[BoundSymbol | Cluster]:
    """The whole of `trace`, with clusters in place of our symbols. Needs a trace context for new names."""
    *body, last = trace.bound_symbols
    ending = _Return(last, _proxies((trace.args, trace.kwargs)))
    steps = reuse_dropped_attention(flatten(body, ending.forward_results))
    if not any((step.claimed and step.id is not PrimIDs.SHALLOW_COPY) or is_ours(step.bsym) for step in steps):
        return list(trace.bound_symbols)
    joint = _split_directions(steps, ending)
    joint.overlapping = overlapping_arguments(trace)
    first_names = resolve_names(joint)
    _restore_result_names(joint, ending)
    remove_dead(joint)
    storage = Storage(joint)
    merge_equal_steps(joint, storage)
    simplify_attention(joint, storage)
    remove_dead(joint)
    copy_unsaved_buffers(joint, storage)
    order_accesses(joint.steps, Storage(joint) if storage.written else storage)
    items = partition(joint)
    rematerialize(joint, items)
    parts, pinned = _trim(joint, items)
    for position, value in enumerate(pinned if ending.is_joint else ()):
        # Autograd is given these, and refuses a view of a parameter that was written under no_grad.
        if first_names.get(value.name, value).name != storage.root(value):
            pinned[position] = TensorProxy(like=value)
            parts.append(ltorch.detach.bind(value, output=pinned[position]))
    return [*parts, ending.bind(joint, first_names, pinned)]


class _Return:
    """The return statement. Thunder wraps the results in a dict, beside the arguments; a joint trace has two sets."""

    def __init__(self, bsym: BoundSymbol, given: list[Proxy]) -> None:
        self._bsym, self._given = bsym, given
        value = bsym.args[0] if len(bsym.args) == 1 else None
        self._fields = value if isinstance(value, dict) and "flat_args" in value else None
        self.is_joint = self._fields is not None and "fw_flat_out" in self._fields
        fields = self._fields or {"output": bsym.args}
        self._forward_key = "fw_flat_out" if self.is_joint else "output"
        self.forward_results = _proxies(fields[self._forward_key])
        self.backward_results = _proxies(fields["output"]) if self.is_joint else []
        self.arguments = _proxies(fields.get("flat_args", ()))

    def bind(self, joint: Joint, first_names: dict[str, Proxy], pinned: list[Proxy]) -> BoundSymbol:
        if self._fields is None:
            return self._bsym.from_bsym(args=_refilled(self._bsym.args, joint.forward_results))
        fields = dict(self._fields)
        # Beside another fusion executor, Thunder lists an argument that shares memory as a reshape, which is gone.
        names = {argument.name for argument in self._given}
        arguments = [first_names.get(argument.name, argument) for argument in self.arguments]
        arguments = [argument if argument.name in names else None for argument in arguments]
        fields["flat_args"] = _refilled(fields["flat_args"], arguments)
        fields[self._forward_key] = _refilled(fields[self._forward_key], joint.forward_results)
        if self.is_joint:
            # Thunder's split keeps a symbol in the forward only if a result or an argument depends on it.
            fields["flat_args"] = [*fields["flat_args"], *pinned]
            fields["output"] = (*_refilled(fields["output"], joint.backward_results), *(None for _ in pinned))
        return self._bsym.from_bsym(args=(fields,))


def _proxies(tree: object) -> list[Proxy]:
    return [leaf for leaf in tree_flatten_with_dataclass(tree)[0] if isinstance(leaf, Proxy)]


def _refilled(tree: object, proxies: Iterable[Proxy | None]) -> tuple[object, ...]:
    leaves, spec = tree_flatten_with_dataclass(tree)
    fill = iter(proxies)
    return tree_unflatten([next(fill) if isinstance(leaf, Proxy) else leaf for leaf in leaves], spec)


def _split_directions(steps: list[Step], ending: _Return) -> Joint:
    """As Thunder will split it: the forward is what its results and its effects need."""
    effects = [step for step in steps if step.has_effects and not (ending.is_joint and step.backward)]
    effects = [step for step in effects if step.id is not PrimIDs.GET_GRAD]
    forward = needed(steps, [*ending.forward_results, *ending.arguments], effects) if ending.is_joint else steps
    chosen = set(forward)
    for step in steps:
        step.backward = step not in chosen
    # The cotangents go first, so that none of them ends a region.
    backward = sorted((step for step in steps if step.backward), key=lambda step: step.id is not PrimIDs.GET_GRAD)
    joint = Joint([*forward, *backward], [*ending.forward_results, *ending.arguments], ending.backward_results)
    remove_dead(joint)
    joint.forward_results = ending.forward_results
    return joint


def _restore_result_names(joint: Joint, ending: _Return) -> None:
    """Thunder matches a cotangent to a result by name, so results that were distinct must stay so."""
    names: dict[str, Proxy] = {}
    taken: set[str] = set()
    renames = []
    for old, new in zip(ending.forward_results, joint.forward_results, strict=True):
        if old.name not in names and new.name in taken and isinstance(new, TensorProxy):
            names[old.name] = TensorProxy(like=new)
            renames.append(Step(prims.shallow_copy.bind(new, output=names[old.name]), claimed=False))
        taken.add(names.setdefault(old.name, new).name)
    joint.forward_results = [names[old.name] for old in ending.forward_results]
    boundary = sum(not step.backward for step in joint.steps)
    joint.steps[boundary:boundary] = renames
    for step in joint.steps:
        if step.id is PrimIDs.GET_GRAD:
            step.bsym = step.bsym.from_bsym(args=(names[step.bsym.args[0].name],))


def _trim(joint: Joint, items: list[Item]) -> tuple[list[BoundSymbol | Cluster], list[Proxy]]:
    """Drops what rematerialization left unused. Also returns a result of each forward part that no result needs."""
    made_by = producers(joint.steps)
    wanted = joint.returned
    wanted_forward = {result.name for result in joint.forward_results}
    parts: list[BoundSymbol | Cluster] = []
    pinned: list[Proxy] = []
    for item in reversed(items):
        own = item.steps if isinstance(item, Region) else [item]
        outputs = [result for step in own for result in step.results if result.name in wanted]
        effects = [step for step in own if step.writes or (not step.claimed and step.has_effects)]
        if not outputs and not effects:
            continue
        writes = [step for step in effects if step.writes]
        must_stay = writes or not all(step.repeatable for step in own)
        is_needed = any(output.name in wanted_forward for output in outputs)
        if writes and not is_needed:
            outputs += [result for result in writes[-1].results if result.name not in wanted]
        if not item.backward and not is_needed and (must_stay or isinstance(item, Region)):
            pinned += tensors(outputs)[-1:]
            is_needed = True
        steps = needed([*item.repeated, *own], outputs, effects) if isinstance(item, Region) else own
        made = {result.name for step in steps for result in step.results}
        inputs = [operand.name for step in steps for operand in step.operands if operand.name not in made]
        wanted.update(inputs)
        if is_needed:
            wanted_forward.update(inputs)
        if isinstance(item, Step):
            parts.append(item.bsym)
            continue
        # A backward step has no line of its own, but the forward values that it reads have.
        origins = [*steps, *(made_by[name] for name in inputs if item.backward and name in made_by)]
        sources = sorted({step.source for step in origins if step.source})
        parts.append(Cluster([step.bsym for step in steps], outputs, item.device, item.backward, sources))
    return parts[::-1], pinned


def unfused(part: Cluster) -> list[BoundSymbol]:
    """The prims of `part` for torch to run. Those that another region also has get new names."""
    outputs = {output.name for output in part.outputs}
    inner = (result for bsym in part.prims for result in tensors(bsym.flat_outs) if result.name not in outputs)
    names = {result.name: TensorProxy(like=result) for result in inner}
    return [renamed(bsym, names, results_too=True) for bsym in part.prims]
