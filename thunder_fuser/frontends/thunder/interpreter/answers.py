"""Eager's answers to the questions that traced code asks about a tensor. Those about an input are guarded."""

from __future__ import annotations

from collections.abc import Container
from functools import partial
from types import MethodDescriptorType
from typing import Any

import torch
from thunder.core import devices, dtypes
from thunder.core.interpreter import WrappedValue, do_raise, wrap_const
from thunder.core.proxies import TensorProxy, pyval

from ..proxies import is_sparse
from . import frames, queries, stand_ins, unfollowed
from .guards import MISSING, Guards, Route, is_plain
from .unfollowed import Problems
from .wrapped import RAISED, Lookaside, interpreted, natively

_MEMORY_QUERIES = ("is_set_to", "storage", "untyped_storage")
_TENSOR_BASE = torch.Tensor.__base__
_MOST_IDENTIFIED = 16  # Each pair of them takes a guard, and a loop over parameters would ask of hundreds.
_LAYOUT_QUERIES = ("is_contiguous", "stride", "storage_offset", "data_ptr")


class Answers:
    """`withheld` names the kinds of question that keep Thunder's own answers."""

    def __init__(self, guards: Guards, problems: Problems, withheld: Container[str]) -> None:
        self.answered: list[str] = []  # The kinds whose answer may have sent the code another way than Thunder's.
        self._identified: list[WrappedValue] = []  # The tensors whose identity the code has asked for.
        self.inputs: dict[str, torch.Tensor] = {}  # By the name of its proxy.
        self._guards, self._problems, self._withheld = guards, problems, withheld

    def get_attribute(self, lookaside: Lookaside, tensor: WrappedValue, name: Any, *default: WrappedValue) -> Any:
        if (answer := self._attribute(tensor.value, name.value)) is not MISSING:
            return wrap_const(answer)
        if name.value == "data" and self._answers("data"):
            return interpreted(stand_ins.data_of, tensor)
        if default:
            self._note_if_missing(tensor.value, name.value)
        return self.in_torchs_terms(lookaside, tensor, name, *default)

    def has_attribute(self, lookaside: Lookaside, tensor: WrappedValue, name: WrappedValue) -> Any:
        if self._attribute(tensor.value, name.value) is not MISSING:
            return wrap_const(True)
        self._note_if_missing(tensor.value, name.value)
        return lookaside(tensor, name)

    def routes_to(self, tensor: object) -> list[Route]:
        real = self.inputs.get(tensor.name) if isinstance(tensor, TensorProxy) else None
        return self._guards.routes_to_tensors.get(id(real), [])

    def one_route_to(self, tensor: object) -> Route:
        """It stands for all of them, so they have to keep leading to one tensor."""
        first, *others = self.routes_to(tensor)
        for route in others:
            self._guards.require(f"{route.name} is {first.name}", route, first)
        return first

    def _ask_input(self, tensor: TensorProxy, question: str) -> Any:
        """Evaluates the expression for the real tensor, and has each call check the answer."""
        routes = self.routes_to(tensor)
        answer = eval(question.format("tensor"), dict(self._guards.constants), {"tensor": routes[0].value})
        for route in routes:
            self._guards.read(route, question.format(route.name), answer)
        return answer

    def _attribute(self, tensor: TensorProxy, name: str) -> Any:
        """MISSING leaves the answer to Thunder."""
        if name == "requires_grad" and self._answers(name):
            if (answer := queries.requires_grad(tensor)) != tensor.requires_grad:
                self.answered.append(name)
            return answer
        if frames.is_compilers(frames.innermost_file()):
            return MISSING
        if name in ("is_cpu", "is_meta"):
            return tensor.device.type == name.removeprefix("is_")
        if name == "__class__" and frames.is_users(frames.innermost_file()):
            return self._type(tensor)
        if name in _LAYOUT_QUERIES and type(tensor) is TensorProxy:
            return partial(getattr(torch.Tensor, name), tensor)
        if name in _MEMORY_QUERIES:
            self._problems.note_of_user(unfollowed.MEMORY)
        if not (routes := self.routes_to(tensor)):
            if name in ("is_leaf", "grad_fn") and not queries.requires_grad(tensor):
                return True if name == "is_leaf" else None
            may_be_sparse = is_sparse(tensor) or any(x.layout != torch.strided for x in self.inputs.values())
            if may_be_sparse and name in ("layout", "is_sparse"):
                self._problems.note_of_user(unfollowed.SPARSITY)
            return {"is_leaf": False, "layout": torch.strided, "is_sparse": False}.get(name, MISSING)
        if name == "grad" and routes[0].value.is_leaf:
            self._ask_input(tensor, "({}.grad is None)")
        elif name in ("is_leaf", "layout", "is_sparse") or (name == "grad_fn" and routes[0].value.grad_fn is None):
            return self._ask_input(tensor, f"{{}}.{name}")
        elif _may_be_a_mark(name, tensor) and is_plain(getattr(routes[0].value, name, MISSING)):
            return self._ask_input(tensor, f"getattr({{}}, {name!r}, {self._guards.constant(MISSING)})")
        return MISSING

    def is_layout_query(self, function: Any, *args: WrappedValue) -> bool:
        is_method = type(function) is MethodDescriptorType and function.__objclass__ is _TENSOR_BASE
        return is_method and function.__name__ in _LAYOUT_QUERIES and bool(args) and type(args[0].value) is TensorProxy

    def layout(self, name: str, tensor: WrappedValue, *args: WrappedValue, **kwargs: WrappedValue) -> Any:
        if name == "data_ptr" or "strides" in self._withheld or not self.routes_to(tensor.value):
            is_certain = name == "is_contiguous" and not (args or kwargs) and queries.is_made_contiguous(tensor.value)
            if not is_certain and "strides" not in self._withheld:
                self._problems.note_of_user(unfollowed.MEMORY if name == "data_ptr" else unfollowed.STRIDES)
            contiguous = torch.empty([pyval(size) for size in tensor.value.shape], device="meta")
            return natively(getattr(contiguous, name), *args, **kwargs)
        spelled = [self._guards.constant(x.value) for x in args]
        spelled += [f"{keyword}={self._guards.constant(x.value)}" for keyword, x in kwargs.items()]
        try:
            answer = self._ask_input(tensor.value, f"{{}}.{name}({', '.join(spelled)})")
        except Exception as error:
            return do_raise(error)
        if answer is not True:
            self.answered.append("strides")
        return wrap_const(answer)

    def type_of(self, lookaside: Lookaside, *args: WrappedValue, **kwargs: WrappedValue) -> Any:
        if len(args) == 1 and isinstance(args[0].value, TensorProxy) and frames.is_users(frames.innermost_file()):
            return wrap_const(self._type(args[0].value))
        return lookaside(*args, **kwargs)

    def _type(self, tensor: TensorProxy) -> type:
        if "type" in self._withheld or type(tensor) is not TensorProxy:
            return type(tensor)
        self.answered.append("type")
        return self._ask_input(tensor, "type({})") if self.routes_to(tensor) else torch.Tensor

    def is_instance(self, lookaside: Lookaside, value: WrappedValue, classes: WrappedValue) -> Any:
        """Thunder knows neither subclasses nor types such as `torch.FloatTensor`, and guards no tensor's type."""
        tensor, kinds = value.value, classes.value if isinstance(classes.value, tuple) else (classes.value,)
        if type(tensor) is TensorProxy and "type" not in self._withheld and frames.is_users(frames.innermost_file()):
            if any(queries.is_of_legacy_type(tensor, kind) for kind in kinds):
                self.answered.append("type")
                return wrap_const(True)
            if any(isinstance(x, type) and issubclass(x, torch.Tensor) and x is not torch.Tensor for x in kinds):
                return wrap_const(issubclass(self._type(tensor), kinds))
        return lookaside(value, classes)

    def device(self, lookaside: Lookaside, *args: WrappedValue, **kwargs: WrappedValue) -> Any:
        """Thunder would give a device without an index the index 0."""
        is_native = self._answers("dtype") and all(is_plain(x.value) for x in (*args, *kwargs.values()))
        return (partial(natively, torch.device) if is_native else lookaside)(*args, **kwargs)

    def in_torchs_terms(self, lookaside: Lookaside, /, *args: Any, **kwargs: Any) -> Any:
        result = lookaside(*args, **kwargs)
        is_thunders = result is not RAISED and isinstance(result.value, dtypes.dtype | devices.Device)
        return wrap_const(queries.as_in_torch(result.value)) if is_thunders and self._answers("dtype") else result

    def _answers(self, query: str) -> bool:
        """Thunder's own functions may be interpreted too, and expect its answers."""
        return query not in self._withheld and not frames.is_compilers(frames.innermost_file())

    def by_identity(self, lookaside: Lookaside, *args: WrappedValue) -> Any:
        """For `id` and `operator.is_`. Of the proxies that stand for one tensor, they get the first that they met."""

        def first_met(x: WrappedValue) -> WrappedValue:
            met = next((met for met in self._identified if met is x or self.are_one(met.value, x.value)), None)
            if met is None:
                self._identified.append(x)
            return x if met is None else met

        is_asked = frames.is_users(frames.innermost_file()) and len(self._identified) < _MOST_IDENTIFIED
        return lookaside(*(first_met(x) if is_asked and isinstance(x.value, TensorProxy) else x for x in args))

    def are_one(self, a: object, b: object) -> bool:
        """Whether two different proxies stand for one tensor. Thunder makes one for each way to a tensor."""
        if a is b or "is" in self._withheld or not (isinstance(a, TensorProxy) and isinstance(b, TensorProxy)):
            return False
        first, second = queries.first_proxy(a), queries.first_proxy(b)
        if first.name == second.name:
            self.answered.append("is")
            return True
        if not (routes := self.routes_to(first)) or not (others := self.routes_to(second)):
            return False
        if routes is others:
            self.one_route_to(first)
            self.answered.append("is")
            return True
        for route in routes:
            for other in others:
                self._guards.require(f"{route.name} is not {other.name}", route, other)
        return False

    def _note_if_missing(self, tensor: TensorProxy, name: str) -> None:
        if not name.startswith("_") and name != "data" and hasattr(torch.Tensor, name) and not hasattr(tensor, name):
            self._problems.note_of_user(unfollowed.MISSING_ATTRIBUTE)


def _may_be_a_mark(name: str, tensor: TensorProxy) -> bool:
    """Whether it is an attribute that only the user could have given the tensor."""
    return name.isidentifier() and not hasattr(torch.Tensor, name) and not hasattr(tensor, name)
