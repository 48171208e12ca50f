"""Thunder's wrapper of a module copies its parameters, buffers and submodules by name, once, when it is made."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NoReturn

from thunder.core import prims
from thunder.core.compile_data import get_compile_data
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy
from thunder.core.symbol import Symbol
from thunder.core.trace import TraceCtx, from_trace, tracectx
from torch import fx, nn

from ..executor_list import is_listed, lists_us
from ..interpreter.calls import python_call
from ..interpreter.guards import StaleTrace
from . import lookup
from .registry import Hook, Patch

_OVERRIDES = ("_overrides_parameters", "_overrides_buffers")
_OWN_FIELDS = {"training", *(name for name in vars(nn.Module()) if "hook" in name)}
_KINDS = {
    PrimIDs.UNPACK_PARAMETER: "_parameters",
    PrimIDs.UNPACK_BUFFER: "_buffers",
    PrimIDs.UNPACK_SUBMODULE: "_modules",
}


class _Members(MutableMapping[str, Any]):
    """The members of one kind that the model has now, under those that a transform such as FSDP has put over them."""

    def __init__(self, model: nn.Module, kind: str, named: Callable[[], Iterator[tuple[str, Any]]]) -> None:
        self._model, self._kind, self._named = model, kind, named
        self.overrides: dict[str, tuple[Any, Any]] = {}  # Each with the member that it hid.

    def __getitem__(self, name: str) -> Any:
        *owners, last = name.split(".")
        module: Any = self._model
        for owner in owners:
            module = vars(module)["_modules"].get(owner) if module is not None else None
        member = None if module is None else vars(module)[self._kind].get(last)
        override, hidden = self.overrides.get(name, (None, None))
        # An assignment in `forward` replaces a buffer, while FSDP itself replaces the parameters that it hides.
        if override is not None and (self._kind != "_buffers" or member is hidden):
            return override
        if member is None:
            raise KeyError(name)
        return member

    def __setitem__(self, name: str, value: Any) -> None:
        self.overrides.pop(name, None)
        self.overrides[name] = value, self.get(name)

    def __delitem__(self, name: str) -> None:
        del self.overrides[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*(name for name, _ in self._named() if name), *self.overrides]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _wrap_live_module(initialize: Callable[..., None], wrapper: nn.Module, model: nn.Module, call: Any) -> None:
    initialize(wrapper, model, call)
    vars(wrapper).update(
        _overrides_parameters=_Members(model, "_parameters", model.named_parameters),
        _overrides_buffers=_Members(model, "_buffers", model.named_buffers),
        _module_cache=_Members(model, "_modules", model.named_modules),
    )
    if not hasattr(model, "__deepcopy__"):
        vars(wrapper)["__deepcopy__"] = _refuse_copy


def _refuse_copy(memo: object) -> NoReturn:
    """Thunder fails on it too, deep inside its symbols."""
    raise TypeError(
        "a module from thunder.jit cannot be copied. Copy the original module and jit the copy, "
        'or use torch.compile(module, backend="thunder_fuser").'
    )


def _read_members_directly(choose_executors: Callable[..., Any], trace: TraceCtx, **options: Any) -> Any:
    """A prologue asks the wrapper for each member by its whole name. It now walks the model once, which is quicker.

    Before: `w = wrapper.get_parameter("a.w")`. After: `a = model._modules["a"]; w = a._parameters["w"]`.
    """
    data = get_compile_data()
    wrappers = (vars(x) for x in vars(data)["_thunder_module_map"].values())
    overrides = [getattr(x[name], "overrides", True) for x in wrappers for name in _OVERRIDES]
    if any(overrides):
        return choose_executors(trace, **options)
    models: dict[str, Proxy] = {}  # By the name of the wrapper.
    steps: dict[tuple[str, str], Proxy] = {}
    direct = from_trace(trace)

    def step(unpack: Symbol, owner: Proxy, key: str) -> Proxy:
        if (owner.name, key) not in steps:
            steps[owner.name, key] = Proxy(prefix="member")
            direct.bound_symbols.append(unpack.bind(owner, key, output=steps[owner.name, key]))
        return steps[owner.name, key]

    def require_no_overrides() -> None:
        if any(overrides):
            raise StaleTrace

    with tracectx(direct):
        for bsym in trace.bound_symbols:
            if bsym.sym.id is PrimIDs.UNPACK_THUNDER_MODULE:
                models[bsym.output.name] = bsym.args[0]
            elif bsym.sym.id in _KINDS:
                module, (*owners, last) = models.get(bsym.args[0].name, bsym.args[0]), bsym.args[1].split(".")
                for owner in owners:
                    module = step(prims.unpack_getitem, step(prims.unpack_attr, module, "_modules"), owner)
                members = step(prims.unpack_attr, module, _KINDS[bsym.sym.id])
                bsym = prims.unpack_getitem.bind(members, last, output=bsym.output)
            elif bsym.sym.id is PrimIDs.UNPACK_ATTR and bsym.args[1] in _OWN_FIELDS and bsym.args[0].name in models:
                # The wrapper has hooks of its own, and its `eval` gives it a flag that the model's `train` would miss.
                bsym = prims.unpack_attr.bind(models[bsym.args[0].name], bsym.args[1], output=bsym.output)
            elif bsym.sym.id is PrimIDs.RETURN and overrides:
                direct.bound_symbols.append(python_call(require_no_overrides))
            direct.bound_symbols.append(bsym)
    return choose_executors(direct, **options)


def _is_our_prologue(trace: TraceCtx, *_: Any, **__: Any) -> bool:
    return is_listed() and trace.siginfo().name == "prologue"


def _wraps_our_function(wrapper: nn.Module, model: nn.Module, call: Any) -> bool:
    """No compilation is under way yet. The closures of the call are the only way to its executors."""
    data = lookup.compile_data_of(lookup.body_of(call))
    return data is not None and lists_us(data().executors_list) and not isinstance(model, fx.GraphModule)


PATCHES = (
    Patch(
        "live_members",
        fault="A module keeps the parameters, buffers and submodules that it had when it was jitted, even after "
        "`to` or an assignment has replaced them.",
        remedy="reads those that it has at each call",
        hooks=(
            Hook("thunder.core.module:ThunderModule.__init__", _wrap_live_module, _wraps_our_function),
            Hook("thunder:transform_for_execution", _read_members_directly, _is_our_prologue),
        ),
        relies_on=("__init__.py:jit", "core/module.py:ThunderModule", "core/jit_ext.py:unpack_inputs"),
    ),
)
