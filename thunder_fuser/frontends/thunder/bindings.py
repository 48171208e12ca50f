"""Binds our composites and gradients to Thunder's symbols, and lets Thunder's autodiff trace them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from thunder.core import prims
from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import get_tracectx

from ...composites import COMPOSITES, GRADIENTS, Composite, Traced
from ...composites.table import Gradients, fitted
from ...program import Statement, Value
from .emitter import Emitter
from .internals import symbol_of
from .operators import is_own_symbol, operator
from .packed_calls import unpacked
from .prims import number_as_tensor, sorted_axes
from .proxies import are_fusible, device_of, dtype_of, has_float8, new_proxy, tensors
from .tracing.grad_mode import is_grad_enabled
from .translator import Translator

_differentiated_calls = itertools.count()


def _with_thunders_signature(nll_loss: Composite) -> Composite:
    """Thunder's `nll_loss` lacks torch's deprecated arguments, so the others have other positions."""

    def define(
        a: Any, target: Any, weight: Any = None, ignore_index: int | None = None, reduction: str = "mean"
    ) -> Any:
        options = {} if ignore_index is None else {"ignore_index": ignore_index}
        return nll_loss.define(a, target, weight, reduction=reduction, **options)

    return Composite(define, nll_loss.applies)


def _named(owner: object, names: str) -> list[Callable[..., Any]]:
    return [getattr(owner, name) for name in names.split()]


# Thunder's symbols for these have torch's arguments and results, and other executors and our rewrites know them. Every
# other composite gets a symbol of ours.
_WITH_THUNDERS_SYMBOL = (
    *_named(torch, "add bernoulli clamp flip log_softmax nextafter polygamma repeat_interleave sigmoid softmax stack"),
    torch.sub,
    *_named(torch.Tensor, "__getitem__ repeat"),
    *_named(F, "batch_norm group_norm instance_norm layer_norm rms_norm dropout embedding cross_entropy nll_loss"),
    *_named(F, "celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 rrelu selu"),
    *_named(F, "silu softplus"),
    torch.ops.aten.exponential.default,
)


def _on_operands(entry: Composite) -> Composite:
    """For a symbol of ours, which is recorded only for a call that the composite takes."""
    return Composite(lambda operands, call: unpacked(entry.define, operands, call), lambda operands, call: True)


def _own_symbol(function: Callable[..., Any]) -> Symbol:
    """The symbol takes the call as `packed` returns it."""

    def meta(operands: Any, call: str) -> Any:
        returned, _ = unpacked(COMPOSITES[function].define, Translator().traced(operands), call)
        return tuple(new_proxy(x.value) for x in returned) if isinstance(returned, tuple) else new_proxy(returned.value)

    name = f"{function.__name__.strip('_')}_{list(COMPOSITES).index(function)}"  # Two functions may have one name.
    return operator(name, meta, lambda operands, call: unpacked(function, operands, call))


OWN_SYMBOLS = {f: _own_symbol(f) for f in COMPOSITES if f not in _WITH_THUNDERS_SYMBOL}

# By the id of the symbol.
BOUND_COMPOSITES: dict[object, Composite] = {
    symbol.id: _with_thunders_signature(entry) if function is F.nll_loss else entry
    for function, entry in COMPOSITES.items()
    if function not in OWN_SYMBOLS and (symbol := symbol_of(function))
} | {symbol.id: _on_operands(COMPOSITES[function]) for function, symbol in OWN_SYMBOLS.items()}


def takes(entry: Composite, args: Iterable[Any], kwargs: dict[str, Any]) -> bool:
    translator = Translator()
    return entry.takes(translator.traced(tuple(args)), translator.traced(kwargs))


def composite_for(bsym: BoundSymbol) -> Composite | None:
    """Our own forward and gradient for this call, if there is one and all its tensors can be fused."""
    entry = BOUND_COMPOSITES.get(bsym.sym.id)
    if entry is None or is_own_symbol(bsym):
        return entry
    if any(isinstance(arg, NumberProxy) for arg in bsym.flat_args):
        return None
    everything = tensors((*bsym.flat_args, *bsym.flat_outs))
    if not are_fusible(everything) or len(set(map(device_of, everything))) > 1:
        return None
    if has_float8(everything) and bsym.sym.name != "getitem":
        return None
    return entry if takes(entry, bsym.args, bsym.kwargs) else None


class InTrace:
    """Adds to the trace that Thunder is recording what a function does to `Traced` tensors."""

    def __init__(self) -> None:
        self.translator = Translator()
        self.translator.builder.grad_enabled = is_grad_enabled()
        # The draws' identity is written into the trace, so a checkpoint's recomputation has it too.
        self.translator.builder.begin_draws(next(_differentiated_calls))
        self._emitter = Emitter(self.translator.proxies)

    def traced(self, argument: Any) -> Any:
        return self.translator.traced(argument)

    def proxy(self, tensor: Traced) -> TensorProxy:
        """The tensor's proxy, after the symbols for all pending statements have been added to the trace."""
        self.flush()
        return self._emitter.proxy(tensor.value)

    def flush(self) -> list[Statement]:
        builder = self.translator.builder
        statements, builder.statements = builder.statements, []
        get_tracectx().peek_scope().extend(map(self._emitter.symbol, statements))
        return statements

    def result(self, tensor: Traced) -> TensorProxy:
        """Autodiff moves to the backward all that a result does not need, so it is made to need the writes."""
        writes = [result for statement in self.flush() if statement.written for result in statement.results]
        others = self._emitter.proxies(write for write in writes if write is not tensor.value)
        return prims.update_aliases((self.proxy(tensor), *others))[0] if others else self.proxy(tensor)

    def cotangent(self, result: TensorProxy) -> Traced | None:
        return self.traced(prims.get_grad(result)) if dtype_of(result).is_floating_point else None

    def put_gradients(self, gradients: Gradients) -> None:
        """A tensor that was given twice gets one sum, since Thunder's `grad` reads only its first gradient."""
        totals: dict[Value, Traced] = {}
        for argument, gradient in fitted(gradients):
            totals[argument.value] = totals[argument.value] + gradient if argument.value in totals else gradient
        for value, total in totals.items():
            if value in self.translator.proxies:  # Else it stands for a number.
                prims.put_grad(self._emitter.proxy(value), self.proxy(total))


def differentiate_composite(entry: Composite, *args: Any, **kwargs: Any) -> Any:
    """Records the composite's forward and its gradient, between Thunder's `get_grad` and `put_grad`."""
    trace = InTrace()
    values, pullback = entry.trace(trace.traced(args), trace.traced(kwargs))
    given = set(trace.translator.proxies)
    # Autodiff needs two names for two gradients, where a composite returns its operand, as `a[:] = b` does.
    results = tuple(prims.shallow_copy(trace.result(x)) if x.value in given else trace.result(x) for x in values)
    trace.put_gradients(pullback([trace.cotangent(result) for result in results]))
    return results if len(results) > 1 else results[0]


def _differentiate_prim(op: str, prim: Symbol, *args: Any, **kwargs: Any) -> Any:
    results = prim(*args, **kwargs)
    result = results[0] if isinstance(results, tuple) else results
    operands, attrs = [*args, *kwargs.values()], {}
    if prim in _PRIMS_WITH_AXES:
        attrs["axes"] = sorted_axes(args[0].ndim, operands.pop())
    trace = InTrace()
    trace.translator.device = device_of(result)
    dtype = torch.promote_types(dtype_of(result), torch.float32)
    given = (
        number_as_tensor(trace.translator, x, dtype) if isinstance(x, NumberProxy) else trace.traced(x)
        for x in operands
    )
    trace.put_gradients(GRADIENTS[op](trace.traced(prims.get_grad(result)), trace.traced(result), *given, **attrs))
    return results


_PRIMS_WITH_AXES = (prims.flip, prims.amax, prims.amin, prims.prod)
_PRIMS_BY_OP = {symbol.name: symbol for symbol in vars(prims).values() if isinstance(symbol, Symbol)}
_PRIMS_BY_OP["mantissa"] = prims.frexp

# Grad transforms for the prims whose op has a gradient of ours.
PRIM_GRADIENTS: dict[Symbol, Callable[..., Any]] = {
    _PRIMS_BY_OP[op]: partial(_differentiate_prim, op, _PRIMS_BY_OP[op]) for op in GRADIENTS if op in _PRIMS_BY_OP
}
