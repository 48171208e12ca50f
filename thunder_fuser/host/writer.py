"""Generates the straight-line Python function that repeats a record. In outline:

def launch(args, addresses):
    x0, x1, = args
    args.clear()
    a0, a1, = addresses
    x2 = allocate((8, 8), (8, 1), float32)
    kernel0(stream, a0, x2.data_ptr())
    kernel1(stream, x2.data_ptr(), arena + 512)
    del x0
    x3, = mm(x2, reinterpret(x1, (8, 8), (1, 8), 0))
    return [x3]

Only a call or the caller needs a tensor. A kernel takes an address, so its views and small temporaries never get one.

Unlike the launcher of one plan in `runtime/launcher.py`, it has fixed sizes and never refuses a call: `guard.py` has
checked the inputs before it runs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..codegen.kernel_plan import ByAddress, ByValue, Parameter
from ..runtime import torch_calls
from ..runtime.errors import FusionError
from ..runtime.flight.sites import recorded_scalars
from ..runtime.launcher_source import Namespace, listed, stream_line, value_name
from ..runtime.layouts import scalar_value
from ..runtime.parameters import varying_parameters
from ..runtime.unwrapping import plain_arguments
from ..scheduling.arguments import VECTOR_BYTES
from . import arena
from .guard import Addresses, Guard
from .record import Called, Constant, Launched, Memory, Operand, Origin, Place, Record, memory_of

Launcher = Callable[[list[Any], Addresses], list[Any]]
_ARENA = "arena"


def write_launcher(record: Record, guard: Guard) -> Launcher:
    return _Writer(record, guard).compiled()


@dataclass
class _Group:
    """Lines that belong together, and the variables that have to stay alive until their end."""

    lines: list[str] = field(default_factory=list)
    uses: set[str] = field(default_factory=set)


class _Writer:
    def __init__(self, record: Record, guard: Guard) -> None:
        assert record.device is not None
        self._record, self._device = record, record.device
        self._names = Namespace(
            self._device,
            FusionError=FusionError,
            Tensor=Tensor,
            by_value=_by_value,
            conformed=_conformed,
            reinterpret=torch_calls.reinterpreter(),
        )
        self._variables: dict[Operand, str] = {}
        self._addresses: dict[Memory, str] = {}
        self._groups = [_Group()]
        self._relied_on = _memories_relied_on(record)
        self._offsets, self._arena_bytes = arena.lay_out(_small_temporaries(record))
        self._has_arena = False

        self._add(f"({listed(map(self._define, record.inputs))}) = args", "args.clear()")
        self._add(f"({listed(f'address{number}' for number in range(len(guard.positions)))}) = addresses")
        for position, memory in enumerate(record.inputs):
            if isinstance(memory, Memory):
                self._addresses[memory] = f"address{guard.number_of(position)}"
        self._add(stream_line(self._device))
        for action in record.actions:
            self._groups.append(_Group())
            if isinstance(action, Called):
                self._call(action)
            else:
                self._launch(action)
        self._groups.append(_Group())
        self._add(f"return [{listed(map(self._tensor, record.outputs))}]")

    def compiled(self) -> Launcher:
        last_group = {name: group for group in self._groups for name in group.uses}
        lines = []
        for group in self._groups:
            lines += group.lines
            if group is not self._groups[-1] and (dead := sorted(x for x in group.uses if last_group[x] is group)):
                lines.append(f"del {listed(dead)}")
        source = [
            *("def launch(args, addresses):", "    running = None", "    try:"),
            *(f"        {line}" for line in lines),
            *("    except FusionError as error:", "        if running: running.attach_repro(error)", "        raise"),
        ]
        return self._names.function("launch", source, "<thunder_fuser whole launcher>")

    # ---- Names

    def _add(self, *lines: str) -> None:
        self._groups[-1].lines += lines

    def _define(self, operand: Operand) -> str:
        self._variables[operand] = f"x{len(self._variables)}"
        return self._use(self._variables[operand])

    def _use(self, variable: str) -> str:
        self._groups[-1].uses.add(variable)
        return variable

    def _tensor(self, operand: Operand, *, is_kept: bool = True) -> str:
        """The value itself. Unless something may keep or write it, a view need not be one that autograd knows of."""
        if isinstance(operand, Constant):
            return self._names.constant(operand.value)
        if isinstance(operand, Place) and operand not in self._variables:
            base, layout = self._tensor(operand.memory), f"{operand.shape}, {operand.strides}"
            if not is_kept:
                return f"reinterpret({base}, {layout}, {operand.offset})"
            start = "" if operand.memory.origin is Origin.KERNEL else f"{base}.storage_offset() + "
            self._add(f"{self._define(operand)} = {base}.as_strided({layout}, {start}{operand.offset})")
        return self._use(self._variables[operand])

    def _address(self, operand: Operand) -> str:
        memory = memory_of(operand)
        assert memory is not None
        offset = operand.offset * memory.dtype.itemsize if isinstance(operand, Place) else 0
        if memory in self._offsets:
            if not self._has_arena:
                self._has_arena, size = True, f"({self._arena_bytes},), (1,), {self._names.dtype(torch.uint8)}"
                self._add(f"{_ARENA} = allocate({size})", f"arena_address = {_ARENA}.data_ptr()")
            self._use(_ARENA)
            return f"arena_address + {self._offsets[memory] + offset}"
        tensor = self._tensor(memory)
        if memory not in self._addresses:
            self._addresses[memory] = f"{tensor}_address"
            self._add(f"{tensor}_address = {tensor}.data_ptr()")
        return f"{self._addresses[memory]} + {offset}" if offset else self._addresses[memory]

    # ---- Actions

    def _call(self, call: Called) -> None:
        operands = listed([self._tensor(operand, is_kept=not call.is_pure) for operand in call.operands])
        self._add(f"({listed(map(self._define, call.results))}) = {self._names.constant(call.function)}({operands})")
        for memory in call.results:
            if isinstance(memory, Memory) and memory in self._relied_on:
                self._check_layout(memory)

    def _check_layout(self, memory: Memory) -> None:
        """A library may choose other strides than it did, as when the user has switched cuDNN off."""
        x = self._tensor(memory)
        differences = [f"{x}.stride() != {memory.strides}"]
        if memory.origin is Origin.OPAQUE_CALL:
            dtype, device = self._names.dtype(memory.dtype), self._names.constant(memory.device)
            kind = f"type({x}) is not Tensor or {x}.dtype is not {dtype} or {x}.device != {device} or {x}.is_neg()"
            differences = [kind, f"{x}.shape != {memory.shape}", *differences]
        if memory.nbytes and memory.origin is Origin.OPAQUE_CALL:
            differences.append(f"{x}.data_ptr() % {VECTOR_BYTES} != {memory.misalignment}")
        self._add(f"if {' or '.join(differences)}: {x} = conformed({x}, {self._names.constant(memory)})")

    def _launch(self, launched: Launched) -> None:
        fusion, buffers, plan = launched.fusion, launched.buffers, launched.fusion.plan
        arguments = plan.kernel_plan.arguments
        for buffer, layout in zip(arguments, plan.layouts, strict=True):
            if layout is None:
                self._add(self._names.scalar_line(buffer, self._tensor(buffers[buffer]), "by_value"))
        changing = listed([self._tensor(buffers[arguments[position]]) for position in fusion.noted])
        self._add(f"{self._names.constant(fusion.note)}({changing})", f"running = {self._names.constant(fusion)}")
        if fusion.begin:
            scalars = (value_name(arguments[position]) for position in recorded_scalars(plan.graph, plan.layouts))
            self._add(f"mark = {self._names.constant(fusion.begin)}({listed(scalars)})")
        written = [memory_of(buffers[arguments[position]]) for position in plan.updated]
        if tensors := listed([self._tensor(memory) for memory in written if memory and memory not in self._offsets]):
            self._add(f"increment_version(({tensors}))")
        for segment, kernels in zip(plan.kernel_plan.segments, plan.kernels, strict=True):
            self._groups.append(_Group())
            for memory in map(buffers.__getitem__, segment.allocations):
                if isinstance(memory, Memory) and memory not in self._offsets:
                    metadata = f"{memory.shape}, {memory.strides}, {self._names.dtype(memory.dtype)}"
                    self._add(f"{self._define(memory)} = allocate({metadata})")
            for launch, kernel in zip(segment.launches, kernels, strict=True):
                values = [self._parameter(parameter, launched) for parameter in varying_parameters(launch)]
                self._add(f"{self._names.constant(kernel)}(stream, {listed(values)})")
        for position in fusion.noted:  # They have to live until here, since the repro of a failed launch reads them.
            self._tensor(buffers[arguments[position]])
        if fusion.begin:
            self._add("finish(mark)")
        self._add("running = None")

    def _parameter(self, parameter: Parameter, launched: Launched) -> str:
        if isinstance(parameter, ByAddress):
            return self._address(launched.buffers[parameter.buffer])
        return value_name(parameter.buffer) if isinstance(parameter, ByValue) else self._names.constant(parameter.value)


def _memories_relied_on(record: Record) -> set[Memory | None]:
    """Those that a kernel or a view takes to be laid out as they were."""
    in_calls = (operand for action in record.actions if isinstance(action, Called) for operand in action.operands)
    views = (operand for operand in (*in_calls, *record.outputs) if isinstance(operand, Place))
    in_kernels = (operand for launched in record.launches for operand in launched.buffers.values())
    return {*record.viewed, *map(memory_of, (*views, *in_kernels))}


def _small_temporaries(record: Record) -> list[arena.Lifetime]:
    """The small allocations that only kernels touch."""
    as_tensors = {*map(memory_of, record.outputs)}
    uses: dict[Memory, list[int]] = {}
    for number, action in enumerate(record.actions):
        if isinstance(action, Called):
            as_tensors.update(map(memory_of, action.operands))
            continue
        arguments = action.fusion.plan.kernel_plan.arguments
        as_tensors.update(memory_of(action.buffers[arguments[position]]) for position in action.fusion.noted)
        for memory in map(memory_of, action.buffers.values()):
            if memory and memory.origin is Origin.KERNEL and memory.nbytes <= arena.MAX_BYTES:
                uses.setdefault(memory, []).append(number)
    return [arena.Lifetime(x, x.nbytes, used[0], used[-1]) for x, used in uses.items() if x not in as_tensors]


def _by_value(given: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if (value := scalar_value(given, dtype, device)) is None:
        raise FusionError(f"a scalar argument was a number in an earlier call, and is now a {type(given).__name__}")
    return value


def _conformed(result: Any, memory: Memory) -> Tensor:
    """A copy of a call's result with the layout that it had when it was recorded."""
    (tensor,) = plain_arguments([result])
    expected = memory.shape, memory.dtype, memory.device
    if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype, tensor.device) != expected:
        raise FusionError(f"an op no longer returns a {memory.dtype} tensor of shape {list(memory.shape)}")
    offset, count = memory.misalignment // memory.dtype.itemsize, memory.nbytes // memory.dtype.itemsize
    return tensor.new_empty(offset + count).as_strided(memory.shape, memory.strides, offset).copy_(tensor)
