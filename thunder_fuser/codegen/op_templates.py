"""Turns the op table's one-line C++ templates into expressions. Each template is parsed once.

    "hypot{f}({0}, {1})"  with the floats a and b   ->  Call(hypotf, a, b)
    "{0} & {1}"           with the uint8s a and b   ->  Cast(uint8, Binary("&", a, b))

A template may hold numbers, names, calls, casts, parentheses, and C++'s unary, binary and ternary operators. The
conversions that C++ would make silently become casts, so that the verifier accepts whatever C++ does.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from .kernel_ir.expressions import LOGICAL, PRECEDENCE, Cast, Expression, Global, Literal, Unary, binary, call, select
from .kernel_ir.types import BOOL, DATA_TYPES, DEDUCED, DOUBLE, FLOAT, INT32, INT64, Signature, Type, common_type

_TOKEN = re.compile(
    r"""\s*(?:
      \{(?P<operand>\d+)\}
    | (?P<number>0[xX][\da-fA-F]+(?:LL)?|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?:f|LL)?)
    | (?P<name>[A-Za-z_](?:\w|::)*(?:<[\w\s,:]+>(?=\())?)
    | (?P<symbol><<|>>|[<>=!]=|&&|\|\||\S)
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class _Syntax:
    """A node of a parsed template. It has no type, since that depends on the operands."""

    kind: str  # One of operand, number, name, call, cast, unary, binary and select.
    text: str
    children: tuple[_Syntax, ...] = ()


def instantiate(template: str, operands: Sequence[Expression], result: Type, suffix: str = "") -> Expression:
    """`template` with `operands` for `{0}`, `{1}`, ... and `suffix` for `{f}`, as a value of type `result`."""
    return _converted(_build(_parse(template, suffix), operands, result), result)


@functools.cache
def _parse(template: str, suffix: str) -> _Syntax:
    return _Parser(template.replace("{f}", suffix)).whole()


class _Parser:
    def __init__(self, template: str) -> None:
        self._template = template
        tokens = [_Syntax(str(match.lastgroup), match[str(match.lastgroup)]) for match in _TOKEN.finditer(template)]
        self._pending = [_Syntax("end", "its end"), *reversed(tokens)]

    def whole(self) -> _Syntax:
        tree = self._select()
        if self._pending[-1].kind != "end":
            self._fail(self._pending[-1])
        return tree

    def _fail(self, token: _Syntax) -> NoReturn:
        raise ValueError(
            f"the op template {self._template!r} cannot be parsed at {token.text!r}; "
            "put anything but operators, casts and calls into a function of the prelude"
        )

    def _accept(self, symbol: str) -> bool:
        found = self._pending[-1] == _Syntax("symbol", symbol)
        if found:
            self._pending.pop()
        return found

    def _expect(self, symbol: str) -> None:
        if not self._accept(symbol):
            self._fail(self._pending[-1])

    def _select(self) -> _Syntax:
        predicate = self._binary(1)
        if not self._accept("?"):
            return predicate
        if_true = self._select()
        self._expect(":")
        return _Syntax("select", "?", (predicate, if_true, self._select()))

    def _binary(self, least: int) -> _Syntax:
        """The longest run of operators whose precedence is at least `least`."""
        left = self._unary()
        while PRECEDENCE.get(self._pending[-1].text, 0) >= least:
            operator = self._pending.pop().text
            left = _Syntax("binary", operator, (left, self._binary(PRECEDENCE[operator] + 1)))
        return left

    def _unary(self) -> _Syntax:
        token = self._pending.pop()
        if token.kind in ("operand", "number"):
            return token
        if token.kind == "name":
            return self._call(token.text) if self._accept("(") else token
        if token.text in ("-", "+", "!", "~"):
            return _Syntax("unary", token.text, (self._unary(),))
        if token.text != "(":
            self._fail(token)
        inner = self._select()
        self._expect(")")
        is_cast = inner.kind == "name" and inner.text in DATA_TYPES
        return _Syntax("cast", inner.text, (self._unary(),)) if is_cast else inner

    def _call(self, name: str) -> _Syntax:
        arguments: list[_Syntax] = []
        while not self._accept(")"):
            if arguments:
                self._expect(",")
            arguments.append(self._select())
        return _Syntax("cast" if name in DATA_TYPES else "call", name, tuple(arguments))


def _build(node: _Syntax, operands: Sequence[Expression], result: Type = DEDUCED) -> Expression:
    """The table gives only the result of the whole template, so an inner call's type is left to C++."""
    children = [_build(child, operands) for child in node.children]
    match node.kind:
        case "operand":
            return operands[int(node.text)]
        case "number":
            return _number(node.text)
        case "name":
            return Literal(BOOL, node.text == "true") if node.text in ("true", "false") else Global(DEDUCED, node.text)
        case "call":
            return call(Global(Signature((DEDUCED,) * len(children), result), node.text), *children)
        case "cast":
            return Cast(DATA_TYPES[node.text], *children)
        case "unary" if node.text == "!":
            return Unary(BOOL, "!", _converted(children[0], BOOL))
        case "unary":
            return Unary(common_type(children[0].type, INT32), node.text, children[0])
        case "binary" if node.text in LOGICAL:
            return binary(node.text, *(_converted(child, BOOL) for child in children))
        case "binary" if node.text in ("<<", ">>"):
            return binary(node.text, *children)
        case "binary":
            return binary(node.text, *_balanced(children, keep_literals=True))
    return select(_converted(children[0], BOOL), *_balanced(children[1:], keep_literals=False))


def _number(text: str) -> Literal:
    digits = text.removesuffix("LL")
    if digits.isdigit() or digits.lower().startswith("0x"):
        value = int(digits, 8 if digits.isdigit() and digits.startswith("0") else 0)
        return Literal(INT32 if digits == text and value < 2**31 else INT64, value)
    return Literal(FLOAT if text.endswith("f") else DOUBLE, float(text.removesuffix("f")))


def _converted(value: Expression, type: Type) -> Expression:
    return value if value.type == type else Cast(type, value)


def _balanced(pair: Sequence[Expression], *, keep_literals: bool) -> Sequence[Expression]:
    """Two operands in the type that C++ would bring them to."""
    left, right = pair
    common = common_type(left.type, right.type)
    if left.type == right.type or common is DEDUCED:
        return pair
    return [each if keep_literals and isinstance(each, Literal) else _converted(each, common) for each in pair]
