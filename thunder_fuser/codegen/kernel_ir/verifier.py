"""Checks a kernel's scopes and types. It runs on every kernel.

The C++ compiler would accept a shadowed variable or a narrowing conversion, and the kernel would give wrong numbers.
"""

from __future__ import annotations

from collections.abc import Sequence

from .expressions import (
    LOGICAL,
    Aggregate,
    Binary,
    Call,
    Cast,
    Expression,
    Global,
    Literal,
    Placeholder,
    Select,
    Subscript,
    Unary,
    Variable,
    binary_type,
    operands_of,
)
from .printer import format_expression, format_type
from .statements import (
    Assign,
    Block,
    Declare,
    Evaluate,
    Function,
    If,
    Increment,
    Procedure,
    Statement,
    StridedLoop,
    UnrolledLoop,
)
from .types import (
    BOOL,
    COUNTER,
    DEDUCED,
    INDEX,
    VOID,
    Array,
    Each,
    Packed,
    Pointer,
    ScalarKind,
    ScalarType,
    Signature,
    Type,
    Vec,
    element_of,
    kind_of,
)

_DATA = frozenset({ScalarKind.BOOL, ScalarKind.INTEGER, ScalarKind.FLOAT, ScalarKind.DEDUCED})
_NUMBERS = _DATA | {ScalarKind.INDEX}
_INTEGER_OPERATORS = frozenset({"%", "&", "|", "^", "<<", ">>", "~"})


class InvalidKernel(Exception):
    """A lowering has made a mistake."""


def verify(function: Function) -> None:
    try:
        _Verifier().check_scope(function.parameters, function.body)
    except InvalidKernel as error:
        raise InvalidKernel(f"in kernel {function.name}, {error}") from None


class _Verifier:
    def __init__(self) -> None:
        self._declared: set[Variable] = set()
        self._visible: dict[str, Variable] = {}

    # ---- Statements

    def check_scope(self, variables: Sequence[Variable], body: Sequence[Statement]) -> None:
        outside = len(self._visible)
        for variable in variables:
            self._declare(variable)
        for statement in body:
            self._check_statement(statement)
        while len(self._visible) > outside:
            self._visible.popitem()

    def _declare(self, variable: Variable) -> None:
        if variable in self._declared:
            raise InvalidKernel(f"{variable.name} is declared twice")
        if variable.name in self._visible:
            raise InvalidKernel(f"{variable.name} shadows another variable")
        self._declared.add(variable)
        self._visible[variable.name] = variable

    def _check_statement(self, statement: Statement) -> None:
        match statement:
            case Declare(variable, value):
                if value is not None:
                    self._check_as(variable.type, value)
                elif not variable.mutable:
                    raise InvalidKernel(f"the constant {variable.name} has no value")
                self._declare(variable)
            case Assign(target, value):
                self._check_target(target)
                self._check_as(target.type, value)
            case Increment(variable):
                self._check_target(variable)
                self._check_as(INDEX, variable)
            case Evaluate(call):
                self._check(call)
            case If(predicate):
                self._check_as(BOOL, predicate)
                self.check_scope((), statement.body)
            case UnrolledLoop(variable):
                self.check_scope((variable,), statement.body)
            case StridedLoop(variable, start, stop, step):
                for bound in (start, stop, step):
                    self._check_as(variable.type, bound)
                self.check_scope((variable,), statement.body)
            case Procedure(variable, parameters):
                if variable.type != Signature(tuple(parameter.type for parameter in parameters), VOID):
                    raise InvalidKernel(f"the type of {variable.name} does not match its parameters")
                self.check_scope(parameters, statement.body)
                self._declare(variable)
            case Block():
                self.check_scope((), statement.body)

    def _check_target(self, target: Expression) -> None:
        self._check(target)
        root = target
        while isinstance(root, Subscript) and isinstance(root.container.type, Array | Vec | Each):
            root = root.container
        if not (isinstance(root, Variable) and root.mutable):
            raise InvalidKernel(f"{format_expression(target)} cannot be assigned to")

    # ---- Expressions

    def _check_as(self, expected: Type, expression: Expression) -> None:
        self._check(expression)
        _expect(expected, expression)

    def _check(self, expression: Expression) -> None:
        if isinstance(expression, Variable):
            if self._visible.get(expression.name) is not expression:
                problem = "outside its scope" if expression in self._declared else "before it is declared"
                raise InvalidKernel(f"{expression.name} is used {problem}")
        elif isinstance(expression, Placeholder):
            raise InvalidKernel(f"the placeholder for {expression.key} was never replaced")
        elif not isinstance(expression, Literal | Global):
            for operand in operands_of(expression):
                self._check(operand)
            if not _operands_fit(expression):
                types = ", ".join(format_type(operand.type) for operand in operands_of(expression))
                raise InvalidKernel(
                    f"the types in {format_expression(expression)} do not agree: "
                    f"it is {format_type(expression.type)}, and its operands are {types}"
                )


def _expect(expected: Type, expression: Expression) -> None:
    if not _converts(expression.type, expected):
        found = format_type(expression.type)
        raise InvalidKernel(f"{format_expression(expression)} is {found} where {format_type(expected)} is expected")


def _converts(source: Type, target: Type) -> bool:
    """Whether a value may be converted without a cast, which is only where nothing can be lost."""
    if source == target:
        return True
    if not (isinstance(source, ScalarType) and isinstance(target, ScalarType)):
        return False
    if DEDUCED in (source, target):
        return source.kind in _DATA and target.kind in _DATA
    if source.kind is target.kind is ScalarKind.INDEX:
        return not (source is INDEX and target is COUNTER)
    return source.kind is target.kind is ScalarKind.INTEGER and source.nbytes < target.nbytes


def _operands_fit(node: Expression) -> bool:
    match node:
        case Binary():
            return _binary_fits(node) and node.type == binary_type(node.operator, node.left.type, node.right.type)
        case Subscript():
            return _subscript_fits(node)
        case Call():
            signature = node.callee.type
            if not isinstance(signature, Signature) or len(signature.parameters) != len(node.arguments):
                return False
            for parameter, argument in zip(signature.parameters, node.arguments, strict=True):
                _expect(parameter, argument)
            return node.type == signature.result
        case Select():
            _expect(BOOL, node.predicate)
            return _converts(node.if_true.type, node.type) and _converts(node.if_false.type, node.type)
        case Unary():
            return _takes(node.operator, node.operand.type)
        case Cast():
            return kind_of(node.type) in _NUMBERS and kind_of(node.operand.type) in _NUMBERS
        case Aggregate():
            return not isinstance(node.type, ScalarType)
    return True


def _takes(operator: str, type: Type) -> bool:
    if operator in LOGICAL or operator == "!":
        return _converts(type, BOOL)
    kind = kind_of(type)
    return kind in _NUMBERS and not (kind is ScalarKind.FLOAT and operator in _INTEGER_OPERATORS)


def _binary_fits(node: Binary) -> bool:
    left, right = node.left.type, node.right.type
    if isinstance(left, Pointer):
        return node.operator == "+" and kind_of(right) is ScalarKind.INDEX
    if not (_takes(node.operator, left) and _takes(node.operator, right)):
        return False
    if ScalarKind.INDEX in (kind_of(left), kind_of(right)):
        return kind_of(left) is kind_of(right)
    # A literal adapts to the other operand, as in `1 / x`.
    return left == right or DEDUCED in (left, right) or Literal in (type(node.left), type(node.right))


def _subscript_fits(node: Subscript) -> bool:
    container, index = node.container.type, node.index
    if node.type is VOID or node.type != element_of(container) or kind_of(index.type) is not ScalarKind.INDEX:
        return False
    if isinstance(index, Literal) and isinstance(container, Array | Vec | Packed | Each):
        return 0 <= index.value < (container.length if isinstance(container, Array) else container.width)
    return True
