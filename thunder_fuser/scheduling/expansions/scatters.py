"""The forms of a scatter.

    selects   A few values along the axis: each element of the result compares its position with every index.
    direct    The base is copied, or written in place, and each value is then stored or added by an atomic.
    sorted    For sums that have to repeat: the indices are sorted, and each position sums its run of values in order.

Stores that have to repeat are direct too. Each first looks up the last value for its position, so duplicates agree.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...indexing.sizes import is_static, known_equal, lower, upper
from ...ir import OPS, Kind, Node
from .builder import ExpandingBuilder

_SEGMENTED = {"add": "segment_sum", "mul": "segment_prod"}


def scatter(g: ExpandingBuilder, node: Node, base: Node, values: Node, *indices: Node) -> Node:
    axes, combine = node.attrs["axes"], node.attrs["combine"]
    if not values.numel:
        return base
    may_collide = any(upper(values.shape[axis]) > 1 for axis in axes)
    order_shows = combine == "set" or (combine in _SEGMENTED and base.dtype.is_floating_point)
    needs_order = may_collide and order_shows and (node.attrs["ordered"] or not g.settings.atomics)
    is_in_place = node in g.in_place and not (needs_order and combine != "set")
    if not is_in_place and _has_few_values(g, base, values, axes):
        return _as_selects(g, base, values, indices[0], axes[0], combine)
    if needs_order:
        rows = _Rows.of(g, base, values, indices, axes)
        if combine != "set":
            return g.apply(combine, base, rows.unflattened(_sorted(g, _SEGMENTED[combine], rows), base))
        values = rows.unflattened(_last_for_each_position(g, rows), values)
    return _direct(g, base, values, indices, axes, combine, in_place=is_in_place)


def _direct(
    g: ExpandingBuilder,
    base: Node,
    values: Node,
    indices: Sequence[Node],
    axes: Sequence[int],
    combine: str,
    *,
    in_place: bool = False,
) -> Node:
    """The result takes over the memory of its base."""
    return g.scatter(
        base if in_place else g.private_copy(base), values, *indices, axes=axes, combine=combine, ordered=False
    )


def _checked(g: ExpandingBuilder, index: Node, size: int, dtype: torch.dtype) -> Node:
    """`index` in `dtype`. Taking it from an iota makes the kernel check that it is below `size`."""
    return g.take(g.count(size, dtype), index, axis=0)


def _index_dtype(count: int) -> torch.dtype:
    return torch.int32 if upper(count) < 2**31 - 2**16 else torch.int64


# ---- Selects


def _has_few_values(g: ExpandingBuilder, base: Node, values: Node, axes: Sequence[int]) -> bool:
    (axis, *others), most = axes, g.target.tuning.expansions.max_selects
    is_whole = all(at == axis or known_equal(size, base.shape[at]) for at, size in enumerate(values.shape))
    return not others and is_whole and is_static(values.shape[axis]) and values.shape[axis] <= most


def _as_selects(g: ExpandingBuilder, base: Node, values: Node, index: Node, axis: int, combine: str) -> Node:
    size, every_axis = base.shape[axis], range(len(base.shape))
    positions = g.along(g.count(size, _index_dtype(size)), base.shape, axis)
    index = _checked(g, index, size, positions.dtype)
    for at in range(values.shape[axis]):
        wanted, value = (
            g.broadcast(g.narrow(x, axis, at, at + 1), shape=base.shape, axes=list(every_axis)) for x in (index, values)
        )
        base = g.where(g.eq(positions, wanted), value if combine == "set" else g.apply(combine, base, value), base)
    return base


# ---- Forms that repeat bit for bit


@dataclass(frozen=True)
class _Rows:
    """The scatter with one index: row `n` of `values` goes to row `keys[n]` of a base that has `count` rows."""

    g: ExpandingBuilder
    order: list[int]  # The axes that make the rows, and then those along which no index changes.
    values: Node
    keys: Node
    count: int

    @staticmethod
    def of(g: ExpandingBuilder, base: Node, values: Node, indices: Sequence[Node], axes: Sequence[int]) -> _Rows:
        index_on = dict(zip(axes, indices, strict=True))
        columns = [
            axis
            for axis, size in enumerate(values.shape)
            if axis not in axes
            and known_equal(size, base.shape[axis])
            and all(_is_constant_along(g, x, axis) for x in indices)
        ]
        keyed = [axis for axis in range(len(base.shape)) if axis not in columns]
        shape, count = tuple(values.shape[axis] for axis in keyed), math.prod(base.shape[axis] for axis in keyed)
        dtype = _index_dtype(count)
        keys = None
        for at, axis in enumerate(keyed):
            if axis in index_on:
                index = index_on[axis]
                for column in columns:
                    index = g.narrow(index, column, 0, 1)
                position = _checked(g, g.reshape(index, shape=shape), base.shape[axis], dtype)
            else:
                position = g.along(g.count(shape[at], dtype), shape, at)
            step = g.reshape(g.iota(length=1, start=base.shape[axis], step=0, dtype=dtype), shape=())
            keys = position if keys is None else g.add(g.mul(keys, step), position)
        assert keys is not None
        order, flat_shape = [*keyed, *columns], (keys.numel, *(values.shape[axis] for axis in columns))
        rows = g.reshape(g.permute(values, order=order), shape=flat_shape)
        return _Rows(g, order, rows, g.reshape(keys, shape=flat_shape[:1]), count)

    def unflattened(self, rows: Node, like: Node) -> Node:
        permuted = self.g.reshape(rows, shape=[like.shape[axis] for axis in self.order])
        return self.g.permute(permuted, order=[self.order.index(axis) for axis in range(len(self.order))])


def _is_constant_along(g: ExpandingBuilder, index: Node, axis: int) -> bool:
    while OPS[index.op].kind is Kind.ELEMENTWISE and len(operands := {x for x in index.args if x.shape}) == 1:
        (index,) = operands
    if index.op == "broadcast":
        axes = index.attrs["axes"]
        return axis not in axes or _is_constant_along(g, index.args[0], axes.index(axis))
    return known_equal(index.shape[axis], 1) or (
        index in g.input_strides and known_equal(g.input_strides[index][axis], 0)
    )


def _last_for_each_position(g: ExpandingBuilder, rows: _Rows) -> Node:
    numbers = g.count(rows.keys.numel, _index_dtype(rows.keys.numel))
    nothing = g.full(g.constant(0, numbers.dtype), shape=(rows.count,))
    last = _direct(g, nothing, numbers, [rows.keys], [0], "maximum")
    return g.take(rows.values, g.take(last, rows.keys, axis=0), axis=0)


def _sorted(g: ExpandingBuilder, op: str, rows: _Rows) -> Node:
    # A radix sort takes a pass for each byte of the keys.
    keys = g.cast(rows.keys, dtype=torch.int16) if upper(rows.count) < 2**15 else rows.keys
    order = g.call("argsort", keys)
    ordered_keys = g.take(g.stored_operand(order), order, axis=0)
    bounds = g.call("searchsorted", ordered_keys, g.count(rows.count + 1, keys.dtype))
    ordered_keys = g.stored_operand(bounds)
    bounds = g.cast(bounds, dtype=_index_dtype(keys.numel))
    starts, stops = g.narrow(bounds, 0, 0, rows.count), g.narrow(bounds, 0, 1, rows.count + 1)
    return _reduce_runs(g, op, g.take(rows.values, order, axis=0), ordered_keys, starts, stops)


def _reduce_runs(
    g: ExpandingBuilder, op: str, values: Node, keys: Node, starts: Node, stops: Node, scale: int = 1
) -> Node:
    """One index may be very common, as a padding token is. So each aligned run of equal keys is reduced first.

    A range then takes whole runs from those results, and single values only at its ends. Each of `values` stands for
    `scale` keys.
    """
    run = g.target.tuning.expansions.run_length
    if lower(values.shape[0]) <= 2 * run:
        return g.apply(op, values, starts, stops, axis=0)
    runs, reach = values.shape[0] // run, run * scale
    first_key, last_key = (g.narrow(keys, 0, at, (runs - 1) * reach + at + 1, reach) for at in (0, reach - 1))
    run_starts = g.count(runs, starts.dtype, step=run)
    run_stops = g.where(g.eq(first_key, last_key), g.add(run_starts, run), run_starts)
    of_runs = g.apply(op, values, run_starts, run_stops, axis=0)

    first_run = g.div(g.add(starts, run - 1), run)
    stop_run = g.maximum(g.div(stops, run), first_run)
    is_short = g.eq(first_run, stop_run)
    head = g.apply(op, values, starts, g.where(is_short, stops, g.mul(first_run, run)), axis=0)
    middle = _reduce_runs(g, op, of_runs, keys, first_run, stop_run, reach)
    tail = g.apply(op, values, g.where(is_short, stops, g.mul(stop_run, run)), stops, axis=0)
    join = "add" if op == "segment_sum" else "mul"
    return g.apply(join, g.apply(join, head, middle), tail)
