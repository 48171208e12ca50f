"""The places where Thunder has no hook for what we need. None changes what other executors get."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import thunder
import torch
from thunder import clang
from thunder.core.compile_data import get_compile_data
from thunder.core.interpreter import InterpreterRuntimeCtx
from thunder.core.proxies import ProxyTag
from thunder.core.trace import TraceCtx, TraceTag
from torch import Tensor

from ..after_import import after_import
from .executor_list import is_listed, lists_us
from .splitter import keep_graphs_whole

_has_fusions: WeakKeyDictionary[Callable[..., Any], bool] = WeakKeyDictionary()


def install() -> None:
    after_import("thunder.dynamo.splitter", keep_graphs_whole)
    after_import("thunder.transforms.cudagraph", _let_cuda_graphs_save_numbers)
    _skip_torch_frames()
    thunder.thunder_general_jit = _without_stale_autocast(thunder.thunder_general_jit)
    clang.arange = _with_an_axis(clang.arange)
    thunder.connect_to_autograd = _with_cheap_zeros(_with_cleared_lists(thunder.connect_to_autograd))


def _let_cuda_graphs_save_numbers() -> None:
    """The transform looks for the saved tensors on a fixed line, which moves once a seed or a tape is saved too."""
    transform: Any = sys.modules["thunder.transforms.cudagraph"].CUDAGraphTransform
    apply = transform.transform_trace_post_optimization

    @wraps(apply)
    def apply_to_ours(self: Any, trace: TraceCtx, **kwargs: Any) -> TraceCtx:
        if TraceTag.BACKWARD not in trace.tags or not lists_us(kwargs.get("executors_list", ())):
            return apply(self, trace, **kwargs)
        (saved_tensors, _), _ = trace.args
        for is_static, saved in zip(self.outputs_from_forward, saved_tensors, strict=True):
            if is_static:
                saved.tags.add(ProxyTag.STATIC_MEMORY_LOCATION)
        self.outputs_from_forward = None
        return self.generate_fused_trace(trace, **kwargs)

    transform.transform_trace_post_optimization = apply_to_ours


def _without_stale_autocast(acquire: Callable[..., Any]) -> Callable[..., Any]:
    """Thunder notes the autocast state at each call under it, and would apply that to gradients and later traces."""

    @wraps(acquire)
    def acquire_trace(*args: Any, **kwargs: Any) -> Any:
        if not is_listed():
            return acquire(*args, **kwargs)
        states = get_compile_data().autocast_stack.stack
        while len(states) > thunder._get_cache_info().get("is_autocast_enabled", len(states)):
            states.popleft()
        try:
            return acquire(*args, **kwargs)
        finally:
            states.clear()

    return acquire_trace


def _skip_torch_frames() -> None:
    """Thunder takes a line inside torch.nn for the user's, so every repro would say `return F.layer_norm(`."""
    locate = InterpreterRuntimeCtx.get_current_user_source_location
    libraries = tuple(os.path.join(package.__path__[0], "") for package in (torch, thunder))

    @wraps(locate)
    def locate_outside_torch(context: InterpreterRuntimeCtx) -> tuple[str | None, Any]:
        if is_listed():
            for frame in reversed(context.frame_stack):
                if not frame.code.co_filename.startswith(libraries):
                    return frame.code.co_filename, frame.positions
        return locate(context)

    InterpreterRuntimeCtx.get_current_user_source_location = locate_outside_torch


def _with_an_axis(arange: Callable[..., Any]) -> Callable[..., Any]:
    """Thunder gives an empty range rank 0."""

    @wraps(arange)
    def arange_of_rank_one(*args: Any, **kwargs: Any) -> Any:
        result = arange(*args, **kwargs)
        return (
            result if result.ndim or not is_listed() else clang.full((0,), 0, device=result.device, dtype=result.dtype)
        )

    return arange_of_rank_one


def _with_cleared_lists(connect: Callable[..., None]) -> Callable[..., None]:
    """Thunder asserts that a backward empties its list of cotangents, which one that reads none does not do."""

    @wraps(connect)
    def connect_to_autograd(*, backward_fn: Callable[..., Any], **rest: Any) -> None:
        def backward(saved: Any, cotangents: list[Any]) -> Any:
            gradients = backward_fn(saved, cotangents)
            cotangents.clear()
            return gradients

        connect(backward_fn=backward, **rest)

    return connect_to_autograd


def _with_cheap_zeros(connect: Callable[..., None]) -> Callable[..., None]:
    """Autograd fills a whole tensor with zeros for each result that the loss does not use, such as a model's logits.

    Our kernels specialise on strides, so one zero with strides of 0 does as well.
    """

    @wraps(connect)
    def connect_to_autograd(*, backward_fn: Callable[..., Any], flat_output: Sequence[Any], **rest: Any) -> None:
        if len(flat_output) < 2 or not _calls_a_fusion(backward_fn):
            return connect(backward_fn=backward_fn, flat_output=flat_output, **rest)
        fresh = [x for x in flat_output if isinstance(x, Tensor) and not x.requires_grad]
        if any(type(x) is not Tensor for x in fresh):
            return connect(backward_fn=backward_fn, flat_output=flat_output, **rest)
        kinds = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else None for x in flat_output]

        def backward(saved: Any, cotangents: list[Any]) -> Any:
            for position, kind in enumerate(kinds):
                if kind is not None and cotangents[position] is None:
                    shape, dtype, device = kind
                    cotangents[position] = torch.zeros((), dtype=dtype, device=device).expand(shape)
            return backward_fn(saved, cotangents)

        connect(backward_fn=backward, flat_output=flat_output, **rest)
        node = next((x.grad_fn for x in fresh if x.grad_fn is not None), None)
        if isinstance(node, torch.autograd.function.FunctionCtx):
            node.set_materialize_grads(False)

    return connect_to_autograd


def _calls_a_fusion(backward_fn: Callable[..., Any]) -> bool:
    if backward_fn not in _has_fusions:
        names = getattr(inspect.unwrap(backward_fn), "__globals__", {})
        _has_fusions[backward_fn] = any(type(value).__module__ == "thunder_fuser.fusion" for value in names.values())
    return _has_fusions[backward_fn]
