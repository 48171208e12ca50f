"""Writes the statements of one chunk. A wide tensor becomes a matrix there, and a number for each row a vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ....indexing.sizes import known_equal
from ....ir import Kind
from ....ir.graph import NARROW_FLOATS
from ...builder import ProgramBuilder
from ...ops import COPIES, has_kind
from ...products import matrix_product
from ...statements import Call, Op, Operand, Product, Statement, Value
from . import calls
from .logits import End
from .rows import MOVING, NotRowwise, Rows, require
from .surroundings import Surroundings


class Chunk:
    """The product, the kernels of the loss, and the products of the gradient, which has overwritten the logits.

    `parts` has this chunk's share of each end. For a `CLASS_PRODUCT` that is the sum so far, which `earlier` continues.
    """

    def __init__(self, around: Surroundings, start: int, stop: int, earlier: Chunk | None) -> None:
        self._around, self._flow, self._length = around, around.flow, stop - start
        self._sums = earlier.parts if earlier else {}
        self._sliced: dict[Value, Value] = {}
        self._whole: dict[Value, Value] = {}
        self._made: dict[tuple[Value, Rows], Value] = {}
        self.parts: dict[Statement, Value] = {}
        self._b = b = around.new_builder()

        product = self._flow.product
        x, weight = self._slice(around.as_matrix(product.left)), around.weight()
        logits = replace(self._flow.logits.like(), shape=(self._length, weight.shape[1]))
        bias = [around.given(product.bias)] if product.bias else []
        self._call(matrix_product, [x, weight, *bias], [logits])
        self._logits = logits
        if self._ends(End.ROW_PRODUCT, End.CLASS_PRODUCT):
            self._reduce_ahead()
        self._finish()

        rest, b.statements, b.source = b.statements, [], product.source
        given = self._sliced | self._whole
        self._call_for_views(calls.chunk_inputs, given, sliced=len(self._sliced), start=start, stop=stop)
        self.statements = [*b.statements, *rest]

    def _ends(self, *kinds: End) -> list[Any]:
        return [end for end, kind in self._flow.ends.items() if kind in kinds]

    def _reduce_ahead(self) -> None:
        """A kernel overwrites its input only if it reads that in no other order, so some ends get an earlier region.

        A gather always does. The reductions do if a sum over the rows keeps them out of the gradient's kernel anyway.
        """
        ahead = [op for op in self._ends(End.ROW_NUMBER, End.TOTAL) if op.name == "gather" or self._ends(End.CLASS_SUM)]
        for op in ahead:
            self._row_end(op)
        self._end_region(list(self.parts))

    def _finish(self) -> None:
        ahead = set(self.parts)
        products: list[Product] = self._ends(End.ROW_PRODUCT, End.CLASS_PRODUCT)
        for op in self._ends(End.ROW_NUMBER, End.TOTAL):
            self._row_end(op)
        self.parts |= {op: self._class_sum(op) for op in self._ends(End.CLASS_SUM)}
        wide = {p: self._of_logits(p.left if p.left in self._flow.wide else p.right) for p in products}
        match list(set(wide.values())):
            case [gradient] if gradient is not self._logits and _is_like(gradient, self._logits):
                wide = dict.fromkeys(wide, self._b.write(gradient, self._logits, differentiable=False))
        self._end_region([end for end in self.parts if end not in ahead])
        for product in products:
            self._b.source = product.source
            is_by_row = self._flow.ends[product] is End.ROW_PRODUCT
            self.parts[product] = (self._row_product if is_by_row else self._class_product)(product, wide[product])

    def _row_end(self, op: Op) -> Value:
        if op in self.parts:
            return self.parts[op]
        rows, x = self._flow.wide[op.inputs[0]], self._of_logits(op.inputs[0])
        if op.name == "gather":
            index = self._column(op.inputs[1], rows)
            self.parts[op] = self._b.reshape(self._apply(op, x, index, axis=1), shape=(self._length,))
        else:
            self.parts[op] = self._apply(op, x, **{**op.attrs, "axes": (1,)})
        return self.parts[op]

    def _class_sum(self, op: Op) -> Value:
        x = self._inside_cuts(self._of_logits(op.inputs[0]), self._flow.wide[op.inputs[0]], 0)
        return self._apply(op, x, axes=(0,))

    def _row_product(self, product: Product, wide: Value) -> Value:
        (whole,) = product.results
        part = replace(whole.like(), shape=(self._length, whole.shape[-1]))
        function = matrix_product if whole.dtype == wide.dtype else calls.unrounded_product
        self._call(function, [wide, self._around.given(product.right)], [part])
        return part

    def _class_product(self, product: Product, wide: Value) -> Value:
        if product.left in self._flow.wide:
            factors = [wide, self._slice(self._around.given(product.right))]
        else:
            factors = [self._slice(self._around.transposed(product.left)), wide]
        (whole,) = product.results
        total = replace(whole.like(), dtype=torch.float32 if whole.dtype in NARROW_FLOATS else whole.dtype)
        if product in self._sums:
            self._call(calls.sum_over_rows, [*factors, self._sums[product]], [total], writes=(2,), aliases=((0, 2),))
        else:
            self._call(calls.sum_over_rows, factors, [total])
        return total

    # The values of the program, as this chunk sees them.

    def _of_logits(self, value: Value) -> Value:
        return self._value(value, self._flow.wide[value])

    def _value(self, value: Value, rows: Rows) -> Value:
        """It also has the rows that `rows.cuts` leave out. Their numbers mean nothing, and reach no result."""
        if (value, rows) not in self._made:
            self._made[value, rows] = self._make(value, rows)
        return self._made[value, rows]

    def _make(self, value: Value, rows: Rows) -> Value:
        require(self._flow.wide.get(value, rows).is_same(rows), "an op combines different rows")
        if value is self._flow.logits:
            return self._logits
        if rows.class_axis is None and value not in self._around.from_logits:
            return self._slice(self._around.for_each_row(value, rows.cuts))
        op = self._around.maker(value)
        if op in self._flow.ends:
            is_its_row = rows.is_same(Rows(None, self._flow.wide[op.inputs[0]].cuts))
            require(self._flow.ends[op] is End.ROW_NUMBER and is_its_row, "a row needs the numbers of others")
            return self._row_end(op)
        if op.name in COPIES:
            return self._value(op.inputs[0], rows)
        if has_kind(op, Kind.ELEMENTWISE):
            operands = [self._operand(x, rows) for x in op.operands]
            return self._apply(op, *operands, **op.attrs)
        if op.name in MOVING:
            return self._moved(op, rows)
        if op.name in ("broadcast", "full"):
            return self._broadcast(op, rows)
        if op.name == "scatter" and op.attrs["axes"] == (rows.class_axis,):
            return self._scatter(op, rows)
        raise NotRowwise(f"the result of {op.name} is as large as the logits")

    def _operand(self, operand: Operand, rows: Rows) -> Operand:
        if isinstance(operand, Value) and operand.shape:
            return self._value(operand, rows)
        source = operand if isinstance(operand, Value) else operand.source
        if not isinstance(source, Value):
            return operand
        return self._shared(source) if isinstance(operand, Value) else replace(operand, source=self._shared(source))

    def _moved(self, op: Op, rows: Rows) -> Value:
        before = rows.in_operand(op)
        x, axis = self._value(op.inputs[0], before), rows.class_axis
        if op.name in ("reshape", "permute"):
            return x
        filling = [self._operand(operand, rows) for operand in op.operands[1:]]
        if axis is not None and not known_equal(x.shape[1], op.result.shape[axis]):
            if op.name == "pad":
                x = self._apply(op, x, *filling, widths=((0, 0, 0), op.attrs["widths"][axis]))
            else:
                start, stop = op.attrs["start"][axis], op.attrs["stop"][axis]
                x = self._apply(op, x, start=(0, start), stop=(self._length, stop), step=(1, 1))
        return self._inside_cuts(x, before, *filling) if op.name == "pad" and rows.cut_of(op) else x

    def _inside_cuts(self, x: Value, rows: Rows, elsewhere: Operand | int) -> Value:
        if not rows.cuts:
            return x
        is_kept = self._slice(self._around.is_kept(rows.cuts))
        return self._b.where(self._b.broadcast(is_kept, shape=x.shape, axes=(0,)), x, elsewhere)

    def _broadcast(self, op: Op, rows: Rows) -> Value:
        small, axis = op.operands[0], rows.class_axis
        shape = (self._length,) if axis is None else (self._length, op.result.shape[axis])
        if not isinstance(small, Value) or not small.shape:
            return self._b.full(self._operand(small, rows), shape=shape, device=op.device)
        if known_equal(small.numel, op.result.numel):
            return self._value(small, rows.reshaped(op.result, small))
        require(axis is not None, "a row needs the numbers of others")
        classes = dict(zip(op.attrs["axes"], small.shape, strict=True)).get(axis, 1)
        if not known_equal(classes, 1):
            require(known_equal(classes, small.numel), "a tensor is broadcast along only some of the rows")
            return self._b.broadcast(self._for_each_class(small), shape=shape, axes=(1,))
        if not known_equal(small.numel * shape[-1], op.result.numel):
            small = self._around.broadcast_to_rows(op, rows)
        return self._b.broadcast(self._value(small, Rows(None, rows.cuts)), shape=shape, axes=(0,))

    def _scatter(self, op: Op, rows: Rows) -> Value:
        """Such a scatter is the gradient of a gather that takes one class from each row."""
        base, values, index = op.inputs
        require(known_equal(index.shape, rows.with_one_class(base.shape)), "a scatter has more than a class a row")
        operands = self._value(base, rows), self._column(values, rows), self._column(index, rows)
        return self._apply(op, *operands, **{**op.attrs, "axes": (1,)})

    def _column(self, value: Value, rows: Rows) -> Value:
        return self._b.reshape(self._value(value, Rows(None, rows.cuts)), shape=(self._length, 1))

    def _for_each_class(self, value: Value) -> Value:
        """Positions cost a kernel nothing, so they are not passed to it."""
        op = self._around.made_by.get(value)
        if isinstance(op, Op) and op.name == "iota":
            return self._apply(op, **op.attrs)
        shared = self._shared(value)
        return shared if len(value.shape) == 1 else self._b.reshape(shared, shape=(value.numel,))

    def _slice(self, value: Value) -> Value:
        return self._sliced.setdefault(value, replace(value.like(), shape=(self._length, *value.shape[1:])))

    def _shared(self, value: Value) -> Value:
        """It passes through a call, or else the first chunk would compute it, and have other kernels than the rest."""
        value = self._around.given(value)
        return self._whole.setdefault(value, value.like()) if value.is_tensor else value

    # Statements.

    def _apply(self, op: Op, *operands: Operand, **attrs: Any) -> Value:
        self._b.source = op.source
        return self._b.apply(op.name, *operands, device=op.device, **attrs)

    def _end_region(self, ends: Sequence[Statement]) -> None:
        """Later ops read the logits under a new name, so none joins this region, and no other wide tensor is kept."""
        if not ends:
            return
        names = {value: value.like() for value in (self._logits, *(self.parts[end] for end in ends))}
        self._call_for_views(calls.chunk_results, names)
        self.parts |= {end: names[self.parts[end]] for end in ends}
        self._logits, self._made = names[self._logits], {}

    def _call_for_views(self, function: Callable[..., Any], views: dict[Value, Value], **attrs: Any) -> None:
        aliases = tuple((at, at) for at in range(len(views)))
        self._call(function, list(views), list(views.values()), aliases=aliases, attrs=attrs)

    def _call(
        self, function: Callable[..., Any], operands: Sequence[Value], results: Sequence[Value], **fields: Any
    ) -> None:
        add_call(self._b, function, operands, results, **fields)


def add_call(
    builder: ProgramBuilder,
    function: Callable[..., Any],
    operands: Sequence[Value],
    results: Sequence[Value],
    **fields: Any,
) -> None:
    """It is not recomputable, so that it stays in the forward even if only the backward reads its results."""
    call = Call(name=function.__name__, function=function, operands=tuple(operands), results=tuple(results), **fields)
    builder.append(replace(call, recomputable=False))


def _is_like(a: Value, b: Value) -> bool:
    return a.dtype == b.dtype and known_equal(a.shape, b.shape)
