"""Finds the casts of small weights that can share one launch, where each would else have its own before its matmul.

    a16 = cast(a); h = call mm(x, a16)             a16, b16 = region(a, b)
    b16 = cast(b); y = call mm(h, b16)      ->     h = call mm(x, a16); y = call mm(h, b16)

Autocast puts such a cast before each linear layer and convolution.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ..dataflow import producers
from ..ops import is_always_view, is_op
from ..statements import Program, Statement, Value
from ..storage import Storage

# An untimed estimate for an H100: a larger cast outlasts its launch, and its reader gains from finding it in L2.
_MAX_BYTES = 8 * 2**20
_MAX_CASTS = 256
_EARLY_SHARE = 0.01  # Of the arguments' bytes, so many may be held for longer than their readers need them.
_FEWEST_EARLY = 16  # That budget has to last for this many casts, or a few large ones would crowd out the small.


class CastBatches:
    """For the statements of one direction."""

    def __init__(self, program: Program, statements: Sequence[Statement]) -> None:
        storage, made_by, own = Storage(program), producers(program.statements), set(statements)
        weights = {x for x in program.arguments if x.is_float and x.shape and not storage.is_written(x)}

        def operands_of_calls(calls: Iterable[Statement]) -> Iterator[Value]:
            for value in (x for call in calls if not call.fusible for x in call.inputs):
                while is_always_view(maker := made_by.get(value)):
                    value = maker.inputs[0]
                yield value

        # For each tensor that a call reads, in order: its cast, and any op after that which fixes its strides.
        self._casts: dict[Value, list[Statement]] = {}
        for value in operands_of_calls(statements):
            ops = [made_by.get(value)]
            if is_op(ops[0], "contiguous", "lay_out") and len(ops[0].inputs) == 1:
                ops.insert(0, made_by.get(ops[0].inputs[0]))
            is_small = value.typical_bytes <= _MAX_BYTES and not storage.is_written(value)
            if is_small and is_op(ops[0], "cast") and ops[0].operands[0] in weights and own.issuperset(ops):
                self._casts[value] = [op for op in ops if op and op.fusible]
        self._saved = {x for x in operands_of_calls(program.backward) if x in made_by and not made_by[x].backward}
        self._budget = _EARLY_SHARE * sum(x.typical_bytes for x in program.arguments)

    def with_any_of(self, due: Sequence[Statement], pending: set[Statement]) -> list[Statement]:
        """The casts among `due`, and later ones that are worth making with them. It is empty if there are none such."""
        now = [op.results[0] for op in due if op.results[0] in self._casts]
        later, budget = [], self._budget
        for value, ops in self._casts.items() if now else ():
            # What the forward saves for the backward is held until then anyway.
            cost = 0 if value in self._saved else value.typical_bytes
            if cost <= min(budget, self._budget / _FEWEST_EARLY) and value not in now and pending.issuperset(ops):
                later.append(value)
                budget -= cost
        batch = (*now, *later[:_MAX_CASTS]) if later else ()
        return list(dict.fromkeys(op for value in batch for op in self._casts[value] if op in pending))
