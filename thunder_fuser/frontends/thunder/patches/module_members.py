"""Thunder's wrapper of a module copies its parameters, buffers and submodules by name, once, when it is made."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from torch import fx, nn

from ..executor_list import lists_us
from .registry import Hook, Patch


class _Members(MutableMapping[str, Any]):
    """The members of one kind that the model has now, under those that a transform such as FSDP has put over them."""

    def __init__(self, model: nn.Module, kind: str, named: Callable[[], Iterator[tuple[str, Any]]]) -> None:
        self._model, self._kind, self._named = model, kind, named
        self._overrides: dict[str, tuple[Any, Any]] = {}  # Each with the member that it hid.
        self._readers: dict[str, Callable[[nn.Module], Any]] = {}

    def get(self, name: str, default: Any = None) -> Any:
        """A prologue calls this for each member."""
        try:
            member = self._readers[name](self._model)
        except (KeyError, AttributeError):
            member = None if name in self._readers else self._read_first(name)
        if self._overrides and name in self._overrides:
            override, hidden = self._overrides[name]
            # An assignment in `forward` replaces a buffer, while FSDP itself replaces the parameters that it hides.
            if self._kind != "_buffers" or member is hidden:
                return override
        return default if member is None else member

    def _read_first(self, name: str) -> Any:
        *owners, last = name.split(".")
        path = "".join(f"._modules[{owner!r}]" for owner in owners)
        self._readers[name] = eval(f"lambda model: model{path}.{self._kind}[{last!r}]")
        return self.get(name)

    def __getitem__(self, name: str) -> Any:
        if (member := self.get(name)) is None:
            raise KeyError(name)
        return member

    def __setitem__(self, name: str, value: Any) -> None:
        self._overrides.pop(name, None)
        self._overrides[name] = value, self.get(name)

    def __delitem__(self, name: str) -> None:
        del self._overrides[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*(name for name, _ in self._named() if name), *self._overrides]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _wrap_live_module(initialize: Callable[..., None], wrapper: nn.Module, model: nn.Module, call: Any) -> None:
    initialize(wrapper, model, call)
    vars(wrapper).update(
        _overrides_parameters=_Members(model, "_parameters", model.named_parameters),
        _overrides_buffers=_Members(model, "_buffers", model.named_buffers),
        _module_cache=_Members(model, "_modules", model.named_modules),
    )


def _wraps_our_function(wrapper: nn.Module, model: nn.Module, call: Any) -> bool:
    """No compilation is under way yet. The closures of the call are the only way to its executors."""
    inner = inspect.getclosurevars(call).nonlocals.get("fn") if inspect.isfunction(call) else None
    data = inspect.getclosurevars(inner).nonlocals.get("weakref_cd") if inspect.isfunction(inner) else None
    return data is not None and lists_us(data().executors_list) and not isinstance(model, fx.GraphModule)


PATCHES = (
    Patch(
        "live_members",
        fault="A module keeps the parameters, buffers and submodules that it had when it was jitted, even after "
        "`to` or an assignment has replaced them.",
        remedy="reads those that it has at each call",
        hooks=(Hook("thunder.core.module:ThunderModule.__init__", _wrap_live_module, _wraps_our_function),),
        relies_on=("__init__.py:jit", "core/module.py:ThunderModule"),
    ),
)
