"""Joins a compiled call, which has already run, to torch's autograd. Only first-order reverse mode is supported."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils._pytree import tree_leaves

from ....runtime.torch_calls import has_gradient_hooks, keeps_graph
from ...tangents import refuse_tangents
from .spent_history import has_spent_history, without_spent_history
from .tape import Tape
from .unused_cotangents import unused_cotangent

if TYPE_CHECKING:
    from ..result_links import ResultLinks

_WRITTEN_TOO_EARLY = (
    "thunder_fuser: the backward of a compiled call reads this tensor, which was written after that call. It may read "
    "tensors that eager's does not. Under thunderfx, a write later in the same function counts too, even through "
    "`.data`. Write before the tensor is used or after `backward`, or change a copy, as in `y = y.clone()`."
)


def _may_lead_here(saved: object) -> bool:
    """Whether it is a view or has been written, so that its history may lead to the node that saves it."""
    return isinstance(saved, Tensor) and (saved._base is not None or (type(saved) is Tensor and saved._version > 0))


def _hooked_leaves(ctx: Any, count: int) -> dict[int, Tensor]:
    """By their positions among the node's last `count` inputs, which are the only ones that need a gradient."""
    positions = (at for at, is_needed in enumerate(ctx.needs_input_grad[-count:]) if is_needed)
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    leaves = {at: node.variable for at, node in zip(positions, nodes, strict=True) if hasattr(node, "variable")}
    return {at: x for at, x in leaves.items() if has_gradient_hooks(x)}


class _Call:
    """What the backward of one call needs, other than tensors. Those go through autograd, whose hooks see them."""

    def __init__(
        self,
        backward_fn: Callable[..., Any],
        outputs: Sequence[Any],
        saved_other: Sequence[Any],
        returns_gradients: bool,
        links: ResultLinks,
    ) -> None:
        self._links = links
        self.is_spent = False  # Its backward has run, and has freed what it saved.
        self._backward_fn, self._saved_other, self._returns_gradients = backward_fn, saved_other, returns_gradients
        self._tapes = [value for value in saved_other if isinstance(value, Tape)]
        self._kinds = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else None for x in outputs]
        self.has_subclasses = any(type(x) not in (Tensor, torch.nn.Parameter) for x in outputs if isinstance(x, Tensor))
        self.pending: tuple[list[Tensor], list[Tensor | None]]  # The saved tensors and cotangents, between two nodes.

    def save(self, ctx: Any, saved: Sequence[Tensor], link: Tensor) -> None:
        # A saved view of a result would keep that result, and through it this node, alive for ever.
        # So would an input that the call has written, since its new history leads to this node.
        tensors = [x.detach() if _may_lead_here(x) else x for x in saved]
        for tape in self._tapes:
            tensors += tape.take_tensors()
        ctx.save_for_backward(*tensors, link)
        ctx.set_materialize_grads(self.has_subclasses)
        ctx.call = self

    def collect(self, ctx: Any, cotangents: Sequence[Tensor | None]) -> Tensor:
        """Takes the saved tensors from autograd, so that the backward can free each after its last use."""
        try:
            *saved, link = ctx.saved_tensors
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                error.args = (f"{error}\n{_WRITTEN_TOO_EARLY}",)
            raise
        ctx.maybe_clear_saved_tensors()
        self.is_spent = not keeps_graph()
        refuse_tangents(*cotangents)
        self.pending = [*saved, link], list(cotangents)
        return link

    def gradients(self, ctx: Any) -> Sequence[Tensor | None]:
        saved, cotangents = self.pending
        del self.pending
        # The link leads to every input of the call, so any second derivative that needs this backward passes it.
        link = saved.pop()
        sources = [link, *(x for x in cotangents if x is not None)] if torch.is_grad_enabled() else []
        for tape in reversed(self._tapes):
            tape.return_tensors(saved)
        unused = set()
        for position, kind in enumerate(self._kinds):
            if kind is not None and cotangents[position] is None:
                unused.add(position)
                cotangents[position] = unused_cotangent(*kind)
        gradients = self._backward_fn([saved, self._saved_other], cotangents)
        if not self._returns_gradients:  # Under FSDP's no_sync they have been stashed on the parameters.
            return [None] * len(gradients)
        links = self._links
        if (unused or links.has_unreached) and (unreached := {at for at, fed in links.feeders if fed <= unused}):
            # An optimizer skips a parameter without a gradient, but decays one whose gradient is zero.
            # A hook, though, is called in any case, and expects a tensor.
            hooked = _hooked_leaves(ctx, len(gradients))
            gradients = [
                x if at not in unreached else torch.zeros_like(hooked[at]) if at in hooked else None
                for at, x in enumerate(gradients)
            ]
        return _NoDoubleBackward.apply(gradients, *sources) if sources else gradients


class _NoDoubleBackward(Function):
    """Stands where the graph of the backward would, so that a gradient can be used but not differentiated."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Tensor | None], *sources: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(None if x is None else x.detach() for x in gradients)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> None:
        raise RuntimeError(
            "thunder_fuser does not support double backward: a gradient of compiled code, made with "
            "create_graph=True, is being differentiated. Call that part of the model without compiling it."
        )


class _Link(Function):
    """An empty tensor that leads to the inputs in autograd's graph, and keeps none of their memory."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        return _new_link(inputs)


def to_first_order(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Has code that Inductor has compiled refuse tangents and a double backward, as ours does.

    Torch's own refusal of a double backward misses a backward that saves no input.
    """

    def refusing(*args: Any) -> Any:
        refuse_tangents(*args)
        tracked = [x for x in args if isinstance(x, Tensor) and x.requires_grad]
        if not tracked:
            return compiled(*args)
        with torch.enable_grad():
            link = _Link.apply(*tracked)

        def refuse_double_backward(cotangent: Tensor | None) -> Tensor | None:
            # Torch makes its backward refuse to be differentiated once a cotangent requires grad.
            is_recorded = cotangent is not None and torch.is_grad_enabled()
            return _NoDoubleBackward.apply([cotangent], link, cotangent)[0] if is_recorded else None

        results = compiled(*args)
        for result in tree_leaves(results):
            if isinstance(result, Tensor) and result.grad_fn is not None and not any(result is x for x in tracked):
                result.register_hook(refuse_double_backward)
        return results

    return refusing


def _new_link(outputs: Sequence[Any]) -> Tensor:
    """An empty tensor. Its device decides on which thread and stream autograd runs the node that returns it."""
    return torch.empty(0, device=next((x.device for x in outputs if isinstance(x, Tensor)), "cpu"))


class CompiledCall(Function):
    """The call as one node. Autograd holds the cotangents until the whole backward has run."""

    @staticmethod
    def forward(
        ctx: Any, call: _Call, outputs: Sequence[Any], saved: Sequence[Tensor], constants: Sequence[Any], *inputs: Any
    ) -> tuple[Any, ...]:
        link = _new_link(outputs)
        call.save(ctx, saved, link)
        ctx.mark_non_differentiable(*constants)
        return *outputs, link

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.call.is_spent and all(x is None for x in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        ctx.call.collect(ctx, cotangents[:-1])
        return None, None, None, None, *ctx.call.gradients(ctx)


class CompiledInputs(Function):
    """The first of two nodes. It runs the backward once autograd has let go of the cotangents, to free them."""

    @staticmethod
    def forward(ctx: Any, call: _Call, outputs: Sequence[Any], *inputs: Any) -> Tensor:
        ctx.call = call
        return _new_link(outputs)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        if not hasattr(ctx.call, "pending"):  # The second node had nothing to hand on.
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *ctx.call.gradients(ctx)


class CompiledOutputs(Function):
    """The second of two nodes. It takes the inputs too, or one that is also a result would get this node as its own."""

    @staticmethod
    def forward(
        ctx: Any,
        call: _Call,
        outputs: Sequence[Any],
        saved: Sequence[Tensor],
        constants: Sequence[Any],
        link: Tensor,
        *inputs: Any,
    ) -> tuple[Any, ...]:
        call.save(ctx, saved, link)
        ctx.mark_non_differentiable(*constants)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.call.is_spent and all(x is None for x in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        link = ctx.call.collect(ctx, cotangents)
        return None, None, None, None, link.detach(), *[None] * (len(ctx.needs_input_grad) - 5)


def connect(
    *,
    backward_fn: Callable[..., Any],
    links: ResultLinks,
    flat_args: Sequence[Any],
    flat_output: Sequence[Any],
    saved_tensors: Sequence[Tensor],
    saved_other: Sequence[Any],
    return_none_instead_of_grads: bool,
    disable_split_autograd: bool,
    is_differentiable_outputs: Sequence[bool] | None,
) -> None:
    """Gives the tensors of `flat_output` their `grad_fn`. It takes what Thunder's `connect_to_autograd` does."""
    call = _Call(backward_fn, flat_output, saved_other, not return_none_instead_of_grads, links)
    constants = [flat_output[at] for at in links.constants]
    if constants:  # Autograd marks tensors and not positions, and one tensor may be two results.
        tracked = {id(x) for at, x in enumerate(flat_output) if at not in links.constants}
        constants = [x for x in constants if id(x) not in tracked]
    with torch.enable_grad():  # The trace may have turned gradients on inside a caller's no_grad.
        flat_args = [without_spent_history(x) if has_spent_history(x) else x for x in flat_args]
        if is_differentiable_outputs is not None:
            # Only tensors have a mark, since Thunder lists a number here only if it is not a constant of the trace.
            marked = zip((x for x in flat_output if isinstance(x, Tensor)), is_differentiable_outputs, strict=True)
            constants = [x for x, is_differentiable in marked if not is_differentiable]
            CompiledCall.apply(call, flat_output, saved_tensors, constants, *flat_args)
        elif disable_split_autograd or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            CompiledCall.apply(call, flat_output, saved_tensors, constants, *flat_args)
        else:
            link = CompiledInputs.apply(call, flat_output, *flat_args)
            CompiledOutputs.apply(call, flat_output, saved_tensors, constants, link, *flat_args)
