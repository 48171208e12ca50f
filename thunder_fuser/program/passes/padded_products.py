"""Pads a large 16-bit product with zeros, so that the rows of all its matrices start at multiples of 16 bytes.

    z = call linear(x[8192, 768], w[50257, 768])    ->    wide = call matrix_product(x, permute(pad(w)))
                                                          z = clone(slice(wide))

cuBLAS has only slow kernels for other rows. The padding and the slice are ordinary ops, which join the kernels around
the product. So the logits of such a vocabulary are copied only if they are returned, and their gradient is made padded.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeGuard

from ... import debug_options
from ...indexing.sizes import is_static, known_equal, typical
from ...ir.graph import NARROW_FLOATS, Shape
from ..builder import ProgramBuilder
from ..dataflow import producers
from ..ops import is_op
from ..products import can_be_rewritten, matrix_product
from ..statements import Op, Product, Program, Statement, Value
from ..storage import Storage

_MULTIPLE = 8
# On an H100, cuBLAS reaches about 750 TFLOP/s with aligned rows, and 250 with rows of 30,522. At an estimated 2.5 TB/s,
# copying a byte costs what aligning this many operations saves.
_MIN_FLOPS_PER_BYTE = 150
_MIN_FLOPS = 10**10  # An estimate for the H100: a smaller product would gain less than the further launches cost.


@dataclass(frozen=True)
class _Matrix:
    """A tensor whose last axis is a row in memory, read as a matrix or as the transpose of one."""

    tensor: Value
    is_transposed: bool = False

    @property
    def shape(self) -> Shape:
        return self.oriented((math.prod(self.tensor.shape[:-1]), self.tensor.shape[-1]))

    def padded(self, b: ProgramBuilder, padding: Shape) -> Value:
        matrix = self.tensor if len(self.tensor.shape) == 2 else b.reshape(self.tensor, shape=self.oriented(self.shape))
        matrix = _padded(b, matrix, self.oriented(padding))
        return b.permute(matrix, order=(1, 0)) if self.is_transposed else matrix

    def oriented(self, pair: Shape) -> Shape:
        return pair[::-1] if self.is_transposed else pair


def pad_products(program: Program) -> Program:
    if "padded_matmul" in debug_options.current().disable or not any(map(_is_large, program.statements)):
        return program
    padder = _Padder(program)
    new = {call.id: padder.product(call) for call in program.statements if _is_large(call)}
    new |= {op.id: padder.column_sum(op) for op in program.statements if op.backward and is_op(op, "sum")}
    return program.with_statements(each for old in program.statements for each in new.get(old.id, [old]))


def _is_large(call: Statement) -> TypeGuard[Product]:
    if not (isinstance(call, Product) and call.left.dtype in NARROW_FLOATS and can_be_rewritten(call)):
        return False
    return 2 * typical(call.results[0].numel * call.left.shape[-1]) >= _MIN_FLOPS


class _Padder:
    """Each reader gets ops of its own. They are equal where they pad the same tensor, and a later pass merges them."""

    def __init__(self, program: Program) -> None:
        self._made_by, self._storage = producers(program.statements), Storage(program)
        self._with_longer_rows: set[Value] = set()  # The backward's tensors that are padded along each row alone.

    def product(self, call: Product) -> list[Statement]:
        left, right = self._matrix(call.left), self._matrix(call.right, call.is_transposed)
        (rows, inner), (_, columns) = left.shape, right.shape
        # A size is padded only if it is the length of some matrix's rows.
        more_rows = _shortfall(rows) if left.is_transposed else 0
        more_inner = _shortfall(inner) if right.is_transposed or not left.is_transposed else 0
        more_columns = _shortfall(columns)
        if not _pays((rows, inner, columns), (more_rows, more_inner, more_columns)):
            return [call]

        b, (result,), operands = ProgramBuilder(), call.results, []
        for matrix, padding in (left, (more_rows, more_inner)), (right, (more_inner, more_columns)):
            operands.append(matrix.padded(b, padding))
            more_stored_rows, more_in_each_row = matrix.oriented(padding)
            if call.backward and more_in_each_row and not more_stored_rows:
                self._with_longer_rows.add(matrix.tensor)
        operands += [_padded(b, call.bias, (more_columns,))] if call.bias else []
        wide = replace(result.like(), shape=(rows + more_rows, columns + more_columns))
        b.append(Product(name="matrix_product", function=matrix_product, operands=tuple(operands), results=(wide,)))
        kept = b.slice(wide, start=(0, 0), stop=(rows, columns), step=(1, 1)) if more_rows or more_columns else wide
        kept = kept if len(result.shape) == 2 else b.reshape(kept, shape=result.shape)
        # Eager's result has no gaps. In the forward, where the caller may get it, it is no part of a larger tensor.
        if more_columns or (more_rows and not call.backward):
            b.clone(kept)
        return b.in_place_of(call)

    def column_sum(self, op: Op) -> list[Statement]:
        """A bias's gradient reads the padded cotangent too, or else the cotangent would be stored in both forms."""
        (summed,) = op.inputs
        if len(summed.shape) < 2 or op.attrs["axes"] != tuple(range(len(summed.shape) - 1)):
            return [op]
        cast = self._made_by.get(summed)
        is_cast = is_op(cast, "cast") and not any(map(self._storage.is_written, (summed, *cast.inputs)))
        matrix = self._matrix(cast.inputs[0] if cast and is_cast else summed)
        if matrix.is_transposed or matrix.tensor not in self._with_longer_rows:
            return [op]
        b, columns = ProgramBuilder(), summed.shape[-1]
        wide = matrix.padded(b, (0, _shortfall(columns)))
        sums = b.sum(b.cast(wide, dtype=summed.dtype) if is_cast else wide, axes=(0,))
        b.slice(sums, start=(0,), stop=(columns,), step=(1,))
        return b.in_place_of(op)

    def _matrix(self, value: Value, is_transposed: bool = False) -> _Matrix:
        """It looks through views, so that all who read a tensor can share its padding."""
        while not self._storage.is_written(value):
            view = self._made_by.get(value)
            if is_op(view, "permute") and view.attrs["order"] == (1, 0):
                is_transposed = not is_transposed
            elif not (is_op(view, "alias", "reshape") and known_equal(view.inputs[0].shape[-1:], value.shape[-1:])):
                break
            value = view.inputs[0]
        return _Matrix(value, is_transposed)


def _shortfall(size: int) -> int:
    return -size % _MULTIPLE if is_static(size) else 0


def _pays(sizes: Shape, padding: Shape) -> bool:
    """It assumes the worst: that each matrix with a padded size is read and written once more."""
    (m, k, n), (more_m, more_k, more_n) = map(typical, sizes), padding
    matrices = (m * k, more_m + more_k), (k * n, more_k + more_n), (m * n, more_m + more_n)
    moved_bytes = sum(4 * elements for elements, grows in matrices if grows)
    return moved_bytes > 0 and 2 * m * k * n >= _MIN_FLOPS_PER_BYTE * moved_bytes


def _padded(b: ProgramBuilder, x: Value, padding: Shape) -> Value:
    return b.pad(x, 0, widths=tuple((0, count, 0) for count in padding)) if any(padding) else x
