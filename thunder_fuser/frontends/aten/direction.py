"""Runs the forward or the backward of a program, through a whole launcher for the sizes that keep coming."""

from __future__ import annotations

from collections import Counter
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from ...host import Launchers
from .host_code import HostCode, host_function, listing_at
from .sizes import Key

# A launcher costs as much host time as it saves in about a hundred calls. So where sizes change, a set of them has to
# have come this often, and in this share of the calls that found none.
_CALLS_BEFORE_LAUNCHER = 3
_LEAST_SHARE = 1 / 24
_MAX_LAUNCHED_KEYS = 16
_MAX_COUNTED_KEYS = 1024


class Direction:
    """A call takes and returns what the function from `host_function` does."""

    def __init__(self, code: HostCode, debug: Any) -> None:
        self.inputs, self.outputs, self.debug = code.inputs, code.flat_outputs, debug
        self._code, self._by_steps = code, host_function(code)
        self._groups = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, code.outputs))])]
        self._has_fixed_sizes = not code.program.counts  # Otherwise the data decide some of them.
        self._launchers: dict[Key, Launchers] = {}
        self._calls: Counter[Key] = Counter()  # By key, the calls that found no launcher.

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
        return self._launchers.setdefault(key, Launchers(partial(listing_at, self._code, key), self.debug))
