"""Whether chunks save memory, and how large they are."""

from __future__ import annotations

from collections.abc import Iterable

from ....indexing.integers import ceil_div
from ....indexing.sizes import upper
from ...products import can_be_rewritten
from ...statements import Product, Value
from .logits import End, LogitsFlow
from .rows import require

Bounds = list[tuple[int, int]]  # The first row of each chunk, and the row after its last.

# On an H100, the head and loss of 8,192 x 2,048 x 128,256 took 19.4 ms whole, the same in chunks of 2,048 rows, and
# 20.7 ms in chunks of 1,024. The count of chunks is a power of two, so a chunk has between this many and twice as many.
_MIN_ROWS = 1536
# An estimate for the H100: the products of a smaller chunk would take less time than the host needs to launch it.
_MIN_BYTES = 96 * 2**20
# Every chunk then starts as well aligned as the first, so that all share their plans.
_ROW_MULTIPLE = 16
_MAX_CHUNKS = 32  # The loop is unrolled, and each chunk adds to the time of the passes.


def may_be_large(product: Product) -> bool:
    """Asking this adds no guard on sizes. A size that depends on data can have no guard, and so gets no chunks."""
    return can_be_rewritten(product) and upper(product.results[0].nbytes) >= 2 * _MIN_BYTES


def chunk_bounds(flow: LogitsFlow) -> Bounds:
    """With sizes that change, the count of chunks leaves guards. As a power of two, it seldom fails them."""
    rows, whole, count = flow.row_count, flow.logits.nbytes, 1
    while count < _MAX_CHUNKS and whole >= 2 * count * _MIN_BYTES and rows >= 2 * count * _MIN_ROWS:
        count *= 2
    require(count > 1, "the logits are small")
    require(_saves_memory(flow, count), "the sums in float32 would take what the chunks save")
    step = ceil_div(rows, count * _ROW_MULTIPLE) * _ROW_MULTIPLE
    starts = [number * step for number in range(count)]
    return list(zip(starts, [*starts[1:], rows], strict=True))


def _saves_memory(flow: LogitsFlow, count: int) -> bool:
    """Whole, the logits and their gradient exist together. In chunks, the layer's gradients exist in float32."""
    logits = flow.logits.nbytes
    of_weight, of_input = (
        [end.results[0] for end, kind in flow.ends.items() if kind is wanted]
        for wanted in (End.CLASS_PRODUCT, End.ROW_PRODUCT)
    )
    # The input's gradient exists twice while its parts are joined.
    spare = 2 * logits - _unrounded_bytes(of_weight) - 2 * _unrounded_bytes(of_input)
    # Beside them stand one chunk's logits during the loop, and the weight's rounded gradient after it.
    return logits < count * spare and sum(x.nbytes for x in of_weight) < spare


def _unrounded_bytes(values: Iterable[Value]) -> int:
    return sum(x.numel * max(x.dtype.itemsize, 4) for x in values if x.dtype)
