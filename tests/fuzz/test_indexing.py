"""The index simplifier against brute force: each expression is also computed at every point, with plain integers."""

import itertools
import operator

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from thunder_fuser.indexing import Expr, Quotient, Var, conjunction, flatten, unflatten

from .budget import examples

VARIABLES = 3
extents = st.lists(st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12, 17, 24]), min_size=VARIABLES, max_size=VARIABLES)
divisors = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 48])
factors = st.sampled_from([-24, -8, -4, -3, -2, -1, 0, 2, 3, 4, 6, 8, 12, 16, 24])


def _rejoin(x, divisor, upper):
    """What a reshape and its inverse leave behind; sums that are drawn freely are seldom of this form."""
    return x // divisor % upper * divisor + x % divisor


def _branches(trees):
    return st.one_of(
        st.tuples(st.sampled_from([operator.add, operator.sub]), trees, trees),
        st.tuples(st.just(operator.add), trees, st.integers(-30, 30)),
        st.tuples(st.just(operator.mul), trees, factors),
        st.tuples(st.sampled_from([operator.floordiv, operator.mod]), trees, divisors),
        st.tuples(st.just(_rejoin), trees, divisors, divisors),
    )


trees = st.recursive(st.sampled_from("abc"), _branches, max_leaves=10)


def fold(tree, leaves):
    if isinstance(tree, tuple):
        return tree[0](*(fold(part, leaves) for part in tree[1:]))
    return leaves[tree] if isinstance(tree, str) else tree


class Space:
    def __init__(self, extents):
        self.variables = [Var(name, extent) for name, extent in zip("abc", extents, strict=True)]
        self.exprs = {variable.name: variable.expr for variable in self.variables}
        self.points = dict(zip("abc", np.indices(extents), strict=True))

    def value(self, expr):
        """Also checks every claim that `expr` makes about itself."""
        result = np.full_like(self.points["a"], expr.constant)
        for atom, coefficient in expr.terms:
            if isinstance(atom, Var):
                values = self.points[atom.name]
            else:
                operand = self.value(atom.operand)
                assert operand.min() >= 0, "C would divide this differently"
                values = operand // atom.divisor if isinstance(atom, Quotient) else operand % atom.divisor
            result += values * coefficient
            assert abs(result).max() <= expr.magnitude
        assert expr.low <= result.min() and result.max() <= expr.high
        assert not (result % expr.multiple_of if expr.multiple_of else result).any()
        return result


@examples(400)
@given(extents, trees)
def test_simplified_expressions_keep_their_values(extents, tree):
    space = Space(extents)
    expr, expected = fold(tree, space.exprs), fold(tree, space.points)
    assert (space.value(expr) == expected).all()
    assert np.all(eval(expr.format().replace("/", "//"), dict(space.points)) == expected)


@examples(200)
@given(extents, trees, st.lists(trees, min_size=VARIABLES, max_size=VARIABLES))
def test_substitution_composes(extents, outer, inner):
    space, source = Space(extents), Space(extents[::-1])
    pairs = list(zip(source.variables, inner, strict=True))
    values = {variable: fold(tree, space.exprs) % variable.extent for variable, tree in pairs}
    points = {variable.name: fold(tree, space.points) % variable.extent for variable, tree in pairs}
    assert (space.value(fold(outer, source.exprs).substitute(values)) == fold(outer, points)).all()


@examples(300)
@given(extents, st.lists(trees, min_size=1, max_size=3))
def test_guards_hold_where_their_conditions_do(extents, conditions):
    space = Space(extents)
    expected = np.all([fold(tree, space.points) >= 0 for tree in conditions], axis=0)
    guard = conjunction(fold(tree, space.exprs) for tree in conditions)
    assert (np.all([space.value(expr) >= 0 for expr in guard], axis=0) == expected).all()


def test_a_reshape_and_its_inverse_leave_no_division():
    flat = Var("flat", 120)
    for shape in itertools.permutations((1, 4, 5, 6)):
        assert flatten(unflatten(flat.expr, shape), shape) == flat.expr
    assert (flat.expr * 8 + 3) // 8 == flat.expr and (flat.expr * 8 + 3) % 8 == Expr(constant=3)
