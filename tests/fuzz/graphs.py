"""Random graphs of the IR. A graph grows by one step for each seed, so dropping seeds makes it smaller."""

import math
import random
from dataclasses import dataclass

import torch

from thunder_fuser.ir import GraphBuilder
from thunder_fuser.ir.graph import FLOAT8S, FLOATS, INTEGERS, NARROW_FLOATS, ancestors
from thunder_fuser.scheduling.arguments import VECTOR_BYTES, ArgumentLayout

from . import graph_steps
from .budget import weighted
from .tensors import SMALL_SIZES, Layout, random_layout, random_shape, random_values, reshaped, some_axes

f32 = torch.float32
DTYPES = (*[f32] * 6, *[torch.bfloat16] * 4, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool)
DTYPES += (torch.uint8, torch.int16)


@dataclass
class Source:
    """How to make one argument."""

    layout: Layout | None  # None for a Python number.
    limit: int | None = None  # If it holds positions.
    shares: object = None  # The input whose memory it lies in.


class RandomGraph:
    def __init__(self, seeds, *, most=3000, sizes=SMALL_SIZES):
        self.g, self.sources, self.most, self.sizes = GraphBuilder(), {}, most, sizes
        self.rng, self.written = random.Random(seeds[0]), {}  # A step may choose the update of an input.
        self.pool = [self.input(self.first_shape(self.rng), self.rng.choice(DTYPES))]
        steps = weighted(self.steps())
        for seed in seeds[1:]:
            self.rng = rng = random.Random(seed)
            x = self.pool[-1] if rng.random() < 0.7 else rng.choice(self.pool)
            step = rng.choice(steps)
            made = step(self, rng, self.wide(x) if x.dtype in FLOAT8S and step not in TAKE_FLOAT8 else x)
            if made is not None and made.numel <= 4 * most:
                self.pool.append(made)
        self.rng = random.Random(f"{seeds[0]} results")
        self.graph = self._finished(self.rng)

    def first_shape(self, rng):
        return random_shape(rng, self.most, self.sizes)

    def steps(self):
        return STEPS

    def _finished(self, rng):
        for target, source in list(self.sources.items()):
            fitting = [node for node in self.pool if node.shape == target.shape and node is not target]
            fitting = [self.written[target]] if target in self.written else fitting
            if (
                source.layout
                and source.limit is None
                and fitting
                and (rng.random() < 0.2 or target in self.written)
                and not self._is_shared(target)
            ):
                source.layout = random_layout(rng, target.shape, writable=True)
                self.g.update(target, self.converted(rng.choice(fitting), target.dtype))
                twins = [n for n, s in self.sources.items() if n.dtype == target.dtype and s.layout and not s.limit]
                later = [n for n in twins if n.id > target.id and not self._is_shared(n)]
                if later and rng.random() < 0.3:
                    self.sources[rng.choice(later)].shares = target
        updates = self.g.build()
        read = {arg for node in (*ancestors(self.pool), *(updates.template or updates).nodes) for arg in node.args}
        return self.g.build(*(node for node in self.pool if node not in read or rng.random() < 0.15))

    def _is_shared(self, node):
        return self.sources[node].shares is not None or any(s.shares is node for s in self.sources.values())

    def arguments(self, device):
        rng, args, memory = random.Random(self.rng.random()), [], {}
        special = rng.random() < 0.15
        for node, source in self.sources.items():
            if source.layout is None:
                args.append(rng.choice((0.5, -1.25, 3.0)) if node.dtype in FLOATS else rng.randrange(2**40))
                continue
            sharers = [n for n, s in self.sources.items() if n is node or s.shares is node]
            count = max(self.sources[n].layout.elements(n.shape) for n in sharers)
            memory[node] = random_values(rng, count, node.dtype, limit=source.limit, special=special).to(device)
            args.append(
                memory[source.shares or node].as_strided(node.shape, source.layout.strides, source.layout.offset)
            )
        return args

    def layouts(self):
        """For planning without any tensor."""
        return [
            source.layout
            and ArgumentLayout(
                source.layout.strides, source.layout.offset * node.dtype.itemsize % VECTOR_BYTES, self._is_shared(node)
            )
            for node, source in self.sources.items()
        ]

    # ---- Operands

    def input(self, shape, dtype, limit=None):
        node = self.g.input(tuple(shape), dtype)
        self.sources[node] = Source(random_layout(self.rng, node.shape), limit)
        return node

    def scalar(self, dtype):
        node = self.g.scalar(dtype)
        self.sources[node] = Source(None)
        return node

    def converted(self, x, dtype):
        if x.dtype in (*FLOATS, *FLOAT8S) and dtype in INTEGERS:  # Only what fits an integer has a value in it.
            x = self.wide(x) if x.dtype in FLOAT8S else x
            x = self.g.where(self.g.lt(self.g.abs(x), 100), self.g.abs(x), 3)
        return x if x.dtype == dtype else self.g.cast(x, dtype=dtype)

    def wide(self, x):
        return x if x.dtype == torch.float64 else self.converted(x, f32)

    def broadcast_along(self, x, shape, axes):
        return self.g.broadcast(x, shape=shape, axes=[axis for axis in range(len(shape)) if axis not in axes])

    def partner(self, shape, dtype):
        """A value of this type: an earlier one if any fits, which makes a diamond."""
        rng, g, count = self.rng, self.g, math.prod(shape)
        earlier = [node for node in self.pool if node.numel == count]
        kind = rng.choice(("earlier",) * 5 * bool(earlier) + ("input", "input", "broadcast", "broadcast", "source"))
        if kind == "earlier":
            x = self.converted(rng.choice(earlier), dtype)
            if x.shape[::-1] == shape and rng.random() < 0.7:
                return g.permute(x, order=list(range(len(shape)))[::-1])
            return x if x.shape == shape else g.reshape(x, shape=shape)
        if kind == "broadcast":
            axes = some_axes(rng, len(shape))
            kept = tuple(size for axis, size in enumerate(shape) if axis not in axes)
            fitting = [node for node in self.pool if node.shape == kept] or [self.input(kept, dtype)]
            return self.broadcast_along(self.converted(rng.choice(fitting), dtype), shape, axes)
        if kind == "input":
            return self.input(shape, dtype)
        if shape and rng.random() < 0.4:
            axis = rng.randrange(len(shape))
            steps = g.iota(length=shape[axis], start=rng.randint(-3, 3), step=rng.choice((1, -1, 2)), dtype=torch.int64)
            return g.broadcast(self.converted(g.remainder(steps, 7), dtype), shape=shape, axes=[axis])
        if rng.random() < 0.5:
            return self.converted(g.uniform(self.scalar(torch.int64), self.scalar(torch.int64), shape=shape), dtype)
        return g.full(self.scalar(dtype) if dtype in FLOATS else g.constant(3, dtype), shape=shape)

    # ---- Steps

    def unary(self, rng, x):
        if x.dtype not in FLOATS:
            return self.g.apply(rng.choice(("abs", "bitwise_not", "clone", "sign")), x)
        op = rng.choice(("neg", "abs", "tanh", "tanh", "sin", "erf", "exp", "floor", "clone", "rsqrt"))
        wide = self.wide(x) if rng.random() < 0.7 else x
        wide = self.g.tanh(wide) if op == "exp" else self.g.add(self.g.abs(wide), 0.5) if op == "rsqrt" else wide
        return self.converted(self.g.apply(op, wide), x.dtype)

    def binary(self, rng, x):
        ops = ["add", "add", "mul", "maximum", "minimum"]
        ops += ["sub", "sub", "div"] if x.dtype in FLOATS else ["bitwise_xor", "bitwise_and"]
        op, other = rng.choice(ops), self.partner(x.shape, x.dtype) if rng.random() < 0.85 else rng.choice((2, 3, -1))
        if op == "div" and not isinstance(other, int):
            return self.g.div(x, self.g.add(self.g.abs(other), 1))
        return self.g.apply(op, *rng.sample([x, other], 2))

    def where(self, rng, x):
        condition = self.g.apply(rng.choice(("lt", "ge", "ne")), x, self.partner(x.shape, x.dtype))
        return condition if rng.random() < 0.2 else self.g.where(condition, x, self.partner(x.shape, x.dtype))

    def cast(self, rng, x):
        return self.converted(x, rng.choice(DTYPES))

    def reshape(self, rng, x):
        return self.g.reshape(x, shape=reshaped(rng, x.shape))

    def permute(self, rng, x):
        op = rng.choice(("permute", "permute", "contiguous"))
        return self.g.apply(op, x, order=rng.sample(range(len(x.shape)), len(x.shape)))

    def broadcast(self, rng, x):
        shape, at = [rng.choice((1, 2, 5)) if size == 1 else size for size in x.shape], rng.randint(0, len(x.shape))
        return self.broadcast_along(x, (*shape[:at], rng.choice((1, 2, 3, 8, 33)), *shape[at:]), [at])

    def flip(self, rng, x):
        return self.g.flip(x, axes=some_axes(rng, len(x.shape)))

    def narrow(self, x, axis, start, stop, step=1):
        bounds = [(start, stop, step) if at == axis else (0, size, 1) for at, size in enumerate(x.shape)]
        return self.g.slice(x, **dict(zip(("start", "stop", "step"), zip(*bounds, strict=True), strict=True)))

    def slice(self, rng, x):
        for axis in some_axes(rng, len(x.shape)):
            size = x.shape[axis]
            start = rng.choice((0, 0, min(1, size // 2), size // 2, size // 4, rng.randint(0, size // 2)))
            stop = rng.choice((size, size, size, size - size // 4, size - size // 2, rng.randint(start, size)))
            x = self.narrow(x, axis, start, max(start, stop), rng.choice((1, 1, 1, 1, 2, 2, 3, 4)))
        return x

    def cat(self, rng, x):
        if not x.shape:
            return None
        axis, pieces = rng.choice(some_axes(rng, len(x.shape))), [x]
        for _ in range(rng.choice((1, 1, 1, 2, 3))):
            size = x.shape[axis] if rng.random() < 0.6 else rng.choice((0, 1, 3, 8, 16))
            pieces.append(self.partner((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype))
        return self.g.cat(*rng.sample(pieces, len(pieces)), axis=axis)

    def rotate(self, rng, x):
        if not x.shape:
            return None
        axis = rng.choice(some_axes(rng, len(x.shape)))
        size = x.shape[axis]
        cut = rng.choice((size // 2, size // 2, size // 4, rng.randint(0, size)))
        first, second = self.narrow(x, axis, 0, cut), self.narrow(x, axis, cut, size)
        return self.g.add(x, self.g.cat(self.g.abs(second), first, axis=axis))

    def pad(self, rng, x):
        axes, widths = some_axes(rng, len(x.shape)), []
        for axis, size in enumerate(x.shape):
            amounts = (0, 0, 1, 2, 8, size, -min(size // 2, 1), -(size // 2)) if axis in axes else (0,)
            widths.append((rng.choice(amounts), rng.choice(amounts), rng.choice((0, 0, 0, 1, 2)) * (axis in axes)))
        return self.g.pad(x, self.partner((), x.dtype) if rng.random() < 0.3 else rng.choice((0, 1)), widths=widths)

    def positions(self, shape, limit):
        if self.rng.random() < 0.6:
            return self.input(shape, self.rng.choice((torch.int64, torch.int64, torch.int32)), limit)
        return self.g.remainder(self.input(shape, torch.int64), limit)

    def indirect(self, rng, x):
        if not x.shape or not x.numel:
            return None
        axis = rng.randrange(len(x.shape))
        if rng.random() < 0.5:
            shape = random_shape(rng, max(2 * self.most * x.shape[axis] // x.numel, 1), self.sizes)[:2]
            return self.g.take(x, self.positions(shape, x.shape[axis]), axis=axis)
        shape = [size if rng.random() < 0.8 else rng.randint(1, size) for size in x.shape]
        shape[axis] = rng.choice((1, 4, x.shape[axis]))
        return self.g.gather(x, self.positions(shape, x.shape[axis]), axis=axis)

    def at_extremum(self, rng, x):
        """An index that a reduction computes."""
        if not x.shape or not x.numel or x.dtype == torch.bool:
            return None
        axis = rng.choice(some_axes(rng, len(x.shape)))
        shape = (*x.shape[:axis], rng.choice((1, x.shape[axis])), *x.shape[axis + 1 :])
        index = self.broadcast_along(self.g.argmax(x, axes=[axis]), shape, [axis])
        return self.g.gather(self.partner(x.shape, x.dtype), index, axis=axis)

    def reduced(self, rng, x, axes):
        ops = ["sum", "sum", "sum", "var", "mean", "prod"]
        ops += ["amax", "amax", "amin", "argmax", "argmin", "sum_exp"] * all(x.shape[axis] for axis in axes)
        op = rng.choice(ops)
        if op in ("var", "mean", "sum_exp") or x.dtype in NARROW_FLOATS or (x.dtype == torch.bool and "arg" in op):
            x = self.wide(x)
        if op == "prod" and x.dtype in FLOATS:  # Otherwise the order decides whether it overflows.
            x = self.g.add(self.g.mul(self.g.tanh(x), 0.002), 1)
        return self.g.apply(op, x, axes=axes, **{"correction": rng.choice((0, 1))} if op == "var" else {})

    def reduce(self, rng, x):
        return self.reduced(rng, x, some_axes(rng, len(x.shape)))

    def normalize(self, rng, x):
        g, wide, axes = self.g, self.wide(x), some_axes(rng, len(x.shape))
        kind = rng.choice(("softmax", "standardize", "any", "any")) if x.numel else "any"
        if kind == "softmax":
            powers = g.exp(g.sub(wide, self.broadcast_along(g.amax(wide, axes=axes), x.shape, axes)))
            wide = g.div(powers, self.broadcast_along(g.sum(powers, axes=axes), x.shape, axes))
        elif kind == "standardize":
            self.pool.append(scale := g.rsqrt(g.add(g.var(wide, axes=axes, correction=0), 0.1)))
            centred = g.sub(wide, self.broadcast_along(g.mean(wide, axes=axes), x.shape, axes))
            wide = g.mul(centred, self.broadcast_along(scale, x.shape, axes))
        else:
            for _ in range(rng.randint(1, 2)):
                self.pool.append(statistic := self.converted(self.reduced(rng, wide, axes), wide.dtype))
                wide = g.apply(rng.choice(("sub", "mul")), wide, self.broadcast_along(g.tanh(statistic), x.shape, axes))
        return self.converted(wide, x.dtype) if x.dtype in FLOATS else wide

    def norm_backward(self, rng, x):
        """Reductions both along and across the rows."""
        g, wide, rank = self.g, self.wide(x), len(x.shape)
        along = (
            tuple(range(rng.randint(1, rank - 1), rank)) if rank > 1 and rng.random() < 0.8 else some_axes(rng, rank)
        )
        product = g.mul(wide, self.wide(self.partner(x.shape, x.dtype)))
        for operand in rng.sample([wide, product], rng.randint(1, 2)):
            self.pool.append(self.reduced(rng, operand, tuple(axis for axis in range(rank) if axis not in along)))
        return g.sub(wide, self.broadcast_along(g.sum(product, axes=along), x.shape, along))

    def matmul(self, rng, x):
        if x.dtype not in FLOATS or not x.shape:
            return None
        return self.g.matmul(self.wide(x), self.wide(self.partner((x.shape[-1], rng.choice((1, 4, 9))), x.dtype)))


_R = RandomGraph
STEPS = {
    _R.unary: 6, _R.binary: 14, _R.where: 3, _R.cast: 3, _R.reshape: 6, _R.permute: 5, _R.broadcast: 2, _R.flip: 2,
    _R.slice: 4, _R.cat: 4, _R.rotate: 3, _R.pad: 3, _R.indirect: 4, _R.at_extremum: 1, _R.reduce: 6, _R.normalize: 7,
    _R.norm_backward: 3, _R.matmul: 1,
} | graph_steps.STEPS  # fmt: skip
TAKE_FLOAT8 = {
    _R.cast, _R.reshape, _R.permute, _R.broadcast, _R.flip, _R.slice, _R.cat, _R.pad, _R.indirect,
    graph_steps.scatter, graph_steps.windows, graph_steps.resample,
}  # fmt: skip
