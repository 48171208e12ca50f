"""Conversions between flat positions and indices with several axes, and predicates on positions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from .expr import Expr, Var, total
from .sizes import always_at_least, is_static, lower, typical, upper

# A predicate holds where each of its expressions is at least zero.
Predicate = tuple[Expr, ...]
ALWAYS: Predicate = ()
NEVER: Predicate = (Expr(constant=-1),)


def extent_of(axes: Iterable[Var]) -> int:
    """The number of points that `axes` span together."""
    return math.prod(axis.extent for axis in axes)


def typical_extent(axes: Iterable[Var]) -> int:
    """What a heuristic goes by. For static sizes it is `extent_of`."""
    return math.prod(typical(axis.extent) for axis in axes)


def flatten(index: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The position of `index` in row-major order."""
    return total(position * math.prod(shape[axis + 1 :]) for axis, position in enumerate(index))


def unflatten(flat: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    """The inverse of `flatten`. The outermost axis takes no remainder, which keeps its size out of the source."""
    outermost = next((axis for axis, size in enumerate(shape) if upper(size) > 1), None)
    quotients = [flat // math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple(q if axis == outermost else q % shape[axis] for axis, q in enumerate(quotients))


def unravel(flat: Expr, axes: Sequence[Var]) -> dict[Var, Expr]:
    """The value of each axis at position `flat` of their row-major order."""
    return dict(zip(axes, unflatten(flat, [axis.extent for axis in axes]), strict=True))


def at_least_zero(expr: Expr) -> Predicate:
    """The simplest predicate that `expr >= 0`."""
    if lower(expr.low) >= 0:
        return ALWAYS
    if upper(expr.high) < 0:
        return NEVER
    # Dropping terms too small to matter makes a condition the same for all lanes: 8 * i + e >= 64 is i >= 8.
    for step in sorted({abs(c) for _, c in expr.terms if is_static(c)}, reverse=True):
        coarse = expr // step
        if all(expr.coefficient(atom) for atom, _ in coarse.terms):
            return (coarse,)
    return (expr,)


def conjunction(conditions: Iterable[Expr]) -> Predicate:
    """The predicate that all `conditions` are at least zero. Of two that differ by a constant, the stricter stays."""
    strictest: dict[object, Expr] = {}
    for condition in conditions:
        for simplified in at_least_zero(condition):
            if upper(simplified.high) < 0:
                return NEVER
            key: object = simplified.terms
            known = strictest.get(key)
            if known is not None and not always_at_least(known.constant, simplified.constant):
                if always_at_least(simplified.constant, known.constant):
                    continue
                key = simplified  # Which is the stricter depends on the sizes, so both stay.
            strictest[key] = simplified
    return tuple(sorted(strictest.values(), key=lambda condition: condition.key))
