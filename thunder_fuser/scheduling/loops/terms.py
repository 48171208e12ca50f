"""Terms: the value of a node at one position, as a scalar expression over index variables."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch

from ...indexing import ALWAYS, NEVER, Expr, Predicate, Var, conjunction
from ...indexing.sizes import is_static, typical
from ...ir import Node
from ...ir.graph import Number


class Rounding(Enum):
    """How exactly an elementwise op is computed."""

    DEFAULT = auto()
    APPROXIMATE = auto()  # A fast approximation is allowed; see ir.precision.approximable.
    UNCONTRACTED = auto()  # A product that must not join a fused multiply-add; see ir.precision.shared_products.


@dataclass(frozen=True)
class Access:
    """A load or store of the element that lies `offset` after the first of `node`, made where `predicate` holds."""

    node: Node
    offset: Expr
    predicate: Predicate = ALWAYS

    def substitute(self, values: Mapping[Var, Expr]) -> Access:
        return Access(self.node, self.offset.substitute(values), substitute_predicate(self.predicate, values))

    def step_along(self, axis: Var) -> int:
        """The typical distance in elements between neighbours along `axis`."""
        step = abs(self.offset.coefficient(axis))
        return step if is_static(step) else max(typical(step), 1)

    def inner_axis(self, axes: Iterable[Var]) -> Var | None:
        """The one of `axes` along which it takes its smallest step."""
        return min((axis for axis in axes if self.offset.coefficient(axis)), key=self.step_along, default=None)


@dataclass(frozen=True, eq=False)
class Term:
    """One scalar operation. `op` is an elementwise op of the table, whose `detail` is a Rounding, or one of these:

    op           detail               value
    constant     the number           That number.
    scalar       the argument's node  An argument that is passed by value.
    load         an Access            That element.
    index        an Expr              That expression, as int64.
    select       a Predicate          The first operand where the predicate holds, and the second elsewhere.
    uniform      an Expr              That element's random number. The first operands are the seed and the offset.
    checked      (Var, Predicate)     The operand, which defines the variable. Its range is checked under the predicate.
    after        None                 The first operand, once the second, which is a `checked` term, has run.
    reduced      (node, position)     The finished result of that reduction at that position.
    scanned      (node, position)     That scan of the operand, at that position.
    scattered    an Access            No value: the first operand goes there. The others are its `checked` terms.
    segment      a Segment            That reduction over the range between the two operands.
    logistic     None                 About 1 / (1 + exp(x)) of the operand.
    coarse_tanh  None                 The card's own tanh of the operand, rounded to bfloat16.
    named        the lowering's own   Whatever the lowering defines.

    A term that uses the variable of a `checked` term has that term among its last operands.
    """

    op: str
    args: tuple[Term, ...]
    dtype: torch.dtype
    detail: Any
    variables: frozenset[Var]  # The loop variables that it depends on.


@dataclass(frozen=True)
class Segment:
    """A loop inside one term. `body` is no operand of that term, since it has a value only inside the loop."""

    op: str
    variable: Var
    body: Term


class Terms:
    """Makes and interns terms, so that equal terms are the same object and are computed once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Term] = {}
        self._checked: dict[Var, Term] = {}  # The `checked` term that defines each loaded index.

    def make(
        self, op: str, args: tuple[Term, ...], dtype: torch.dtype, detail: Any, exprs: Iterable[Expr] = ()
    ) -> Term:
        """`exprs` are the index expressions in `detail`, from which the term learns its variables."""
        # Constants go by their repr, since 0.0 equals -0.0 and NaN equals nothing.
        key = (op, args, dtype, repr(detail) if op == "constant" else detail)
        if key not in self._known:
            self._known[key] = self._new(op, args, dtype, detail, exprs)
        return self._known[key]

    def _new(self, op: str, args: tuple[Term, ...], dtype: torch.dtype, detail: Any, exprs: Iterable[Expr]) -> Term:
        used = sorted({variable for expr in exprs for variable in expr.variables}, key=lambda v: v.key)
        args += tuple(self._checked[variable] for variable in used if variable in self._checked)
        loops = frozenset(variable for variable in used if variable not in self._checked)
        return Term(op, args, dtype, detail, loops.union(*(arg.variables for arg in args)))

    def constant(self, value: Number, dtype: torch.dtype) -> Term:
        return self.make("constant", (), dtype, value)

    def load(self, access: Access) -> Term:
        if access.predicate == NEVER:
            return self.constant(0, access.node.dtype)
        return self.make("load", (), access.node.dtype, access, (access.offset, *access.predicate))

    def index(self, expr: Expr) -> Term:
        return self.make("index", (), torch.int64, expr, (expr,))

    def named(self, value: object, dtype: torch.dtype, exprs: Iterable[Expr]) -> Term:
        """A value that a lowering computes in its own way. It is never shared, since it belongs to one kernel."""
        return self._new("named", (), dtype, value, exprs)

    def select(self, predicate: Predicate, chosen: Term, otherwise: Term) -> Term:
        if predicate in (ALWAYS, NEVER):
            return chosen if predicate == ALWAYS else otherwise
        return self.make("select", (chosen, otherwise), chosen.dtype, predicate, predicate)

    def uniform(self, seed: Term, offset: Term, element: Expr) -> Term:
        return self.make("uniform", (seed, offset), torch.float32, element, (element,))

    def reduced(self, reduction: Node, row: tuple[Expr, ...]) -> Term:
        return self.make("reduced", (), reduction.dtype, (reduction, row), row)

    def scanned(self, scan: Node, operand: Term, position: Expr) -> Term:
        return self.make("scanned", (operand,), scan.dtype, (scan, position), (position,))

    def segment(self, start: Term, stop: Term, loop: Segment) -> Term:
        key = ("segment", start, stop, loop)
        if key not in self._known:
            variables = start.variables | stop.variables | loop.body.variables - {loop.variable}
            self._known[key] = Term("segment", (start, stop), loop.body.dtype, loop, variables)
        return self._known[key]

    def checked(self, position: Term, extent: int, predicate: Predicate) -> Term:
        """Turns a computed `position` into a new index variable in [0, extent)."""
        key = ("checked", position, extent, predicate)
        if key not in self._known:
            variable = Var("picked", extent)
            term = self._new("checked", (position,), torch.int64, (variable, predicate), predicate)
            self._known[key] = self._checked[variable] = term
        return self._known[key]


class Substitution:
    """Rewrites terms with expressions in place of loop variables. Branches that become impossible fall away.

    `fixed` gives terms that are replaced whole.
    """

    def __init__(self, terms: Terms, values: Mapping[Var, Expr], fixed: Mapping[Term, Term] | None = None) -> None:
        self.terms, self.values = terms, dict(values)
        self._done: dict[Term, Term] = dict(fixed or {})

    def __call__(self, root: Term) -> Term:
        for term in topological_order([root], self._done.__contains__):
            self._done[term] = self._rewrite(term, tuple(self._done[arg] for arg in term.args))
        return self._done[root]

    def _rewrite(self, term: Term, args: tuple[Term, ...]) -> Term:
        terms, values, detail = self.terms, self.values, term.detail
        match term.op:
            case "load":
                return terms.load(detail.substitute(values))
            case "index":
                return terms.index(detail.substitute(values))
            case "select":
                return terms.select(substitute_predicate(detail, values), args[0], args[1])
            case "uniform":
                return terms.uniform(args[0], args[1], detail.substitute(values))
            case "checked":
                variable, predicate = detail
                checked = terms.checked(args[0], variable.extent, substitute_predicate(predicate, values))
                values[variable] = checked.detail[0].expr
                return checked
            case "reduced":
                return terms.reduced(detail[0], tuple(at.substitute(values) for at in detail[1]))
            case "scanned":
                return terms.scanned(detail[0], args[0], detail[1].substitute(values))
            case "scattered":
                return terms.make(term.op, args, term.dtype, detail.substitute(values))
            case "segment":
                return terms.segment(args[0], args[1], replace(detail, body=self(detail.body)))
        return terms.make(term.op, args, term.dtype, detail)


def substitute_predicate(predicate: Predicate, values: Mapping[Var, Expr]) -> Predicate:
    return conjunction(condition.substitute(values) for condition in predicate)


def topological_order(roots: Iterable[Term], skip: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """`roots` and all that they read, operands first. A term for which `skip` holds is neither listed nor entered."""
    order: list[Term] = []
    seen: set[Term] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        term, entered = pending.pop()
        if entered:
            order.append(term)
        elif term not in seen and not skip(term):
            seen.add(term)
            pending.append((term, True))
            pending.extend((arg, False) for arg in reversed(term.args))
    return order
