"""Runs the forward or the backward of a program, through a whole launcher for the sizes that keep coming."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from ...host import Launchers
from ...ir.graph import Shape
from ...program import Program, Value
from .host_code import Step, host_function, listing_at
from .sizes import Key

# A launcher costs as much host time as it saves in about a hundred calls. So where sizes change, a set of them has to
# have come this often, and in this share of all calls.
_CALLS_BEFORE_LAUNCHER = 3
_LEAST_SHARE = 1 / 24
_MAX_LAUNCHED_KEYS = 16
_MAX_COUNTED_KEYS = 1024


class Direction:
    """It is called as the result of `host_function` is."""

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Value],
        symbols: Sequence[str],
        steps: Sequence[Step],
        outputs: Sequence[Sequence[Value]],
        promised_strides: Mapping[Value, Shape],
        debug: Any,
    ) -> None:
        self.inputs = [value for value in inputs if value not in program.formulas]  # Those that a call passes.
        self._by_steps = host_function(program, self.inputs, symbols, steps, outputs, promised_strides)
        flat_outputs = [value for group in outputs for value in group]
        self._listing_at = partial(
            listing_at, program, self.inputs, steps=steps, outputs=flat_outputs, promised_strides=promised_strides
        )
        self._groups = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, outputs))])]
        self.outputs, self.debug, self._symbols = flat_outputs, debug, symbols
        self._has_fixed_sizes = not program.counts  # Otherwise the data decide some of them.
        self._launchers: dict[Key, Launchers] = {}
        self._calls: Counter[Key] = Counter()  # Those that found no launcher.

    def __call__(self, args: list[Any], key: Key) -> list[Any]:
        launchers = self._launchers.get(key) or self._launchers_for(key)
        if launchers is None or (launch := launchers.find(args)) is None:
            return self._by_steps(args, key)
        return self.grouped(launch(), key)

    def grouped(self, outputs: list[Any], key: Key) -> list[Any]:
        """What a call returns, from its outputs in one list."""
        return [*map(outputs.__getitem__, self._groups), key]

    def _launchers_for(self, key: Key) -> Launchers | None:
        if not self._has_fixed_sizes or len(self._launchers) >= _MAX_LAUNCHED_KEYS:
            return None
        if len(self._calls) >= _MAX_COUNTED_KEYS:
            self._calls.clear()
        self._calls[key] += 1
        if key and self._calls[key] < max(_CALLS_BEFORE_LAUNCHER, _LEAST_SHARE * self._calls.total()):
            return None
        sizes = dict(zip(self._symbols, key, strict=True))
        return self._launchers.setdefault(key, Launchers(partial(self._listing_at, sizes), self.debug))
