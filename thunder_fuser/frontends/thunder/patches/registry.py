"""What a patch of Thunder is, and the only code that assigns into Thunder's modules."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NamedTuple

import _thunder_fuser_compat as compat

from ..executor_list import is_listed
from . import fingerprints

INSTALLED, WAITING = "installed", "waits for its module"


def _compiles_for_us(*_: Any, **__: Any) -> bool:
    return is_listed()


@dataclass(frozen=True)
class Hook:
    """One attribute of Thunder's that is wrapped."""

    target: str  # As `module:attribute` or `module:Class.attribute`.
    replacement: Callable[..., Any]  # It takes the original, and then the call's arguments.
    gate: Callable[..., bool] = _compiles_for_us  # It takes the call's arguments. Other calls go to the original.

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def locate(self) -> tuple[Any, str]:
        """The module or class that holds the attribute, and the attribute's name."""
        *classes, name = self.target.partition(":")[2].split(".")
        owner: Any = sys.modules[self.module]
        for part in classes:
            owner = getattr(owner, part, None)
        return owner, name

    def current(self) -> Any:
        return getattr(*self.locate(), None)


@dataclass(frozen=True)
class Patch:
    """One change to Thunder. Its hooks are in force together or not at all."""

    name: str
    fault: str
    remedy: str
    hooks: tuple[Hook, ...]
    relies_on: tuple[str, ...]  # The functions of Thunder's whose code it assumes, as `fingerprints.py` names them.
    essential: bool = True  # Results may be wrong without it. The others save time, or spare an error.


class Change(NamedTuple):
    """A patch, or a cure for a newer torch, as `doctor` and the docs show it."""

    name: str
    targets: tuple[str, ...]
    fault: str
    remedy: str
    state: str
    essential: bool
    is_gated: bool

    @property
    def has_failed(self) -> bool:
        return self.state.startswith("failed")


class Registry:
    def __init__(self, patches: Iterable[Patch]) -> None:
        self.patches = tuple(patches)
        self.active: set[str] = set()  # The hooks of any other patch pass each call on.
        self._problems: dict[str, str] = {}
        self._wrappers: dict[Hook, Callable[..., Any]] = {}

    def install(self) -> None:
        """Checks all patches first, and installs none if an essential one does not fit. Thunder then works as ever."""
        self._problems = {patch.name: problem for patch in self.patches if (problem := _misfit(patch))}
        if any(patch.essential and patch.name in self._problems for patch in self.patches):
            return
        for patch in self.patches:
            if problem := self._problems.get(patch.name):
                warnings.warn(f"thunder_fuser skips its patch {patch.name}: {problem}", RuntimeWarning, stacklevel=2)
                continue
            self.active.add(patch.name)
            for hook in patch.hooks:
                compat.after_import(hook.module, partial(self._wrap, patch, hook))

    def _wrap(self, patch: Patch, hook: Hook) -> None:
        original, active, name = hook.current(), self.active, patch.name
        if not callable(original):  # An error here would make the user's import of Thunder fail.
            self._problems[name] = f"{hook.target} is missing"
            active.discard(name)
            return
        gate, replacement = hook.gate, hook.replacement

        @wraps(original)
        def gated(*args: Any, **kwargs: Any) -> Any:
            if name in active and gate(*args, **kwargs):
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        self._wrappers[hook] = gated
        setattr(*hook.locate(), gated)

    def problem(self, patch: Patch) -> str | None:
        """Why the patch does not fit this Thunder, or is no longer in place."""
        if patch.name in self._problems:
            return self._problems[patch.name]
        for hook in patch.hooks:
            if hook in self._wrappers and not _calls(hook.current(), self._wrappers[hook]):
                return f"other code has replaced {hook.target}"
        return None

    def state(self, patch: Patch) -> str:
        if problem := self.problem(patch):
            return f"failed: {problem}"
        if patch.name not in self.active:
            return "not installed, since another patch failed"
        return INSTALLED if all(hook in self._wrappers for hook in patch.hooks) else WAITING

    def changes(self) -> Iterator[Change]:
        """The cures have to be in place before Thunder is imported, so a module outside the package applies them."""
        for patch in self.patches:
            targets = tuple(dict.fromkeys(hook.target.replace(":", ".") for hook in patch.hooks))
            yield Change(patch.name, targets, patch.fault, patch.remedy, self.state(patch), patch.essential, True)
        for cure in compat.CURES:
            yield Change(cure.name, (cure.target,), cure.fault, cure.remedy, compat.state(cure), True, False)

    def require(self) -> None:
        """Refuses to compile without an essential patch."""
        problems = {problem: None for patch in self.patches if patch.essential and (problem := self.problem(patch))}
        if problems:
            from ....runtime.errors import SetupError

            raise SetupError(
                f"thunder_fuser's patches do not fit this Thunder, and results could be wrong without them: "
                f"{'; '.join(problems)}. Install lightning-thunder=={fingerprints.VERSION} as it was released. "
                "`thunder-fuser doctor` lists the patches."
            )


def _misfit(patch: Patch) -> str | None:
    imported = (hook for hook in patch.hooks if hook.module in sys.modules)
    missing = (f"{hook.target} is missing" for hook in imported if not callable(hook.current()))
    return next(missing, None) or fingerprints.difference(patch.relies_on)


def _calls(function: Any, wrapper: Callable[..., Any]) -> bool:
    """Whether `function` is the wrapper, or wraps it in turn."""
    return inspect.unwrap(function, stop=lambda inner: inner is wrapper) is wrapper
