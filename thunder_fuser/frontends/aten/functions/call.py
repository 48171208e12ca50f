"""What a call of a torch function returns, writes and differentiates. Torch is asked, on tensors without data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calls import reads_addresses
from ..internals.tracing import (
    NEEDS_DATA,
    OpRecorder,
    apart_from_the_caller,
    faking,
    has_decomposition,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)
from ..sizes import is_strided
from .examples import SAMPLES, Make, TensorType, contiguous, with_gaps


class Untraceable(NotImplementedError):
    """Eager runs the call, but a trace with fixed shapes cannot hold it."""


class NotStrided(Untraceable):
    """A result is sparse, nested or quantized."""


class _Operand(NamedTuple):
    """The slot of a written operand that the function returns."""

    position: int


class _Output(NamedTuple):
    """The slot of any other tensor that it returns."""

    position: int


@dataclass(frozen=True)
class _Observation:
    """What one run of the call has shown."""

    spec: Any  # The structure of what is returned.
    leaves: list[Any]  # Of what is returned, with a slot for each tensor.
    types: list[TensorType]  # Of the outputs.
    bases: dict[int, int]  # For each output that shares an operand's memory, that operand.
    written: tuple[int, ...]
    ops: tuple[Any, ...]
    makes_leaf: bool  # A result requires grad by itself, as with `requires_grad=True`.


class TorchCall:
    """`function` takes the operands, which are tensors of these types and numbers that are like these.

    Its pure form writes no operand. That returns the outputs: the new results, and then each written operand's values.
    The constructor raises what eager does for bad arguments. With `may_guess`, a call that needs data gets samples.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        operands: Sequence[TensorType | complex],
        autocast: Mapping[str, torch.dtype],
        *,
        may_guess: bool,
        advances_generator: bool = False,
    ) -> None:
        self.name, self.operands = name, tuple(operands)
        self.advances_generator = advances_generator  # One of the user's, so it has to run even if nothing reads it.
        self._function, self._autocast = function, autocast
        self._sample: Make | None = None
        try:
            with faking():
                self._seen = self._observe(contiguous)
        except Untraceable:
            raise
        except Exception as error:
            if not may_guess:
                raise
            self._seen = self._observe_samples(error)
        self.written, self.makes_leaf = self._seen.written, self._seen.makes_leaf
        self.reads_addresses = any(map(reads_addresses, self._seen.ops))
        self.is_pointwise = [torch.Tag.pointwise in op.tags for op in self._seen.ops] == [True] and not self.written
        self._picked = [at for at, leaf in enumerate(self._seen.leaves) if isinstance(leaf, _Output)]
        self.outputs: list[TensorType] = [*self._seen.types, *(self.tensor(at) for at in self.written)]
        self.is_random = any(torch.Tag.nondeterministic_seeded in op.tags for op in self._seen.ops)
        # Other data may give other shapes, so each call has to be checked.
        self.is_guess = self._sample is not None or not all(isinstance(x, TensorType) for x in self.operands)

    def tensor(self, position: int) -> TensorType:
        kind = self.operands[position]
        assert isinstance(kind, TensorType)
        return kind

    def examples(self, make: Make = contiguous) -> list[Any]:
        return [make(x) if isinstance(x, TensorType) else x for x in self.operands]

    def returned(self, operands: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """What the function returns, with these operands and outputs in the place of its tensors."""
        given = {_Operand: operands, _Output: outputs}
        leaves = [given[type(x)][x.position] if type(x) in given else x for x in self._seen.leaves]
        return tree_unflatten(leaves, self._seen.spec)

    def pure(self, *operands: Any) -> list[Tensor]:
        if self.written:
            operands = tuple(x.clone() if at in self.written else x for at, x in enumerate(operands))
        returned = self._run(operands)
        leaves = [returned] if isinstance(returned, Tensor) else tree_leaves(returned)
        return [*(leaves[at] for at in self._picked), *(operands[at] for at in self.written)]

    def __call__(self, *operands: Any) -> list[Tensor]:
        outputs = self.pure(*operands)
        if self.is_guess and [(x.shape, x.dtype) for x in outputs] != [kind[:2] for kind in self.outputs]:
            raise NotImplementedError(
                f"the shape or dtype that {self.name} returns depends on the data, which thunder.jit cannot trace. "
                'Use thunderfx or torch.compile(fn, backend="thunder_fuser").'
            )
        return outputs

    @property
    def bases(self) -> dict[int, int]:
        """For each output that may share an operand's memory, that operand. Contiguous ones allow the most views."""
        return self._seen.bases

    @property
    def is_library_call(self) -> bool:
        """It is a single op of which no compiler would fuse a part, such as a histogram or a grouped matmul."""
        if len(self._seen.ops) != 1 or not self.operands or self.bases or self.written:
            return False
        (op,) = self._seen.ops
        return not ({torch.Tag.pointwise, torch.Tag.core} & {*op.tags} or has_decomposition(op))

    @cached_property
    def is_always_view(self) -> bool:
        """Each output is a view, whatever the strides are."""
        if self.is_guess or len(self.bases) < len(self.outputs) or not self._seen.ops:
            return False
        return (other := self._with_gaps) is not None and other.bases == self.bases

    @cached_property
    def same_as(self) -> dict[int, int]:
        """For each output that is an operand itself, whatever the strides are, that operand."""
        if self.is_guess or not self.bases or self.name == "to_dense":  # Its operand may be sparse at run time.
            return {}
        same = []
        for make in (contiguous, with_gaps):
            with faking():
                outputs = self.pure(*(given := self.examples(make))) if self._with_gaps else []
            same.append({(at, base) for at, base in self.bases.items() if outputs and outputs[at] is given[base]})
        return dict(same[0] & same[1])

    @cached_property
    def _with_gaps(self) -> _Observation | None:
        try:
            with faking():
                return self._observe(with_gaps)
        except Exception:  # It takes only some strides, as `view` does.
            return None

    @cached_property
    def sources(self) -> list[frozenset[int]]:
        """For each output, the operands that autograd links it to."""
        inexact = [at for at, x in enumerate(self.operands) if isinstance(x, TensorType) and x.is_inexact]
        if (linked := self._linked(inexact)) is not None:
            return linked
        # An op may reject one operand that requires grad. If that one does, the call has to raise as in eager.
        alone = {at: self._linked([at]) for at in inexact}
        accepted = [linked for linked in alone.values() if linked is not None]
        rejected = frozenset(at for at, linked in alone.items() if linked is None)
        found = [frozenset().union(*(linked[at] for linked in accepted)) for at in range(len(self.outputs))]
        pairs = zip(found, self.outputs, strict=True)
        return [known | rejected if known or (kind.is_inexact and not any(found)) else known for known, kind in pairs]

    @cached_property
    def untracked_writes(self) -> set[int]:
        """The operands that it writes behind autograd's back, as it does running statistics."""
        try:
            with self._without_data(), torch.enable_grad():
                given = self.examples(self._sample or contiguous)
                tracked = (at for at, x in enumerate(given) if isinstance(x, Tensor) and self.tensor(at).is_inexact)
                for at in (at for at in tracked if at not in self.written):
                    given[at].requires_grad_()
                returned = tree_leaves(self._run(given))
        except Exception:
            return set()
        returns_others = any(isinstance(x, Tensor) and not any(x is y for y in given) for x in returned)
        return {at for at in self.written if returns_others and not given[at].requires_grad}

    def _linked(self, tracked: Sequence[int]) -> list[frozenset[int]] | None:
        """`sources`, if only the `tracked` operands require grad. None if the call then raises."""
        try:
            with self._without_data(), torch.enable_grad():
                given = self.examples(self._sample or contiguous)
                positions = {id(given[at].requires_grad_()): at for at in tracked}
                return [
                    frozenset(positions[id(x)] for x in _autograd_leaves(y) if id(x) in positions)
                    for y in self.pure(*given)
                ]
        except Exception:
            return None

    @contextmanager
    def _without_data(self) -> Iterator[None]:
        if self._sample is None:
            with faking():
                yield
        else:
            with apart_from_the_caller(), torch.random.fork_rng(devices=[]):
                yield

    def _run(self, operands: Sequence[Any]) -> Any:
        is_off = not self._autocast and not any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        with nullcontext() if is_off else _autocasting(self._autocast_for(operands)):
            return self._function(*operands)

    def _autocast_for(self, operands: Sequence[Any]) -> Mapping[str, torch.dtype]:
        """A sample is on the CPU, where it gets the autocast of the device that it stands for."""
        for x, kind in zip(operands, self.operands, strict=True):
            if isinstance(kind, TensorType) and x.device.type != kind.device.type:
                return {"cpu": self._autocast[kind.device.type]} if kind.device.type in self._autocast else {}
        return self._autocast

    def _observe(self, make: Make) -> _Observation:
        given = self.examples(make)
        tensors = {at: x for at, x in enumerate(given) if isinstance(x, Tensor)}
        before = [_metadata(x) for x in tensors.values()]
        with torch.no_grad(), OpRecorder() as recorder:
            leaves, spec = tree_flatten(self._run(given))
        if any(x.requires_grad for x in tensors.values()):
            raise Untraceable(f"{self.name} makes a tensor require grad, which thunder.jit cannot trace")
        if before != [_metadata(x) for x in tensors.values()]:
            raise Untraceable(
                f"{self.name} changes a tensor's shape or strides in place, which thunder.jit cannot trace"
            )
        written = tuple(at for at, x in tensors.items() if any(_share_memory(x, y) for y in recorder.written))
        makes_leaf = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves)
        types: list[TensorType] = []
        bases = {}
        for index, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                continue
            if not is_strided(leaf) or leaf.is_quantized:
                raise NotStrided(f"{self.name} returns a sparse, nested or quantized tensor")
            base = next((at for at, x in tensors.items() if _share_memory(x, leaf)), None)
            if base in written:
                if leaf is not given[base]:
                    raise Untraceable(f"{self.name} returns a view of a tensor that it writes")
                leaves[index] = _Operand(base)
                continue
            if base is not None:
                bases[len(types)] = base
            leaves[index] = _Output(len(types))
            types.append(TensorType.of(leaf))
        return _Observation(spec, leaves, types, bases, written, tuple(recorder.ops), makes_leaf)

    def _observe_samples(self, error: Exception) -> _Observation:
        """For a call that reads data, or has no meta kernel. Different data have to give the same types."""
        found: list[tuple[Make, _Observation]] = []
        devices = [x.device for x in self.operands if isinstance(x, TensorType)]
        rejection = error
        for make in SAMPLES if devices else ():
            try:
                with apart_from_the_caller(), torch.random.fork_rng(devices=[]):
                    found.append((make, self._observe(make)))
            except Untraceable:
                raise
            except Exception as eagers:
                rejection = eagers
        if not found and not isinstance(error, NEEDS_DATA):
            raise rejection from None
        if not found or any(seen.types != found[0][1].types for _, seen in found) or not _has_tensors(found[0][1]):
            cause = "returns a shape or a number that depends on the data, which thunder.jit cannot trace"
            raise Untraceable(f"{self.name} {cause}") from None
        self._sample, seen = found[0]
        device = next((device for device in devices if device.type != "cpu"), devices[0])
        return replace(seen, types=[TensorType(kind.shape, kind.dtype, device) for kind in seen.types])


def _has_tensors(seen: _Observation) -> bool:
    """Whether the call gives tensors and nothing else. A number would hold only for the sample."""
    are_tensors = all(x is None or isinstance(x, _Operand | _Output) for x in seen.leaves)
    return are_tensors and bool(seen.types or seen.written)


def _metadata(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset(), id(x.untyped_storage())


def _share_memory(x: Tensor, y: Tensor) -> bool:
    return is_strided(y) and x.untyped_storage() is y.untyped_storage()


def _autograd_leaves(x: Tensor) -> Iterator[Tensor]:
    if x.requires_grad and x.grad_fn is None:
        yield x
    seen, pending = set(), [x.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable


@contextmanager
def _autocasting(dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    """By device type. Unlike `torch.autocast` it needs no such device, and caches no converted weight."""
    outer = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")}
    was_caching = torch.is_autocast_cache_enabled()

    def enter(states: Mapping[str, tuple[bool, torch.dtype]], caches: bool) -> None:
        torch.set_autocast_cache_enabled(caches)
        for kind, (is_enabled, dtype) in states.items():
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)

    enter({kind: (kind in dtypes, dtypes.get(kind, dtype)) for kind, (_, dtype) in outer.items()}, False)
    try:
        yield
    finally:
        enter(outer, was_caching)
