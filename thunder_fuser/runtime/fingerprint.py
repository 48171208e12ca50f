"""Tells apart the compilers that share a disk cache: a plan or a program is valid only for the code that made it."""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Hashable
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import lru_cache, partial
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from .. import source
from ..compiler import LOWERINGS
from ..debug_options import Options
from ..ir import OPS
from ..scheduling import schedulers
from . import disk_cache
from .serialization import OP_NAMESPACES, OURS, Unstorable, is_within

# The folders whose code the fingerprint covers.
_COVERED = tuple(f"{folder}{os.sep}" for folder in (source.FOLDER, Path(torch.__file__).parent))
_WITH_BUILTINS = ("torch", "builtins", "math", "_operator")
_IMPORTED_FROM = ("typing", "typing_extensions")  # Torch's namespaces hold a few of their functions.
_OP_TYPES = (type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor))
_PRINTED = (bool, int, float, complex, str, type(None), type(Ellipsis))
_PRINTED_BY_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)


def key_of(kind: str, options: Options, *parts: object) -> str:
    """The disk cache's key for what this compiler makes of `parts`. It raises Unstorable if there is none."""
    if not disk_cache.is_used(options) or (digest := source.digest()) is None:
        raise Unstorable("the disk cache is off, or the compiler's source is not known")
    tables = of_table(OPS), of_table(schedulers.SCHEDULERS), of_table(LOWERINGS)
    versions = digest, sys.version, torch.__version__, torch.version.git_version
    return disk_cache.key_of(kind, versions, *tables, sorted(options.enable), sorted(options.disable), *parts)


def of_table(table: dict[Any, Any]) -> str:
    """For a table that extensions add to."""
    return _of_items(tuple(table.items()))


@lru_cache(maxsize=16)
def _of_items(items: Hashable) -> str:
    return disk_cache.key_of(described(items))


def described(thing: Any) -> Any:
    """A JSON value that differs between things that behave differently. Code that is not covered is Unstorable."""
    if type(thing) in _PRINTED or isinstance(thing, (Enum, *_PRINTED_BY_TORCH)):
        return struct.pack("d", thing).hex() if type(thing) is float else repr(thing)  # A NaN prints without its sign.
    if isinstance(thing, tuple | list):
        return [type(thing).__name__, *map(described, thing)]
    if isinstance(thing, dict):
        return ["dict", *map(described, thing.items())]
    if isinstance(thing, partial):
        return ["partial", described((thing.func, thing.args, thing.keywords))]
    if isinstance(thing, FunctionType) and thing.__code__.co_filename.startswith(_COVERED):
        # A decorator of torch's or ours may be wrapped around anyone's function.
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        inner = [each for each in cells if each is not thing and _tells_closures_apart(each)]
        return [thing.__module__, thing.__qualname__, thing.__code__.co_firstlineno, *map(described, inner)]
    if isinstance(thing, BuiltinFunctionType | type) and is_within(thing.__module__ or "", (OURS, *_WITH_BUILTINS)):
        return [thing.__module__, thing.__qualname__]
    if type(thing) in _OP_TYPES and str(thing).partition(".")[0] in OP_NAMESPACES:
        return str(thing)
    if hasattr(thing, "__objclass__"):  # A method of a class that is written in C.
        return [described(thing.__objclass__), thing.__name__]
    if is_dataclass(thing) and is_within(type(thing).__module__, (OURS,)):
        return [type(thing).__name__, *(described(getattr(thing, field.name)) for field in fields(thing))]
    raise Unstorable(f"a {type(thing).__name__} named {getattr(thing, '__name__', None)} cannot be part of a key")


def refuse_patched(*namespaces: Any) -> None:
    """One of torch's functions may call another by name, so a key that names the first relies on the second."""
    for namespace in namespaces:
        for name, member in vars(namespace).items():
            is_foreign = isinstance(member, FunctionType) and not member.__code__.co_filename.startswith(_COVERED)
            is_foreign = is_foreign and member.__globals__.get("__name__") not in _IMPORTED_FROM
            if (is_foreign or isinstance(member, partial)) and name != "compile":  # Lightning wraps that one.
                raise Unstorable(f"{namespace.__name__}.{name} has been replaced")


def _tells_closures_apart(cell: Any) -> bool:
    return callable(cell) or is_dataclass(cell) or type(cell) in _PRINTED or isinstance(cell, _PRINTED_BY_TORCH)
