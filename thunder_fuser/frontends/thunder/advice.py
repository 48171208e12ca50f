"""Tells the user which line Thunder could not follow, and which way in can."""

from __future__ import annotations

import inspect
import linecache
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from thunder.core.symbol import BoundSymbol
from torch import fx

from ...program.statements import Source
from .interpreter.frames import is_users
from .sources import GeneratedLines, at_line, source_of

_BACKEND = 'torch.compile(fn, backend="thunder_fuser")'
_EITHER = f"{_BACKEND} or thunderfx(fn, executors=[fuser_ex])"
_RAISED_BY_USER = "_thunder_fuser_raised_by_user"

_warned: WeakKeyDictionary[Any, set[tuple[str, Source]]] = WeakKeyDictionary()  # By compile data.


def is_piece(data: Any) -> bool:
    """Whether the function is a part of a graph that thunderfx has cut. Dynamo has followed its Python."""
    return isinstance(data.fn, fx.GraphModule) and "is_differentiable_outputs" in data.compile_options


def definition_of(function: Any) -> Source:
    """The line for what has none of its own."""
    for candidate in (function, getattr(function, "forward", None), type(function).__call__):
        if code := getattr(inspect.unwrap(candidate), "__code__", None) if callable(candidate) else None:
            return code.co_filename, code.co_firstlineno
    return "<unknown>", 0


def warn_once(data: Any, problem: str, source: Source | None) -> None:
    """Once for each function and line, however often it is traced."""
    source = source or definition_of(data.fn)
    if (problem, source) not in (warned := _warned.setdefault(data, set())):
        warned.add((problem, source))
        message = f"Under thunder.jit, {problem}{at_line(source)}. Use {_EITHER} instead."
        warnings.warn_explicit(message, RuntimeWarning, *source)


def advise(error: Exception, function: Any, is_under_thunderfx: bool) -> None:
    """Adds the user's line and the way in to the error's own text."""
    is_ours = type(error).__module__.startswith("thunder_fuser")
    if is_ours or isinstance(error, Warning | torch.OutOfMemoryError) or _BACKEND in str(error):
        return
    source = line_of(error) or definition_of(function)
    source = GeneratedLines(function).users_source(source)
    place = at_line(source) if is_users(source[0]) and linecache.getline(*source) else ""
    way_in = _BACKEND if is_under_thunderfx else _EITHER
    advice = f"thunder_fuser: Thunder failed on this code{place}. If it runs in eager, use {way_in} instead."
    if not is_users_own(error):
        before = error.args
        if not before or isinstance(before[0], str):
            error.args = (f"{before[0]}\n\n{advice}" if before else advice, *before[1:])
        elif len(before) == 1:
            error.args = (*before, advice)
        if "thunder_fuser: " in str(error):
            return
        error.args = before
    # The text of the user's own error stays as it is, and some types make theirs from other fields.
    vars(error).setdefault("__notes__", []).append(advice)


def is_users_own(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` of the user's made it."""
    return bool(vars(error).get(_RAISED_BY_USER))


def mark_as_users_own(error: BaseException) -> None:
    vars(error)[_RAISED_BY_USER] = True


def line_of(error: BaseException) -> Source | None:
    """The interpreter puts the user's frames into the traceback. A later pass has only the symbol that it was at."""
    for frame, line in reversed(list(_frames(error))):
        if is_users(file := frame.f_code.co_filename) and not file.startswith("thunder."):
            return file, line
        symbols = (x for x in frame.f_locals.values() if isinstance(x, BoundSymbol))
        if source := next(filter(None, map(source_of, symbols)), None):
            return source
    return None


def _frames(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    yield from traceback.walk_tb(error.__traceback__)
    if error.__cause__ is not None:
        yield from traceback.walk_tb(error.__cause__.__traceback__)
