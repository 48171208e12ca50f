"""Thunder gives a tensor a new name at each in-place op, and its gradient can get lost on the way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.compile_data import get_compile_data
from thunder.core.proxies import AnyProxy, Proxy, ProxyTag, TensorProxy
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, tracectx
from torch import Tensor

from ..aliases import viewed_by, written_by
from ..eager_aliases import returned_operands
from ..execution.spent_history import has_spent_history, noting_write
from ..executor_list import is_only_fuser
from ..internals import is_in_place
from ..interpreter.calls import python_call
from ..interpreter.queries import inputs_with_tracked_writes
from ..proxies import dtype_of, renamed, tensors
from .python_state import traces_users_python
from .registry import Hook, Patch


def _name_each_tensor_once(insert: Callable[..., TraceCtx], trace: TraceCtx, *args: Any) -> TraceCtx:
    """Reads the operand in place of the result, where an op returns its operand and one of the two is written."""
    bsyms = trace.bound_symbols
    writes = {position: targets for position, bsym in enumerate(bsyms) if (targets := written_by(bsym))}
    written = viewed_by((target for targets in writes.values() for target in targets), bsyms)
    names: dict[str, Proxy] = {}
    for position, bsym in enumerate(bsyms[: max(writes, default=0)]):
        if (
            position not in writes
            and _keeps_a_type(bsym)
            and any(operand.name in written for operand in bsym.flat_proxy_args)
        ):
            for result, operand in returned_operands(bsym):
                names[result.name] = names.get(operand.name, operand)
                written.add(result.name)
    if names:
        trace = from_trace(trace)
        trace.bound_symbols = [renamed(bsym, names) for bsym in bsyms]
    return insert(trace, *args)


def _keeps_a_type(bsym: BoundSymbol) -> bool:
    return not {x.type_string() for x in tensors(bsym.flat_outs)}.isdisjoint(
        x.type_string() for x in tensors(bsym.flat_args)
    )


def _keep_gradients(insert: Callable[..., TraceCtx], trace: TraceCtx, *args: Any) -> TraceCtx:
    updated = insert(trace, *args)
    given = trace.bound_symbols[-1].args[0]
    has_gradients = any(x.requires_grad for x in tensors(trace.args)) and any(map(_is_tracked, given["output"]))
    if updated is not trace and has_gradients and is_only_fuser():
        with tracectx(updated):
            *body, ending = _across_untracked_writes(updated.bound_symbols)
            updated.bound_symbols = [*body, *_ending(ending, given["flat_args"])]
    return updated


def _is_tracked(value: object) -> bool:
    is_float = isinstance(value, TensorProxy) and dtype_of(value).is_floating_point
    return is_float and ProxyTag.DETACHED_AUTOGRAD_GRAPH not in value.tags  # type: ignore[attr-defined]


def _across_untracked_writes(bsyms: list[BoundSymbol]) -> list[BoundSymbol]:
    """A write under `no_grad` changes a tensor's values, but later uses still add to that tensor's gradient."""
    names: dict[str, Proxy] = {}
    mended = []
    for original in bsyms:
        mended.append(bsym := renamed(original, names))
        if not is_in_place(bsym) or not isinstance(bsym.output, TensorProxy):
            continue
        target = bsym.flat_proxy_args[0]
        if _is_tracked(target) and not _is_tracked(bsym.output):
            # The first result takes the target's gradient. The second operand only keeps the write ahead of it.
            results = TensorProxy(like=target), TensorProxy(like=target)
            mended.append(prims.update_aliases.bind((target, bsym.output), output=results))
            names[bsym.output.name] = results[0]
    return mended


def _ending(ending: BoundSymbol, arguments: list[Any]) -> list[BoundSymbol]:
    """Each result has a name of its own, for its cotangent, and each argument its first name, for its gradient."""
    fields, seen, bsyms = dict(ending.args[0]), set(), []

    def apart(result: Any) -> Any:
        if _is_tracked(result) and result.name in seen:
            bsyms.append(prims.shallow_copy.bind(result, output=TensorProxy(like=result)))
            return bsyms[-1].output
        seen.add(getattr(result, "name", None))
        return result

    fields["output"] = tree_map(apart, fields["output"])
    flat_args, latest_names = list(fields["flat_args"]), []
    for position, (first, latest) in enumerate(zip(arguments, flat_args, strict=True)):
        if isinstance(first, TensorProxy) and first.requires_grad and first.name != latest.name:
            # The latest name stays in the list, since that is what keeps the writes. It gets no gradient there.
            bsyms.append(prims.shallow_copy.bind(latest, output=TensorProxy(like=latest, requires_grad=False)))
            flat_args[position] = first
            latest_names.append(bsyms[-1].output)
    fields["flat_args"] = flat_args + latest_names
    return [*bsyms, ending.from_bsym(args=(fields,))]


class _NewHistory(torch.autograd.Function):
    """Gives a tensor that has been written the history of a copy of its new values."""

    @staticmethod
    def forward(ctx: Any, written: Tensor, copy: Tensor) -> Tensor:
        ctx.mark_dirty(written)
        ctx.set_materialize_grads(written._base is not None)
        ctx.call = getattr(copy.grad_fn, "call", None)
        ctx.is_view = written._base is not None
        return written

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, Tensor | None]:
        # A gradient for the rest of a view's base comes here as zeros. Any other fails a call whose backward is over.
        is_idle = ctx.is_view and getattr(ctx.call, "is_spent", False) and not cotangent.any()
        # For a view, None would also stand for the gradient of the rest of its base.
        return torch.zeros_like(cotangent) if ctx.is_view else None, None if is_idle else cotangent


def record_write(written: Tensor, copy: Tensor) -> None:
    # The backward may have saved the tensor already, and its values do not change again.
    if copy.requires_grad:
        if written._base is None and has_spent_history(written):
            written.detach_()
        with torch.enable_grad(), torch.autograd._unsafe_preserve_version_counter(written), noting_write(written, copy):
            _NewHistory.apply(written, copy)


def _record_written_inputs(record: Callable[..., None], context: Any, epilogue: TraceCtx) -> None:
    """The call joins autograd only by its results. So each input that it writes gets a copy among them."""
    record(context, epilogue)
    data = get_compile_data()
    if data.is_grad_enabled and not data.disable_torch_autograd_support:
        for written in inputs_with_tracked_writes():
            given = AnyProxy(None, history=written.history)
            epilogue.bound_symbols.append(python_call(record_write, given, ltorch.clone(written)))


_RELIES_ON = ("__init__.py:jit", "core/update_aliases.py:insert_alias_updates", "core/update_aliases.py:_is_inplace_op")

PATCHES = (
    Patch(
        "returned_operands",
        fault="Where an op returns its operand, as `dropout` does in evaluation, a write to one has no gradient "
        "through the other.",
        remedy="gives the two one name",
        hooks=(Hook("thunder:insert_alias_updates", _name_each_tensor_once),),
        relies_on=_RELIES_ON,
    ),
    Patch(
        "written_gradients",
        fault="A write under `no_grad` cuts a tensor's gradient off, and so does returning a written tensor twice.",
        remedy="gives eager's gradients, unless a second fusion executor is listed",
        hooks=(Hook("thunder:insert_alias_updates", _keep_gradients),),
        relies_on=(*_RELIES_ON, "transforms/autodiff.py:grad_transform_on_trace"),
    ),
    Patch(
        "written_inputs",
        fault="An input that the function writes in place keeps its old history, so the caller's later use of it has "
        "no gradient through the write.",
        remedy="gives it the history of its new values",
        hooks=(
            Hook("thunder.core.jit_ext:process_recorded_modifications", _record_written_inputs, traces_users_python),
        ),
        relies_on=("core/jit_ext.py:thunder_general_jit", "core/jit_ext.py:unpack_inputs"),
    ),
)
