"""Torch is the authority on ops. A call is recorded as torch defines it, unless Thunder's own form is seen to agree.

Thunder's form is given up if it raises, has other result types than eager, copies where eager returns a view, loses
a gradient or lacks one, or holds a symbol whose decomposition is known to be wrong.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import devices, dtypes, prims
from thunder.core.compile_data import get_compile_data
from thunder.core.options import CACHE_OPTIONS
from thunder.core.proxies import NumberProxy, Proxy, ProxyTag, TensorProxy, pytype, pyval
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import get_tracectx
from torch import Tensor

from ....program import Op, ProgramBuilder, Value
from ...aten.functions.call import TorchCall, Untraceable
from ...aten.functions.examples import TensorType
from ...aten.functions.inlining import Inlined, inlined
from ...aten.values import Claims
from .. import torch_symbols
from ..aliases import viewed_by
from ..claims import is_decomposed_wrongly
from ..emitter import AS_PRIMS
from ..gradient_flow import GradientFlow
from ..packed_calls import Slot, filled, mapped
from ..proxies import are_fusible, device_of, dtype_of, is_inexact, is_sparse, is_static, new_value, shape_of, tensors

Function = Callable[..., Any]

_VIEWS = ("alias", "broadcast", "reshape", "permute", "slice")
# What these tell of a tensor follows from its type. Any other Python value, such as a stride, is not known in a trace.
_QUERIES = re.compile(
    "nelement|ndimension|element_size|itemsize|nbytes|layout|result_type|get_device"
    "|is_(same_size|signed|cpu|meta|mps|xpu|xla|sparse|sparse_csr|mkldnn)"
)
_LITERALS = (bool, int, float, complex, str, type(None), type(...), torch.dtype, torch.device, torch.layout)
_LITERALS += (torch.memory_format, torch.Generator, type, range)  # type: ignore[assignment]

_definitions: dict[Hashable, TorchCall] = {}  # A model's layers repeat their calls.
_agreements: dict[Hashable, bool] = {}  # Whether Thunder's form of such a call agrees with torch's.
_draws = itertools.count(1)


class NoTensor(Untraceable):
    """The call only tells something of a tensor, such as whether it is contiguous."""


class CallSite:
    """A call on proxies. Its operands are its tensors, and the numbers that are known only at run time."""

    def __init__(self, function: Function, args: Any, kwargs: Any) -> None:
        self.function, self.name = function, _name_of(function)
        self.operands: list[Proxy] = []
        self.is_plain = True  # Torch can be given each argument.
        self._has_generator = False
        self._data = data = get_compile_data()
        self._is_symbolic = data is not None and data.cache_option is CACHE_OPTIONS.SYMBOLIC_VALUES
        self._arguments = mapped((args, kwargs), self._slot)
        self._types = [_example(x) for x in self.operands] if self.is_plain else []
        self._autocast = _autocast_dtypes(data)
        self._text = repr(self._arguments)
        defaults = torch.get_default_dtype(), torch.get_default_device()
        self._key = function, self._text, repr(self._types), *self._autocast.items(), *defaults

    def _slot(self, x: Any) -> Any:
        if isinstance(x, NumberProxy) and x.value is not None and not self._is_symbolic:
            return pyval(x)
        if (type(x) is TensorProxy and not is_sparse(x)) or isinstance(x, NumberProxy):
            names = [operand.name for operand in self.operands]
            if x.name not in names:
                self.operands.append(x)
            return Slot([*names, x.name].index(x.name))
        if isinstance(x, dtypes.dtype):
            return dtypes.to_torch_dtype(x)
        if isinstance(x, devices.Device):
            return devices.to_torch_device(x)
        if isinstance(x, str):
            return str(pyval(x)) if isinstance(x, Proxy) else x
        if hasattr(x, "dtype") and getattr(x, "shape", None) == () and not isinstance(x, Tensor | Proxy):
            return x.item()  # One of NumPy's numbers.
        self.is_plain &= isinstance(x, _LITERALS)
        self._has_generator |= isinstance(x, torch.Generator)
        return x

    @property
    def is_static(self) -> bool:
        return all(isinstance(x, TensorProxy) and is_static(x) for x in self.operands) and not self._is_symbolic

    def definition(self, *, may_guess: bool = True) -> TorchCall:
        """It raises what eager does for bad arguments."""
        if not self.is_plain:
            raise Untraceable(f"{self.name} has an argument that thunder.jit cannot trace")
        if self._key not in _definitions:
            function = partial(_called, self.function, self._arguments)
            _definitions[self._key] = TorchCall(
                self.name,
                function,
                self._types,
                self._autocast,
                may_guess=may_guess,
                advances_generator=self._has_generator,
            )
        return _definitions[self._key]

    def as_in_torch(self) -> Any:
        """Adds the call to the trace, and returns its results."""
        call, operands = self.definition(), self.operands
        if not call.outputs:
            return self._constant(call)
        if call.makes_leaf:
            raise Untraceable(f"{self.name} makes a tensor that requires grad, which thunder.jit cannot trace")
        if len(call.same_as) == len(call.outputs):
            outputs: Sequence[Any] = [itself(operands[call.same_as[at]]) for at in range(len(call.outputs))]
        elif not self.is_static or (outputs := _as_views(call, operands)) is None:  # type: ignore[assignment]
            text = re.sub(r"""['"\\]""", "", self._text)  # A trace prints a string without escaping it.
            outputs = torch_symbols.record(call, text, operands, next(_draws) if call.is_random else 0)
        latest = list(operands)
        for at, new in zip(call.written, outputs[len(outputs) - len(call.written) :], strict=True):
            with _without_grad(self._data, at in call.untracked_writes):
                latest[at] = ltorch.copy_(operands[at], new)
        return call.returned(latest, outputs)

    def _constant(self, call: TorchCall) -> Any:
        returned = call.returned(self.operands, ())
        if returned is NotImplemented or not tensors(self.operands) or _QUERIES.fullmatch(self.name):
            return returned
        raise NoTensor(f"what {self.name} does or returns is not known while thunder.jit traces")

    def checked(self, thunders: Callable[[], Any]) -> Any:
        """The results of `thunders`, which adds Thunder's form of the call to the trace, or else of torch's form."""
        if not self.is_plain:
            return thunders()
        data, trace = self._data, get_tracectx()
        key = self._key, data.is_grad_enabled, are_fusible(tensors(self.operands))
        scope, depth = trace.peek_scope(), len(trace.scopes)
        start = len(scope)
        try:
            returned = thunders()
        except Exception as error:
            del trace.scopes[depth:], scope[start:]
            try:
                return self.as_in_torch()
            except Untraceable as reason:
                raise reason from error
        if not self.is_static:
            return returned
        if key not in _agreements:
            _agreements[key] = self._agrees(returned, scope[start:])
        if _agreements[key]:
            return returned
        del scope[start:]
        return self.as_in_torch()

    def _agrees(self, returned: Any, bsyms: Sequence[BoundSymbol]) -> bool:
        if any(map(is_decomposed_wrongly, bsyms)):
            return False
        if not (results := tensors(_leaves(returned))) and not bsyms:
            return True
        flow = None
        if self._data.is_grad_enabled:
            if any(dtype_of(x).is_complex for x in (*tensors(self.operands), *results)):
                return False  # Thunder's gradients leave out the conjugate.
            given = {x.name: at for at, x in enumerate(self.operands) if is_inexact(x)}
            flow = GradientFlow(given, bsyms, self._data.executors_list)
            if flow.is_stuck:
                return False
        try:
            call = self.definition(may_guess=False)
        except Exception:  # Torch cannot be asked without data. If the arguments are bad, it says so at run time.
            return True
        eagers = [x for x in _leaves(call.returned(call.operands, call.outputs)) if isinstance(x, TensorType)]
        if results and list(map(_example, results)) != eagers:
            return False
        if call.bases and not {self.operands[at].name for at in call.bases.values()} <= viewed_by(results, bsyms):
            return False
        if flow is None or call.makes_leaf or not any(map(is_inexact, results)):
            return True
        reached = flow.of(results)
        missed = set(given.values()) - reached - set(call.written if reached else ())
        return not missed or missed.isdisjoint(torch_symbols.differentiable(call))

    def needs_no_other_compiler(self, tracked: Sequence[bool]) -> bool:
        """Whether torch's form is fused, or has nothing to fuse, if the operands require grad as given."""
        call = self.definition(may_guess=False)
        if not call.outputs or call.makes_leaf:
            return False
        if call.is_library_call:
            return True
        if call.bases:
            is_view = call.is_always_view and isinstance(inlined(call, Claims.current(), (), ()), Inlined)
            return is_view or len(call.same_as) == len(call.outputs)
        wanted = tuple(at for at in torch_symbols.differentiable(call) if tracked[at]) if any(tracked) else ()
        used = tuple(at for at, linked in enumerate(call.sources) if linked) if wanted else ()
        return isinstance(inlined(call, Claims.current(), wanted, used), Inlined)


def _name_of(function: Any) -> str:
    """An identifier without the underscores of a special method. An in-place op keeps its last one."""
    is_property = function.__name__ == "__get__"
    name = (function.__self__ if is_property else function).__name__
    plain = re.sub(r"\W", "_", name).strip("_")
    return f"{plain}_" if re.search("[^_]_$", name) else plain


def itself(a: TensorProxy) -> TensorProxy:
    """Eager returns the operand, with its gradient even under `no_grad`. thunderfx needs a name for each result."""
    result = prims.shallow_copy(a)
    result.tags.intersection_update(a.tags)
    return result


def _called(function: Function, arguments: Any, *operands: Any) -> Any:
    args, kwargs = filled(arguments, operands)
    return function(*args, **kwargs)


def _leaves(returned: Any) -> list[Any]:
    if isinstance(returned, list | tuple) and not isinstance(returned, TensorType):
        return [leaf for item in returned for leaf in _leaves(item)]
    return [returned]


def _example(x: Proxy) -> TensorType | complex:
    if isinstance(x, TensorProxy):
        return TensorType(tuple(map(pyval, shape_of(x))), dtype_of(x), device_of(x))
    return pytype(x)(1) if x.value is None else pyval(x)


def _autocast_dtypes(data: Any) -> dict[str, torch.dtype]:
    if data is None or data.autocast_stack.is_empty():
        return {}
    found = {kind: data.autocast_stack.get_dtype_for_device_if_enabled(kind) for kind in ("cpu", "cuda")}
    return {kind: ltorch.to_torch_dtype(dtype) for kind, dtype in found.items() if dtype is not None}


@contextmanager
def _without_grad(data: Any, is_off: bool) -> Iterator[None]:
    outer = data.is_grad_enabled
    data.is_grad_enabled = outer and not is_off
    try:
        yield
    finally:
        data.is_grad_enabled = outer


def _as_views(call: TorchCall, operands: Sequence[Proxy]) -> list[TensorProxy] | None:
    """With Thunder's own prims for views, which its handling of writes knows. None if they cannot say it."""
    if not call.is_always_view or not isinstance(found := inlined(call, Claims.current(), (), ()), Inlined):
        return None
    builder, values = ProgramBuilder(), list(map(new_value, operands))
    outputs, _ = found.translate(builder, values)
    if not all(isinstance(op, Op) and op.name in _VIEWS for op in builder.statements):
        return None
    proxies: dict[Value, Any] = dict(zip(values, operands, strict=True))
    for op in builder.statements:
        prim, args = AS_PRIMS[op.name](proxies[op.inputs[0]], **op.attrs)  # type: ignore[attr-defined]
        proxies[op.results[0]] = prim(*args)
    results = [prims.shallow_copy(proxies[x]) if x in values else proxies[x] for x in outputs]
    for result, linked in zip(results, call.sources, strict=True):
        if is_inexact(result) and not linked:
            result.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
    return results
