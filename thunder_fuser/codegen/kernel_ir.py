"""The kernel IR: structured statements over C++ expressions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from .kernel_plan import Launch

INDEX = "$index"  # Stands for int or int64 until the kernel's largest offset is known.


@dataclass(frozen=True)
class Let:
    type: str
    name: str
    value: str


@dataclass(frozen=True)
class Declare:
    type: str
    name: str


@dataclass(frozen=True)
class Do:
    effect: str


@dataclass(frozen=True)
class Comment:
    text: str


@dataclass(kw_only=True)
class Block:
    body: list[Statement] = field(default_factory=list)


@dataclass
class If(Block):
    condition: str


@dataclass
class Repeat(Block):
    """A loop of known length, unrolled by `unroll`."""

    variable: str
    count: int
    unroll: int


@dataclass
class Stride(Block):
    variable: str
    start: str
    stop: str
    step: str


@dataclass
class Procedure(Block):
    name: str
    parameters: str


Statement = Let | Declare | Do | Comment | Block


@dataclass(frozen=True)
class Kernel:
    launch: Launch
    signature: tuple[str, ...]  # One declaration for each of the launch's parameters.
    body: list[Statement]
    index_type: str
    blocks_per_sm: int  # That have to fit at once, which limits registers; 0 leaves it to the compiler.


def outline(kernel: Kernel) -> str:
    launch = kernel.launch
    head = f"kernel {launch.kernel}: grid {launch.grid}, block {launch.block}, shared {launch.shared_bytes} B"
    lines = [head, *(f"  parameter {declaration}" for declaration in kernel.signature), *_outline(kernel.body, "  ")]
    return "\n".join(lines).replace(INDEX, kernel.index_type)


def _outline(body: list[Statement], indent: str) -> Iterator[str]:
    for statement in body:
        fields = ", ".join(f"{name}: {value}" for name, value in vars(statement).items() if name != "body")
        yield f"{indent}{type(statement).__name__} {fields}".rstrip()
        if isinstance(statement, Block):
            yield from _outline(statement.body, indent + "  ")
