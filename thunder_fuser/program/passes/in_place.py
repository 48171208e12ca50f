"""Has a write that changes only a part of a tensor, such as one to a KV cache, store just that part.

    new = scatter(cache, k, at)             new = scatter(cache, k, at)
    y = call attention(q, new)      ->      cache2 = write(new, cache)
    cache2 = write(new, cache)              y = call attention(q, cache2)

Nothing else reads the scatter then, so the compiler does it in place. A slice that is replaced becomes a scatter too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch

from ...indexing.sizes import known_equal
from ..builder import ProgramBuilder
from ..dataflow import producers
from ..ops import alias_in_place_of, is_always_view, is_op
from ..statements import Call, Op, Program, Scalar, Statement, Value
from ..storage import Storage

_RENAMES = ("alias", "contiguous", "lay_out")  # Their result has the elements of their first operand.
_CHEAP_TO_COPY = 1 << 22  # Bytes that take no longer to copy than a kernel takes to launch.


@dataclass(frozen=True)
class _Update:
    """`op` gives `base` with `values` at some positions."""

    op: Op
    base: Value
    values: Value
    indices: Mapping[int, Value] = field(default_factory=dict)  # By axis.
    ranges: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # A start and a step, by axis.
    attrs: Mapping[str, Any] = field(default_factory=lambda: {"combine": "set", "ordered": False})
    axes: Sequence[int] | None = None  # The axes of the base that the values and indices have, if not all.


def scatter_in_place(program: Program) -> Program:
    writes = [op for op in program.forward if is_op(op, "write") and op.fusible]
    if not writes:
        return program
    finder = _Finder(program)
    edits: dict[Statement, list[Statement]] = {}
    hoisted: set[Value] = set()
    for write in writes:
        updates = finder.updates(write)
        if not updates or not finder.may_hoist(updates, write):
            continue
        target = updates[0].base
        for update in updates:
            builder = ProgramBuilder()
            builder.source = update.op.source
            target = builder.write(finder.scatter(builder, update, target), target, **write.attrs)
            edits[update.op] = [*builder.statements, alias_in_place_of(update.op, target)]
            hoisted.add(update.op.result)
        edits[write] = [alias_in_place_of(write, target)]
    for op in program.forward:
        if is_op(op, *_RENAMES) and finder.unrenamed(op.result) in hoisted:
            edits[op] = [alias_in_place_of(op, op.inputs[0])]
    return program.with_statements(new for old in program.statements for new in edits.get(old, [old]))


class _Finder:
    def __init__(self, program: Program) -> None:
        self._storage, self._made_by = Storage(program), producers(program.forward)
        self._statements = program.statements
        self._position = {statement: at for at, statement in enumerate(program.statements)}
        self._returned = set(map(self._storage.root, program.returned))
        self._readers: dict[Value, list[Statement]] = defaultdict(list)  # By root.
        for statement in program.statements:
            # A change of layout may copy its first operand, and so reads that one.
            read = () if is_op(statement, "alias") else statement.inputs[: 1 if is_op(statement, *_RENAMES) else None]
            for value in read:
                self._readers[self._storage.root(value)].append(statement)

    def unrenamed(self, value: Value) -> Value:
        """The result of the update that `value` is another name of. Any other value is returned as it is."""
        source = value
        while is_op(maker := self._made_by.get(source), *_RENAMES):
            source = maker.inputs[0]
        return source if self._parts(source) else value

    def updates(self, write: Op) -> list[_Update]:
        """The updates that lead from the target to the source, in order. There are none if anything else intervenes."""
        value, target = write.inputs
        found: list[_Update] = []
        while self._storage.first_name(value) is not self._storage.first_name(target):
            if (update := self._update(value)) is None:
                return []
            found.insert(0, update)
            value = update.base
        return found

    def may_hoist(self, updates: Sequence[_Update], write: Op) -> bool:
        """Whether each version of the tensor is read only while the target would hold it, and by whoever can tell."""
        first, last, target = self._position[updates[0].op], self._position[write], write.inputs[1]
        if any(first < self._position[reader] < last for reader in self._readers[self._storage.root(target)]):
            return False
        later_writes = (self._position[s] for s in self._readers[self._storage.root(target)] if s.written)
        end = min((at for at in later_writes if at > last), default=len(self._statements))
        for (_, until), update in zip(pairwise([*(self._position[u.op] for u in updates), end]), updates, strict=True):
            version = update.op.result
            if version in self._returned or version in self._storage.written:
                return False
            for reader in self._readers[version]:
                is_by_address = isinstance(reader, Call) and reader.reads_addresses
                if reader.backward or self._position[reader] > until or is_by_address:
                    return False
        # Each update takes a launch, where one kernel could rewrite a small tensor whole.
        calls = sum(not statement.fusible for statement in self._statements[first:last])
        return len(updates) <= 2 * (calls + 1) or target.typical_bytes > _CHEAP_TO_COPY

    def scatter(self, builder: ProgramBuilder, update: _Update, base: Value) -> Value:
        own = range(len(base.shape)) if update.axes is None else update.axes
        sizes = dict(zip(own, update.values.shape, strict=True))
        shape = tuple(sizes.get(axis, 1) for axis in range(len(base.shape)))

        def lifted(x: Value) -> Value:
            if update.axes is None:
                return x
            if is_op(maker := self._made_by.get(x), "broadcast"):  # The compiler looks for a single one.
                return builder.broadcast(maker.inputs[0], shape=shape, axes=[own[at] for at in maker.attrs["axes"]])
            return builder.broadcast(x, shape=shape, axes=tuple(own))

        indices = {axis: lifted(index) for axis, index in update.indices.items()}
        for axis, (start, step) in update.ranges.items():
            line = builder.iota(length=shape[axis], start=start, step=step, dtype=torch.int64, device=base.device)
            indices[axis] = builder.broadcast(line, shape=shape, axes=(axis,))
        axes = sorted(indices)
        return builder.scatter(base, lifted(update.values), *map(indices.get, axes), **{**update.attrs, "axes": axes})

    def _update(self, value: Value) -> _Update | None:
        update = self._parts(self.unrenamed(value))
        return update and (self._within_slice(update) or update)

    def _parts(self, value: Value) -> _Update | None:
        op = self._made_by.get(value)
        if is_op(op, "scatter"):
            base, values, *indices = op.inputs
            return _Update(op, base, values, dict(zip(op.attrs["axes"], indices, strict=True)), attrs=op.attrs)
        if not is_op(op, "where") or op.operands != op.inputs or op.inputs[2].shape != value.shape:
            return None
        # A slice is replaced by `where(pad(full(True), False), pad(part), base)`.
        mask, padded = map(self._made_by.get, op.inputs[:2])
        if not (
            is_op(mask, "pad") and is_op(padded, "pad") and is_op(ones := self._made_by.get(mask.inputs[0]), "full")
        ):
            return None
        widths = padded.attrs["widths"]
        if not (_is_literal(ones.operands[0], True) and _is_literal(mask.operands[1], False)):
            return None
        if not known_equal(mask.attrs["widths"], widths) or any(min(width) < 0 for width in widths):
            return None
        ranges = {at: (width[0], width[2] + 1) for at, width in enumerate(widths) if not known_equal(width, (0, 0, 0))}
        return _Update(op, op.inputs[2], padded.inputs[0], ranges=ranges) if ranges else None

    def _within_slice(self, outer: _Update) -> _Update | None:
        """As for `cache[layer, :, at] = k`, the new slice may be the old one with an update of its own."""
        inner = self._update(self._unreshaped(outer.values)) if outer.ranges else None
        if inner is None or not is_op(view := self._made_by.get(self._unreshaped(inner.base)), "slice"):
            return None
        is_of_base = known_equal(self._derivation(view.inputs[0]), self._derivation(outer.base))
        if not is_of_base or not known_equal(view.result.shape, outer.values.shape):
            return None
        selected = zip(view.attrs["start"], view.attrs["step"], strict=True)
        if not all(known_equal(pair, outer.ranges.get(axis, (0, 1))) for axis, pair in enumerate(selected)):
            return None
        axes = _kept_axes(outer.values.shape, inner.base.shape)
        if axes is None or any(axes[axis] in outer.ranges for axis in (*inner.indices, *inner.ranges)):
            return None
        return replace(
            inner,
            op=outer.op,
            base=outer.base,
            indices={axes[axis]: index for axis, index in inner.indices.items()},
            ranges={**outer.ranges, **{axes[axis]: pair for axis, pair in inner.ranges.items()}},
            axes=axes if inner.axes is None else [axes[axis] for axis in inner.axes],
        )

    def _derivation(self, value: Value) -> tuple[Any, ...]:
        """The same for two views that are taken alike, which no pass has merged yet."""
        value = self._storage.first_name(self.unrenamed(value))
        if is_op(view := self._made_by.get(value), "slice", "reshape"):
            return *self._derivation(view.inputs[0]), tuple(view.attrs.items())
        return (value,)

    def _unreshaped(self, value: Value) -> Value:
        """The value as it was before axes of size 1 were added or dropped."""
        while is_op(maker := self._made_by.get(value), "alias", "reshape") and is_always_view(maker):
            value = maker.inputs[0]
        return value


def _is_literal(operand: Any, value: bool) -> bool:
    return isinstance(operand, Scalar) and operand.source is value


def _kept_axes(shape: Sequence[int], squeezed: Sequence[int]) -> list[int] | None:
    """For each axis of `squeezed`, the axis of `shape` that it is. The others have size 1, and come early."""
    axes: list[int] = []
    for axis in reversed(range(len(shape))):
        if len(axes) < len(squeezed) and known_equal(shape[axis], squeezed[-1 - len(axes)]):
            axes.insert(0, axis)
    return axes if len(axes) == len(squeezed) else None
