"""The statements of a program as Thunder's symbols."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from thunder.core import dtypes, prims
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol

from ...ir.builder import number_dtype
from ...program import Call, Op, Statement, Value
from ...program.builder import device_among
from ...program.statements import Attention, Operand
from .execution import attention
from .layouts import lay_out
from .operators import call_symbol, op_symbol
from .proxies import new_proxy, new_results, renamed

# The ops that Thunder's own passes, and other executors, have to recognise. Each entry takes the operands and the
# attributes, and gives the prim and its arguments.
AS_PRIMS: dict[str, Callable[..., tuple[Symbol, tuple[Any, ...]]]] = {
    "alias": lambda x: (prims.shallow_copy, (x,)),
    "broadcast": lambda x, shape, axes: (prims.broadcast_in_dim, (x, shape, axes)),
    "reshape": lambda x, shape: (prims.reshape, (x, shape)),
    "permute": lambda x, order: (prims.transpose, (x, order)),
    "slice": lambda x, start, stop, step: (prims.slice_prim, (x, start, stop, step)),
    "contiguous": lambda x, order: (prims.stride_order, (x, tuple(map(order[::-1].index, range(len(order)))))),
    "lay_out": lambda x, *like, layout: (lay_out, (x, layout, like)),
    "clone": lambda x: (prims.clone, (x,)),
    "cast": lambda x, dtype: (prims.convert_element_type, (x, dtypes.to_dtype(dtype))),
}


class Emitter:
    """A value keeps the proxy that it came from, if that name is still free. New names need a trace context."""

    def __init__(self, origins: dict[Value, Proxy]) -> None:
        self._origins = origins
        self._proxies: dict[Value, Proxy] = {}
        self._taken: set[str] = set()

    def proxy(self, value: Value) -> Proxy:
        if value not in self._proxies:
            proxy = self._origins[value] if value in self._origins else new_proxy(value)
            if proxy.name in self._taken and isinstance(proxy, TensorProxy):
                # A checkpoint repeats a symbol in the backward, with the same names inside it.
                proxy = TensorProxy(like=proxy)
            self._proxies[value] = proxy
            self._taken.add(proxy.name)
        return self._proxies[value]

    def proxies(self, values: Iterable[Value]) -> list[Proxy]:
        return list(map(self.proxy, values))

    def symbol(self, statement: Statement) -> BoundSymbol:
        if isinstance(statement, Op):
            return self._op(statement)
        assert isinstance(statement, Call)
        operands, results = self.proxies(statement.inputs), self.proxies(statement.results)
        if statement.origin is None:
            assert statement.function is not None
            types = tuple((result.shape, result.dtype, result.device) for result in statement.results)
            symbol = call_symbol(statement.name, statement.function)
            return symbol.bind(*operands, **statement.attrs, types=types, output=tuple(results))
        bsym = attention.as_simplified(statement) if isinstance(statement, Attention) else statement.origin
        old = (*bsym.flat_proxy_args, *new_results(bsym))
        names = {before.name: after for before, after in zip(old, (*operands, *results), strict=True)}
        return renamed(bsym, names, results_too=True)

    def _op(self, op: Op) -> BoundSymbol:
        inputs = self.proxies(op.inputs)
        if op.name == "write":
            return prims.copy_.bind(*inputs, grad_enabled=op.attrs["differentiable"], output=self._like(op, inputs[1]))
        is_on_device = device_among(op.operands) == op.device
        if op.name in AS_PRIMS and is_on_device:
            prim, args = AS_PRIMS[op.name](*inputs, **op.attrs)
            is_copy = op.name in ("alias", "clone")
            return prim.bind(*args, output=self._like(op, inputs[0]) if is_copy else self.proxy(op.result))
        attrs = op.attrs if is_on_device else {**op.attrs, "device": op.device}
        operands = (self._operand(op, operand) for operand in op.operands)
        return op_symbol(op.name).bind(*operands, **attrs, output=self.proxy(op.result))

    def _like(self, op: Op, operand: TensorProxy) -> Proxy:
        """The result of an op that takes any tensor, even one whose type a value cannot hold."""
        if op.result not in self._origins:
            self._origins[op.result] = TensorProxy(like=operand)
        return self.proxy(op.result)

    def _operand(self, op: Op, operand: Operand) -> Any:
        """A literal stands alone where the other operands tell its dtype."""
        if isinstance(operand, Value):
            return self.proxy(operand)
        if isinstance(operand.source, Value):
            return self.proxy(operand.source), operand.dtype
        implied = number_dtype(op.name, tuple(x if isinstance(x, Value) else 0 for x in op.operands))
        has_one_dtype = all(x.dtype == implied for x in op.operands if not isinstance(x, Value))
        return operand.source if has_one_dtype else (operand.source, operand.dtype)
