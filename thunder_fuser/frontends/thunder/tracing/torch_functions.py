"""Which functions and methods are torch's ops, and for which of them Thunder's own form is never tried."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from types import BuiltinFunctionType, GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...aten.internals.tracing import BUILTINS, schema_of
from ..internals import TRACED_AS, is_auto_registered, is_looked_aside_by_thunder

Function = Callable[..., Any]

_METHODS = (MethodDescriptorType, WrapperDescriptorType)
_PYTHON_MODULES = ("torch.functional", "torch.nn.functional", "torch._jit_internal", "torch._tensor")
# Thunder's interpreter could follow these, but they branch on what a trace does not know.
_WHOLE = [*(getattr(torch.masked, name) for name in torch.masked.__all__), torch.svd_lowrank, torch.pca_lowrank]
# Attributes of a tensor that are no op of ATen's, or not under this name.
_OTHER_ATTRIBUTES = """
H mH __rdiv__ allclose cpu cuda element_size equal get_device is_cpu is_meta is_mkldnn is_mps is_same_size
is_signed is_sparse is_sparse_csr is_xla is_xpu itemsize layout nbytes ndimension nelement new_tensor unique
""".split()  # noqa: SIM905


# Thunder's form has eager's types and reaches every gradient, but is wrong in its values, gradients or strides. Where
# we have a composite, this is about the calls that it declines.
_DISTRUSTED = """
copysign copysign_ index_add index_add_ index_copy index_copy_ index_put index_put_ interpolate isfinite isinf
logical_and logical_or logical_xor max_pool1d scatter scatter_ scatter_add scatter_add_ threshold threshold_ tril_ triu_
zeta
""".split()  # noqa: SIM905
DISTRUSTED = frozenset(
    getattr(owner, name) for name in _DISTRUSTED for owner in (torch, torch.special, Tensor, F) if hasattr(owner, name)
)


def is_op(function: object) -> bool:
    if isinstance(function, BuiltinFunctionType):
        return any(getattr(owner, function.__name__, None) is function for owner in BUILTINS)
    if isinstance(function, _METHODS):
        return getattr(Tensor, function.__name__, None) is function
    return inspect.isfunction(function) and (function.__module__ in _PYTHON_MODULES or is_auto_registered(function))


def torch_ops() -> set[Function]:
    """The ops that Thunder lacks, and those that it maps to a symbol. It follows torch's other Python down to these."""
    builtins = (getattr(owner, name) for owner in BUILTINS for name in dir(owner) if not name.startswith("__"))
    methods = (method for name in dir(Tensor) if isinstance(method := getattr(Tensor, name), _METHODS))
    lacking = {f for f in (*builtins, *methods, *_WHOLE) if inspect.isroutine(f) and not is_looked_aside_by_thunder(f)}
    known = {function for function in TRACED_AS if is_op(function)}
    return known | {function for function in lacking if getattr(function, "__objclass__", None) is not object}


@cache
def attribute(name: str) -> tuple[Function, bool] | None:
    """What computes the method or the property of this name, and whether it is a property. None if it is no op."""
    found = getattr(Tensor, name, None)
    if found is None or not (name in _OTHER_ATTRIBUTES or (not name.startswith("__") and _returns_tensors(name))):
        return None
    if isinstance(found, GetSetDescriptorType):
        return (found.__get__, True) if name in _OTHER_ATTRIBUTES else None
    return (found, False) if callable(found) else None


def _returns_tensors(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    schemas = (schema_of(getattr(packet, overload)) for overload in packet.overloads()) if packet else ()
    return any("Tensor" in str(result.type) for schema in schemas for result in schema.returns)
