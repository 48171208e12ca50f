"""Lets Thunder 0.2.6 run on versions of torch that came after it, by curing its modules as they are imported.

`import torch` calls `install` through a `torch.backends` entry point, so the cures are in place even if Thunder is
imported before thunder_fuser. An exception there would break torch for the whole environment. This module therefore
stands outside the package, imports only the standard library at its top, and does no work until Thunder is imported.
It changes nothing in torch, and no file.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import BuiltinMethodType, ModuleType
from typing import Any, NamedTuple


class _Hooks(NamedTuple):
    """What is to happen when one module is imported."""

    edits: list[Callable[[str], str]]  # Each maps the module's source to the source that is run in its place.
    actions: list[Callable[[], object]]  # These are called once the module has run.


class _Finder:
    """Finds no module itself. It wraps the loader of each module that has hooks, and is listed only while one waits."""

    def __init__(self) -> None:
        self.waiting: dict[str, _Hooks] = {}
        self._searching: set[str] = set()

    def hooks(self, name: str) -> _Hooks:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        return self.waiting.setdefault(name, _Hooks([], []))

    def release(self, name: str) -> None:
        self.waiting.pop(name, None)
        if not self.waiting:
            # A new list, since removing an entry would make an import on another thread skip the next finder.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, spec: ModuleSpec) -> None:
        self._loader, self._spec = loader, spec

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        module.__loader__ = self._spec.loader = self._loader
        hooks = _finder.waiting.get(name, _Hooks([], []))
        source = edited = (self._loader.get_source(name) or "") if hooks.edits else ""
        for edit in hooks.edits:
            edited = edit(edited)
        if edited == source:
            self._loader.exec_module(module)
        else:  # The bytecode cache is passed over, since its entry must stay right for any torch.
            exec(compile(edited, self._spec.origin or name, "exec", dont_inherit=True), vars(module))
        for action in hooks.actions:
            action()
        _finder.release(name)  # Not before now, so that an import that fails can be tried again.


_finder = _Finder()


def after_import(name: str, action: Callable[[], object]) -> None:
    """Calls `action` once the module has been imported, or at once if it has been. It does not import the module."""
    if name in sys.modules:
        action()
    else:
        _finder.hooks(name).actions.append(action)


class Cure(NamedTuple):
    """A change to Thunder that a newer torch calls for. It has either an `edit` or a `patch`."""

    name: str
    module: str
    attribute: str
    fault: str
    remedy: str
    is_needed: Callable[[], bool]
    edit: Callable[[str], str] | None = None  # For a module that would not import. It keeps the line numbers.
    patch: Callable[[Any], None] | None = None  # It takes the imported module.

    @property
    def target(self) -> str:
        return f"{self.module}.{self.attribute}"


_NAMED_TENSOR_METHODS = ("align_as", "align_to", "has_names", "refine_names", "rename")


def _missing_methods() -> list[str]:
    import torch

    return [name for name in _NAMED_TENSOR_METHODS if not hasattr(torch.Tensor, name)]


def _drop_missing_methods(source: str) -> str:
    return re.sub(rf"torch\.Tensor\.({'|'.join(_missing_methods())}),", "", source)


def _apply_is_builtin() -> bool:
    import torch

    return isinstance(torch.autograd.Function.apply, BuiltinMethodType)


def _key_apply_by_descriptor(source: str) -> str:
    return source.replace("Function.apply.__func__)", 'Function.__dict__["apply"])')


def _unbind_builtin_apply(jit_ext: Any) -> None:
    """The interpreter turns a method written in Python into its function and its class, but not a builtin one."""
    from torch.autograd import Function

    find_lookaside, wrap_const, descriptor = jit_ext.general_jit_lookaside, jit_ext.wrap_const, vars(Function)["apply"]
    trace_apply = jit_ext._general_jit_lookaside_map[descriptor]

    @wraps(find_lookaside)
    def find_lookaside_or_apply(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = fn.__self__ if type(fn) is BuiltinMethodType else None
        if isinstance(owner, type) and issubclass(owner, Function) and fn == descriptor.__get__(None, owner):
            return wraps(trace_apply)(partial(trace_apply, wrap_const(owner)))
        return find_lookaside(fn, *args, **kwargs)

    jit_ext.general_jit_lookaside = find_lookaside_or_apply


def _splits_lazily() -> bool:
    """Splits the smallest graph under the setting that dynamo makes for a backend."""
    from torch import fx
    from torch.fx._lazy_graph_module import _LazyGraphModule, _use_lazy_graph_module
    from torch.fx.passes.split_module import split_module

    graph = fx.Graph()
    graph.output(graph.call_method("neg", (graph.placeholder("x"),)))
    whole = fx.GraphModule({}, graph)
    with _use_lazy_graph_module(True):
        return any(isinstance(piece, _LazyGraphModule) for piece in split_module(whole, whole, lambda _: 0).modules())


def _split_eagerly(splitter: Any) -> None:
    from torch.fx._lazy_graph_module import _use_lazy_graph_module

    splitter.split_module = _use_lazy_graph_module(False)(splitter.split_module)


CURES = (
    Cure(
        "named_tensor_methods",
        "thunder.torch.default_torch_ops",
        "torch_auto_registered_ops",
        fault="`import thunder` fails, since it lists methods of named tensors that torch has removed.",
        remedy="leaves those methods out",
        is_needed=lambda: bool(_missing_methods()),
        edit=_drop_missing_methods,
    ),
    Cure(
        "function_apply_key",
        "thunder.core.jit_ext",
        "_general_jit_torch_autograd_function_apply_lookaside",
        fault="`import thunder` fails, since `autograd.Function.apply` is a builtin and has no `__func__`.",
        remedy="registers the lookaside for the builtin's descriptor",
        is_needed=_apply_is_builtin,
        edit=_key_apply_by_descriptor,
    ),
    Cure(
        "function_apply_call",
        "thunder.core.jit_ext",
        "general_jit_lookaside",
        fault="A custom `autograd.Function` fails under `thunder.jit`, since the builtin `apply` is not traced.",
        remedy="sends the builtin to that lookaside",
        is_needed=_apply_is_builtin,
        patch=_unbind_builtin_apply,
    ),
    Cure(
        "lazy_graph_modules",
        "thunder.dynamo.splitter",
        "split_module",
        fault="thunderfx fails, since the pieces of a split graph generate their code while Thunder interprets them.",
        remedy="generates the code during the split",
        is_needed=_splits_lazily,
        patch=_split_eagerly,
    ),
)

_THUNDER_VERSION = "0.2.6"
_INSTALLED, _NOT_NEEDED, _WAITING = "installed", "not needed with this torch", "waits for its module"
_states: dict[str, str] = {}


def state(cure: Cure) -> str:
    """One of "installed", "not needed with this torch" and "waits for its module", or the reason for failing."""
    return _states.get(cure.name, "failed: the import hook is not installed")


def _attempt(cure: Cure, apply: Callable[[], object]) -> None:
    """A cure that fails leaves Thunder as it is. Each of the faults is an exception, so none goes unnoticed."""
    try:
        if not cure.is_needed():
            _states[cure.name] = _NOT_NEEDED
        elif (version := import_module("thunder.__about__").__version__) != _THUNDER_VERSION:
            _states[cure.name] = f"failed: it is written for Thunder {_THUNDER_VERSION}, not {version}"
        else:
            apply()
            _states[cure.name] = _INSTALLED
    except Exception as error:
        _states[cure.name] = f"failed: {type(error).__name__}: {error}"


def _edit(cure: Cure, source: str) -> str:
    edited = source

    def apply() -> None:
        nonlocal edited
        if cure.edit is None or (edited := cure.edit(source)) == source:
            raise LookupError(f"the source of {cure.module} is not that of Thunder {_THUNDER_VERSION}")

    _attempt(cure, apply)
    return edited


def _patch(cure: Cure) -> None:
    def apply() -> None:
        if cure.patch is None:
            raise ImportError(f"{cure.module} was imported before its source could be edited")
        cure.patch(sys.modules[cure.module])

    _attempt(cure, apply)


def install() -> None:
    """Makes each cure wait for its module. It never raises, and a second call does nothing."""
    for cure in CURES:
        if cure.name not in _states:
            with suppress(Exception):
                if cure.edit is not None and cure.module not in sys.modules:
                    _finder.hooks(cure.module).edits.append(partial(_edit, cure))
                else:
                    after_import(cure.module, partial(_patch, cure))
                _states.setdefault(cure.name, _WAITING)
