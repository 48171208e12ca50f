"""Where we stand among the executors of the function that Thunder is compiling."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile

from thunder.core.compile_data import get_compile_data
from thunder.extend import Executor, FusionExecutor

NAME = "thunder_fuser"

_assumed: ContextVar[Sequence[Executor]] = ContextVar("assumed_executors", default=())


@contextmanager
def assuming(executors: Sequence[Executor]) -> Iterator[None]:
    """For thunderfx's trial of a call, which has Thunder's default executors in place of the user's."""
    token = _assumed.set(executors)
    try:
        yield
    finally:
        _assumed.reset(token)


def lists_us(executors: Iterable[Executor]) -> bool:
    return any(executor.name == NAME for executor in executors)


def is_listed() -> bool:
    return lists_us(_executors())


def earlier_executors() -> Iterable[Executor]:
    return takewhile(lambda executor: executor.name != NAME, _executors())


def is_only_fuser(executors: Sequence[Executor] | None = None) -> bool:
    return _fuser_names(executors) == [NAME]


def has_later_fuser() -> bool:
    return NAME in _fuser_names()[:-1]


def _fuser_names(executors: Sequence[Executor] | None = None) -> list[str]:
    return [executor.name for executor in executors or _executors() if isinstance(executor, FusionExecutor)]


def _executors() -> Sequence[Executor]:
    data = get_compile_data()
    return _assumed.get() or (() if data is None else data.executors_list)
