"""The strides that eager PyTorch gives to each op's result.

Code that runs after a fusion may depend on them, as `view` does. So these rules follow eager even where it is
arbitrary.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...indexing.sizes import divides
from ...indexing.strides import dense_strides, same_layout
from ...ir import OPS, Kind, Node
from ...ir.graph import PRESERVED, SUGGESTED, Shape


def view_strides(node: Node, strides: Shape) -> tuple[Shape, int] | None:
    """(strides, offset) of `node` as a view of its operand, which has `strides`; None if it has to be a copy."""
    attrs, source = node.attrs, node.args[0].shape
    if node.op == "broadcast":
        kept = {
            axis: s for axis, s, size in zip(attrs["axes"], strides, source, strict=True) if size == node.shape[axis]
        }
        return tuple(kept.get(axis, 0) for axis in range(len(node.shape))), 0
    if node.op == "permute":
        return tuple(strides[axis] for axis in attrs["order"]), 0
    if node.op == "slice":
        offset = sum(start * stride for start, stride in zip(attrs["start"], strides, strict=True))
        return tuple(step * stride for step, stride in zip(attrs["step"], strides, strict=True)), offset
    if node.op == "window":
        axis = attrs["axis"]
        along = strides[axis]
        return (*strides[:axis], along * attrs["step"], *strides[axis + 1 :], along * attrs["dilation"]), 0
    if node.op == "contiguous" and same_layout(source, strides, dense_strides(source, attrs["order"])):
        return strides, 0
    if node.op == "reshape":
        reshaped = _reshaped(source, strides, node.shape) if node.numel else dense_strides(node.shape)
        return None if reshaped is None else (reshaped, 0)
    return None


def _reshaped(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """A reshape is a view if each new axis lies within one evenly spaced run of elements."""
    runs: list[list[int]] = []  # The [size, stride] of each run, the innermost last.
    for size, stride in zip(shape, strides, strict=True):
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size > 1:
            runs.append([size, stride])
    result = []
    left, stride = runs.pop() if runs else (1, 1)  # What the new axes have left of the current run.
    for size in reversed(new_shape):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if not divides(size, left) and left % size:
            return None
        result.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(result))


def fresh_strides(node: Node, strides: Mapping[Node, Shape]) -> Shape:
    """The strides of `node` in memory of its own, given those of all earlier nodes."""
    kind, rank = OPS[node.op].kind, len(node.shape)
    if node.op == "contiguous":
        return dense_strides(node.shape, node.attrs["order"])
    # The operands whose layout the result may follow. With a `layout`, the first operand only supplies the values.
    layout = node.attrs.get("layout")
    deciding = [arg for arg in (node.args[1:] if layout else node.args) if arg.shape]
    if kind is Kind.ELEMENTWISE or node.op == "flip" or layout == PRESERVED:
        # Eager promotes an operand within the op, so a cast in between does not make a broadcast dense.
        operands = [strides[_before_casts(arg)] for arg in deciding]
        return dense_strides(node.shape, _shared_format(node, operands) or axis_order(node.shape, operands))
    may_be_channels_last = (kind is Kind.SELECT or layout == SUGGESTED) and rank in (4, 5)
    if may_be_channels_last and all(_is_channels_last(arg.shape, strides[arg]) for arg in deciding):
        return dense_strides(node.shape, _channels_last_order(rank))
    return dense_strides(node.shape)


def _channels_last_order(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def _shared_format(node: Node, operands: Sequence[Shape]) -> Sequence[int] | None:
    """The axis order of operands that are all contiguous or all channels-last, which eager takes as a shortcut.

    It differs from `axis_order` only in where the axes of size 1 go. Eager's copies do not take the shortcut.
    """
    if node.op in ("cast", "clone", "clone_like") or not all(arg.shape for arg in node.args):
        return None
    rank = len(node.shape)
    for order in (range(rank), _channels_last_order(rank)) if rank == 4 else (range(rank),):
        if all(same_layout(node.shape, strides, dense_strides(node.shape, order)) for strides in operands):
            return order
    return None


def _before_casts(node: Node) -> Node:
    while node.op == "cast":
        node = node.args[0]
    return node


def axis_order(shape: Shape, operands: Sequence[Shape]) -> list[int]:
    """The axes from the outermost to the innermost. The first operand whose strides order two axes decides.

    Axes of size 1 count too, since a later op tells channels-last by their strides.
    """

    def compare(a: int, b: int) -> int:
        """Positive if `a` belongs outside `b`, negative if inside, and 0 if no operand says."""
        for strides in operands:
            if strides[a] and strides[b] and (strides[a] != strides[b] or shape[a] > shape[b]):
                return strides[a] - strides[b] or 1
        return 0

    # An insertion sort, as in eager. The comparison is not a total order, so another sort would give other results.
    inner_first = list(reversed(range(len(shape))))
    for newest in range(1, len(inner_first)):
        for earlier in reversed(range(newest)):
            verdict = compare(inner_first[earlier], inner_first[newest])
            if verdict < 0:
                break
            if verdict > 0:
                inner_first[earlier], inner_first[newest] = inner_first[newest], inner_first[earlier]
                newest = earlier
    return inner_first[::-1]


def _is_channels_last(shape: Shape, strides: Shape) -> bool:
    """Whether the strides grow from the channels through the spatial axes to the batch. Gaps are allowed."""
    least_stride = strides[1]
    if least_stride == 0 or 0 in shape:
        return False
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < least_stride or (axis == 0 and least_stride == strides[1]):
            return False
        least_stride = strides[axis] * shape[axis]
    return True
