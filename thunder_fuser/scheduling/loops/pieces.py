"""Splits axes at the boundaries of cats and pads, so that each select can be decided at compile time.

    before:  for j in range(128):  y[j] = -x[j + 64] if j < 64 else x[j - 64]
    after:   for k in range(64):   y[k] = -x[k + 64];  y[k + 64] = x[k]

The axis `j` has become `piece * 64 + k`. One thread takes the same `k` in every piece, in unrolled code.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from ...indexing import Expr, Var, extent_of
from ...indexing.sizes import common_factor, is_static
from .domain import Domain

# A thread holds the operands of all its pieces at once, so their number is bounded.
MAX_PIECES = 12


def split_into_pieces(
    domain: Domain, candidates: Sequence[Var], most: int = MAX_PIECES
) -> tuple[Domain, tuple[Var, ...]]:
    """The domain with some of `candidates` split, the innermost first, and the axes that count the pieces."""
    piece_axes: list[Var] = []
    for axis in reversed(candidates):
        width = functools.reduce(common_factor, _boundaries(domain, axis), axis.extent)
        pieces = axis.extent // width
        if not is_static(pieces) or pieces == 1 or extent_of(piece_axes) * pieces > most:
            continue
        at = domain.axes.index(axis)
        if width > 1:
            domain = domain.split(axis, width)
        piece_axes.insert(0, domain.axes[at])
    return domain, tuple(piece_axes)


def _boundaries(domain: Domain, axis: Var) -> list[int]:
    """The positions at which a condition on `axis` alone changes its value."""
    branches = [branch for placement in domain.units.values() for branch in placement.branches]
    conditions = [condition for branch in branches for condition in branch if condition.variables == {axis}]
    boundaries = []
    for condition in conditions:
        step = condition.coefficient(axis)
        if step > 0:  # axis - 64 >= 0 starts to hold at 64.
            boundaries.append(abs(condition.constant))
        elif step < 0:  # 63 - axis >= 0 stops holding at 64.
            boundaries.append(abs(condition.constant + 1))
        else:  # The axis is inside a quotient or a remainder, so the value may change anywhere.
            boundaries.append(1)
    return boundaries


def values_of_pieces(piece_axes: Sequence[Var]) -> list[dict[Var, Expr]]:
    """For each piece, the constants that `piece_axes` take. Without such axes there is one piece."""
    combinations = itertools.product(*(range(axis.extent) for axis in piece_axes))
    return [{axis: Expr(constant=at) for axis, at in zip(piece_axes, each, strict=True)} for each in combinations]
