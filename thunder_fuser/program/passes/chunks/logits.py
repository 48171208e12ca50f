"""Follows the result of a product through all that reads it, and checks that no step mixes its rows."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Container
from enum import Enum, auto

from ....indexing.sizes import known_equal
from ....ir import Kind
from ....ir.graph import WIDE_NUMBERS
from ...ops import COPIES, has_kind, is_op
from ...statements import Op, Product, Program, Statement, Value
from .rows import MOVING, NotRowwise, Rows, require


class Readers:
    def __init__(self, program: Program) -> None:
        self.statements, self.returned = program.statements, set(program.returned)
        self.position = {statement: at for at, statement in enumerate(program.statements)}
        self.positions_reading: dict[Value, list[int]] = defaultdict(list)
        for at, statement in enumerate(program.statements):
            for value in statement.inputs:
                self.positions_reading[value].append(at)
        self._products = {s.id: s for s in program.statements if isinstance(s, Product)}

    def current(self, product: Product) -> Product:
        """A merge of its operands with others replaces a product by a statement with the same id."""
        require(product.id in self._products, "the product is gone")
        return self._products[product.id]


class End(Enum):
    """How a statement takes the class axis or the rows away."""

    ROW_NUMBER = auto()  # A reduction over the classes, or one class of each row.
    TOTAL = auto()  # A sum over the classes and over rows, as for the gradient of a temperature.
    CLASS_SUM = auto()  # A sum over the rows, as for the gradient of a bias.
    ROW_PRODUCT = auto()  # A product over the classes, as for the gradient of the layer's input.
    CLASS_PRODUCT = auto()  # A product over the rows, as for the gradient of its weight.


class LogitsFlow:
    """`statements` are all that read a wide tensor, in order. Each makes another one, or is one of the `ends`.

    It gives up at a statement whose id is among `layer_ids`, and so does not follow a residual stream to its end.
    """

    def __init__(self, product: Product, readers: Readers, layer_ids: Container[int] = ()) -> None:
        self.product, (self.logits,) = product, product.results
        self.row_count = math.prod(self.logits.shape[:-1])
        self.wide = {self.logits: Rows(len(self.logits.shape) - 1)}
        self.statements: list[Statement] = []
        self.ends: dict[Statement, End] = {}
        pending, last = list(readers.positions_reading[self.logits]), -1
        while pending:
            if (position := heapq.heappop(pending)) == last:
                continue
            statement, last = readers.statements[position], position
            require(statement.id not in layer_ids, "a further layer reads the product")
            self.statements.append(statement)
            outcome = self._outcome(statement)
            if isinstance(outcome, End):
                self.ends[statement] = outcome
                continue
            self.wide[statement.results[0]] = outcome
            for reader in readers.positions_reading[statement.results[0]]:
                heapq.heappush(pending, reader)
        require(readers.returned.isdisjoint(self.wide), "the logits are returned")

    @property
    def is_loss(self) -> bool:
        return End.ROW_NUMBER in self.ends.values()

    def _outcome(self, statement: Statement) -> Rows | End:
        if isinstance(statement, Product):
            return self._product(statement)
        if not (isinstance(statement, Op) and statement.fusible and statement.recomputable):
            raise NotRowwise("a call reads the logits")
        op, (rows, *others) = statement, (self.wide[value] for value in statement.inputs if value in self.wide)
        require(all(map(rows.is_same, others)), "an op combines different rows")
        if is_op(op, *COPIES) or has_kind(op, Kind.ELEMENTWISE):
            return rows
        require(op.operands[0] in self.wide and not others, "the logits are an index or a filling")
        if op.name in MOVING:
            return rows.in_result(op)
        if op.name == "broadcast" and known_equal(op.inputs[0].numel, op.result.numel):
            return rows.reshaped(op.inputs[0], op.result)
        if op.name == "gather" and op.attrs["axis"] == rows.class_axis:
            one_each = rows.with_one_class(op.inputs[0].shape)
            require(known_equal(op.result.shape, one_each), "a gather does not take one class from each row")
            return End.ROW_NUMBER
        require(has_kind(op, Kind.REDUCTION), f"{op.name} reads the logits")
        return _reduction(op, rows)

    def _product(self, product: Product) -> End:
        left, right = self.wide.get(product.left), self.wide.get(product.right)
        require(product.bias is None and not product.is_transposed and not (left and right), "it is no gradient")
        rank = len(product.left.shape)
        if left and left.is_same(Rows(rank - 1)):
            return End.ROW_PRODUCT
        sums_over_rows = left.is_same(Rows(0)) if left else right and right.is_same(Rows(1))
        require(rank == 2 and sums_over_rows, "it is no gradient")
        return End.CLASS_PRODUCT


def _reduction(op: Op, rows: Rows) -> End:
    axes = op.attrs["axes"]
    if axes == (rows.class_axis,):
        return End.ROW_NUMBER
    require(op.name == "sum" and op.result.dtype in WIDE_NUMBERS, "a reduction mixes rows")
    if rows.class_axis in axes:
        return End.TOTAL
    assert rows.class_axis is not None
    require(known_equal(op.result.numel, op.inputs[0].shape[rows.class_axis]), "a sum takes only some of the rows")
    return End.CLASS_SUM
