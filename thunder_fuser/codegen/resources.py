"""What a kernel asks for while it is lowered: parameters, shared memory, names and an index width."""

from __future__ import annotations

from collections import Counter

import torch

from ..indexing.integers import ceil_div
from ..ir import Node
from ..ir.graph import Number
from ..scheduling.analysis import demand
from ..scheduling.target import Target
from .expressions import STORED_TYPES
from .kernel_ir import INDEX, Kernel, Statement
from .kernel_plan import Buffer, ByValue, Constant, Launch, Parameter, Pointer

MAX_GRID = 2**31 - 1


class Memory:
    """The buffers of a program."""

    def __init__(self, buffers: dict[Node, Buffer]) -> None:
        self.buffers = buffers
        self.workspaces: list[Buffer] = []

    def workspace(self, nbytes: int) -> Buffer:
        self.workspaces.append(Buffer(f"partials{len(self.workspaces)}", (nbytes,), (1,), torch.uint8))
        return self.workspaces[-1]


class Resources:
    """Names are local to the kernel, so that the same work in another fusion has the same source."""

    def __init__(self, name: str, memory: Memory, target: Target) -> None:
        self.kernel_name, self.memory, self.target = name, memory, target
        self._taken: Counter[str] = Counter()
        self._names: dict[Buffer, str] = {}
        self._written: set[Buffer] = set()
        self._by_value: set[Buffer] = set()
        self._constants: dict[str, tuple[Number, torch.dtype | None]] = {}
        self._shared_bytes = self._magnitude = 0

    def name(self, stem: str) -> str:
        self._taken[stem] += 1
        return f"{stem}{self._taken[stem] - 1}"

    def pointer(self, of: Node | Buffer, *, written: bool = False) -> str:
        buffer = self.memory.buffers[of] if isinstance(of, Node) else of
        if written:
            self._written.add(buffer)
        return self._named(buffer, "partials" if buffer is of else "out" if written else "in")

    def by_value(self, node: Node) -> str:
        self._by_value.add(self.memory.buffers[node])
        return self._named(self.memory.buffers[node], "scalar")

    def _named(self, buffer: Buffer, stem: str) -> str:
        if buffer not in self._names:
            self._names[buffer] = self.name(stem)
        return self._names[buffer]

    def size(self, stem: str, value: int, *, dynamic: bool = True) -> str:
        """A count. A dynamic one is a parameter, so that one source serves all its values."""
        self.reach(value)
        if not dynamic:
            return str(value)
        name = stem if stem not in self._constants else self.name(stem)
        self._constants[name] = value, None
        return name

    def number(self, value: Number, dtype: torch.dtype) -> str:
        self._constants[name := self.name("factor")] = value, dtype
        return name

    def shared(self, nbytes: int) -> int:
        """The byte offset of that much fresh shared memory."""
        offset = self._shared_bytes
        self._shared_bytes += ceil_div(nbytes, 16) * 16
        return offset

    def reach(self, magnitude: int) -> None:
        """Makes the index type wide enough for `magnitude`."""
        self._magnitude = max(self._magnitude, magnitude)

    def finish(self, body: list[Statement], grid: int, block: int, cluster: int = 1, blocks_per_sm: int = 0) -> Kernel:
        demand(
            self._shared_bytes <= self.target.shared_per_block,
            f"{self._shared_bytes} bytes of shared memory do not fit",
        )
        demand(grid <= MAX_GRID, f"no grid has {grid} blocks")
        index = torch.int32 if self._magnitude < 2**31 else torch.int64
        declared: list[tuple[str, Parameter]] = []
        for buffer, name in sorted(self._names.items(), key=lambda item: item[0] in self._written):
            if buffer in self._by_value:
                declared.append((f"{'double' if buffer.dtype.is_floating_point else 'int64'} {name}", ByValue(buffer)))
            else:
                written = buffer in self._written
                declaration = f"{'' if written else 'const '}{STORED_TYPES[buffer.dtype]}* __restrict__ {name}"
                declared.append((declaration, Pointer(buffer, written)))
        for name, (value, dtype) in self._constants.items():
            declared.append((f"{STORED_TYPES[dtype] if dtype else INDEX} {name}", Constant(value, dtype or index)))
        launch = Launch(self.kernel_name, grid, block, self._shared_bytes, cluster, tuple(p for _, p in declared))
        return Kernel(launch, tuple(text for text, _ in declared), body, STORED_TYPES[index], blocks_per_sm)
