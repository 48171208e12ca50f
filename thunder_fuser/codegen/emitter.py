"""Turns terms into statements. Each goes to the outermost open scope that defines all its variables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ..indexing import Expr, Predicate, Var, extent_of, unravel
from ..ir import Node
from ..ir.graph import NARROW_FLOATS
from ..scheduling.loops.lanes import Lanes, VectorAccess
from ..scheduling.loops.terms import Term, topological_order
from . import expressions
from .expressions import computed_type, grouped, is_plain
from .kernel_ir import INDEX, Block, Declare, Do, Let, Repeat, Statement
from .resources import Resources

MAX_INLINE = 44  # Characters; a longer expression gets a name.


@dataclass
class Scope:
    parent: Scope | None
    body: list[Statement]
    sealed: bool = False  # Nothing may be moved out of it.
    variables: set[Var] = field(default_factory=set)
    known: dict[Hashable, str] = field(default_factory=dict)  # Code for terms and vector accesses.


class Emitter:
    def __init__(self, resources: Resources, simplify: bool) -> None:
        self.resources, self.simplify = resources, simplify
        self.scope = Scope(None, [], sealed=True)
        self.results: dict[Node, str] = {}  # Code for each finished reduction.
        self._names: dict[Var, str] = {}

    # ---- Statements

    def add(self, statement: Statement) -> None:
        self.scope.body.append(statement)

    @contextmanager
    def inside(self, block: Block, *, sealed: bool = False) -> Iterator[None]:
        """The block joins its parent only when it is closed, so that what is hoisted out of it comes before it."""
        with self._at(Scope(self.scope, block.body, sealed)):
            yield
        self.add(block)

    @contextmanager
    def _at(self, scope: Scope) -> Iterator[None]:
        previous, self.scope = self.scope, scope
        yield
        self.scope = previous

    def _scopes(self) -> Iterator[Scope]:
        scope: Scope | None = self.scope
        while scope:
            yield scope
            scope = scope.parent

    def _home(self, variables: frozenset[Var]) -> Scope:
        return next(scope for scope in self._scopes() if scope.sealed or not variables.isdisjoint(scope.variables))

    def lookup(self, key: Hashable) -> str | None:
        return next((scope.known[key] for scope in self._scopes() if key in scope.known), None)

    # ---- Indices

    def define(self, variable: Var | str, value: str) -> str:
        if isinstance(variable, Var):
            self.scope.variables.add(variable)
            self.resources.reach(variable.extent)
        self.add(Let(f"const {INDEX}", str(variable), value))
        return str(variable)

    def axis_values(self, flat: Expr, axes: Sequence[Var]) -> dict[Var, Expr]:
        """The axes in terms of `flat`. Without simplification they stay variables, for `spell_out` to define."""
        return unravel(flat, axes) if self.simplify else {}

    def spell_out(self, flat: Var, axes: Sequence[Var]) -> None:
        for at, axis in enumerate(() if self.simplify else axes):
            self._names[axis] = self.resources.name("axis")
            self.scope.variables.add(axis)
            self.define(self._names[axis], f"{flat} / {extent_of(axes[at + 1 :])} % {axis.extent}")

    def index(self, expr: Expr) -> str:
        self.resources.reach(expr.magnitude)
        return expr.format(lambda variable: self._names.get(variable, variable.name))

    def condition(self, predicate: Predicate) -> str:
        def compared(expr: Expr) -> str:
            if all(c < 0 for _, c in expr.terms):
                return f"{self.index(Expr(expr.terms) * -1)} < {expr.constant + 1}"
            return f"{self.index(Expr(expr.terms))} >= {-expr.constant}"

        for expr in predicate:
            self.resources.reach(expr.magnitude + 1)
        return " && ".join(map(compared, predicate))

    # ---- Values

    def values(self, roots: Sequence[Term]) -> list[str]:
        """Code for each root, valid in the current scope. A short expression with one user is folded into it."""
        order = topological_order(roots, lambda term: self.lookup(term) is not None)
        uses = Counter([*roots, *(arg for term in order for arg in term.args)])
        used_in = {arg: self._home(term.variables) for term in order for arg in term.args}
        folded: dict[Term, str] = {}
        for term in order:
            code = self._code(term, [folded.get(arg) or self.lookup(arg) or "" for arg in term.args])
            home = self._home(term.variables)
            movable = term.op not in ("load", "checked") and uses[term] == 1 and home is used_in.get(term, self.scope)
            if term.op == "constant" or is_plain(code) or (movable and len(code) <= MAX_INLINE):
                folded[term] = code
            elif term.op == "checked":
                home.known[term] = self._names[term.detail[0]] = self.resources.name("picked")
                home.body.append(Let(f"const {INDEX}", home.known[term], code))
            else:
                home.known[term] = self.resources.name("t")
                home.body.append(Let(f"const {computed_type(term.dtype)}", home.known[term], code))
        return [folded.get(root) or self.lookup(root) or "" for root in roots]

    def _code(self, term: Term, args: list[str]) -> str:
        detail = term.detail
        match term.op:
            case "constant":
                return expressions.literal(detail, term.dtype)
            case "scalar":
                passed = torch.float64 if term.dtype.is_floating_point else torch.int64
                return expressions.cast(self.resources.by_value(detail), passed, term.dtype)
            case "load":
                return self._load("", detail.node, detail.offset, detail.predicate)
            case "index":
                return f"int64({self.index(detail)})"
            case "select":
                return f"{self.condition(detail)} ? {grouped(args[0])} : {grouped(args[1])}"
            case "uniform":
                return f"uniform({args[0]}, {args[1]}, {self.index(detail)})"
            case "checked":
                call = f"checked_index<{INDEX}>({args[0]}, {self.resources.size('limit', detail[0].extent)})"
                return f"{self.condition(detail[1])} ? {call} : 0" if detail[1] else call
            case "after":
                return args[0]
            case "reduced":
                return self.results[detail[0]]
            case "named":
                return detail
        if _scales_a_scalar(term):
            # Such a factor is mostly a count of elements, which would tie the source to one size.
            numbers = [
                expressions.rounded(arg.detail, arg.dtype) if arg.op == "constant" else None for arg in term.args
            ]
            args = [
                code if n is None else self.resources.number(n, term.dtype)
                for code, n in zip(args, numbers, strict=True)
            ]
            return expressions.elementwise(term, args, literal_divisor=False)
        return expressions.elementwise(term, args)

    def _load(self, shape: str, node: Node, offset: Expr, predicate: Predicate) -> str:
        place = f"{self.resources.pointer(node)}, {self.index(offset)}"
        return f"load_if{shape}({self.condition(predicate)}, {place})" if predicate else f"load{shape}({place})"

    # ---- Vectors

    def load_vector_access(self, vector_access: VectorAccess) -> str:
        return self._load(
            vector_access_shape(vector_access), vector_access.node, vector_access.base, vector_access.predicate
        )

    @contextmanager
    def each_lane(self, lanes: Lanes | None, roots: Sequence[Term]) -> Iterator[list[str]]:
        """Opens the loop over a vector's lanes, with code for each root in it."""
        if lanes is None or lanes.lane is None:
            yield self.values(roots)
            return
        topological_order(roots, lambda term: self._prepare(lanes, term))
        with self.inside(Repeat(lanes.lane.name, lanes.vector, lanes.vector)):
            self.scope.variables.add(lanes.lane)
            yield self.values(roots)

    def _prepare(self, lanes: Lanes, term: Term) -> bool:
        """Gives `term` a vector of its own ahead of the lane loop. False if it is left for the loop to compute."""
        lane = lanes.lane
        assert lane is not None
        if lane not in term.variables or self.lookup(term):
            return True
        home = self._home(term.variables - {lane})
        if fit := vector_access_of(lanes, term):
            vector_access, place = fit
            self.values(term.args)
            if not self.lookup(vector_access):
                home.known[vector_access] = self.resources.name("v")
                home.body.append(Let("const auto", home.known[vector_access], self.load_vector_access(vector_access)))
            home.known[term] = f"{self.lookup(vector_access)}[{self.index(place)}]"
        elif term.op == "uniform" and _draws_whole_blocks(term, lanes):
            seed, offset, *_ = self.values(term.args)
            draw = f"uniform<{lanes.vector}>({seed}, {offset}, {self.index(term.detail - lane.expr)})"
            home.body.append(Let("const auto", name := self.resources.name("random"), draw))
            home.known[term] = f"{name}[{lane}]"
        elif home is not self.scope and term.op not in ("index", "checked", "named") and not _widens(term):
            with self._at(home):
                self.add(Declare(vector_type(term.dtype, lanes.vector), name := self.resources.name("v")))
                with self.each_lane(lanes, [term]) as (code,):
                    self.add(Do(f"{name}[{lane}] = {code}"))
            home.known[term] = f"{name}[{lane}]"
        else:
            return False
        return True


def vector_access_of(lanes: Lanes, term: Term) -> tuple[VectorAccess, Expr] | None:
    if term.op != "load" or any(lanes.lane in checked.variables for checked in term.args):
        return None
    return lanes.vector_access(term.detail)


def vector_access_shape(vector_access: VectorAccess) -> str:
    return (
        f"<{vector_access.width}>"
        if vector_access.align * vector_access.node.dtype.itemsize >= min(vector_access.nbytes, 16)
        else (f"<{vector_access.width}, {vector_access.align}>")
    )


def vector_type(dtype: torch.dtype, width: int) -> str:
    return f"Vec<{computed_type(dtype)}, {width}>"


def depends_on_results(terms: Iterable[Term]) -> bool:
    return any(term.op == "reduced" for term in topological_order(terms))


def _widens(term: Term) -> bool:
    return term.op == "cast" and term.args[0].dtype in NARROW_FLOATS and term.dtype == torch.float32


def _scales_a_scalar(term: Term) -> bool:
    constants = sum(arg.op == "constant" for arg in term.args)
    is_wide_float = term.dtype in (torch.float32, torch.float64)
    return term.op in ("mul", "div") and not term.variables and is_wide_float and constants == 1


def _draws_whole_blocks(term: Term, lanes: Lanes) -> bool:
    assert lanes.lane is not None
    first = term.detail - lanes.lane.expr
    varies = lanes.lane in first.variables or any(lanes.lane in arg.variables for arg in term.args)
    return not varies and first.multiple_of % 4 == 0 and lanes.vector % 4 == 0
