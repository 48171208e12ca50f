"""Stands between Thunder's interpreter and its handlers of calls and instructions, for one trace."""

from __future__ import annotations

import dis
import operator
from collections import OrderedDict
from collections.abc import Callable, Container
from contextvars import ContextVar
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from thunder.core.interpreter import (
    WrappedValue,
    default_opcode_interpreter,
    get_interpreterruntimectx,
    is_opaque,
    unwrap,
    wrap_const,
)
from thunder.core.jit_ext import should_register_for_prologue
from thunder.core.proxies import TensorProxy
from torch.utils.hooks import BackwardHook

from ....program.statements import Source
from .. import advice
from ..tracing import grad_mode
from . import calls, frames, queries, stand_ins, unfollowed
from .answers import Answers
from .attributes import Attributes
from .containers import Containers
from .guards import MISSING, Guards, Route, is_plain
from .reads import Reads
from .wrapped import RAISED, Lookaside, natively, real
from .writes import Writes

_SLOTS = (MethodDescriptorType, WrapperDescriptorType)
# These do not look into a container that they are given, or do so by calls that are interpreted.
_HANDING_ON: set[object] = {isinstance, id, len, bool, iter, reversed, enumerate, zip, callable, operator.getitem}
_HANDING_ON |= {type.__call__, partial.__call__, object.__new__, object.__init__, CellType.__new__, list.append}
_HANDING_ON |= {dict.__setitem__, dict.get, dict.setdefault, OrderedDict.__setitem__, OrderedDict.setdefault}
_COMPARING = (id(max), id(min), id(sorted))
# These read their operands without a call that could be seen.
_READING_INSTRUCTIONS = {"COMPARE_OP", "LIST_EXTEND", "SET_UPDATE", "DICT_MERGE", "DICT_UPDATE", "CALL_FUNCTION_EX"}
_READING_INSTRUCTIONS |= {"UNPACK_SEQUENCE", "UNPACK_EX", "GET_LEN", "MATCH_KEYS"}
_READING_INSTRUCTIONS |= {"FORMAT_VALUE", "FORMAT_SIMPLE", "CONVERT_VALUE"}
_BINARY_INSTRUCTIONS = ("COMPARE_OP", "IS_OP", "CALL_FUNCTION_EX", "MATCH_KEYS")
_STATE_QUERIES = ("is_", "_is_", "get_", "_get_")


class Observer:
    """`withheld` names the kinds of question about a tensor that keep Thunder's own answers."""

    def __init__(self, guards: Guards, withheld: Container[str]) -> None:
        self.guards, self.writes = guards, Writes(guards)
        self.problems = unfollowed.Problems()
        self.answers = Answers(guards, self.problems, withheld)
        self._hidden: list[TensorProxy] = []  # The inputs that Thunder's prologue could not find.
        self.fetched: list[Route] = []  # The routes to those, once the trace is finished.
        self._reads = Reads(guards, self.writes)
        self._attributes = Attributes(guards, self._reads, self.writes, self.answers, self.problems)
        self._containers = Containers(guards, self._reads, self.writes, self.problems)
        # For each context variable that the code sets, its value before that and the user's line.
        self._variables: dict[ContextVar[Any], tuple[Any, Source | None]] = {}
        # By the id of a function. Each takes Thunder's own lookaside, and then the call's arguments.
        self._handlers: dict[int, Callable[..., Any]] = {
            id(getattr): self._attributes.on_getattr,
            id(hasattr): self._attributes.on_hasattr,
            id(setattr): self._attributes.on_setattr,
            id(isinstance): self.answers.is_instance,
            id(list.clear): stand_ins.clear,
            id(sum): stand_ins.sum_of,
            id(torch.nn.Module.named_parameters): partial(stand_ins.named_members, "named_parameters"),
            id(torch.nn.Module.named_buffers): partial(stand_ins.named_members, "named_buffers"),
            id(delattr): self._attributes.on_delattr,
            **dict.fromkeys(map(id, (id, operator.is_, operator.is_not)), self.answers.by_identity),
            id(type): self.answers.type_of,
            id(torch.device): self.answers.device,
            id(ContextVar.get): self._get_variable,
            id(ContextVar.set): self._set_variable,
            id(BackwardHook.setup_input_hook): self._skip_backward_hook,
            id(BackwardHook.setup_output_hook): self._skip_backward_hook,
        }

    def finish(self) -> None:
        """Called once the function has been interpreted."""
        for variable, (before, source) in self._variables.items():
            if variable.get(MISSING) is not before:
                self.problems.add(unfollowed.LOST_WRITE, source)
        found = [tensor for tensor in self._hidden if self.answers.routes_to(tensor)]
        calls.fetch_by_call(found)
        self.fetched = [self.answers.one_route_to(tensor) for tensor in found]

    def on_wrap(self, thunders: Callable[[WrappedValue], Any], wrapped: WrappedValue) -> None:
        provenance = wrapped.provenance
        is_plain_input = is_plain(wrapped.value) and should_register_for_prologue(provenance)
        if is_plain_input and not self._reads.is_guarded_by_thunder(wrapped):
            return  # Our guard takes the place of Thunder's.
        thunders(wrapped)
        if isinstance(wrapped.original_value, torch.Tensor):
            self.answers.inputs[wrapped.value.name] = wrapped.original_value
            if not calls.can_unpack(provenance):
                self._hidden.append(wrapped.value)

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
                self._reads.read_whole(operand, is_deep=name == "COMPARE_OP")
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
            if route := self._reads.route_from_outside(cell):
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
                self._reads.read_whole(args[0], is_deep=True)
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
        if found is None and any(
            unfollowed.is_random_generator(x.value) and self._reads.route_from_outside(x) for x in args
        ):
            self.problems.note(unfollowed.RANDOM)
        if id(function) in _COMPARING and any(queries.depends_on_data(x.value) for x in args):
            self.problems.note(unfollowed.DATA)
        if isinstance(function, _SLOTS) and args:
            if function.__name__ == "__get__":  # It only binds a method.
                return found
            if function.__name__ == "__setattr__":
                return partial(self._attributes.on_store, function, found or partial(natively, function))
            if route := self._reads.route_from_outside(args[0]):
                found, others = self._containers.on_method(function, found, route, *args), others[1:]
        elif found is None and not others and self._is_state_query(function):
            return partial(self._ask_torch, function)
        if not (is_opaque(function) and function in _HANDING_ON):
            for operand in others:
                self._reads.read_whole(operand, is_deep=True)
        return found and partial(self.answers.in_torchs_terms, found)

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
