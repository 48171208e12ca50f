"""The pair of ops that stands for a substitute and its gradient in AOTAutograd's graph. They are only ever traced."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx

from ....program import Value
from ..internals.tracing import empty_as

if TYPE_CHECKING:
    from ..graphs import Expander
    from ..translator import Translator

Backward = Callable[..., Sequence[Value]]  # From a cotangent or None for each result to the gradients that are wanted.
# From the translator and the operands to the results with the new values of what is written, and the backward.
Definition = Callable[["Translator", Sequence[Any]], tuple[Sequence[Value], Backward]]

_keys = itertools.count()
_substitutes: WeakValueDictionary[int, Substitute] = WeakValueDictionary()


@dataclass(frozen=True)
class Slot:
    """Stands for an operand among the arguments of a call. The tensors come first, and then any symbolic sizes."""

    position: int


class Substitute:
    """`example` is what eager returns."""

    dtype: torch.dtype | None = None  # What autocast converts the floating-point operands to.
    calls_library = False
    in_place: int | None = None  # The operand that becomes the result.
    written: tuple[int, ...] = ()  # Others that it updates, such as running statistics.

    def __init__(self, args: Any, kwargs: Any, example: Any) -> None:
        self.args, self.kwargs, self.example = args, kwargs, example
        self.results = results_in(example)
        self.key = next(_keys)
        _substitutes[self.key] = self

    def arguments(self, operands: Sequence[Any]) -> Any:
        """`args` and `kwargs` with the slots filled."""
        return fx.node.map_aggregate(
            (self.args, self.kwargs), lambda x: operands[x.position] if isinstance(x, Slot) else x
        )

    def note_context(self) -> None:
        """Called where the call is traced, inside the user's `with` blocks."""

    def definition(self, node: fx.Node, wanted: Sequence[int], expander: Expander) -> Definition:
        """Called once for `node` of AOTAutograd's graph. `wanted` are the operands that need a gradient."""
        raise NotImplementedError


def results_in(returned: Any) -> tuple[Any, ...]:
    return tuple(returned) if isinstance(returned, tuple) else (returned,)


def substitute_of(node: fx.Node) -> Substitute:
    return _substitutes[node.args[0]]  # type: ignore[index]


def call_substitute(key: int, *operands: Any) -> Any:
    """What Dynamo's graph calls in place of the torch function."""
    substitute = _substitutes[key]
    substitute.note_context()
    given = [x for x in operands if isinstance(x, Tensor)]
    tensors = [x.to(substitute.dtype) if substitute.dtype and is_castable(x) else x for x in given]
    wanted = [at for at, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()]
    made = _Differentiable.apply(key, operands[len(given) :], wanted, *tensors)
    results, updates = made[: len(substitute.results)], made[len(substitute.results) :]
    with torch.no_grad():
        for position, update in zip(substitute.written, updates, strict=True):
            given[position].copy_(update)
    if isinstance(substitute.example, tuple):
        return type(substitute.example)(results)
    return results[0] if substitute.in_place is None else given[substitute.in_place].copy_(results[0])


def is_castable(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float64


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: int, sizes: Sequence[int], wanted: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.link, *made = FORWARD(key, tensors, sizes, wanted)
        ctx.tensors, ctx.wanted, ctx.count = tensors, wanted, len(_substitutes[key].results)
        ctx.mark_non_differentiable(*(x for at, x in enumerate(made) if at >= ctx.count or not x.is_floating_point()))
        ctx.set_materialize_grads(False)
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        found = {}
        if any(cotangent is not None for cotangent in cotangents):
            gradients = BACKWARD(ctx.link, cotangents[: ctx.count], [ctx.tensors[at] for at in ctx.wanted])
            found = dict(zip(ctx.wanted, gradients, strict=True))
        return None, None, None, *map(found.get, range(len(ctx.tensors)))


# The forward's first result is an empty tensor that links the backward to it. `like` counts only for its metadata.
torch.library.define("thunder_fuser::forward", "(int key, Tensor[] tensors, SymInt[] sizes, int[] wanted) -> Tensor[]")
torch.library.define("thunder_fuser::backward", "(Tensor link, Tensor?[] cotangents, Tensor[] like) -> Tensor[]")
FORWARD, BACKWARD = torch.ops.thunder_fuser.forward.default, torch.ops.thunder_fuser.backward.default


@torch.library.register_fake(FORWARD)
def _fake_forward(key: int, tensors: list[Tensor], sizes: list[int], wanted: list[int]) -> list[Tensor]:
    substitute = _substitutes[key]
    results = [empty_as(example, tensors[0].device) for example in substitute.results]
    return [results[0].new_empty(0), *map(torch.empty_like, (*results, *(tensors[at] for at in substitute.written)))]


@torch.library.register_fake(BACKWARD)
def _fake_backward(link: Tensor, cotangents: list[Tensor | None], like: list[Tensor]) -> list[Tensor]:
    return list(map(torch.empty_like, like))
