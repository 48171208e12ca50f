"""What traced code changes in objects that outlive the call: attributes, globals, and the items of containers.

The interpreter changes the real objects, once, and puts proxies into them. So its changes are undone after tracing, and
a generated function makes them at the end of each call.
"""

from __future__ import annotations

import gc
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from thunder.core.proxies import NumberProxy, Proxy, TensorProxy

from ....program.statements import Source
from .guards import MISSING, Guards, Route, assignment, definitions, generated, is_plain
from .queries import as_in_torch

_CONTAINERS = (OrderedDict, dict, list, set)


class _CannotRebuild(Exception):
    pass


@dataclass
class _Attribute:
    route: Route
    name: str
    assign: Callable[..., None]  # A `__setattr__` that runs no Python.
    before: Any
    source: Source | None
    after: Any = MISSING


@dataclass
class _Container:
    route: Route
    holder: Any  # The interpreter's wrapper. Its `value` may be a copy that has proxies in place of tensors.
    before: Any
    source: Source | None
    keys: dict[Any, Source | None] = field(default_factory=dict)
    is_rewritten: bool = False  # Otherwise a list was only appended to, and a dict changed only at `keys`.


class Writes:
    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._attributes: dict[tuple[Route, str], _Attribute] = {}
        self._containers: dict[Route, _Container] = {}

    def assign(
        self, route: Route, name: str, value: object, assign: Callable[..., None], source: Source | None
    ) -> None:
        """MISSING deletes the attribute."""
        written = self._attributes.get((route, name)) or _Attribute(route, name, assign, _own(route, name), source)
        _store(assign, route.value, name, value)
        written.after, self._attributes[route, name] = value, written

    def before_change(self, route: Route, holder: Any, source: Source | None, key: Any = MISSING) -> None:
        """The container is about to be appended to, or to change at the key."""
        if route not in self._containers:
            self._containers[route] = _Container(route, holder, _base(route.value).copy(route.value), source)
        if key is not MISSING:
            self._containers[route].keys.setdefault(key, source)

    def before_rewrite(self, route: Route, holder: Any, source: Source | None) -> None:
        """What it will hold depends on all that it holds now."""
        self.before_change(route, holder, source)
        self._containers[route].is_rewritten = True
        self._guards.read_whole(route, self.as_found(route), is_guarded=False, is_deep=False)

    def as_found(self, route: Route) -> Any:
        return self._containers[route].before if route in self._containers else route.value

    def has_assigned(self, route: Route, name: Any) -> bool:
        return (route, name) in self._attributes

    def has_stored(self, name: object, value: object) -> bool:
        """Whether any object has been given this value under this name."""
        if any(x.name == name and x.after is value for x in self._attributes.values()):
            return True
        return any(name in x.keys and dict.get(x.holder.value, name) is value for x in self._containers.values())

    def has_changed(self, route: Route, key: Any) -> bool:
        if route.parent and route.expression.endswith(".__dict__") and self.has_assigned(route.parent, key):
            return True
        container = self._containers.get(route)
        return container is not None and (container.is_rewritten or key in container.keys)

    def changed_numbers(self) -> Iterator[Source | None]:
        """The lines that give a new value to a number that the trace depends on."""
        guards = self._guards
        changes = [
            (x.route, guards.attribute_of(x.route, x.name), x.before, x.after, x.source)
            for x in self._attributes.values()
        ]
        for x in self._containers.values():
            for key, source in x.keys.items():
                before, after = dict.get(x.before, key), dict.get(x.holder.value, key)
                changes.append((x.route, guards.item_of(x.route, key), before, after, source))
        for route, expression, before, after, source in changes:
            is_number = type(before) in (int, float) and type(after) in (int, float)
            if is_number and before != after and guards.has_read(route, expression):
                yield source

    def undo(self) -> None:
        for container in self._containers.values():
            target, before, base = container.route.value, container.before, _base(container.route.value)
            if base is list:
                list.__setitem__(target, slice(None), before)
            elif base is set:
                set.intersection_update(target, before)
                set.update(target, before)
            else:
                if container.is_rewritten or [*before] != [*base.keys(target)][: len(before)]:
                    base.clear(target)
                for key in [key for key in base.keys(target) if key not in before]:
                    base.__delitem__(target, key)
                for key, value in before.items():
                    base.__setitem__(target, key, value)
        for attribute in reversed(self._attributes.values()):
            _store(attribute.assign, attribute.route.value, attribute.name, attribute.before)

    def replay(self, is_tracked: Callable[[TensorProxy], bool]) -> Replay:
        replay = Replay(self._guards, is_tracked)
        for attribute in self._attributes.values():
            was_read = self._guards.has_read(
                attribute.route, self._guards.attribute_of(attribute.route, attribute.name)
            )
            if not (was_read and attribute.after is attribute.before):
                replay.add(attribute.source, replay.assign, attribute)
        for container in self._containers.values():
            replay.add(container.source, replay.change, container)
        return replay


class Replay:
    """Generates the function. It takes the arguments of the call that it needs, and then a value for each proxy."""

    def __init__(self, guards: Guards, is_tracked: Callable[[TensorProxy], bool]) -> None:
        self.proxies: dict[str, Proxy] = {}
        self.lost: list[Source | None] = []  # The lines whose writes cannot be made again.
        self._guards, self._is_tracked = guards, is_tracked
        self._routes: list[Route] = []
        self._lines: list[str] = []
        self._built: dict[int, str] = {}

    def add(self, source: Source | None, emit: Callable[[Any], None], write: object) -> None:
        count, built = len(self._lines), dict(self._built)
        try:
            emit(write)
        except _CannotRebuild:
            self._lines, self._built = self._lines[:count], built
            self.lost.append(source)

    def assign(self, write: _Attribute) -> None:
        assign = self._guards.constant(partial(_store, write.assign) if write.after is MISSING else write.assign)
        value = self._expression(write.after)
        self._lines.append(f"{assign}({self._reach(write.route)}, {write.name!r}, {value})")

    def change(self, write: _Container) -> None:
        now, base = write.holder.value, _base(write.route.value)
        if base is set and now == write.before:
            return
        target, kind = self._reach(write.route), self._guards.constant(base)
        if write.is_rewritten:
            self._lines.append(f"{kind}.clear({target})")
            self._fill(target, now)
        elif base is list:
            self._fill(target, now[len(write.before) :])
        for key in () if write.is_rewritten else write.keys:
            if key in now:
                value = self._expression(dict.__getitem__(now, key))
                self._lines.append(f"{kind}.__setitem__({target}, {self._expression(key)}, {value})")
            else:
                self._lines.append(f"{kind}.pop({target}, {self._expression(key)}, None)")

    def function(self) -> tuple[Callable[..., None], list[int | str]] | None:
        """The function, with the positions and keywords of the arguments that it takes. None if nothing is written."""
        if not self._lines:
            return None
        # Every route is followed before the first write, which may change where it leads.
        routes = [*definitions(self._routes, set())]
        roots = [route for route in routes if route in self._guards.arguments]
        lines = [assignment(route) for route in routes if route not in roots] + self._lines
        parameters = [*(route.name for route in roots), *(f"p_{name}" for name in self.proxies)]
        function = generated("write_python_state", parameters, lines, self._guards.constants)
        return function, [self._guards.arguments[route] for route in roots]

    def _reach(self, route: Route) -> str:
        self._routes.append(route)
        return route.name

    def _expression(self, value: Any) -> str:
        guards, value = self._guards, as_in_torch(value)
        if isinstance(value, TensorProxy | NumberProxy):
            self.proxies[value.name], name = value, f"p_{value.name}"
            # Autograd may be given every result of a call, and a stored one would chain the calls' graphs together.
            is_constant = isinstance(value, TensorProxy) and not self._is_tracked(value)
            return f"({name}.detach() if {name}.requires_grad else {name})" if is_constant else name
        if is_plain(value):
            return guards.constant(value)
        if route := guards.route_to(value) or next(iter(guards.routes_to_tensors.get(id(value), ())), None):
            return self._reach(route)
        if id(value) in self._built:
            return self._built[id(value)]
        if isinstance(value, tuple):
            items = f"[{', '.join(map(self._expression, value))}]"
            kind = guards.constant(type(value))
            return f"tuple.__new__({kind}, {items})" if hasattr(value, "_fields") else f"{kind}({items})"
        if type(value) not in _CONTAINERS and not self._holds_proxy(value, set()):
            return guards.constant(value)
        base = _base(value)
        if type(value).__new__ is not base.__new__ or isinstance(value, Proxy) or hasattr(value, "__slots__"):
            raise _CannotRebuild
        name = self._built[id(value)] = f"b{len(self._built)}"
        self._lines.append(f"{name} = {guards.constant(base)}.__new__({guards.constant(type(value))})")
        if base is not object:
            self._fill(name, value)
        for field_name, field_value in getattr(value, "__dict__", {}).items():
            stored = self._expression(field_value)
            self._lines.append(f"{name}.__dict__[{field_name!r}] = {stored}")
        return name

    def _fill(self, target: str, contents: Any) -> None:
        base = _base(contents)
        kind = self._guards.constant(base)
        if base in (list, set):
            items = ", ".join(map(self._expression, contents))
            self._lines.append(f"{kind}.{'extend' if base is list else 'update'}({target}, [{items}])")
            return
        for key, value in base.items(contents):
            pair = f"{self._expression(key)}, {self._expression(value)}"
            self._lines.append(f"{kind}.__setitem__({target}, {pair})")

    def _holds_proxy(self, value: object, seen: set[int]) -> bool:
        if isinstance(value, Proxy):
            return True
        if id(value) in seen or isinstance(value, type | ModuleType | torch.Tensor) or self._guards.route_to(value):
            return False
        seen.add(id(value))
        parts = (value.__closure__, value.__defaults__) if isinstance(value, FunctionType) else gc.get_referents(value)
        return any(self._holds_proxy(part, seen) for part in parts)


def _base(container: object) -> Any:
    """The built-in type whose methods run no Python of a subclass's."""
    return next((base for base in _CONTAINERS if isinstance(container, base)), object)


def _store(assign: Any, owner: object, name: str, value: object) -> None:
    if value is not MISSING:
        assign(owner, name, value)
    else:
        with suppress(AttributeError):
            assign.__objclass__.__delattr__(owner, name)


def _own(route: Route, name: str) -> Any:
    """The attribute that the object itself holds, and not its class."""
    owner = route.value
    if hasattr(getattr(type(owner), name, None), "__set__"):
        try:
            return getattr(owner, name)
        except (AttributeError, ValueError):  # The slot or the cell is empty.
            return MISSING
    return getattr(owner, "__dict__", {}).get(name, MISSING)
