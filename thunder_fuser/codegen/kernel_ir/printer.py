"""Prints the kernel IR: as CUDA C++, and as an outline with every variable's type."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence

from .expressions import (
    LOGICAL,
    PRECEDENCE,
    Aggregate,
    Binary,
    Call,
    Cast,
    Expression,
    Global,
    Literal,
    Member,
    Placeholder,
    Select,
    Subscript,
    TemplateArgument,
    Unary,
    Variable,
)
from .statements import (
    Assign,
    Block,
    Comment,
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
    DOUBLE,
    FLOAT,
    INDEX,
    INT64,
    Accumulator,
    Array,
    Each,
    Packed,
    Pointer,
    ScalarKind,
    ScalarType,
    Signature,
    Table,
    Tile,
    Type,
    Vec,
    kind_of,
)

_INDENT = "  "
_MAX_ONE_LINER = 112  # An `if` or a loop with one statement is printed on one line if that is shorter than this.

# The levels of precedence around those of the binary operators.
_SELECT = 0
_PREFIX = max(PRECEDENCE.values()) + 1
_POSTFIX = _PREFIX + 1


def cuda_source(functions: Sequence[Function]) -> str:
    """One file with all the kernels of a segment."""
    accumulators = dict.fromkeys(found for function in functions for found in _accumulators(function.body))
    checks = [f"static_assert(sizeof({format_type(type)}) == {type.nbytes});" for type in accumulators]
    head = "\n".join(['#include "prelude.cuh"', *checks])
    texts = [head]
    for function in functions:
        texts += (_Printer(callee.index_type).function(callee, "DEVICE void") for callee in function.callees)
        texts.append(_Printer(function.index_type).function(function, _kernel_specifiers(function)))
    return "\n\n".join(texts) + "\n"


def _kernel_specifiers(function: Function) -> str:
    bounds = [function.threads] if function.blocks_per_sm is None else [function.threads, function.blocks_per_sm]
    attributes = f"__launch_bounds__({', '.join(map(str, bounds))})"
    if function.cluster > 1:
        attributes += f" __cluster_dims__({function.cluster}, 1, 1)"
    return f'extern "C" __global__ void {attributes}'


def outline(function: Function) -> str:
    """The statements by their kinds, for the dump `kernel_ir`."""
    parameters = [f"{_INDENT}Parameter {_typed(parameter)}" for parameter in function.parameters]
    own = [f"{_INDENT}index = {function.index_type.name}", *parameters, *_outline(function.body, _INDENT)]
    return "\n".join([*own, *(f"function {callee.name}\n{outline(callee)}" for callee in function.callees)])


def format_expression(expression: Expression) -> str:
    return _Printer(INDEX).expression(expression)


def format_type(type: Type) -> str:
    return _Printer(INDEX).type(type)


class _Printer:
    def __init__(self, index_type: ScalarType) -> None:
        self._index_type = index_type

    # ---- Types

    def type(self, type: Type) -> str:
        match type:
            case ScalarType():
                return self._index_type.name if type is INDEX else type.name
            case Pointer(element):
                return f"{self.type(element)}*"
            case Array(element, length):
                return f"{self.type(element)}[{length}]"
            case Vec(element, width):
                return f"Vec{self._template((element, width))}"
            case Packed(element, width):
                return f"Packed{self._template((element, width))}"
            case Each(accumulator, width):
                return f"Each{self._template((accumulator, width))}"
            case Tile(element, edge, width):
                return f"Tile{self._template((element, edge, width))}"
            case Accumulator(name, element, flags):
                return f"{name}{self._template((element, *flags))}"
            case Table(words):
                return f"Table{self._template((words,))}"
            case Signature(parameters, result):
                return f"{self.type(result)}({', '.join(map(self.type, parameters))})"

    def _template(self, arguments: Sequence[TemplateArgument]) -> str:
        texts = [str(each).lower() if isinstance(each, int) else self.type(each) for each in arguments]
        return f"<{', '.join(texts)}>" if texts else ""

    # ---- Expressions

    def expression(self, node: Expression) -> str:
        match node:
            case Variable() | Global():
                return node.name
            case Literal():
                return _literal(node)
            case Binary():
                level = PRECEDENCE[node.operator]
                return f"{self._operand(node.left, level)} {node.operator} {self._operand(node.right, level + 1)}"
            case Subscript():
                return f"{self._operand(node.container, _POSTFIX)}[{self.expression(node.index)}]"
            case Call():
                return f"{self.expression(node.callee)}{self._template(node.template)}({self._list(node.arguments)})"
            case Member():
                return f"{self._operand(node.owner, _POSTFIX)}.{node.name}"
            case Cast():
                return f"{self.type(node.type)}({self.expression(node.operand)})"
            case Unary():
                return f"{node.operator}{self._operand(node.operand, _POSTFIX)}"
            case Select():
                operands = (self._operand(each, _SELECT + 1) for each in (node.predicate, node.if_true, node.if_false))
                return "{} ? {} : {}".format(*operands)
            case Aggregate():
                return f"{{{self._list(node.fields)}}}"
            case Placeholder():
                return f"<{node.key}>"
        raise TypeError(f"{type(node).__name__} is no kind of expression")

    def _list(self, nodes: Sequence[Expression]) -> str:
        return ", ".join(map(self.expression, nodes))

    def _operand(self, node: Expression, least: int) -> str:
        """`node` in a place that needs a precedence of at least `least`.

        An operator on tensor values always gets parentheses, so that a reader sees the order in which it rounds.
        """
        text, level = self.expression(node), _precedence(node)
        needs_parentheses = level < least or (level < _POSTFIX and not _is_index_arithmetic(node))
        return f"({text})" if needs_parentheses else text

    # ---- Statements

    def function(self, function: Function, specifiers: str) -> str:
        parameters = ",".join(f"\n    {self._parameter(parameter, function)}" for parameter in function.parameters)
        head = f"{specifiers} {function.name}({parameters}) {{"
        return "\n".join([head, *self._statements(function.body, _INDENT), "}"])

    def _parameter(self, parameter: Variable, function: Function) -> str:
        if isinstance(parameter.type, Table):
            return f"GRID_CONSTANT({self.type(parameter.type)}) {parameter.name}"
        if not isinstance(parameter.type, Pointer):
            return self._declarator(parameter)
        qualifier = "" if parameter in function.written else "const "
        # With `__restrict__` a load takes its data for constant, and ptxas may move it above the wait for them.
        promise = "" if function.starts_early else " __restrict__"
        return f"{qualifier}{self.type(parameter.type)}{promise} {parameter.name}"

    def _declarator(self, variable: Variable) -> str:
        if isinstance(variable.type, Array):
            return f"{self.type(variable.type.element)} {variable.name}[{variable.type.length}]"
        return f"{self.type(variable.type)} {variable.name}"

    def _declaration(self, variable: Variable, value: Expression | None) -> str:
        if value is None:
            return self._declarator(variable)
        qualifier = "" if variable.mutable else "const "
        # The value of a pointer or a vector already spells out its long type.
        if isinstance(variable.type, Pointer):
            declarator = f"auto* {qualifier}{variable.name}"
        elif isinstance(variable.type, Packed | Vec):
            declarator = f"{qualifier}auto {variable.name}"
        else:
            declarator = qualifier + self._declarator(variable)
        return f"{declarator} = {self.expression(value)}"

    def _statements(self, body: Sequence[Statement], indent: str) -> Iterator[str]:
        for position, statement in enumerate(body):
            match statement:
                case Declare(variable, value):
                    yield f"{indent}{self._declaration(variable, value)};"
                case Assign(target, value):
                    yield f"{indent}{self.expression(target)} = {self.expression(value)};"
                case Increment(variable):
                    yield f"{indent}++{variable.name};"
                case Evaluate(call):
                    yield f"{indent}{self.expression(call)};"
                case Comment(text):
                    if position > 0:
                        yield ""
                    yield f"{indent}// {text}"
                case Block():
                    yield from self._block(statement, indent)

    def _block(self, block: Block, indent: str) -> Iterator[str]:
        head, tail = "", "}"
        match block:
            case If(predicate):
                head = f"if ({self.expression(predicate)}) "
            case UnrolledLoop(variable, count, unroll):
                yield f"{indent}#pragma unroll" if unroll >= count else f"{indent}#pragma unroll {unroll}"
                head = f"for ({self._declarator(variable)} = 0; {variable.name} < {count}; ++{variable.name}) "
            case StridedLoop(variable, start, stop, step):
                yield f"{indent}#pragma unroll 1"
                first = f"{self._declarator(variable)} = {self.expression(start)}"
                head = f"for ({first}; {self.expression(variable < stop)}; {variable.name} += {self.expression(step)}) "
            case Procedure(variable, parameters):
                head = f"const auto {variable.name} = [&]({', '.join(map(self._declarator, parameters))}) "
                tail = "};"
        lines = list(self._statements(block.body, indent + _INDENT))
        if _needs_no_braces(block) and len(head + lines[0]) < _MAX_ONE_LINER:
            yield f"{indent}{head}{lines[0].lstrip()}"
        else:
            yield from (f"{indent}{head}{{", *lines, indent + tail)


def _needs_no_braces(block: Block) -> bool:
    is_single = len(block.body) == 1 and isinstance(block.body[0], Assign | Evaluate)
    return is_single and isinstance(block, If | UnrolledLoop)


def _precedence(node: Expression) -> int:
    if isinstance(node, Binary):
        return PRECEDENCE[node.operator]
    if isinstance(node, Select):
        return _SELECT
    is_negative_literal = isinstance(node, Literal) and math.copysign(1, node.value) < 0
    return _PREFIX if is_negative_literal or isinstance(node, Unary) else _POSTFIX


def _is_index_arithmetic(node: Expression) -> bool:
    """Comparisons of indices count too, and so do their conjunctions."""
    if isinstance(node, Binary):
        return (
            _is_index_arithmetic(node.left)
            if node.operator in LOGICAL
            else kind_of(node.right.type) is ScalarKind.INDEX
        )
    return kind_of(node.type) is ScalarKind.INDEX


def _literal(node: Literal) -> str:
    value = node.value
    if node.type is BOOL:
        return "true" if value else "false"
    if node.type is DOUBLE:
        return repr(float(value))
    if node.type is FLOAT:
        # Nine digits tell any two floats apart, and most need fewer.
        exact = ctypes.c_float(value).value
        decimals = (float(f"{exact:.{digits}g}") for digits in range(1, 10))
        return f"{next(decimal for decimal in decimals if ctypes.c_float(decimal).value == exact)!r}f"
    return f"{value}LL" if node.type is INT64 else str(value)


def _accumulators(body: Sequence[Statement]) -> Iterator[Accumulator]:
    for statement in body:
        if isinstance(statement, Block):
            yield from _accumulators(statement.body)
        elif isinstance(statement, Declare):
            type = statement.variable.type
            while isinstance(type, Array | Each):
                type = type.element
            if isinstance(type, Accumulator):
                yield type


def _typed(variable: Variable) -> str:
    return f"{variable.name}: {format_type(variable.type)}"


def _outline(body: Sequence[Statement], indent: str) -> Iterator[str]:
    for statement in body:
        yield f"{indent}{type(statement).__name__} {_summary(statement)}".rstrip()
        if isinstance(statement, Block):
            yield from _outline(statement.body, indent + _INDENT)


def _summary(statement: Statement) -> str:
    match statement:
        case Declare(variable, value):
            return _typed(variable) if value is None else f"{_typed(variable)} = {format_expression(value)}"
        case Assign(target, value):
            return f"{format_expression(target)} = {format_expression(value)}"
        case Increment(expression) | Evaluate(expression) | If(expression):
            return format_expression(expression)
        case Comment(text):
            return text
        case UnrolledLoop(variable, count, unroll):
            return f"{_typed(variable)} to {count}, {unroll} at a time"
        case StridedLoop(variable, start, stop, step):
            return "{} from {} to {} by {}".format(_typed(variable), *map(format_expression, (start, stop, step)))
        case Procedure(variable, parameters):
            return f"{variable.name}({', '.join(map(_typed, parameters))})"
    return ""
