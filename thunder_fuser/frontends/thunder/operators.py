"""Symbols of our own. They let a trace hold a program's ops and calls, and plain Python functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from thunder.core.prims import OpTags
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.extend import OperatorExecutor

from ...ir.graph import Shape
from ...program import ProgramBuilder, Scalar, Value, interpreter
from .proxies import new_proxy, new_value

ResultType = tuple[Shape, torch.dtype | None, torch.device | None]

# Thunder leaves a symbol alone once it has an executor. This one is never listed or registered.
_OWNER = OperatorExecutor("thunder_fuser_operators")
_op_names: dict[object, str] = {}  # By the id of the op's symbol.


def operator(name: str, meta: Callable[..., Any], run: Callable[..., Any], *, is_effect: bool = False) -> Symbol:
    # The name becomes a global of the trace's code, where the user's variables are locals.
    return _OWNER.register_operator(
        f"thunder_fuser_{name}", meta=meta, fn=run, tags=[OpTags.DONT_DCE] if is_effect else None
    )


def is_own_symbol(bsym: BoundSymbol) -> bool:
    return bsym.sym.executor is _OWNER


@cache
def op_symbol(name: str) -> Symbol:
    """For an op of a program. It takes the op's operands, with a `Scalar` as a pair, and its attributes.

    It is a composite's part, or a fusion's. Only when the optimization fuel has run out does it run by itself.
    """

    def meta(*operands: Any, **attrs: Any) -> Proxy:
        return new_proxy(apply_op(ProgramBuilder(), name, operands, attrs, _value_of_proxy))

    symbol = operator(name, meta, partial(_run_op, name))
    _op_names[symbol.id] = name
    return symbol


def op_name(bsym: BoundSymbol) -> str | None:
    """The name of the program's op, if `bsym` has a symbol from `op_symbol`."""
    return _op_names.get(bsym.sym.id)


def apply_op(
    builder: ProgramBuilder, name: str, operands: Sequence[Any], attrs: dict[str, Any], value_of: Callable[[Any], Any]
) -> Value:
    """From the arguments of the op's symbol. `value_of` turns a tensor into a value, and leaves a literal as it is."""
    args = (Scalar(value_of(x[0]), x[1]) if isinstance(x, tuple) else value_of(x) for x in operands)
    return builder.apply(name, *args, **attrs)


def _value_of_proxy(x: Any) -> Any:
    return new_value(x) if isinstance(x, Proxy) else x


def _run_op(name: str, *operands: Any, **attrs: Any) -> torch.Tensor:
    builder, given = ProgramBuilder(), {}

    def value_of(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        given[value := Value(tuple(x.shape), x.dtype, x.device)] = x
        return value

    result = apply_op(builder, name, operands, attrs, value_of)
    return interpreter.run(builder.statements, given)[result]


@cache
def call_symbol(name: str, function: Callable[..., tuple[Any, ...]]) -> Symbol:
    """For a call that a composite or a pass made. It takes the operands, the attributes and the results' types."""

    def meta(*operands: Any, types: Sequence[ResultType], **attrs: Any) -> tuple[Proxy, ...]:
        return tuple(new_proxy(Value(*result)) for result in types)

    def run(*operands: Any, types: Sequence[ResultType], **attrs: Any) -> tuple[Any, ...]:
        return function(*operands, **attrs)

    return operator(name, meta, run)
