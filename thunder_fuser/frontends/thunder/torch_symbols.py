"""Symbols for the calls that torch defines, with their gradient.

Each takes the call's tensors and a text that names the rest. Whether it is fused is decided only when the whole trace
is known, and with it which gradients are read: see `torch_statements.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from typing import Any

from thunder.core import prims
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from torch import Tensor

from ...program import Value
from ..aten.functions.call import TorchCall
from ..aten.functions.examples import TensorType
from .execution.call_tape import CallTape
from .operators import operator
from .proxies import new_proxy


class Role(Enum):
    PLAIN = auto()
    FORWARD = auto()  # Its last result is a tape.
    BACKWARD = auto()


_calls: dict[str, TorchCall] = {}
_texts: dict[TorchCall, str] = {}
_roles: dict[object, Role] = {}  # By the id of the symbol.


def record(call: TorchCall, arguments: str, operands: Sequence[Proxy], draw: int) -> tuple[TensorProxy, ...]:
    """Adds the call to the trace. `draw` tells two calls that draw random numbers from one that is recomputed."""
    if call not in _texts:
        _texts[call] = text = f"{len(_calls)}: {arguments}"
        _calls[text] = call
    return symbol_for(call, Role.PLAIN)(tuple(operands), _texts[call], draw)


def role_of(symbol: Symbol) -> Role | None:
    return _roles.get(symbol.id)


def call_of(bsym: BoundSymbol) -> TorchCall | None:
    """For a symbol that runs a call's forward."""
    return _calls[bsym.args[1]] if role_of(bsym.sym) in (Role.PLAIN, Role.FORWARD) else None


def differentiable(call: TorchCall) -> tuple[int, ...]:
    return tuple(sorted(frozenset().union(*call.sources)))


def _new_proxy(kind: TensorType) -> TensorProxy:
    return new_proxy(Value(*kind))


def _plain_meta(operands: Sequence[Proxy], call: str, draw: int) -> tuple[TensorProxy, ...]:
    return tuple(map(_new_proxy, _calls[call].outputs))


def _plain(operands: Sequence[Any], call: str, draw: int) -> list[Tensor]:
    return _calls[call](*operands)


def _forward_meta(operands: Sequence[Proxy], call: str, draw: int, wanted: Sequence[int]) -> tuple[Proxy, ...]:
    return *_plain_meta(operands, call, draw), Proxy(prefix="tape")


def _forward(operands: Sequence[Any], call: str, draw: int, wanted: Sequence[int]) -> tuple[Any, ...]:
    tape = CallTape(_calls[call], operands, wanted)
    return *tape.take_outputs(), tape


def _backward_meta(tape: Proxy, call: str, cotangents: Sequence[Any], wanted: Sequence[int]) -> tuple[Proxy, ...]:
    return tuple(_new_proxy(_calls[call].tensor(at)) for at in wanted)


def _backward(tape: CallTape, call: str, cotangents: Sequence[Tensor | None], wanted: Sequence[int]) -> list[Tensor]:
    return tape.gradients_for(cotangents, wanted)


def symbol_for(call: TorchCall, role: Role) -> Symbol:
    return _symbol(call.name, role, call.advances_generator and role is not Role.BACKWARD)


@cache
def _symbol(name: str, role: Role, is_effect: bool) -> Symbol:
    meta, run = {
        Role.PLAIN: (_plain_meta, _plain),
        Role.FORWARD: (_forward_meta, _forward),
        Role.BACKWARD: (_backward_meta, _backward),
    }[role]
    name += "_from_generator" * is_effect + ("" if role is Role.PLAIN else f"_{role.name.lower()}_pass")
    symbol = operator(f"torch_{name}", meta, run, is_effect=is_effect)  # type: ignore[arg-type]
    _roles[symbol.id] = role
    return symbol


def differentiate(operands: Sequence[Proxy], call: str, draw: int) -> tuple[TensorProxy, ...]:
    """The grad transform of each plain symbol."""
    known = _calls[call]
    if not (wanted := differentiable(known)):
        return symbol_for(known, Role.PLAIN)(operands, call, draw)
    *outputs, tape = symbol_for(known, Role.FORWARD)(operands, call, draw, wanted)
    cotangents = tuple(prims.get_grad(x) if linked else None for x, linked in zip(outputs, known.sources, strict=True))
    for at, gradient in zip(wanted, symbol_for(known, Role.BACKWARD)(tape, call, cotangents, wanted), strict=True):
        prims.put_grad(operands[at], gradient)
    return tuple(outputs)
