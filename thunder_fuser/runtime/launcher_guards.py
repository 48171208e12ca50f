"""Writes the first lines of a plan's launcher, which name its arguments and return None unless they suit the plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from ..codegen.kernel_plan import Buffer
from ..indexing.sizes import is_static
from ..indexing.strides import may_overlap_itself, overlapping, overlapping_runs
from ..scheduling.arguments import VECTOR_BYTES
from ..scheduling.size_ranges import SizeRange
from .formulas import Formulas
from .launcher_source import Namespace, listed, tensor_name, value_name
from .layouts import LOWEST_USUAL_ADDRESS, Layouts, scalar_value
from .parameters import span_bytes
from .unwrapping import PLAIN_TYPES

# The globals that these lines use. They also use `known`, which is the launcher's own TensorMatcher.
GUARD_NAMES = {
    "PLAIN_TYPES": PLAIN_TYPES,
    "overlapping": overlapping,
    "overlapping_runs": overlapping_runs,
    "scalar_value": scalar_value,
    "stride_of": Tensor.stride,
}
_MAX_INLINE_PAIRS = 32  # With more pairs of arguments to tell apart, sorting their addresses is quicker.


class GuardWriter:
    def __init__(self, names: Namespace, formulas: Formulas, size_range: SizeRange | None) -> None:
        self._names, self._formulas, self._range = names, formulas, size_range
        self.opening: list[str] = []  # These lines give the symbols their values, so they come before any formula.
        self.any_size: set[int] = set()  # The tensors whose sizes change, by their positions among the tensors.
        self.addresses: dict[Buffer, str] = {}  # The variable of each argument whose address the guards have read.

    def lines(self, arguments: Sequence[Buffer], layouts: Layouts, updated: Sequence[int]) -> list[str]:
        checks = self._unpack(arguments)
        in_memory = {buffer: layout for buffer, layout in zip(arguments, layouts, strict=True) if layout}
        if in_memory:
            tensors = listed(map(tensor_name, in_memory))
            checks.append(f"if not known.match({tensors}):")
            checks += [f"    {self._metadata_guard(buffer, layout.strides)}" for buffer, layout in in_memory.items()]
            checks.append(f"    known.learn({tensors})")
        for position, (buffer, layout) in enumerate(in_memory.items()):
            if not is_static(*buffer.shape, *layout.strides):
                self.any_size.add(position)
                checks.append(f"if {self._layout_mismatch(buffer, layout.strides)}: return None")
        for buffer in arguments:
            if buffer not in in_memory:
                checks += self._scalar_guard(buffer)
            elif span_bytes(buffer):
                checks += self._address_guard(buffer, in_memory[buffer].misalignment)
        return [*_or_refuse(checks), *self._aliasing_guards(arguments, layouts, updated)]

    def _unpack(self, arguments: Sequence[Buffer]) -> list[str]:
        """Returns the line that names the arguments. In the launcher of a range, that line goes into `opening`."""
        if self._range is None:
            return [f"({listed(map(tensor_name, arguments))}) = args"]
        free = self._range.free_strides
        sizes = [name for name in self._range.values if name not in free]
        strides = (f"{name} = stride_of({tensor_name(arguments[at])}, {axis})" for name, (at, axis) in free.items())
        self.opening = _or_refuse([f"({listed([*map(tensor_name, arguments), *sizes])}) = args", *strides])
        return []

    def _scalar_guard(self, buffer: Buffer) -> Iterator[str]:
        yield self._names.scalar_line(buffer, tensor_name(buffer), "scalar_value")
        yield f"if {value_name(buffer)} is None: return None"

    def _metadata_guard(self, buffer: Buffer, strides: Sequence[int]) -> str:
        given = tensor_name(buffer)
        mismatches = (
            f"type({given}) not in PLAIN_TYPES",
            f"{given}.dtype is not {self._names.dtype(buffer.dtype)}",
            self._layout_mismatch(buffer, strides),
            f"{given}.device != device",
            f"{given}.is_neg()",
        )
        return f"if {' or '.join(mismatches)}: return None"

    def _layout_mismatch(self, buffer: Buffer, strides: Sequence[int]) -> str:
        given, text = tensor_name(buffer), self._formulas.text
        return f"{given}.shape != {text(buffer.shape)} or {given}.stride() != {text(strides)}"

    def _address_guard(self, buffer: Buffer, misalignment: int) -> Iterator[str]:
        given = tensor_name(buffer)
        self.addresses[buffer] = address = f"address_{buffer.name}"
        # The first comparison is the quicker one, and nearly always settles it.
        offset = f"{given}.storage_offset() * {buffer.dtype.itemsize}"
        is_freed = f"{address} < {LOWEST_USUAL_ADDRESS} and {address} == {offset}"
        yield f"{address} = {given}.data_ptr()"
        yield f"if {address} % {VECTOR_BYTES} != {misalignment} or {is_freed}: return None"

    def _aliasing_guards(self, arguments: Sequence[Buffer], layouts: Layouts, updated: Sequence[int]) -> Iterator[str]:
        """They check that each updated argument overlaps another exactly if it did when the plan was made."""
        addresses = {at: self.addresses[buffer] for at, buffer in enumerate(arguments) if buffer in self.addresses}
        expected = {
            position: layout.aliased
            for position in updated
            if position in addresses and (layout := layouts[position])
            if not may_overlap_itself(arguments[position].shape, layout.strides)  # That one always counts as aliased.
        }
        if not expected:
            return
        spans = {position: self._formulas.text(span_bytes(arguments[position])) for position in addresses}
        if len(expected) * len(addresses) > _MAX_INLINE_PAIRS or any(expected.values()):
            extents = listed(f"({address}, {spans[at]}, {at})" for at, address in addresses.items())
            aliased, constant = {position for position in expected if expected[position]}, self._names.constant
            differs = f"overlapping(extents) & {constant(set(expected))} != {constant(aliased)}"
            if not aliased:  # Nearly always each argument is a run of its own, and counting runs is the quicker test.
                differs = f"len(overlapping_runs(extents)) < {len(addresses)} and {differs}"
            yield f"extents = ({extents})"
            yield f"if {differs}: return None"
            return
        for a, b in sorted({(min(a, b), max(a, b)) for a in expected for b in addresses if a != b}):
            yield f"if -{spans[b]} < {addresses[b]} - {addresses[a]} < {spans[a]}: return None"


def _or_refuse(checks: Sequence[str]) -> list[str]:
    """A wrong number of arguments raises, as does a tensor without strides or storage. The slow path says why."""
    errors = "RuntimeError, ValueError, TypeError, IndexError"
    return ["try:", *(f"    {check}" for check in checks), f"except ({errors}):", "    return None"] if checks else []
