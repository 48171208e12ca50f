"""Python that the interpreter runs in place of a function which it gets wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from thunder.core.interpreter import WrappedValue, wrap_const

from .guards import is_plain
from .wrapped import interpreted


def sum_of(natively: Callable[..., Any], /, *args: WrappedValue, **kwargs: WrappedValue) -> Any:
    """Run natively, `sum` would add the real tensors of a list or a dict from outside, and no trace would show it."""
    is_of_numbers = args and type(args[0].value) in (list, tuple, range) and all(map(is_plain, args[0].value))
    return natively(*args, **kwargs) if is_of_numbers else interpreted(_sum, *args, **kwargs)


def _sum(terms: Iterable[Any], /, start: Any = 0) -> Any:
    for term in terms:
        start = start + term
    return start


def named_members(method: str, _: Any, module: WrappedValue, /, *args: WrappedValue, **kwargs: WrappedValue) -> Any:
    """Thunder yields a module's parameters and buffers in the order of a set."""
    given = dict(zip(("prefix", "recurse", "remove_duplicate"), args, strict=False)) | kwargs
    options = {name: value.value for name, value in given.items()}
    prefix = f"{prefix}." if (prefix := options.pop("prefix", "")) else ""
    names = tuple(name for name, _ in getattr(torch.nn.Module, method)(module.value, **options))
    return interpreted(_members, module, wrap_const(prefix), wrap_const(names))


def _members(module: Any, prefix: str, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    for name in names:
        member = module
        for part in name.split("."):
            member = getattr(member, part)
        yield prefix + name, member


def clear(_: Any, items: WrappedValue) -> Any:
    """Thunder lacks the method."""
    return interpreted(_clear, items)


def _clear(items: list[Any]) -> None:
    items.__delitem__(slice(None))


def data_of(tensor: Any) -> Any:
    return tensor.detach()


def fields_of(owner: Any) -> Any:
    return owner.__dict__
