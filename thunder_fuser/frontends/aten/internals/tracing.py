"""Torch's decompositions, its symbolic sizes, and the tracing of small functions on fake tensors."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table, get_decompositions
from torch._guards import TracingContext, tracing
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._subclasses import fake_tensor
from torch.fx.experimental.proxy_tensor import _temp_remove_metadata_torch_function_mode, make_fx
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_unflatten as tree_unflatten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What a fake tensor raises where an op needs its elements.
NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
# Where torch keeps its ops, apart from the methods of a tensor.
BUILTINS = (torch._C._VariableFunctions, torch._C._nn, torch._C._linalg, torch._C._special, torch._C._fft)  # type: ignore[attr-defined]
BUILTINS += (torch._C._sparse,)  # type: ignore[attr-defined, assignment]

_local = threading.local()


def has_decomposition(op: Any) -> bool:
    return op in decomposition_table


def decompositions(extra: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    """Torch's decompositions down to core ATen, and those of the `extra` ops."""
    return {**_core_aten_decompositions_post_autograd(), **get_decompositions(list(extra))}


def trace(function: Callable[..., Any], examples: Sequence[Any]) -> fx.GraphModule:
    """`examples` are fake tensors and symbolic numbers of the graph being compiled. That graph gains any guards."""
    with TracingContext.get().fake_mode, torch.no_grad():  # type: ignore[union-attr]
        fresh = [empty_as(x, x.device) if isinstance(x, Tensor) else x for x in examples]
        return make_fx(function)(*fresh)


@contextmanager
def apart_from_the_caller() -> Iterator[None]:
    """What runs inside reaches none of the caller's dispatch modes and saved-tensor hooks, and may use autograd."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.set_detect_anomaly(False),
    ):
        yield


@contextmanager
def faking() -> Iterator[None]:
    """Outside a compilation of Dynamo's: new tensors are fake, and `trace` works on them."""
    if not hasattr(_local, "context"):
        _local.context = TracingContext(fake_tensor.FakeTensorMode(allow_fallback_kernels=False))
    log = logging.getLogger(fake_tensor.__name__)  # It prints a traceback for each call that is rejected.
    was_disabled, log.disabled = log.disabled, True
    try:
        with apart_from_the_caller(), tracing(_local.context), _local.context.fake_mode:
            yield
    finally:
        log.disabled = was_disabled


def unwatched() -> AbstractContextManager[Any]:
    """Inside `trace`, functions then run as in eager. Some drop an argument when a torch function mode is active."""
    return _temp_remove_metadata_torch_function_mode()


class OpRecorder(TorchDispatchMode):
    """Notes the ATen ops that run, and the tensors that they write."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[OpOverload] = []
        self.written: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "prim":  # Those ask a fake tensor for its device.
            self.ops.append(op)
        if op._schema.is_mutable or "batch_norm" in op.name():
            # Unlike the schema, this knows that a batch norm updates its statistics in training.
            info = torch._C._SchemaInfo(op._schema)
            given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | (kwargs or {})
            info.add_argument_values({name: x for name, x in given.items() if isinstance(x, bool | Tensor)})
            changed = [x for name, x in given.items() if info.is_mutable(name)]
            self.written += (x for x in tree_leaves(changed) if isinstance(x, Tensor))
        return op(*args, **(kwargs or {}))


def empty_as(example: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=device)


def expression_of(number: Any) -> sympy.Basic:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def hint_of(size: int | torch.SymInt) -> int | None:
    """Its value in the call that is being traced, or None if it depends on data. It adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def enabled_attention_backends() -> list[SDPBackend]:
    """They are in the order of their priority."""
    return _cur_sdpa_kernel_backends(with_priority=True)


def is_in_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
