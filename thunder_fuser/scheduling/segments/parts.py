"""Cuts a result that is stacked from several reductions into parts, each of which has one value for each row.

    before:  unit y[i, j] = first[i] * 2 if j == 0 else second[i] * 2
    after:   unit y[i, 0] = first[i] * 2
             unit y[i, 1] = second[i] * 2

The whole has an axis that the reductions lack, so it could not join their kernel. The parts can. That is how top-k
and a linear layer on several rows get their epilogues.
"""

from __future__ import annotations

from dataclasses import replace

from ...indexing import NEVER
from ...ir import Node
from ..loops.domain import Domain
from ..loops.pieces import split_into_pieces, values_of_pieces
from ..loops.problem import Problem

MAX_PARTS = 16


def parts_of(problem: Problem, unit: Node, domain: Domain) -> dict[Node, Domain]:
    """Copies of a stored unit that nothing reads, each with its loops. Empty unless it stores a stack."""
    is_output = unit.op == "clone" and unit not in problem.updates and unit not in problem.written_to
    returns_a_stack = is_output and unit.args[0] in problem.stacks
    scatters_a_stack = unit.op == "scatter" and unit.args[1] in problem.stacks
    if not (returns_a_stack or scatters_a_stack):
        return {}
    domain, piece_axes = split_into_pieces(domain, domain.axes, MAX_PARTS)
    axes = tuple(axis for axis in domain.axes if axis not in piece_axes)
    parts = {}
    for values in values_of_pieces(piece_axes) if piece_axes else ():
        part, placement = replace(unit), domain.units[unit].substitute(values)
        problem.written_to[part], problem.strides[part] = unit, problem.strides[unit]
        reads = tuple(read for read in placement.reads if read.predicate != NEVER)
        parts[part] = Domain(
            axes, {part: replace(placement, write=replace(placement.write, node=part), reads=reads)}, domain.boundary
        )
    return parts
