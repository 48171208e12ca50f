"""Plans and programs as JSON, for the disk cache.

    before:  (Buffer("in0", (4,), (1,), torch.int8), that same buffer)
    after:   ["tuple", ["object", 0, "in0", ["tuple", 4], ["tuple", 1], ["torch", "int8"]], ["again", 0]]

Unlike a pickle, the text cannot have a module imported or a function called. Objects are filled in field by field, and
the text can refer only to the classes and functions of the reader's `Vocabulary`, and to ATen's ops.
"""

from __future__ import annotations

import json
import math
import struct
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.immutable_collections import immutable_dict, immutable_list

T = TypeVar("T")

OURS = __name__.partition(".")[0]
OP_NAMESPACES = ("aten", "prims")
_OP = type(torch.ops.aten.add.Tensor)
_ALWAYS_KNOWN = (bool, int, float, list, set, type(None), object, Tensor)
_COLLECTIONS = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset, "Size": torch.Size}
_COLLECTION_TAGS = {kind: tag for tag, kind in _COLLECTIONS.items()} | {immutable_list: "list"}
_LITERALS = frozenset({bool, int, str, type(None)})
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_LARGEST_TENSOR_BYTES = 2**20


class Unstorable(Exception):
    """Something has no form that another process could read, or that would tell it from other things."""


@dataclass(frozen=True)
class Vocabulary:
    packages: tuple[str, ...]  # The modules and packages whose classes may appear.
    others: tuple[Callable[..., Any], ...] = ()  # Single functions and classes.

    @cached_property
    def _by_name(self) -> dict[str, Any]:
        return {_name(each): each for each in (*_ALWAYS_KNOWN, *self.others)}

    def name_of(self, thing: Any) -> str:
        if self.named(name := _name(thing)) is not thing:
            raise Unstorable(f"{thing} is not what {name} names")
        return name

    def named(self, name: str) -> Any:
        if name in self._by_name:
            return self._by_name[name]
        module, _, member = name.partition(":")
        found = getattr(sys.modules.get(module), "__dict__", {}).get(member)
        if not (isinstance(found, type) and found.__module__ == module and is_within(module, self.packages)):
            raise Unstorable(f"{name} is not in the vocabulary")
        return found


def dumps(thing: Any, vocabulary: Vocabulary, *, shared: Sequence[Any] = ()) -> bytes:
    """The objects in `shared` are left out, and the reader puts its own in their places."""
    writer = _Writer(vocabulary, shared)
    try:
        body = writer.written(thing)
        forms = [(vocabulary.name_of(kind), fields) for kind, fields in writer.forms]
        return json.dumps([forms, body], separators=(",", ":")).encode()
    except (RecursionError, AttributeError) as error:  # A slot may be empty.
        raise Unstorable(repr(error)) from error


def loads(text: bytes | None, kind: type[T], vocabulary: Vocabulary, *, shared: Sequence[Any] = ()) -> T | None:
    """None unless the text is that of a `kind`."""
    if text is None:
        return None
    try:
        forms, body = json.loads(text)
        classes = [(_checked_class(vocabulary.named(name), vocabulary.packages), fields) for name, fields in forms]
        found = _Reader(vocabulary, shared, classes).read(body)
    except Exception:
        return None
    return found if type(found) is kind else None


def is_within(module: str, packages: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


class _Writer:
    def __init__(self, vocabulary: Vocabulary, shared: Sequence[Any]) -> None:
        self.forms: dict[tuple[type, tuple[str, ...]], int] = {}
        self._vocabulary = vocabulary
        self._objects = list(shared)  # They are kept alive, so that no id is used twice.
        self._numbers = {id(each): number for number, each in enumerate(shared)}

    def written(self, thing: Any) -> Any:
        kind, written = type(thing), self.written
        if kind in _LITERALS:
            return thing
        if id(thing) in self._numbers:
            return ["again", self._numbers[id(thing)]]
        if kind in _COLLECTION_TAGS:
            return [_COLLECTION_TAGS[kind], *map(written, thing)]
        if kind is dict or kind is immutable_dict:
            return ["dict", *(written(part) for item in thing.items() for part in item)]
        if kind is defaultdict:
            return ["defaultdict", written(thing.default_factory), written(dict(thing))]
        if kind in _TORCH_CONSTANTS:
            return ["torch", str(thing).removeprefix("torch.")]
        if kind is torch.device:
            return ["device", str(thing)]
        if kind is float:  # JSON would lose the sign of a NaN.
            return thing if math.isfinite(thing) else ["float", struct.pack("d", thing).hex()]
        if kind is complex:
            return ["complex", written(thing.real), written(thing.imag)]
        if kind is slice:
            return ["slice", *map(written, (thing.start, thing.stop, thing.step))]
        if kind is partial:
            return ["partial", *map(written, (thing.func, thing.args, thing.keywords))]
        if kind is Tensor:
            parts = list(map(written, _parts_of_tensor(thing)))
            self._number(thing)
            return ["tensor", *parts]
        if kind is _OP and thing.namespace in OP_NAMESPACES:
            return ["op", *str(thing).split(".")]
        if thing is Ellipsis:
            return ["ellipsis"]
        if isinstance(thing, type | FunctionType | BuiltinFunctionType):
            return ["named", self._vocabulary.name_of(thing)]
        if hasattr(kind, "__members__"):  # An enum of Python's or of pybind's.
            return ["member", written(kind), thing.name]
        return self._object(thing)

    def _number(self, thing: Any) -> None:
        self._numbers[id(thing)] = len(self._objects)
        self._objects.append(thing)

    def _object(self, thing: Any) -> Any:
        kind: type = type(thing)
        slots, derived = _layout_of(kind, self._vocabulary.packages)
        fields = (*slots, *(name for name in getattr(thing, "__dict__", ()) if name not in derived))
        self._number(thing)
        form = self.forms.setdefault((kind, fields), len(self.forms))
        return ["object", form, *[self.written(getattr(thing, name)) for name in fields]]


class _Reader:
    def __init__(self, vocabulary: Vocabulary, shared: Sequence[Any], forms: Sequence[tuple[type, list[str]]]) -> None:
        self._objects, self._forms = list(shared), forms
        self._makers = _MAKERS | {"named": vocabulary.named}

    def read(self, data: Any) -> Any:
        if type(data) is not list:
            return data
        tag = data[0]
        if tag == "again":
            return self._objects[data[1]]
        if tag == "object":
            kind, fields = self._forms[data[1]]
            made: Any = object.__new__(kind)
            self._objects.append(made)  # Its own fields may refer to it.
            for name, value in zip(fields, data[2:], strict=True):
                object.__setattr__(made, name, self.read(value))
            return made
        parts = [self.read(part) for part in data[1:]]
        if tag == "tensor":
            self._objects.append(tensor := _tensor(*parts))
            return tensor
        return _COLLECTIONS[tag](parts) if tag in _COLLECTIONS else self._makers[tag](*parts)


def _checked_class(kind: Any, packages: tuple[str, ...]) -> type:
    """A class that is built on another, such as `dict` or `int`, may hold more than its fields."""
    if not isinstance(kind, type) or not all(
        is_within(base.__module__, (*packages, "abc", "typing")) for base in kind.__mro__[:-1]
    ):
        raise Unstorable(f"{kind} is not a class of {' or '.join(packages)}")
    return kind


@cache
def _layout_of(kind: type, packages: tuple[str, ...]) -> tuple[list[str], set[str]]:
    """Its slots, and the cached properties, which the reader can work out again."""
    members = [vars(base) for base in _checked_class(kind, packages).__mro__]
    slots = [name for each in members for name in each.get("__slots__", ())]
    return slots, {name for each in members for name, member in each.items() if isinstance(member, cached_property)}


def _name(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"


def _parts_of_tensor(tensor: Tensor) -> tuple[Any, ...]:
    is_plain = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    if not is_plain or tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        raise Unstorable("a constant is no plain tensor")
    if tensor.untyped_storage().nbytes() > _LARGEST_TENSOR_BYTES:
        raise Unstorable("a constant is too large")
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    data = bytes(memory.tolist()).hex()
    return data, tensor.dtype, tensor.device, tensor.storage_offset(), tensor.shape, tensor.stride()


def _tensor(data: str, dtype: torch.dtype, device: torch.device, *layout: Any) -> Tensor:
    memory = torch.tensor(list(bytes.fromhex(data)), dtype=torch.uint8, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(memory.untyped_storage(), *layout)


def _torch_constant(name: str) -> Any:
    if not isinstance(found := vars(torch).get(name), _TORCH_CONSTANTS):
        raise Unstorable(f"torch.{name} is no dtype, layout or memory format")
    return found


def _op(namespace: str, name: str, overload: str) -> Any:
    if namespace not in OP_NAMESPACES:
        raise Unstorable(f"{namespace}::{name} is not one of torch's own ops")
    if type(found := getattr(getattr(getattr(torch.ops, namespace), name), overload)) is not _OP:
        raise Unstorable(f"{namespace}::{name}.{overload} is no op")
    return found


_MAKERS: dict[str, Callable[..., Any]] = {
    "dict": lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    "torch": _torch_constant,
    "device": torch.device,
    "float": lambda bits: struct.unpack("d", bytes.fromhex(bits))[0],
    "complex": complex,
    "slice": slice,
    "partial": lambda function, args, keywords: partial(function, *args, **keywords),
    "defaultdict": defaultdict,
    "op": _op,
    "ellipsis": lambda: Ellipsis,
    "member": lambda kind, name: kind.__members__[name],
}
