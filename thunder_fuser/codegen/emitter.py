"""Turns terms into statements. Each goes to the outermost open scope in which all its index variables have values.

    for each position i, for each lane e:          t0 = rsqrtf(sum0.value())
        x[i * 8 + e] * rsqrt(sum)           ->     for i: v0 = load<8>(x, i * 8)
                                                          for e: v0[e] * t0

So a row's statistics leave the loop over the row, and the loads of neighbouring lanes become one vector access.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from ..indexing import Expr, Var
from ..ir import OPS
from ..ir.graph import NARROW_FLOATS
from ..scheduling.arguments import VECTOR_BYTES
from ..scheduling.loops.lanes import Lanes, VectorAccess
from ..scheduling.loops.terms import Term, substitute_predicate, topological_order
from . import elementwise, intrinsics
from .builder import KernelBuilder, Scope
from .indices import index_expression, placeholder
from .kernel_ir.expressions import Cast, Expression, Literal, Subscript, Variable, as_expression, select
from .kernel_ir.printer import format_expression
from .kernel_ir.types import BOOL, INDEX, INT64, Accumulator, Each, Packed, Vec, computed_type, stored_type

MAX_INLINE_WIDTH = 44  # An expression that prints as more characters than this gets a variable.
_PHILOX_BLOCK = 4  # The generator makes this many numbers at a time.


# ---- Values


def emit_values(builder: KernelBuilder, roots: Sequence[Term]) -> list[Expression]:
    """An expression for each root, valid in the current scope. A short one with one user is inlined into it."""
    order = topological_order(roots, builder.knows)
    homes = {term: builder.outermost_scope_for(term.variables) for term in order}
    uses = Counter([*roots, *(arg for term in order for arg in term.args)])
    used_in = {arg: homes[term] for term in order for arg in term.args}
    values: dict[Term, Expression] = {}

    def value_of(term: Term) -> Expression:
        return values[term] if term in values else builder.known(term)

    for term in order:
        value = _expression(builder, term, [value_of(arg) for arg in term.args])
        has_one_user_in_its_scope = uses[term] == 1 and homes[term] is used_in.get(term, builder.scope)
        if not (_is_free(term, value) or (has_one_user_in_its_scope and _can_inline(term, value))):
            with builder.at(homes[term]):
                value = _name(builder, term, value)
        values[term] = value
    return [value_of(root) for root in roots]


def _is_free(term: Term, value: Expression) -> bool:
    """Whether it costs nothing to repeat the value at each use."""
    return term.op == "constant" or isinstance(value, Variable | Literal | Subscript)


def _can_inline(term: Term, value: Expression) -> bool:
    """A load stays ahead of the stores that follow it, and a checked index needs a variable to be an index."""
    return term.op not in ("load", "checked") and len(format_expression(value)) <= MAX_INLINE_WIDTH


def _name(builder: KernelBuilder, term: Term, value: Expression) -> Variable:
    if term.op == "checked":
        variable = builder.temporary("picked", value, INDEX)
        builder.bind(term.detail[0], variable)
    else:
        variable = builder.temporary("t", value, computed_type(term.dtype))
    builder.scope.known[term] = variable
    return variable


def _expression(builder: KernelBuilder, term: Term, args: list[Expression]) -> Expression:
    """`Term` describes each of these ops and its `detail`."""
    detail = term.detail
    match term.op:
        case "constant":
            return elementwise.literal(detail, term.dtype)
        case "scalar":
            passed = torch.float64 if term.dtype.is_floating_point else torch.int64
            return elementwise.cast(builder.parameters.scalar(detail), passed, term.dtype)
        case "load":
            pointer = builder.parameters.input(detail.node)
            return intrinsics.load(pointer, builder.index(detail.offset), (), builder.predicate(detail.predicate))
        case "index":
            return Cast(INT64, builder.index(detail))
        case "select":
            predicate = builder.predicate(detail)
            return args[0] if predicate is None else select(predicate, args[0], args[1])
        case "uniform":
            return intrinsics.uniform(args[0], args[1], builder.index(detail))
        case "checked":
            index, conditions = detail
            checked = builder.checked_index(args[0], index.extent)
            predicate = builder.predicate(conditions)
            return checked if predicate is None else select(predicate, checked, 0)
        case "segment":
            return _reduce_segment(builder, None, term, args)
        case "logistic":
            return intrinsics.approx_falling_logistic(args[0])
        case "coarse_tanh":
            return elementwise.cast(intrinsics.coarse_tanh(args[0]), torch.float32, term.dtype)
        case "after":
            return args[0]
        case "reduced":
            return builder.resolve(builder.results[detail[0]])
        case "named":
            return builder.resolve(detail)
    if _scales_a_scalar(term):
        # Such a factor is mostly a count of elements. As a literal it would tie the source to one size.
        for position, arg in enumerate(term.args):
            if arg.op == "constant":
                args[position] = builder.parameters.factor(elementwise.rounded(arg.detail, arg.dtype), term.dtype)
    return elementwise.apply(term, args)


def _scales_a_scalar(term: Term) -> bool:
    if term.op not in ("mul", "div") or term.variables or term.dtype not in (torch.float32, torch.float64):
        return False
    return sum(arg.op == "constant" for arg in term.args) == 1


def depends_on_reductions(terms: Iterable[Term]) -> bool:
    return any(term.op == "reduced" for term in topological_order(terms))


# ---- Vectors


def vector_access_of(lanes: Lanes, term: Term) -> tuple[VectorAccess, Expr] | None:
    """If one access loads `term` for all lanes: that access, and a lane's place in it."""
    return None if term.op != "load" or _has_lane_index(lanes, term) else lanes.vector_access(term.detail)


def _has_lane_index(lanes: Lanes, load: Term) -> bool:
    return any(lanes.lane in checked.variables for checked in load.args)


def shape_of(access: VectorAccess) -> intrinsics.AccessShape:
    is_aligned = access.align * access.node.dtype.itemsize >= min(access.nbytes, VECTOR_BYTES)
    return (access.width,) if is_aligned else (access.width, access.align)


def packed_type_of(access: VectorAccess) -> Packed:
    return Packed(stored_type(access.node.dtype), access.width)


def load_vector(builder: KernelBuilder, access: VectorAccess) -> Expression:
    pointer = builder.parameters.input(access.node)
    return intrinsics.load(pointer, builder.index(access.base), shape_of(access), builder.predicate(access.predicate))


@contextmanager
def each_lane(builder: KernelBuilder, lanes: Lanes | None, roots: Sequence[Term]) -> Iterator[list[Expression]]:
    """Opens the loop over a vector's lanes, if it has several, and gives the value of each root in it."""
    if lanes is None or lanes.lane is None:
        yield emit_values(builder, roots)
        return
    lane = lanes.lane
    # This walks down from the roots, and stops at each term that is provided ahead of the loop.
    topological_order(roots, lambda term: _provide_ahead(builder, lanes, lane, term))
    with builder.unrolled_loop(lane):
        yield emit_values(builder, roots)


def _provide_ahead(builder: KernelBuilder, lanes: Lanes, lane: Var, term: Term) -> bool:
    """Computes all lanes of `term` ahead of the lane loop, where that pays. False if the loop has to compute it."""
    if lane not in term.variables or builder.knows(term):
        return True
    home = builder.outermost_scope_for(term.variables - {lane})
    if found := vector_access_of(lanes, term):
        access, place = found
        emit_values(builder, term.args)
        home.known[term] = _loaded(builder, home, access)[index_expression(place)]
    elif term.op == "load" and not _has_lane_index(lanes, term) and (covering := lanes.covering_vectors(term.detail)):
        emit_values(builder, term.args)
        elements = [_loaded(builder, home, access)[place] for access, place in covering]
        by_lane = tuple(condition for condition in term.detail.predicate if lane in condition.variables)
        with builder.at(home):
            vector = builder.declare("v", Vec(computed_type(term.dtype), lane.extent))
            zero = elementwise.literal(0, term.dtype)
            for at, element in enumerate(elements):
                is_inside = builder.predicate(substitute_predicate(by_lane, {lane: Expr(constant=at)}))
                builder.assign(vector[at], element if is_inside is None else select(is_inside, element, zero))
        home.known[term] = vector[placeholder(lane)]
    elif term.op == "segment" and all(lane not in bound.variables for bound in term.args):
        with builder.at(home):
            _reduce_segment(builder, lanes, term, emit_values(builder, term.args))
    elif term.op == "uniform" and _draws_whole_blocks(term, lane):
        seed, offset, *_ = emit_values(builder, term.args)
        draw = intrinsics.uniform(seed, offset, builder.index(term.detail - lane.expr), lane.extent)
        with builder.at(home):
            home.known[term] = builder.temporary("random", draw)[placeholder(lane)]
    elif home is not builder.scope and _is_worth_hoisting(term):
        with builder.at(home):
            vector = builder.declare("v", Vec(computed_type(term.dtype), lane.extent))
            with each_lane(builder, lanes, [term]) as (value,):
                builder.assign(vector[builder.value_of(lane)], value)
        home.known[term] = vector[placeholder(lane)]
    else:
        return False
    return True


def _loaded(builder: KernelBuilder, home: Scope, access: VectorAccess) -> Expression:
    if not builder.knows(access):
        with builder.at(home):
            home.known[access] = builder.temporary("v", load_vector(builder, access))
    return builder.known(access)


def _reduce_segment(
    builder: KernelBuilder, lanes: Lanes | None, term: Term, bounds: Sequence[Expression]
) -> Expression:
    """Emits the loop of a `segment` term. With `lanes`, which have to share their bounds, one loop serves them all."""
    loop, lane = term.detail, lanes.lane if lanes else None
    batch, state = Var("b", builder.target.tuning.lowering.segment_batch), state_of_one_value(loop.op, term.dtype)
    builder.widen_index(loop.variable.extent + batch.extent)
    with builder.at(builder.scope if lane else builder.outermost_scope_for(term.variables)):
        limit = builder.size("members", loop.variable.extent)
        start, stop = (builder.temporary("bound", intrinsics.clamped_index(bound, limit)) for bound in bounds)
        total = builder.declare("total", Each(state, lane.extent) if lane else state)
        own = total[placeholder(lane)] if lane else total
        with (
            builder.strided_loop("first", start, stop, as_expression(batch.extent)) as first,
            builder.unrolled_loop(batch) as at,
        ):
            # Past the end it repeats the last member and adds nothing, so that no branch holds the next loads back.
            exists = builder.define("exists", first + at < stop, BOOL)
            builder.define_index(loop.variable, select(exists, first + at, stop - 1))
            with each_lane(builder, lanes, [loop.body]) as (value,):
                identity = elementwise.literal(int(loop.op == "segment_prod"), term.dtype)
                builder.run(intrinsics.accumulate(builder.resolve(own), select(exists, value, identity)))
        builder.scope.known[term] = result = intrinsics.read_result(own, "value", state.element)
    return result


def state_of_one_value(op: str, dtype: torch.dtype) -> Accumulator:
    """The type of the state of a scan or a segmented op."""
    return Accumulator(OPS[op].cuda, computed_type(dtype), (), dtype.itemsize)


def _is_worth_hoisting(term: Term) -> bool:
    """A hoisted term takes a register for each lane. Indices and widened 16-bit values are cheaper to compute again."""
    widens = term.op == "cast" and term.args[0].dtype in NARROW_FLOATS and term.dtype == torch.float32
    return not widens and term.op not in ("index", "checked", "named")


def _draws_whole_blocks(term: Term, lane: Var) -> bool:
    first = term.detail - lane.expr
    is_gathered = lane in first.variables or any(lane in arg.variables for arg in term.args)
    return not is_gathered and first.multiple_of % _PHILOX_BLOCK == 0 and lane.extent % _PHILOX_BLOCK == 0
