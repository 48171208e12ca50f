"""A call of a torch function that has a composite."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ....composites import COMPOSITES, Traced
from ....composites.table import Pullback, function_for_method
from ....ir import GraphError
from ....ir.infer import require
from ....program import Call, ProgramBuilder, Value
from ....program.ops import alias_in_place_of, is_op
from ..calls import Unfused
from ..internals.tracing import hint_of
from .opaque import Backward, Definition, Substitute, is_castable, results_in

if TYPE_CHECKING:
    from ..graphs import Expander
    from ..translator import Translator

Function = Callable[..., Any]

# Functions whose arguments are a composite's, under another name.
_SYNONYMS: dict[Any, Function] = {
    torch.relu: F.relu,
    torch.dropout: F.dropout,
    torch.clip: torch.clamp,
    F.sigmoid: torch.sigmoid,
    F.softmax: torch.softmax,
    F.log_softmax: torch.log_softmax,
}
_NARROWED_BY_AUTOCAST = (F.conv1d, F.conv2d, F.conv3d)


def composite_call(node: fx.Node) -> tuple[Function, Any, dict[str, Any]] | None:
    """The function of the composite that `node` calls, if any, with the arguments."""
    target: Any = node.target
    if node.op == "call_method":
        target = function_for_method(target) or getattr(torch, target, None)
    elif node.op != "call_function":
        return None
    args, kwargs = node.args, dict(node.kwargs)
    if target in (F.softmax, F.log_softmax):
        args, kwargs = args[:1], dict(zip(("dim", "_stacklevel", "dtype"), args[1:], strict=False)) | kwargs
        kwargs.pop("_stacklevel", None)
    function = _SYNONYMS.get(target, target)
    return (function, args, kwargs) if function in COMPOSITES else None


class CompositeCall(Substitute):
    def __init__(self, function: Function, args: Any, kwargs: Any, example: Any) -> None:
        super().__init__(args, kwargs, example)
        self._function = function

    def fits(self, examples: Sequence[Any]) -> bool:
        """Tries the composite on the sizes being traced, and notes what it writes.

        If its result has another dtype than eager's, autocast has converted the operands.
        """
        expected = [(tuple(map(hint_of, x.shape)), x.dtype) for x in self.results]
        dtypes = (self.example.dtype,) if self._function in _NARROWED_BY_AUTOCAST else (None, torch.float32)
        for self.dtype in dtypes:
            builder = ProgramBuilder()
            operands = [self._at_hints(builder, x) for x in examples]
            try:
                results, written, pullback = self._define(builder, operands)
                differentiated = {operand for operand, _ in pullback(results)}
            except GraphError:
                return False
            if [(result.shape, result.dtype) for result in results] == expected:
                self.in_place = next((at for at, new in written.items() if new is results[0].value), None)
                self.written = tuple(at for at in written if at != self.in_place)
                needy = (x for x, given in zip(operands, examples, strict=True) if getattr(given, "requires_grad", 0))
                return differentiated.issuperset(needy)
        return False

    def _at_hints(self, builder: ProgramBuilder, example: Any) -> Traced | int | None:
        if not isinstance(example, Tensor):
            return hint_of(example)
        dtype = self.dtype if self.dtype and is_castable(example) else example.dtype
        shape: Any = tuple(map(hint_of, example.shape))
        return Traced(builder, Value(shape, dtype, example.device))

    def _define(
        self, builder: ProgramBuilder, operands: Sequence[Any]
    ) -> tuple[tuple[Traced, ...], dict[int, Value], Pullback]:
        """Also returns the new value of each operand that it writes. AOTAutograd's graph has the write itself."""
        composite, (args, kwargs), start = COMPOSITES[self._function], self.arguments(operands), len(builder.statements)
        require(composite.takes(args, kwargs), "its composite does not take these sizes")
        results, pullback = composite.trace(args, kwargs)
        values, written = [x.value if isinstance(x, Traced) else None for x in operands], {}
        for at, op in enumerate(builder.statements[start:], start):
            if is_op(op, "write"):
                written[values.index(op.inputs[1])] = op.result
                builder.statements[at] = alias_in_place_of(op, op.inputs[0])
        return results, written, pullback

    def definition(self, node: fx.Node, wanted: Sequence[int], expander: Expander) -> Definition:
        def define(t: Translator, operands: Sequence[Any]) -> tuple[Sequence[Value], Backward]:
            try:
                with t.attempt():
                    return self._fused(t.builder, operands, wanted)
            except GraphError as error:
                return self._eager(t, operands, wanted, t.new_values(node.meta["val"][1:]), str(error))

        return define

    def _fused(
        self, builder: ProgramBuilder, given: Sequence[Any], wanted: Sequence[int]
    ) -> tuple[Sequence[Value], Backward]:
        require(all(x.fusible for x in given if isinstance(x, Value)), "a size is known only at run time")
        # Each operand gets a name of its own, since one tensor may be given twice.
        operands = [Traced(builder, builder.alias(x)) if isinstance(x, Value) else x for x in given]
        results, written, pullback = self._define(builder, operands)

        def gradients(*cotangents: Value | None) -> list[Value]:
            found = pullback([None if g is None else Traced(builder, g) for g in cotangents])
            parts = {at: [part for operand, part in found if operand is operands[at]] for at in wanted}
            return [reduce(add, parts[at] or [operands[at].zeros_like()]).value for at in wanted]

        return [*(result.value for result in results), *(written[at] for at in self.written)], gradients

    def _eager(
        self, t: Translator, operands: Sequence[Any], wanted: Sequence[int], results: Sequence[Value], reason: str
    ) -> tuple[Sequence[Value], Backward]:
        """For sizes at which the composite no longer applies. The forward hands the backward a function."""
        name, differentiate = self._function.__name__, Value(fusible=False)
        given = tuple(x if isinstance(x, Value) else t.constant(x) for x in operands)
        call = partial(Call, name=name, origin=Unfused(f"{name}: {reason}"), is_pure=False, recomputable=False)
        t.builder.append(call(function=partial(self._run, wanted), operands=given, results=(differentiate, *results)))

        def gradients(*cotangents: Value | None) -> Sequence[Value]:
            made = tuple(given[at].like() for at in wanted)
            known = {at: g for at, g in enumerate(cotangents) if g is not None}
            inputs = (differentiate, *known.values())
            return t.builder.append(call(function=lambda f, *gs: f(list(known), gs), operands=inputs, results=made))

        return results, gradients

    def _run(self, wanted: Sequence[int], *operands: Any) -> tuple[Any, ...]:
        leaves = {at: operands[at].detach().requires_grad_() for at in wanted}
        with torch.enable_grad():
            given = [leaves.get(at, x) for at, x in enumerate(operands)]
            given = [x.clone() if at in (self.in_place, *self.written) else x for at, x in enumerate(given)]
            args, kwargs = self.arguments(given)
            results = results_in(self._function(*args, **kwargs))

        def differentiate(used: Sequence[int], cotangents: Sequence[Tensor]) -> tuple[Tensor, ...]:
            outputs, inputs = [results[at] for at in used], list(leaves.values())
            return torch.autograd.grad(outputs, inputs, cotangents, retain_graph=True, materialize_grads=True)

        return differentiate, *(result.detach() for result in results), *(given[at] for at in self.written)
