"""Makes a matmul that sums over a single element a multiplication, which joins the work around it.

y = call bmm(x[8, 32, 1], w[8, 1, 64])    ->    y = mul(broadcast(x), broadcast(w))

Such are the angles of a rotary embedding, and a weight's gradient for one row.
"""

from __future__ import annotations

from ...indexing.sizes import known_equal
from ...ir.graph import FLOATS
from ..builder import ProgramBuilder
from ..ops import CONTIGUOUS, is_torch_call
from ..statements import Program, Statement


def multiply_outer_products(program: Program) -> Program:
    return program.with_statements([new for statement in program.statements for new in _rewritten(statement)])


def _is_outer_product(call: Statement) -> bool:
    if not is_torch_call(call, "mm", "bmm", "matmul") or len(call.inputs) != 2:
        return False
    values = (*call.inputs, *call.results)
    are_alike = len({(x.dtype, x.device) for x in values}) == 1 and values[0].dtype in FLOATS
    are_matrices = all(x.fusible and len(x.shape) >= 2 and x.numel for x in values)
    return are_alike and are_matrices and known_equal(call.inputs[0].shape[-1], 1)


def _rewritten(call: Statement) -> list[Statement]:
    if not _is_outer_product(call):
        return [call]
    b, (result,) = ProgramBuilder(), call.results
    rank = len(result.shape)
    factors = (b.broadcast(x, shape=result.shape, axes=tuple(range(rank - len(x.shape), rank))) for x in call.inputs)
    b.lay_out(b.mul(*factors), layout=CONTIGUOUS)
    return b.in_place_of(call)
