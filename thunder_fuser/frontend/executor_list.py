"""Where we stand among the executors of the function that Thunder is compiling."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import takewhile

from thunder.core.compile_data import get_compile_data
from thunder.extend import Executor, FusionExecutor

NAME = "thunder_fuser"


def lists_us(executors: Iterable[Executor]) -> bool:
    return any(executor.name == NAME for executor in executors)


def is_listed() -> bool:
    return lists_us(_executors())


def earlier_executors() -> Iterable[Executor]:
    return takewhile(lambda executor: executor.name != NAME, _executors())


def is_only_fuser() -> bool:
    return _fuser_names() == [NAME]


def has_later_fuser() -> bool:
    return NAME in _fuser_names()[:-1]


def _fuser_names() -> list[str]:
    return [executor.name for executor in _executors() if isinstance(executor, FusionExecutor)]


def _executors() -> Sequence[Executor]:
    data = get_compile_data()
    return () if data is None else data.executors_list
