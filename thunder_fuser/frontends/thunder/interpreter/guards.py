"""The Python objects that a trace has read, and the generated function that checks them at each call.

Thunder guards tensors, numbers, strings and devices. A dtype, None, a function, a class, the length of a list and the
keys of a dict also decide what is traced.
"""

from __future__ import annotations

import builtins
import enum
import keyword
import numbers
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch

from .frames import is_torchs

MISSING: Any = enum.Enum("Missing", "MISSING").MISSING  # type: ignore[attr-defined]

_SINGLETONS = (type(None), bool, type(...), enum.Enum, torch.dtype, torch.layout, torch.memory_format)
_GUARDED_BY_THUNDER = (int, float, complex, str, slice, torch.device)
_EQUATABLE = (*_GUARDED_BY_THUNDER, numbers.Number, bytes, range, frozenset, PurePath)
_FIELDS = (MemberDescriptorType, GetSetDescriptorType, type(vars(namedtuple("Named", "field"))["field"]))
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_BUILTINS = vars(builtins)
_MOST_ARRAY_BYTES = 2**16


@dataclass(eq=False)
class Route:
    """How each call finds an object. One without a parent is an argument, or the same object in every call."""

    name: str  # Its variable in generated code.
    value: Any  # What the traced call found.
    parent: Route | None = None
    expression: str = ""
    is_fixed: bool = False


class StaleTrace(Exception):
    """Thunder goes on to its next trace at any error of a prologue."""


def is_plain(value: object) -> bool:
    """Whether it is immutable, and so says all about itself."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    return isinstance(value, _SINGLETONS + _EQUATABLE)


class Guards:
    """Each read by the interpreter extends a route, and adds the conditions under which a later call reads the same."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], has_symbolic_numbers: bool):
        self.constants: dict[str, Any] = {"StaleTrace": StaleTrace}
        self.arguments: dict[Route, int | str] = {}  # The position or the keyword of each.
        self.routes_to_tensors: dict[int, list[Route]] = {}
        self._has_symbolic_numbers = has_symbolic_numbers
        self._call = args, kwargs
        self._names: dict[int, str] = {}
        self._known: dict[int, Route] = {}
        self._steps: dict[tuple[Route | None, str], Route] = {}
        self._conditions: dict[str, tuple[Route, ...]] = {}
        self._read_whole: set[tuple[Route, bool]] = set()
        self._known[id(function)] = Route(self.constant(function), function, is_fixed=type(function) is FunctionType)
        given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for key, value in given:
            route = self._step(None, f"{'args' if isinstance(key, int) else 'kwargs'}[{key!r}]", value)
            self.arguments[route] = key
            self._guard(route, is_guarded=True)
            if type(value) is float and value == 0 and not has_symbolic_numbers:  # The two zeros are equal.
                self.require(f"str({route.name}) == {str(value)!r}", route)

    def constant(self, value: object) -> str:
        """An expression for it in generated code."""
        if type(value) in (str, int, bool, type(None)):
            return repr(value)
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.constants[name] = value
        return name

    def route_to(self, value: object) -> Route | None:
        """None for an object that the traced code has made."""
        route = self._known.get(id(value))
        return route or (self.fix(value) if isinstance(value, ModuleType | type) else None)

    def fix(self, value: object) -> Route:
        """Takes the object to be the same in every call."""
        return self._known.setdefault(id(value), Route(self.constant(value), value, is_fixed=True))

    def fix_defaults(self, function: FunctionType) -> None:
        for value in _defaults(function):
            self._assume(value)

    def require(self, condition: str, *routes: Route) -> None:
        self._conditions.setdefault(condition, routes)

    def has_read(self, parent: Route, expression: str) -> bool:
        return (parent, expression) in self._steps

    def read(self, parent: Route, expression: str, value: object, is_guarded: bool = False) -> None:
        """`is_guarded` says that Thunder checks the value, if it is of a type that Thunder can check."""
        if not self.has_read(parent, expression):
            self._guard(self._step(parent, expression, value), is_guarded)

    def attribute_of(self, parent: Route, name: str) -> str:
        is_spelled = name.isidentifier() and not keyword.iskeyword(name)
        return f"{parent.name}.{name}" if is_spelled else f"getattr({parent.name}, {name!r})"

    def item_of(self, parent: Route, key: object) -> str:
        if isinstance(parent.value, dict) and type(parent.value).__getitem__ is not dict.__getitem__:
            return f"dict.__getitem__({parent.name}, {self.constant(key)})"
        return f"{parent.name}[{self.constant(key)}]"

    def read_attribute(self, parent: Route, name: str, value: object, is_guarded: bool, by_library: bool) -> None:
        owner, expression = parent.value, self.attribute_of(parent, name)
        if self.has_read(parent, expression):
            return
        if _is_assumed(parent, name, value, by_library):
            return self._assume(value)
        if getattr(owner, "__dict__", {}).get(name, MISSING) is not value or isinstance(owner, type):
            classes = (owner if isinstance(owner, type) else type(owner)).__mro__
            stored = next((vars(base)[name] for base in classes if name in vars(base)), MISSING)
            if isinstance(stored, FunctionType | staticmethod | classmethod):
                if name == "forward":  # Libraries wrap a module by giving it a `forward` of its own.
                    self.require(f"'forward' not in {parent.name}.__dict__", parent)
                return self._assume(getattr(value, "__func__", value))
            if stored is not value and not isinstance(stored, _FIELDS):
                return None  # A property or `__getattr__` has computed it, from reads that are seen by themselves.
        if name in ("__dict__", "__closure__") or (name in _MODULE_FIELDS and isinstance(value, dict | set)):
            if id(value) not in self._known:  # Its type cannot change.
                self._known[id(value)] = self._step(parent, expression, value)
            return None
        return self.read(parent, expression, value, is_guarded)

    def read_item(self, parent: Route, key: object, value: object, is_guarded: bool, by_library: bool) -> None:
        if parent.parent and parent.expression.endswith(".__dict__") and isinstance(key, str):
            if key in _MODULE_FIELDS:  # Either spelling gives one route.
                return self.read_attribute(parent.parent, key, value, is_guarded, by_library)
        elif parent.is_fixed:
            is_constant = isinstance(parent.value, tuple) or isinstance(value, ModuleType) or value is _BUILTINS
            if is_constant or parent.value is _BUILTINS or (by_library and _is_code(value)):
                return self._assume(value)
        return self.read(parent, self.item_of(parent, key), value, is_guarded)

    def read_whole(self, route: Route, contents: Any, is_guarded: bool, is_deep: bool) -> None:
        """Guards the length, the keys and the items. `contents` is the container as the call found it."""
        if (route, is_deep) in self._read_whole or (route.is_fixed and isinstance(contents, tuple) and not is_deep):
            return
        self._read_whole.add((route, is_deep))
        items: Iterable[tuple[Any, Any]] = ()
        if not len(contents):
            self.require(f"not {route.name}", route)
        elif isinstance(contents, dict):
            self.require(f"[*{route.name}] == {self.constant([*contents])}", route)
            items = dict.items(contents)
        elif isinstance(contents, set):
            self.require(f"{route.name} == {self.constant(frozenset(contents))}", route)
        else:
            self.require(f"len({route.name}) == {len(contents)}", route)
            items = enumerate(contents)
        for key, item in items:
            self.read(route, self.item_of(route, key), item, is_guarded)
            if is_deep and isinstance(item, list | tuple | dict | set) and (inner := self.route_to(item)):
                self.read_whole(inner, item, is_guarded, is_deep)

    def _assume(self, value: object) -> None:
        """A library's functions and classes are taken to stay what they are."""
        if isinstance(value, torch.Tensor):
            self.routes_to_tensors.setdefault(id(value), [Route(self.constant(value), value, is_fixed=True)])
        elif not is_plain(value):
            self.fix(value)

    def _step(self, parent: Route | None, expression: str, value: object) -> Route:
        route = self._steps[parent, expression] = Route(f"v{len(self._steps)}", value, parent, expression)
        return route

    def _guard(self, route: Route, is_guarded: bool) -> None:
        value, name = route.value, route.name
        if isinstance(value, torch.Tensor):
            self.routes_to_tensors.setdefault(id(value), []).append(route)
        elif isinstance(value, _SINGLETONS) and not (is_guarded and type(value) is bool):
            self.require(f"{name} is {self.constant(value)}", route)
        elif is_plain(value) and not (self._has_symbolic_numbers and isinstance(value, tuple)):
            if not (is_guarded and isinstance(value, _GUARDED_BY_THUNDER)):
                kind, equal = self.constant(type(value)), self.constant(value)
                self.require(f"type({name}) is {kind} and {name} == {equal}", route)
        elif (first := self._known.setdefault(id(value), route)) is not route:
            # All later reads are put down to the first route.
            is_bound = isinstance(value, MethodType | BuiltinFunctionType)
            self.require(f"{name} {'==' if is_bound else 'is'} {first.name}", route, first)
        elif not isinstance(value, CellType):
            self.require(self._likeness(name, value), route)

    def _likeness(self, name: str, value: Any) -> str:
        """The caller may make an equal object for each call. Its fields are guarded as they are read."""
        if isinstance(value, FunctionType) and not is_torchs(value.__code__.co_filename):
            same = f"{name}.__code__ is {self.constant(value.__code__)}"
            if defaults := _defaults(value):
                return f"{same} and {self.constant(_has_defaults)}({name}, {self.constant(defaults)})"
            return same
        if isinstance(value, torch.Generator):  # The trace draws from this very one.
            return f"{name} is {self.constant(value)}"
        if isinstance(value, MethodType):
            return f"{name}.__func__ is {self.constant(value.__func__)}"
        if isinstance(value, BuiltinFunctionType | MethodDescriptorType | FunctionType | ModuleType | type):
            return f"{name} == {self.constant(value)}"
        same = f"type({name}) is {self.constant(type(value))}"
        if hasattr(type(value), "__array_interface__"):
            if value.nbytes > _MOST_ARRAY_BYTES:
                return f"{name} is {self.constant(value)}"
            contents = self.constant((value.shape, value.dtype, value.tobytes()))
            return f"{same} and ({name}.shape, {name}.dtype, {name}.tobytes()) == {contents}"
        return same

    def fetcher(self, routes: list[Route]) -> Callable[..., list[Any]]:
        """A function of `args` and `kwargs` that returns what the routes lead to."""
        lines = [*map(assignment, definitions(routes, set())), f"return [{', '.join(x.name for x in routes)}]"]
        return generated("fetch_inputs", ("args", "kwargs"), lines, self.constants)

    def checker(self) -> Callable[..., None] | None:
        """A function of `args` and `kwargs` that raises if the trace does not suit them, or None if it always does.

        It leaves out a condition that the traced call itself fails, as after a write by code that was not interpreted.
        """
        scope = self.constants | dict(zip(("args", "kwargs"), self._call, strict=True))
        lines: list[str] = []
        defined: set[Route] = set()
        for condition, routes in self._conditions.items():
            needed = [*definitions(routes, set(defined))]
            try:
                exec("\n".join(assignment(route) for route in needed), scope)
                holds = bool(eval(condition, scope))
            except Exception:
                holds = False
            if holds:
                defined.update(needed)
                lines += [*map(assignment, needed), f"if not ({condition}): raise StaleTrace"]
        return generated("check_python_state", ("args", "kwargs"), lines, self.constants) if lines else None


def definitions(routes: Iterable[Route], defined: set[Route]) -> Iterator[Route]:
    """The routes that have to be evaluated to reach these, each after its parent. They are added to `defined`."""
    for route in routes:
        if route.expression and route not in defined:
            defined.add(route)
            yield from definitions([route.parent] if route.parent else [], defined)
            yield route


def assignment(route: Route) -> str:
    return f"{route.name} = {route.expression}"


def generated(name: str, parameters: Iterable[str], lines: list[str], constants: Mapping[str, Any]) -> Any:
    """The function keeps only the constants that it names alive. Its `source` is its text."""
    source = "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines])
    code = compile(source, f"thunder.{name}", "exec")
    exec(code, scope := {})  # type: ignore[var-annotated]
    function = scope.pop(name)
    scope.update((used, constants[used]) for used in function.__code__.co_names if used in constants)
    function.source = source
    return function


def _is_assumed(parent: Route, name: str, value: object, by_library: bool) -> bool:
    owner = parent.value
    if isinstance(owner, ModuleType):
        return _is_code(value) or owner.__name__.partition(".")[0] in ("torch", "builtins")
    if isinstance(owner, type) and name.startswith("__"):
        return True
    return parent.is_fixed and (name in ("__closure__", "__self__", "__func__") or (by_library and _is_code(value)))


def _is_code(value: object) -> bool:
    return isinstance(value, ModuleType) or (callable(value) and not isinstance(value, torch.nn.Module))


def _defaults(function: FunctionType) -> tuple[Any, ...]:
    return *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()


def _has_defaults(function: FunctionType, expected: tuple[Any, ...]) -> bool:
    pairs = zip(_defaults(function), expected, strict=True)
    return all(a is b or (type(a) is type(b) and is_plain(a) and a == b) for a, b in pairs)
