"""The types of the kernel IR. The compound ones mirror the class templates of the prelude."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

import torch


class ScalarKind(Enum):
    BOOL = auto()
    INTEGER = auto()
    FLOAT = auto()
    STORAGE = auto()  # A format that exists only in memory. A kernel computes with its values as float.
    INDEX = auto()  # A position or a count. It never mixes with a tensor's values without a cast.
    DEDUCED = auto()  # A tensor's value of a type that only the C++ compiler knows.
    VOID = auto()


@dataclass(frozen=True, eq=False)
class ScalarType:
    name: str
    kind: ScalarKind
    nbytes: int = 0  # Zero where only the C++ compiler knows it.


BOOL = ScalarType("bool", ScalarKind.BOOL, 1)
UINT8 = ScalarType("uint8", ScalarKind.INTEGER, 1)
INT32 = ScalarType("int", ScalarKind.INTEGER, 4)
INT64 = ScalarType("int64", ScalarKind.INTEGER, 8)
FLOAT = ScalarType("float", ScalarKind.FLOAT, 4)
DOUBLE = ScalarType("double", ScalarKind.FLOAT, 8)
DEDUCED = ScalarType("auto", ScalarKind.DEDUCED)
VOID = ScalarType("void", ScalarKind.VOID)

# INDEX is printed as int or int64, whichever holds the kernel's largest offset.
INDEX = ScalarType("index", ScalarKind.INDEX)
COUNTER = ScalarType("int", ScalarKind.INDEX, 4)  # A small count, such as the variable of an unrolled loop.
# This is the type of CUDA's built-in variables, and of the words of shared scratch memory.
UNSIGNED = ScalarType("unsigned", ScalarKind.INDEX, 4)

_STORED = {
    torch.bool: BOOL,
    torch.uint8: UINT8,
    torch.int8: ScalarType("int8", ScalarKind.INTEGER, 1),
    torch.int16: ScalarType("int16", ScalarKind.INTEGER, 2),
    torch.int32: INT32,
    torch.int64: INT64,
    torch.float16: ScalarType("f16", ScalarKind.STORAGE, 2),
    torch.bfloat16: ScalarType("bf16", ScalarKind.STORAGE, 2),
    torch.float8_e4m3fn: ScalarType("e4m3", ScalarKind.STORAGE, 1),
    torch.float8_e5m2: ScalarType("e5m2", ScalarKind.STORAGE, 1),
    torch.float32: FLOAT,
    torch.float64: DOUBLE,
}
DATA_TYPES = {scalar.name: scalar for scalar in _STORED.values() if scalar.kind is not ScalarKind.STORAGE}


def stored_type(dtype: torch.dtype) -> ScalarType:
    """The type of a tensor's elements in memory."""
    return _STORED[dtype]


def computed_type(dtype: torch.dtype) -> ScalarType:
    """The type of a tensor's elements in registers."""
    return unpacked(_STORED[dtype])


def unpacked(stored: ScalarType) -> ScalarType:
    return FLOAT if stored.kind is ScalarKind.STORAGE else stored


@dataclass(frozen=True)
class Pointer:
    element: Type


@dataclass(frozen=True)
class Array:
    element: Type
    length: int


@dataclass(frozen=True)
class Vec:
    """A value for each lane, as a kernel computes with them."""

    element: ScalarType
    width: int


@dataclass(frozen=True)
class Packed:
    """Neighbouring elements in registers, with the bits that they have in memory. Reading a lane unpacks it."""

    element: ScalarType
    width: int


@dataclass(frozen=True)
class Tile:
    """A square in shared memory, which is written by vectors along its lines and read across them."""

    element: ScalarType
    edge: int
    width: int


@dataclass(frozen=True)
class Accumulator:
    """The state of a reduction. The printer has the C++ compiler check `nbytes`, which sizes scratch memory."""

    name: str
    element: ScalarType
    flags: tuple[int, ...]  # The template arguments that follow `element`.
    nbytes: int


@dataclass(frozen=True)
class Each:
    """An accumulator for each lane."""

    element: Accumulator
    width: int

    @property
    def nbytes(self) -> int:
        return self.element.nbytes * self.width


@dataclass(frozen=True)
class Table:
    """A kernel parameter that holds the arguments of many parts of a launch."""

    words: int


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Type, ...]
    result: Type


Type = ScalarType | Pointer | Array | Vec | Packed | Tile | Accumulator | Each | Table | Signature


def kind_of(type: Type) -> ScalarKind | None:
    return type.kind if isinstance(type, ScalarType) else None


def element_of(container: Type) -> Type:
    """The type that a subscript gives, or VOID if `container` takes none."""
    if isinstance(container, Packed):
        return unpacked(container.element)
    return container.element if isinstance(container, Pointer | Array | Vec | Each) else VOID


def common_type(left: Type, right: Type) -> Type:
    """The type in which C++ computes an arithmetic operator on these two."""
    if not (isinstance(left, ScalarType) and isinstance(right, ScalarType)):
        return left  # A pointer plus an offset.
    for dominant in (DEDUCED, DOUBLE, FLOAT, INT64, INDEX, UNSIGNED, COUNTER):
        if left is dominant or right is dominant:
            return dominant
    return INT32
