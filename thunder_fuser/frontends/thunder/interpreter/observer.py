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
from thunder.core.interpreter import (
    WrappedValue,
    default_lookaside,
    default_opcode_interpreter,
    do_raise,
    get_interpreterruntimectx,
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
from . import calls, frames, queries, stand_ins, unfollowed
from .answers import Answers
from .guards import MISSING, Guards, Route, is_plain
from .wrapped import RAISED, Lookaside, interpreted, natively, real
from .writes import Writes

_CONTAINERS = (list, tuple, dict, set)
_SLOTS = (MethodDescriptorType, WrapperDescriptorType)
# What these modules read and write decides nothing that is computed.
_BOOKKEEPING = frozenset(("abc", "enum", "importlib", "inspect", "linecache", "logging", "re", "typing", "warnings"))
# These do not look into a container that they are given, or do so by calls that are interpreted.
_HANDING_ON: set[object] = {isinstance, id, len, bool, iter, reversed, enumerate, zip, callable, operator.getitem}
_HANDING_ON |= {type.__call__, partial.__call__, object.__new__, object.__init__, CellType.__new__, list.append}
_HANDING_ON |= {dict.__setitem__, dict.get, dict.setdefault, OrderedDict.__setitem__, OrderedDict.setdefault}
_COMPARING = (id(max), id(min), id(sorted))
_KEYED = frozenset(("get", "pop", "setdefault", "update", "__ior__", "__init__", "__new__", "__getattribute__"))
_APPENDS = frozenset(("append", "extend", "__iadd__"))
_REWRITES = {"clear", "popitem", "move_to_end", "pop", "remove", "reverse", "sort", "insert", "add", "discard"}
_REWRITES |= {"update", "difference_update", "intersection_update", "symmetric_difference_update"}
_REWRITES |= {"__setitem__", "__delitem__", "__imul__", "__ior__", "__iand__", "__isub__", "__ixor__"}
# These read their operands without a call that could be seen.
_READING_INSTRUCTIONS = {"COMPARE_OP", "LIST_EXTEND", "SET_UPDATE", "DICT_MERGE", "DICT_UPDATE", "CALL_FUNCTION_EX"}
_READING_INSTRUCTIONS |= {"UNPACK_SEQUENCE", "UNPACK_EX", "GET_LEN", "MATCH_KEYS"}
_READING_INSTRUCTIONS |= {"FORMAT_VALUE", "FORMAT_SIMPLE", "CONVERT_VALUE"}
_BINARY_INSTRUCTIONS = ("COMPARE_OP", "IS_OP", "CALL_FUNCTION_EX", "MATCH_KEYS")
_STATE_QUERIES = ("is_", "_is_", "get_", "_get_")


class Observer:
    def __init__(self, guards: Guards, withheld: Container[str]) -> None:
        self.guards, self.writes = guards, Writes(guards)
        self.problems = unfollowed.Problems()
        self.answers = Answers(guards, self.problems, withheld)
        self.fetched: list[Route] = []  # They lead to the inputs that Thunder's prologue could not find.
        self._hidden: list[TensorProxy] = []
        self._assigned: list[WrappedValue] = []  # The interpreter forgets an assignment with its owner's wrapper.
        self._opened: set[Route] = set()
        self._variables: dict[ContextVar[Any], tuple[Any, Source | None]] = {}
        self._handlers: dict[int, Callable[..., Any]] = {
            id(getattr): self._getattr,
            id(hasattr): self._hasattr,
            id(setattr): self._assign,
            id(isinstance): self.answers.is_instance,
            id(list.clear): stand_ins.clear,
            id(sum): stand_ins.sum_of,
            id(torch.nn.Module.named_parameters): partial(stand_ins.named_members, "named_parameters"),
            id(torch.nn.Module.named_buffers): partial(stand_ins.named_members, "named_buffers"),
            id(delattr): self._delattr,
            **dict.fromkeys(map(id, (id, operator.is_, operator.is_not)), self.answers.by_identity),
            id(type): self.answers.type_of,
            id(torch.device): self.answers.device,
            id(ContextVar.get): self._get_variable,
            id(ContextVar.set): self._set_variable,
            id(BackwardHook.setup_input_hook): self._skip_backward_hook,
            id(BackwardHook.setup_output_hook): self._skip_backward_hook,
        }

    def finish(self) -> None:
        for variable, (before, source) in self._variables.items():
            if variable.get(MISSING) is not before:
                self.problems.add(unfollowed.LOST_WRITE, source)
        found = [tensor for tensor in self._hidden if self.answers.routes_to(tensor)]
        calls.fetch_by_call(found)
        self.fetched = [self.answers.one_route_to(tensor) for tensor in found]

    def on_wrap(self, thunders: Callable[[WrappedValue], Any], wrapped: WrappedValue) -> None:
        provenance = wrapped.provenance
        if is_plain(wrapped.value) and should_register_for_prologue(provenance) and not self._is_guarded(wrapped):
            return  # Ours takes the place of Thunder's guard.
        thunders(wrapped)
        if isinstance(wrapped.original_value, torch.Tensor):
            self.answers.inputs[wrapped.value.name] = wrapped.original_value
            if not calls.can_unpack(provenance):
                self._hidden.append(wrapped.value)

    def _is_guarded(self, wrapped: WrappedValue) -> bool:
        """Whether Thunder can guard the value. It could not find it, or would expect what the trace has stored."""
        provenance = wrapped.provenance
        if not should_register_for_prologue(provenance) or not calls.can_unpack(provenance):
            return False
        return not (provenance.inputs and self.writes.has_stored(provenance.inputs[1].value, wrapped.value))

    # Instructions.

    def on_instruction(self, instruction: dis.Instruction, /, **state: Any) -> Any:
        name, stack, frame = instruction.opname, state["stack"], state["frame"]
        operands = stack.getitem_wrapped(slice(-2 if name in _BINARY_INSTRUCTIONS else -1, None))
        if name in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            self.guards.fix(real(frame.globals))
        elif name == "STORE_DEREF":
            self._before_cell_write(instruction, frame, operands[0].value)
        elif (
            name == "IS_OP" and frames.is_users(frame.code.co_filename) and self.answers.are_one(*map(unwrap, operands))
        ):
            with stack.set_cur_instruction(instruction):
                stack[-1] = operands[0]
        elif name in _READING_INSTRUCTIONS:
            for operand in operands:
                self._read_whole(operand, is_deep=name == "COMPARE_OP")
        if name in ("COMPARE_OP", "IS_OP") and all(isinstance(x.value, torch.dtype | torch.device) for x in operands):
            self.answers.answered.append("dtype")
        result = default_opcode_interpreter(instruction, **state)
        if result is RAISED:
            self._on_error(name, frame.code.co_filename)
        elif name == "COMPARE_OP" and any(queries.depends_on_data(x.value) for x in operands):
            outcome = stack.getitem_wrapped(-1).value
            if not isinstance(outcome, TensorProxy) and not queries.depends_on_data(outcome):
                self.problems.note(unfollowed.DATA)
        return result

    def _on_error(self, instruction: str, file: str) -> None:
        error = get_interpreterruntimectx().curexc
        if not frames.is_users(file) or advice.is_users_own(error):
            return
        if instruction == "RAISE_VARARGS" and error.__traceback__ is None:
            advice.mark_as_users_own(error)
        elif isinstance(error, NotImplementedError) and instruction != "RERAISE":
            self.problems.note(unfollowed.SWALLOWED)  # It is reported only if the trace is finished all the same.

    def _before_cell_write(self, instruction: dis.Instruction, frame: Any, value: object) -> None:
        if instruction.argval in frame.code.co_freevars:
            names = frame.code.co_freevars
            cell = frame.localsplus[len(frame.localsplus) - len(names) + names.index(instruction.argval)]
            if route := self._outside(cell):
                self.writes.assign(route, "cell_contents", value, object.__setattr__, frames.users_line())

    # Calls.

    def on_call(self, find: Callable[..., Any], function: Any, /, *args: WrappedValue, **kwargs: WrappedValue) -> Any:
        """Returns the lookaside for the call, or None if the interpreter is to run the function itself."""
        if self.answers.is_layout_query(function, *args):
            return partial(self.answers.layout, function.__name__)
        found = find(function, *args, **kwargs)
        if found is RAISED:
            return found
        if (handler := self._handlers.get(id(function))) is not None:
            if function is sum and args:
                self._read_whole(args[0], is_deep=True)
            return partial(handler, found or partial(natively, function))
        if problem := unfollowed.problem_of_call(function, not frames.is_library(frames.innermost_file())):
            self.problems.note(problem)
            return found or partial(natively, function)
        if found is None and not is_opaque(function):
            if getattr(function, "__name__", "") in ("_get_backward_hooks", "_get_backward_pre_hooks"):
                self._note_backward_hooks(args[0].value)
            if isinstance(function, FunctionType) and self.guards.route_to(function):
                self.guards.fix_defaults(function)
            return None
        others = (*args, *kwargs.values())
        if found is None and any(unfollowed.is_random_generator(x.value) and self._outside(x) for x in args):
            self.problems.note(unfollowed.RANDOM)
        if id(function) in _COMPARING and any(queries.depends_on_data(x.value) for x in args):
            self.problems.note(unfollowed.DATA)
        if isinstance(function, _SLOTS) and args:
            if function.__name__ == "__get__":  # It only binds a method.
                return found
            if function.__name__ == "__setattr__":
                return partial(self._setattr, function, found or partial(natively, function))
            if route := self._outside(args[0]):
                found, others = self._method(function, found, route, *args), others[1:]
        elif found is None and not others and self._is_state_query(function):
            return partial(self._ask_torch, function)
        if not (is_opaque(function) and function in _HANDING_ON):
            for operand in others:
                self._read_whole(operand, is_deep=True)
        return found and partial(self.answers.in_torchs_terms, found)

    def _outside(self, wrapped: WrappedValue) -> Route | None:
        if (route := self.guards.route_to(real(wrapped))) is None:
            return None
        frame = frames.program_frame()
        return None if frame and (frame.module or "").partition(".")[0] in _BOOKKEEPING else route

    def _read_whole(self, wrapped: WrappedValue, is_deep: bool) -> None:
        if isinstance(wrapped.value, _CONTAINERS) and (route := self._outside(wrapped)):
            is_guarded = not is_deep and self._is_guarded(wrapped) and _has_spelled_keys(wrapped.value)
            self.guards.read_whole(route, self.writes.as_found(route), is_guarded, is_deep)

    # Attributes.

    def _getattr(self, lookaside: Lookaside, owner: WrappedValue, name: WrappedValue, *default: WrappedValue) -> Any:
        if isinstance(owner.value, TensorProxy):
            return self.answers.get_attribute(lookaside, owner, name, *default)
        result = lookaside(owner, name, *default)
        _forget_property(owner, name.value)
        route = self._outside(owner)
        if route is None or type(name.value) is not str or self.writes.has_assigned(route, name.value):
            return result
        if result is RAISED or (default and result is default[0]):
            self._require_attribute(route, name.value)
        if result is not RAISED and not isinstance(value := real(result), Proxy):
            self.guards.read_attribute(route, name.value, value, self._is_guarded(result), _is_read_by_library())
        return result

    def _hasattr(self, lookaside: Lookaside, owner: WrappedValue, name: WrappedValue) -> Any:
        if isinstance(owner.value, TensorProxy):
            return self.answers.has_attribute(lookaside, owner, name)
        if (route := self._outside(owner)) and not self.writes.has_assigned(route, name.value):
            self._require_attribute(route, name.value)
        return lookaside(owner, name)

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
                self.problems.note(unfollowed.LOST_TENSOR_WRITE)
        elif isinstance(descriptor, property) and descriptor.fset is not None:
            return interpreted(descriptor.fset, owner, value)
        elif (route := self._outside(owner)) is not None:
            self._assigned.append(owner)
            if type(getattr(route.value, "__dict__", None)) is dict:
                interpreted(stand_ins.fields_of, owner)  # This wraps them, so that they can be told of the assignment.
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
            self.problems.note(unfollowed.LOST_WRITE)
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
        if isinstance(container, dict) and route not in self._opened:
            # Thunder guards every tensor of a dict that it looks into, and so has to find each.
            self._opened.add(route)
            for key, item in dict.items(container):
                if not isinstance(key, int | str) and isinstance(item, torch.Tensor):
                    self.guards.read(route, self.guards.item_of(route, key), item)
        if not isinstance(container, _CONTAINERS):
            if problem := unfollowed.problem_of_method(container, name):
                self.problems.note(problem)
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
        if is_read and result is not RAISED:
            self.guards.read_item(route, key.value, real(result), self._is_guarded(result), _is_read_by_library())
        elif (frame := frames.program_frame()) and frame.module != torch.nn.Module.__module__:
            # A module asks each of its dicts for an attribute. The read that follows is guard enough.
            negation = "" if result is not RAISED and result.value else "not "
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
        result = natively(function)
        if result is not RAISED and type(result.value) in (bool, str):
            self.guards.require(f"{self.guards.constant(function)}() == {result.value!r}")
        return result

    # Hooks.

    def _note_backward_hooks(self, module: Any) -> None:
        if grad_mode.is_grad_enabled():
            for holder, prefix in ((module, ""), (torch.nn.modules.module, "_global")):
                for kind in ("_backward_hooks", "_backward_pre_hooks"):
                    for hook in vars(holder).get(prefix + kind, {}).values():
                        self.problems.add(unfollowed.BACKWARD_HOOK, advice.definition_of(hook))

    def _skip_backward_hook(self, _: Lookaside, hook: WrappedValue, passed: WrappedValue) -> Any:
        return passed


def _forget_property(owner: WrappedValue, name: str) -> None:
    """The interpreter would remember its value, though the fields behind it may change."""
    if isinstance(getattr(type(owner.value), name, None), property) and not isinstance(owner.value, Proxy):
        owner.attribute_wrappers.pop(name, None)


def _has_spelled_keys(container: object) -> bool:
    return not isinstance(container, dict) or all(isinstance(key, int | str) for key in dict.keys(container))


def _is_read_by_library() -> bool:
    return (frame := frames.program_frame()) is None or frames.is_library(frame.code.co_filename)
