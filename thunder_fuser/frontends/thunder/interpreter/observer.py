"""Stands between Thunder's interpreter and its handlers of calls and instructions, for one trace."""

from __future__ import annotations

import dis
import operator
from collections import OrderedDict
from collections.abc import Callable, Container
from contextvars import ContextVar
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

import torch
from thunder.core import devices, dtypes
from thunder.core.interpreter import (
    INTERPRETER_SIGNALS,
    WrappedValue,
    default_lookaside,
    do_raise,
    get_interpreterruntimectx,
    interpreter_needs_wrap,
    is_opaque,
    unwrap,
    wrap_const,
)
from thunder.core.jit_ext import should_register_for_prologue
from thunder.core.proxies import Proxy, TensorProxy
from torch.utils.hooks import BackwardHook

from ....program.statements import Source
from .. import advice
from ..tracing import grad_mode
from . import calls, frames, stand_ins, queries, unfollowed
from .guards import MISSING, Guards, Route, is_plain
from .writes import Writes

Lookaside = Callable[..., Any]

_RAISED = INTERPRETER_SIGNALS.EXCEPTION_RAISED
_CONTAINERS = (list, tuple, dict, set)
_SLOTS = (MethodDescriptorType, WrapperDescriptorType)
# What these modules read and write decides nothing that is computed.
_BOOKKEEPING = frozenset(("abc", "enum", "importlib", "inspect", "linecache", "logging", "re", "typing", "warnings"))
# These do not look into a container that they are given, or do so by calls that are interpreted.
_HANDING_ON = frozenset(
    (isinstance, id, len, bool, iter, reversed, enumerate, zip, callable, type.__call__, partial.__call__)
    + (object.__new__, object.__init__, CellType.__new__, list.append, dict.__setitem__, dict.get, dict.setdefault)
    + (OrderedDict.__setitem__, OrderedDict.setdefault, operator.getitem)
)
_KEYED = frozenset(("get", "pop", "setdefault", "update", "__ior__", "__init__", "__new__", "__getattribute__"))
_APPENDS = frozenset(("append", "extend", "__iadd__"))
_REWRITES = frozenset(
    "clear popitem move_to_end pop remove reverse sort insert __setitem__ __delitem__ __imul__ add discard update "
    "difference_update intersection_update __ior__ __iand__ __isub__".split()
)
# These read their operands without a call that could be seen.
_READING_INSTRUCTIONS = frozenset(
    "COMPARE_OP LIST_EXTEND SET_UPDATE DICT_MERGE DICT_UPDATE CALL_FUNCTION_EX UNPACK_SEQUENCE UNPACK_EX "
    "FORMAT_VALUE FORMAT_SIMPLE CONVERT_VALUE GET_LEN MATCH_KEYS".split()
)
_BINARY_INSTRUCTIONS = ("COMPARE_OP", "IS_OP", "CALL_FUNCTION_EX", "MATCH_KEYS")
_MEMORY_QUERIES = ("data_ptr", "is_set_to", "storage", "untyped_storage")
_TENSOR_BASE = torch.Tensor.__base__
_LAYOUT_QUERIES = ("is_contiguous", "stride", "storage_offset")
_STATE_QUERIES = ("is_", "_is_", "get_", "_get_")


def _real(wrapped: WrappedValue) -> Any:
    """The object itself, where the interpreter has put a proxy or a copy in its place."""
    return wrapped.value if wrapped.original_value is wrapped.nothing else wrapped.original_value


class Observer:
    """`withheld` names the queries that keep Thunder's own answers."""

    def __init__(self, guards: Guards, withheld: Container[str]) -> None:
        self.guards, self.writes = guards, Writes(guards)
        self.problems: dict[tuple[str, Source | None], None] = {}
        self.answered: list[str] = []  # The queries whose answer may have sent the code another way than Thunder's.
        self._withheld = withheld
        self.fetched: list[Route] = []  # They lead to the inputs that Thunder's prologue could not find.
        self._inputs: dict[str, torch.Tensor] = {}  # By the name of its proxy.
        self._hidden: list[TensorProxy] = []
        self._variables: dict[ContextVar[Any], tuple[Any, Source | None]] = {}
        self._handlers: dict[int, Callable[..., Any]] = {
            id(getattr): self._getattr,
            id(hasattr): self._hasattr,
            id(setattr): self._assign,
            id(isinstance): self._isinstance,
            id(list.clear): stand_ins.clear,
            id(sum): stand_ins.sum_of,
            id(torch.nn.Module.named_parameters): partial(stand_ins.named_members, "named_parameters"),
            id(torch.nn.Module.named_buffers): partial(stand_ins.named_members, "named_buffers"),
            id(delattr): self._delattr,
            id(type): self._type,
            id(torch.device): self._device,
            id(ContextVar.get): self._get_variable,
            id(ContextVar.set): self._set_variable,
            id(BackwardHook.setup_input_hook): self._skip_backward_hook,
            id(BackwardHook.setup_output_hook): self._skip_backward_hook,
        }

    def note(self, problem: str, source: Source | None = None) -> None:
        self.problems[problem, source or frames.users_line()] = None

    def _note_of_user(self, problem: str) -> None:
        """Torch's own functions ask such things only to choose among ways to the same result."""
        if (frame := frames.program_frame()) and frames.is_users(frame.code.co_filename):
            self.note(problem)

    def finish(self) -> None:
        for variable, (before, source) in self._variables.items():
            if variable.get(MISSING) is not before:
                self.problems[unfollowed.LOST_WRITE, source] = None
        found = [tensor for tensor in self._hidden if self._routes_to(tensor)]
        calls.fetch_by_call(found)
        self.fetched = [self._one_route_to(tensor) for tensor in found]

    def on_wrap(self, thunders: Callable[[WrappedValue], Any], wrapped: WrappedValue) -> None:
        provenance = wrapped.provenance
        if is_plain(wrapped.value) and should_register_for_prologue(provenance) and not calls.can_unpack(provenance):
            return  # Thunder's guard would fail to compile. Ours takes its place.
        thunders(wrapped)
        if isinstance(wrapped.original_value, torch.Tensor):
            self._inputs[wrapped.value.name] = wrapped.original_value
            if not calls.can_unpack(provenance):
                self._hidden.append(wrapped.value)

    # Instructions.

    def on_instruction(self, run: Callable[..., Any], instruction: dis.Instruction, /, **state: Any) -> Any:
        name, stack, frame = instruction.opname, state["stack"], state["frame"]
        operands = stack.getitem_wrapped(slice(-2 if name in _BINARY_INSTRUCTIONS else -1, None))
        if name in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            self.guards.fix(_real(frame.globals))
        elif name == "STORE_DEREF":
            self._before_cell_write(instruction, frame, operands[0].value)
        elif name == "IS_OP" and frames.is_users(frame.code.co_filename) and self._are_one(*map(unwrap, operands)):
            with stack.set_cur_instruction(instruction):
                stack[-1] = operands[0]
        elif name in _READING_INSTRUCTIONS:
            for operand in operands:
                self._read_whole(operand, is_deep=name == "COMPARE_OP")
        if name in ("COMPARE_OP", "IS_OP") and all(isinstance(x.value, torch.dtype | torch.device) for x in operands):
            self.answered.append("dtype")
        result = run(instruction, **state)
        if result is _RAISED:
            self._on_error(name, frame.code.co_filename)
        elif name == "COMPARE_OP" and any(queries.depends_on_data(x.value) for x in operands):
            outcome = stack.getitem_wrapped(-1).value
            if not isinstance(outcome, TensorProxy) and not queries.depends_on_data(outcome):
                self.note(unfollowed.DATA)
        return result

    def _on_error(self, instruction: str, file: str) -> None:
        error = get_interpreterruntimectx().curexc
        if not frames.is_users(file) or advice.is_users_own(error):
            return
        if instruction == "RAISE_VARARGS" and error.__traceback__ is None:
            advice.mark_as_users_own(error)
        elif isinstance(error, NotImplementedError) and instruction != "RERAISE":
            self.note(unfollowed.SWALLOWED)  # It is reported only if the trace is finished all the same.

    def _before_cell_write(self, instruction: dis.Instruction, frame: Any, value: object) -> None:
        if instruction.argval in frame.code.co_freevars:
            names = frame.code.co_freevars
            cell = frame.localsplus[len(frame.localsplus) - len(names) + names.index(instruction.argval)]
            if route := self._outside(cell):
                self.writes.assign(route, "cell_contents", value, object.__setattr__, frames.users_line())

    def _are_one(self, a: object, b: object) -> bool:
        """Whether two different proxies stand for one tensor. Thunder makes one for each way to a tensor."""
        if a is b or "is" in self._withheld or not (isinstance(a, TensorProxy) and isinstance(b, TensorProxy)):
            return False
        a, b = queries.first_proxy(a), queries.first_proxy(b)
        if a.name == b.name:
            self.answered.append("is")
            return True
        if not (routes := self._routes_to(a)) or not (others := self._routes_to(b)):
            return False
        if routes is others:
            self._one_route_to(a)
            self.answered.append("is")
            return True
        for route in routes:
            for other in others:
                self.guards.require(f"{route.name} is not {other.name}", route, other)
        return False

    # Calls.

    def on_call(self, find: Callable[..., Any], function: Any, /, *args: WrappedValue, **kwargs: WrappedValue) -> Any:
        """Returns the lookaside for the call, or None if the interpreter is to run the function itself."""
        if type(function) is MethodDescriptorType and function.__objclass__ is _TENSOR_BASE and args:
            if function.__name__ in _LAYOUT_QUERIES and self._routes_to(args[0].value):
                return partial(self._layout, function.__name__)
        found = find(function, *args, **kwargs)
        if found is _RAISED:
            return found
        if (handler := self._handlers.get(id(function))) is not None:
            if function is sum and args:
                self._read_whole(args[0], is_deep=True)
            return partial(handler, found or partial(_natively, function))
        if problem := unfollowed.problem_of_call(function, not frames.is_library(frames.innermost_file())):
            self.note(problem)
            return found or partial(_natively, function)
        if found is None and not is_opaque(function):
            if getattr(function, "__name__", "") in ("_get_backward_hooks", "_get_backward_pre_hooks"):
                self._note_backward_hooks(args[0].value)
            if isinstance(function, FunctionType) and self.guards.route_to(function):
                self.guards.fix_defaults(function)
            return None
        others = (*args, *kwargs.values())
        if found is None and any(unfollowed.is_random_generator(x.value) and self._outside(x) for x in args):
            self.note(unfollowed.RANDOM)
        if function is max or function is min or function is sorted:
            if any(queries.depends_on_data(x.value) for x in args):
                self.note(unfollowed.DATA)
        if isinstance(function, _SLOTS) and args:
            if function.__name__ == "__setattr__":
                return partial(self._setattr, function, found or partial(_natively, function))
            if route := self._outside(args[0]):
                found, others = self._method(function, found, route, *args), others[1:]
        elif found is None and not others and self._is_state_query(function):
            return partial(self._ask_torch, function)
        if not (is_opaque(function) and function in _HANDING_ON):
            for operand in others:
                self._read_whole(operand, is_deep=True)
        return found and partial(self._in_torchs_terms, found)

    def _in_torchs_terms(self, lookaside: Lookaside, /, *args: Any, **kwargs: Any) -> Any:
        result = lookaside(*args, **kwargs)
        is_thunders = result is not _RAISED and isinstance(result.value, dtypes.dtype | devices.Device)
        return wrap_const(queries.as_in_torch(result.value)) if is_thunders and self._answers("dtype") else result

    def _answers(self, query: str) -> bool:
        """Thunder's own functions may be interpreted too, and expect its answers."""
        return query not in self._withheld and not frames.is_compilers(frames.innermost_file())

    def _outside(self, wrapped: WrappedValue) -> Route | None:
        if (route := self.guards.route_to(_real(wrapped))) is None:
            return None
        frame = frames.program_frame()
        return None if frame and (frame.module or "").partition(".")[0] in _BOOKKEEPING else route

    def _read_whole(self, wrapped: WrappedValue, is_deep: bool) -> None:
        if isinstance(wrapped.value, _CONTAINERS) and (route := self._outside(wrapped)):
            is_guarded = not is_deep and _is_guarded(wrapped) and _has_spelled_keys(wrapped.value)
            self.guards.read_whole(route, self.writes.as_found(route), is_guarded, is_deep)

    # Attributes.

    def _getattr(self, lookaside: Lookaside, owner: WrappedValue, name: WrappedValue, *default: WrappedValue) -> Any:
        if isinstance(owner.value, TensorProxy):
            if (answer := self._attribute_of_tensor(owner.value, name.value)) is not MISSING:
                return wrap_const(answer)
            if name.value == "data" and self._answers("data"):
                return stand_ins.interpreted(stand_ins.data_of, owner)
            if default:
                self._note_if_missing(owner.value, name.value)
            return self._in_torchs_terms(lookaside, owner, name, *default)
        result = lookaside(owner, name, *default)
        _forget_property(owner, name.value)
        route = self._outside(owner)
        if route is None or type(name.value) is not str or self.writes.has_assigned(route, name.value):
            return result
        if result is _RAISED or (default and result is default[0]):
            self._require_attribute(route, name.value)
        if result is not _RAISED and not isinstance(value := _real(result), Proxy):
            self.guards.read_attribute(route, name.value, value, _is_guarded(result), _is_read_by_library())
        return result

    def _hasattr(self, lookaside: Lookaside, owner: WrappedValue, name: WrappedValue) -> Any:
        if isinstance(owner.value, TensorProxy):
            if self._attribute_of_tensor(owner.value, name.value) is not MISSING:
                return wrap_const(True)
            self._note_if_missing(owner.value, name.value)
        elif (route := self._outside(owner)) and not self.writes.has_assigned(route, name.value):
            self._require_attribute(route, name.value)
        return lookaside(owner, name)

    def _note_if_missing(self, tensor: TensorProxy, name: str) -> None:
        if not name.startswith("_") and name != "data" and hasattr(torch.Tensor, name) and not hasattr(tensor, name):
            self._note_of_user(unfollowed.MISSING_ATTRIBUTE)

    def _require_attribute(self, route: Route, name: str) -> None:
        is_assumed = route.is_fixed and (_is_read_by_library() or isinstance(route.value, ModuleType))
        if not name.startswith("__") and not is_assumed and not hasattr(type(route.value), name):
            negation = "" if hasattr(route.value, name) else "not "
            self.guards.require(f"{negation}hasattr({route.name}, {name!r})", route)

    def _assign(self, lookaside: Lookaside, owner: WrappedValue, name: WrappedValue, value: WrappedValue) -> Any:
        result = lookaside(owner, name, value)
        _forget_property(owner, name.value)
        return result

    def _setattr(self, assign: Any, lookaside: Lookaside, owner: Any, name: Any, value: Any) -> Any:
        descriptor = getattr(type(owner.value), name.value, None)
        if isinstance(owner.value, TensorProxy):
            is_torchs = hasattr(torch.Tensor, name.value)
            is_same = name.value == "requires_grad" and value.value is queries.requires_grad(owner.value)
            if (is_torchs or queries.is_input(owner.value)) and not is_same:
                self.note(unfollowed.LOST_TENSOR_WRITE)
        elif isinstance(descriptor, property) and descriptor.fset is not None:
            return stand_ins.interpreted(descriptor.fset, owner, value)
        elif (route := self._outside(owner)) is not None:
            try:
                self.writes.assign(route, name.value, value.value, assign, frames.users_line())
            except Exception as error:
                return do_raise(error)
            owner.attribute_wrappers[name.value] = value
            if (fields := owner.attribute_wrappers.get("__dict__")) is not None and not isinstance(owner.value, type):
                fields.item_wrappers[name.value], fields.key_wrappers[name.value] = value, name
            return wrap_const(None)
        return lookaside(owner, name, value)

    def _delattr(self, lookaside: Lookaside, owner: WrappedValue, name: WrappedValue) -> Any:
        if (route := self._outside(owner)) is None:
            return lookaside(owner, name)
        if name.value not in getattr(route.value, "__dict__", ()) or isinstance(route.value, type):
            self.note(unfollowed.LOST_WRITE)
            return lookaside(owner, name)
        self.writes.assign(route, name.value, MISSING, object.__setattr__, frames.users_line())
        owner.attribute_wrappers.pop(name.value, None)
        if (fields := owner.attribute_wrappers.get("__dict__")) is not None:
            fields.item_wrappers.pop(name.value, None)
            fields.key_wrappers.pop(name.value, None)
        return wrap_const(None)

    # The methods of built-in types.

    def _method(self, function: Any, found: Lookaside | None, route: Route, owner: WrappedValue, *args: Any) -> Any:
        name, container = function.__name__, route.value
        if not isinstance(container, _CONTAINERS):
            if problem := unfollowed.problem_of_method(container, name):
                self.note(problem)
        elif isinstance(container, dict) and name in ("__getitem__", "__contains__"):
            return found and partial(self._look_up, found, route, name == "__getitem__")
        elif isinstance(container, dict) and name in ("__setitem__", "__delitem__"):
            self.writes.before_change(route, owner, frames.users_line(), args[0].value)
            return default_lookaside(function)  # Thunder's own would note the write for its epilogue.
        elif isinstance(container, list) and name in _APPENDS:
            self.writes.before_change(route, owner, frames.users_line())
        elif isinstance(container, dict) and name in _KEYED:
            pass  # The interpreter implements them by the four above.
        elif name in _REWRITES:
            self.writes.before_rewrite(route, owner, frames.users_line())
        elif isinstance(container, tuple) and name == "__getitem__" and type(position := args[0].value) is int:
            if not route.is_fixed:
                self._read_whole(owner, is_deep=False)
            elif -len(container) <= position < len(container):
                self.guards.read_item(route, position, container[position], False, True)
        else:
            self._read_whole(owner, is_deep=found is None)
        return found

    def _look_up(self, lookaside: Lookaside, route: Route, is_read: bool, owner: Any, key: WrappedValue) -> Any:
        result = lookaside(owner, key)
        if isinstance(key.value, Proxy) or self.writes.has_changed(route, key.value):
            return result
        if is_read and result is not _RAISED:
            self.guards.read_item(route, key.value, _real(result), _is_guarded(result), _is_read_by_library())
        elif (frame := frames.program_frame()) and frame.module != torch.nn.Module.__module__:
            # A module asks each of its dicts for an attribute. The read that follows is guard enough.
            negation = "" if result is not _RAISED and result.value else "not "
            self.guards.require(f"{self.guards.constant(key.value)} {negation}in {route.name}", route)
        return result

    # State that no object holds.

    def _get_variable(self, lookaside: Lookaside, variable: WrappedValue, *default: WrappedValue) -> Any:
        before, _ = self._variables.get(variable.value, (variable.value.get(MISSING), None))
        if variable.value.get(MISSING) is before:
            route = self.guards.route_to(variable.value) or self.guards.fix(variable.value)
            self.guards.read(route, f"{route.name}.get({self.guards.constant(MISSING)})", before)
        return lookaside(variable, *default)

    def _set_variable(self, lookaside: Lookaside, variable: WrappedValue, value: WrappedValue) -> Any:
        self._variables.setdefault(variable.value, (variable.value.get(MISSING), frames.users_line()))
        return lookaside(variable, value)

    def _is_state_query(self, function: Any) -> bool:
        is_torchs = isinstance(function, BuiltinFunctionType) and function.__module__ in ("torch", "torch._C")
        return is_torchs and function.__name__.startswith(_STATE_QUERIES)

    def _ask_torch(self, function: Callable[[], Any]) -> Any:
        """A setting of torch's, such as that for deterministic algorithms, is asked for again at each call."""
        if function is torch.is_inference_mode_enabled and (mode := grad_mode.inference_block()) is not None:
            return wrap_const(mode)
        result = _natively(function)
        if result is not _RAISED and type(result.value) in (bool, str):
            self.guards.require(f"{self.guards.constant(function)}() == {result.value!r}")
        return result

    # Tensors.

    def _routes_to(self, tensor: object) -> list[Route]:
        real = self._inputs.get(tensor.name) if isinstance(tensor, TensorProxy) else None
        return self.guards.routes_to_tensors.get(id(real), [])

    def _one_route_to(self, tensor: object) -> Route:
        """It stands for all of them, so they have to keep leading to one tensor."""
        first, *others = self._routes_to(tensor)
        for route in others:
            self.guards.require(f"{route.name} is {first.name}", route, first)
        return first

    def _ask_input(self, tensor: TensorProxy, question: str) -> Any:
        """Evaluates the expression for the real tensor, and has each call check the answer."""
        routes = self._routes_to(tensor)
        answer = eval(question.format("tensor"), dict(self.guards.constants), {"tensor": routes[0].value})
        for route in routes:
            self.guards.read(route, question.format(route.name), answer)
        return answer

    def _attribute_of_tensor(self, tensor: TensorProxy, name: str) -> Any:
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
            return self._type_of(tensor)
        if name in _MEMORY_QUERIES:
            self._note_of_user(unfollowed.MEMORY)
        if not (routes := self._routes_to(tensor)):
            if name in _LAYOUT_QUERIES and not (name == "is_contiguous" and queries.is_made_contiguous(tensor)):
                self._note_of_user(unfollowed.STRIDES)
            if name in ("is_leaf", "grad_fn") and not queries.requires_grad(tensor):
                return True if name == "is_leaf" else None
            return {"is_leaf": False, "layout": torch.strided, "is_sparse": False}.get(name, MISSING)
        if name == "grad" and routes[0].value.is_leaf:
            self._ask_input(tensor, "({}.grad is None)")
        elif name in ("is_leaf", "layout", "is_sparse") or (name == "grad_fn" and routes[0].value.grad_fn is None):
            return self._ask_input(tensor, f"{{}}.{name}")
        elif name in _LAYOUT_QUERIES and "strides" not in self._withheld:
            return partial(getattr(torch.Tensor, name), tensor)
        elif name.isidentifier() and not hasattr(torch.Tensor, name) and not hasattr(tensor, name):
            # The user may have marked the tensor with an attribute.
            if is_plain(getattr(routes[0].value, name, MISSING)):
                return self._ask_input(tensor, f"getattr({{}}, {name!r}, {self.guards.constant(MISSING)})")
        return MISSING

    def _layout(self, name: str, tensor: WrappedValue, *args: WrappedValue, **kwargs: WrappedValue) -> Any:
        spelled = [self.guards.constant(x.value) for x in args]
        spelled += [f"{keyword}={self.guards.constant(x.value)}" for keyword, x in kwargs.items()]
        try:
            answer = self._ask_input(tensor.value, f"{{}}.{name}({', '.join(spelled)})")
        except Exception as error:
            return do_raise(error)
        if answer is not True:
            self.answered.append("strides")
        return wrap_const(answer)

    def _type(self, lookaside: Lookaside, *args: WrappedValue, **kwargs: WrappedValue) -> Any:
        if len(args) == 1 and isinstance(args[0].value, TensorProxy) and frames.is_users(frames.innermost_file()):
            return wrap_const(self._type_of(args[0].value))
        return lookaside(*args, **kwargs)

    def _type_of(self, tensor: TensorProxy) -> type:
        if "type" in self._withheld or type(tensor) is not TensorProxy:
            return type(tensor)
        self.answered.append("type")
        return self._ask_input(tensor, "type({})") if self._routes_to(tensor) else torch.Tensor

    def _isinstance(self, lookaside: Lookaside, value: WrappedValue, classes: WrappedValue) -> Any:
        """Thunder knows neither subclasses nor types such as `torch.FloatTensor`, and guards no tensor's type."""
        tensor, kinds = value.value, classes.value if isinstance(classes.value, tuple) else (classes.value,)
        if type(tensor) is TensorProxy and "type" not in self._withheld and frames.is_users(frames.innermost_file()):
            if any(queries.is_of_legacy_type(tensor, kind) for kind in kinds):
                self.answered.append("type")
                return wrap_const(True)
            if any(isinstance(x, type) and issubclass(x, torch.Tensor) and x is not torch.Tensor for x in kinds):
                return wrap_const(issubclass(self._type_of(tensor), kinds))
        return lookaside(value, classes)

    def _device(self, lookaside: Lookaside, *args: WrappedValue, **kwargs: WrappedValue) -> Any:
        """Thunder would give a device without an index the index 0."""
        is_native = self._answers("dtype") and all(is_plain(x.value) for x in (*args, *kwargs.values()))
        return (partial(_natively, torch.device) if is_native else lookaside)(*args, **kwargs)

    # Hooks.

    def _note_backward_hooks(self, module: Any) -> None:
        if grad_mode.is_grad_enabled():
            for holder, prefix in ((module, ""), (torch.nn.modules.module, "_global")):
                for kind in ("_backward_hooks", "_backward_pre_hooks"):
                    for hook in vars(holder).get(prefix + kind, {}).values():
                        self.note(unfollowed.BACKWARD_HOOK, advice.definition_of(hook))

    def _skip_backward_hook(self, _: Lookaside, hook: WrappedValue, passed: WrappedValue) -> Any:
        return passed


def _forget_property(owner: WrappedValue, name: str) -> None:
    """The interpreter would remember its value, though the fields behind it may change."""
    if isinstance(getattr(type(owner.value), name, None), property) and not isinstance(owner.value, Proxy):
        owner.attribute_wrappers.pop(name, None)


def _is_guarded(wrapped: WrappedValue) -> bool:
    return should_register_for_prologue(wrapped.provenance) and calls.can_unpack(wrapped.provenance)


def _has_spelled_keys(container: object) -> bool:
    return not isinstance(container, dict) or all(isinstance(key, int | str) for key in dict.keys(container))


def _is_read_by_library() -> bool:
    return (frame := frames.program_frame()) is None or frames.is_library(frame.code.co_filename)


def _natively(function: Callable[..., Any], /, *args: WrappedValue, **kwargs: WrappedValue) -> Any:
    return interpreter_needs_wrap(function)(*args, **kwargs)
