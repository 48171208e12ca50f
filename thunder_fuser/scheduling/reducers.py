"""The reducers of the prelude: which one holds the state of a reduction, and how large that state is."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import torch

from ..indexing.integers import ceil_div, next_power_of_two
from ..ir import OPS, Node
from .loops.lanes import REGISTER_BYTES


@dataclass(frozen=True)
class Reducer:
    name: str  # That of its struct in prelude/reducers.cuh.
    dtype: torch.dtype  # What it accumulates in.
    parameters: tuple[int, ...] = ()  # Its template's further arguments.

    @property
    def takes_positions(self) -> bool:
        return self.name in ("ArgMax", "ArgMin", "Top")

    @property
    def _field_bytes(self) -> tuple[int, ...]:
        value = max(self.dtype.itemsize, REGISTER_BYTES)
        if self.name == "Top":
            return (torch.int64.itemsize,) * next_power_of_two(self.parameters[0])
        if self.takes_positions:
            return torch.int64.itemsize, value
        return (value,) * {"Moments": 3, "MaxSum": 2}.get(self.name, 1)

    @property
    def registers(self) -> int:
        return sum(self._field_bytes) // REGISTER_BYTES

    @property
    def nbytes(self) -> int:
        """Its size in memory, with padding. Every kernel has the C++ compiler check it."""
        alignment = max(self._field_bytes)
        return ceil_div(sum(self._field_bytes), alignment) * alignment


def reducers_of(operands: Mapping[Node, Hashable]) -> dict[Node, Reducer]:
    """The reducer of each reduction. Equal `operands` say that two of them reduce the same values in the same way."""
    has_sum_exp = {operand for unit, operand in operands.items() if unit.op == "sum_exp"}
    reducers = {}
    for unit, operand in operands.items():
        # A sum of exponentials tracks the maximum anyway.
        name = "MaxSum" if unit.op == "amax" and operand in has_sum_exp else OPS[unit.op].cuda.partition(".")[0]
        dtype = unit.args[0].dtype
        dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        reducers[unit] = Reducer(name, dtype, (unit.attrs["k"], unit.attrs["largest"]) if name == "Top" else ())
    return reducers


def state_words(reductions: Iterable[Node]) -> int:
    """The registers that these reductions need for one row. Those with the same reducer and operand share a state."""
    operands = {unit: (unit.args[0], unit.attrs["axes"]) for unit in reductions}
    states = {(reducer, operands[unit]) for unit, reducer in reducers_of(operands).items()}
    return sum(reducer.registers for reducer, _ in states)
