"""Decides which values are stored once instead of being recomputed wherever they are used.

    before:  kernel 0: sum(bf16(a + b + c + d), axis=0)     kernel 1: sum(bf16(a + b + c + d), axis=1)
    after:   kernel 0: t = bf16(a + b + c + d), sum(t, axis=0)     kernel 1: sum(t, axis=1)

Recomputing is the default, and it can lose in two ways. Under a broadcast it repeats arithmetic, which shows in the
graph alone. Across kernels it repeats loads, which shows only once there are kernels. In both cases the value that is
stored is the end of `narrowest_chain`, and it becomes a unit.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from ...indexing.sizes import typical
from ...ir import Node
from ...ir.graph import ancestors
from ..arguments import VECTOR_BYTES
from ..target import Target


def narrowest_chain(node: Node, units: Collection[Node]) -> list[Node]:
    """The chain from `node` back through widening casts and broadcasts. Its end takes the fewest bytes to store."""
    chain = [node]
    while node not in units and node.op in ("cast", "broadcast") and node.args[0].typical_bytes <= node.typical_bytes:
        node = node.args[0]
        chain.append(node)
    return chain


def repeats_too_much_arithmetic(user: Node, value: Node, instructions: int, target: Target) -> bool:
    """Whether `user` repeats `value` so often that recomputing it takes longer than a launch that stores it."""
    if user.op != "window" and (user.op != "broadcast" or not _varies_along_last_axis(user)):
        return False
    tuning = target.tuning.cost
    repeats = typical(user.numel) - typical(value.numel)
    return instructions > tuning.free_instructions and repeats * instructions > tuning.instructions_per_launch


def outgrows_memory(user: Node, value: Node, instructions: int, most_elements: int, target: Target) -> bool:
    """The same for a broadcast that is far larger than any tensor, whose `most_elements` then hide no arithmetic."""
    if user.op != "broadcast" or 2 * typical(value.numel) > typical(user.numel):
        return False
    tuning = target.tuning.cost
    vectors = typical(user.numel) * value.dtype.itemsize // VECTOR_BYTES
    unhidden = vectors * instructions - most_elements * tuning.free_instructions
    launches = 1 + 2 * value.typical_bytes / (tuning.launch_bytes_per_sm * target.sms)
    return typical(user.numel) > 4 * most_elements and unhidden > launches * tuning.instructions_per_launch


def _varies_along_last_axis(broadcast: Node) -> bool:
    """Only then does every lane repeat the work. Otherwise it is done once for a whole vector or a whole row."""
    source, axes = broadcast.args[0].shape, broadcast.attrs["axes"]
    return bool(axes) and axes[-1] == len(broadcast.shape) - 1 and source[-1] > 1


def tapped_values(root: Node, units: Collection[Node]) -> dict[Node, int]:
    """What `root` inlines through overlapping slices, as a filter does its taps, each with the count of those."""
    slices: dict[Node, list[Node]] = defaultdict(list)
    for node in ancestors([root], units.__contains__):
        if node.op == "slice" and node not in units:
            value = node.args[0]
            while value not in units and (
                value.op in ("slice", "pad", "window", "reshape") or len(narrowest_chain(value, units)) > 1
            ):
                value = value.args[0]
            slices[value].append(node)
    return {
        value: len(taps)
        for value, taps in slices.items()
        if value.args and value not in units and sum(typical(tap.numel) for tap in taps) > typical(value.numel)
    }


def repeats_too_much_for_taps(value: Node, taps: int, instructions: int, target: Target) -> bool:
    tuning, repeated = target.tuning.cost, (taps - 1) * instructions
    return repeated > tuning.tapped_instructions and repeated * typical(value.numel) > tuning.instructions_per_launch


def values_that_repeat_loads(kernels: Sequence[Collection[Node]]) -> set[Node]:
    """Given each kernel's units, the values that several kernels compute from more bytes than storing would move."""
    units = {unit for kernel in kernels for unit in kernel}
    kernels_computing = Counter(
        node
        for kernel in kernels
        for node in ancestors(kernel, units.__contains__)
        if node not in units or node in kernel
    )
    # Past each of these, the kernels that share it go separate ways.
    last_shared = {
        arg for node, count in kernels_computing.items() for arg in node.args if kernels_computing[arg] > count
    }
    found = set()
    for shared in last_shared:
        value, count = narrowest_chain(shared, units)[-1], kernels_computing[shared]
        if not value.args or value in units:
            continue
        # One kernel computes the value either way. It adds a write, and each of the others a read.
        if (count - 1) * _bytes_to_compute(value, units) > count * value.typical_bytes:
            found.add(value)
    return found


def _bytes_to_compute(value: Node, units: Collection[Node]) -> int:
    leaves = [node for node in ancestors([value], units.__contains__) if node in units or not node.args]
    return sum(min(leaf.typical_bytes, typical(value.numel) * leaf.dtype.itemsize) for leaf in leaves)
