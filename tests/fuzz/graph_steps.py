"""More steps of a random graph: scans, scatters, windows, top-k, float8 and matmuls on a few rows.

Each takes the `RandomGraph` that is being made, a random generator and a value, and returns a new value or None.
"""

import math

import torch

from thunder_fuser.indexing.sizes import is_static
from thunder_fuser.ir.graph import COMBINERS, FLOAT8S, FLOATS, MAX_TOP_K, WIDE_NUMBERS

from .tensors import some_axes


def _axis(rng, x):
    return rng.choice(some_axes(rng, len(x.shape)))


def _wide_number(made, x):
    return x if x.dtype in WIDE_NUMBERS else made.converted(x, torch.float32 if x.dtype in FLOATS else torch.int64)


def _near_one(made, x):
    """Factors whose order does not decide whether their product overflows."""
    return made.g.add(made.g.mul(made.g.tanh(x), 0.002), 1) if x.dtype in FLOATS else x


def _scanned(made, rng, x, axis):
    g, x = made.g, _wide_number(made, x)
    op = rng.choice(["cumsum"] * 4 + ["cumprod", "cummax", "cummin"] + ["logcumsumexp"] * (x.dtype in FLOATS))
    x = _near_one(made, x) if op == "cumprod" else x
    if rng.random() < 0.3:
        return g.flip(g.apply(op, g.flip(x, axes=[axis]), axis=axis), axes=[axis])
    return g.apply(op, x, axis=axis)


def scan(made, rng, x):
    if not x.shape or rng.random() < 0.1:
        x = made.g.reshape(x, shape=(x.numel,))
    result = _scanned(made, rng, x, _axis(rng, x))
    return made.converted(result, x.dtype) if x.dtype in FLOATS else result


def scan_in_a_row(made, rng, x):
    """Scans and reductions of one axis that read each other."""
    if not x.shape:
        return None
    g, axis, row = made.g, _axis(rng, x), made.wide(x)
    for kind in rng.sample(("scan", "reduce", rng.choice(("scan", "reduce", None))), 3):
        if kind == "scan":
            scanned = _scanned(made, rng, row, axis)
            row = rng.choice((scanned, g.sub(g.tanh(scanned), row)))
        elif kind:
            statistic = made.converted(made.reduced(rng, row, [axis]), row.dtype)
            row = g.apply(rng.choice(("sub", "mul")), row, made.broadcast_along(g.tanh(statistic), x.shape, [axis]))
    return row


def _scatter_index(made, rng, values, axis, limit):
    g, shape, kind = made.g, values.shape, rng.choice(("rows", "rows", "elements", "some", "distinct", "extremum"))
    if kind == "distinct" and shape[axis] <= limit:
        start, step = rng.choice(((0, 1), (limit - shape[axis], 1), (limit - 1, -1)))
        return g.broadcast(
            g.iota(length=shape[axis], start=start, step=step, dtype=torch.int64), shape=shape, axes=[axis]
        )
    if kind == "extremum" and 0 < shape[axis] <= limit:
        return made.broadcast_along(g.argmax(made.wide(values), axes=[axis]), shape, [axis])
    if kind == "elements":
        return made.positions(shape, limit)
    axes = some_axes(rng, len(shape)) if kind == "some" else (axis,)
    return g.broadcast(made.positions([shape[at] for at in axes], limit), shape=shape, axes=axes)


def scatter(made, rng, x):
    """`x` is the values or the base. One scatter in three is written back into an argument."""
    if not x.shape:
        return None
    g, combine = made.g, "set" if x.dtype in FLOAT8S else rng.choice((*COMBINERS, "add", "add", "set"))
    axes = some_axes(rng, len(x.shape))[:2] if rng.random() < 0.25 else (_axis(rng, x),)
    dtype, x = x.dtype, x if combine == "set" else _wide_number(made, x)
    other, is_base, in_place = list(x.shape), rng.random() < 0.3, rng.random() < 0.3
    for axis, size in enumerate(x.shape):
        if axis in axes:
            other[axis] = rng.choice((1, 2, 3, 8, 33, size, size, 2 * size + 1, size // 4 + 1))
        elif rng.random() < 0.1:
            other[axis] = size // 2 if is_base else size + 3
    if math.prod(other) > 4 * made.most or not all((x.shape if is_base else other)[axis] for axis in axes):
        return None
    if is_base:
        base, values = x, made.partner(tuple(other), x.dtype)
    elif in_place:
        base, values = made.input(other, rng.choice((dtype, x.dtype))), x
        made.pool += [base] if rng.random() < 0.3 else []  # Later steps may read what it held before.
    else:
        zeros = g.full(g.constant(0, x.dtype), shape=other)
        base, values = zeros if rng.random() < 0.4 else made.partner(tuple(other), x.dtype), x
    indices = [_scatter_index(made, rng, values, axis, base.shape[axis]) for axis in axes]
    values = _near_one(made, values) if combine == "mul" else values
    ordered = rng.random() < (0.5 if combine == "set" else 0.25)
    result = g.scatter(made.converted(base, x.dtype), values, *indices, axes=axes, combine=combine, ordered=ordered)
    if in_place and base.op == "input":
        made.written[base] = result
        return result if rng.random() < 0.3 else None
    return made.converted(result, dtype) if dtype in FLOATS else result


def sum_segments(made, rng, x):
    """With the bounds that a sort gives, or with any."""
    if not x.shape:
        return None
    g, axis, count = made.g, _axis(rng, x), rng.choice((1, 3, 8, 40))
    if rng.random() < 0.5:
        bounds = [made.positions((count,), x.shape[axis] + 3) for _ in range(2)]
        bounds = [g.sub(made.converted(bound, torch.int64), 1) for bound in bounds]
    else:
        keys = made.converted(made.positions((x.shape[axis],), count), torch.int64)
        order = g.argsort(keys)
        x, keys = g.take(x, order, axis=axis), g.take(keys, order, axis=0)
        bounds = [g.searchsorted(keys, g.iota(length=count, start=at, step=1, dtype=torch.int64)) for at in (0, 1)]
    return g.segment_sum(_wide_number(made, x), *bounds, axis=axis)


def windows(made, rng, x):
    """Alone, or as in a pooling or a depthwise convolution."""
    g, rank = made.g, len(x.shape)
    for axis in some_axes(rng, rank)[-2:]:
        size, step, dilation = rng.choice((1, 2, 2, 3, 3, 4, 7)), rng.choice((1, 1, 2, 2, 3)), rng.choice((1, 1, 1, 2))
        before, after = rng.choice(((0, 0), (size // 2, size // 2), (size - 1, 0), (0, 1)))
        if before or after:
            widths = [(before, after, 0) if at == axis else (0, 0, 0) for at in range(len(x.shape))]
            x = g.pad(x, rng.choice((0, -math.inf)) if x.dtype in FLOATS else 0, widths=widths)
        if (size - 1) * dilation < x.shape[axis]:
            x = g.window(x, axis=axis, size=size, step=step, dilation=dilation)
    along, kind = tuple(range(rank, len(x.shape))), rng.choice(("alone", "pool", "pool", "convolve"))
    if kind == "alone" or x.dtype in FLOAT8S or not along:
        return x
    if kind == "pool":
        return made.reduced(rng, x, along)
    axes = (*rng.sample(range(rank), rng.randint(0, 1)), *along)
    taps = g.broadcast(made.input([x.shape[axis] for axis in axes], x.dtype), shape=x.shape, axes=axes)
    return g.sum(g.mul(made.wide(x), made.wide(taps)), axes=along)


def resample(made, rng, x):
    """Reads at positions that an iota gives, as a resize or a reflecting pad does."""
    if not x.shape or not x.numel:
        return None
    g, axis = made.g, _axis(rng, x)
    size, (up, down), shift = x.shape[axis], rng.choice(((1, 1), (2, 1), (3, 1), (1, 2), (10, 7))), rng.randint(-2, 2)
    if not is_static(size):  # A constant cannot hold a size that changes.
        return None
    at = g.div(g.iota(length=size * up // down + abs(shift), start=shift, step=down, dtype=torch.int64), up)
    edge = rng.choice(("replicate", "reflect", "circular"))
    at = g.remainder(at, size) if edge == "circular" else g.abs(at) if edge == "reflect" else g.maximum(at, 0)
    return g.take(x, g.minimum(at, size - 1), axis=axis)


def top_k(made, rng, x):
    if not x.shape or not 0 < x.shape[axis := _axis(rng, x)] < 2**31:
        return None
    g, keys = made.g, made.converted(x, torch.float32 if x.dtype in FLOATS else torch.int32)
    if keys.dtype in FLOATS and rng.random() < 0.3:
        powers = g.exp(g.sub(keys, made.broadcast_along(g.amax(keys, axes=[axis]), x.shape, [axis])))
        keys = g.div(powers, made.broadcast_along(g.sum(powers, axes=[axis]), x.shape, [axis]))
    k = rng.choice([k for k in (1, 2, 2, 3, 5, 8, 8, MAX_TOP_K) if k <= x.shape[axis]])
    attrs, kind = {"k": k, "largest": rng.random() < 0.7}, rng.choice(("alone", "scale", "gather", "scatter", "rank"))
    if kind == "rank":
        return g.apply(rng.choice(("ranked", "argranked")), keys, axes=[axis], rank=rng.randrange(k), **attrs)
    best, at = g.topk(keys, axis=axis, **attrs), g.argtopk(keys, axis=axis, **attrs)
    made.pool += [at] if rng.random() < 0.5 else []
    if kind == "scale":
        best = made.wide(best)
        return g.div(best, made.broadcast_along(g.add(g.sum(g.abs(best), axes=[axis]), 1), best.shape, [axis]))
    if kind == "gather":
        return g.gather(made.partner(x.shape, x.dtype), at, axis=axis)
    if kind == "scatter":
        zeros = g.full(g.constant(0, best.dtype), shape=x.shape)
        return g.scatter(zeros, best, at, axes=[axis], combine=rng.choice(("set", "add")), ordered=False)
    return best


def float8(made, rng, x):
    g, dtype, kind = made.g, rng.choice(FLOAT8S), rng.choice(("cast", "scale", "scale", "load"))
    if kind == "load":
        return g.mul(x := made.wide(x), made.converted(made.input(x.shape, dtype), x.dtype))
    if kind == "scale" and x.numel:
        axes, x = some_axes(rng, len(x.shape)), made.wide(x)
        made.pool.append(scale := g.div(g.maximum(g.amax(g.abs(x), axes=axes), 1e-12), torch.finfo(dtype).max))
        x = g.div(x, made.broadcast_along(scale, x.shape, axes))
    return g.cast(x, dtype=dtype)


def few_rows(made, rng, x):
    """A linear layer or a matmul, of which `x` is the rows or the weight. Two of them may share their rows."""
    if not x.shape or not x.numel:
        return None
    g, x, inner = made.g, x if x.dtype in FLOATS else made.wide(x), x.shape[-1]
    if x.numel <= 8 * inner:
        count = rng.choice([n for n in (1, 3, 8, 24, 64, 130, 512) if n == 1 or n * inner <= 4 * made.most])
        rows, weight = x, made.input((count, inner), x.dtype)
    else:
        outer = rng.choice(((), (1,), (1,), (2,), (3,), (1, 4), (8,), (9,)))
        rows, weight = made.partner((*outer, inner), x.dtype), g.reshape(x, shape=(math.prod(x.shape[:-1]), inner))
    kind = rng.choice(("plain", "bias", "gated", "transposed", "matmul"))
    if kind == "transposed":
        return g.matmul(rows, g.permute(weight, order=(1, 0)))
    if kind == "matmul":
        return g.matmul(rows, made.input(weight.shape[::-1], x.dtype))
    result = g.linear(rows, weight, *[made.input(weight.shape[:1], x.dtype)] if kind == "bias" else [])
    return g.mul(g.tanh(result), g.linear(rows, made.input(weight.shape, x.dtype))) if kind == "gated" else result


STEPS = {
    scan: 4,
    scan_in_a_row: 2,
    scatter: 6,
    sum_segments: 1,
    windows: 4,
    resample: 2,
    top_k: 3,
    float8: 2,
    few_rows: 2,
}
