"""Random graphs whose sizes change, with arguments for any values of those."""

import random

import torch

from thunder_fuser.indexing.sizes import current, evaluated, is_static
from thunder_fuser.ir.graph import FLOATS, by_symbol

from .graphs import STEPS, RandomGraph
from .tensors import random_layout, random_values


class ResizableGraph(RandomGraph):
    """Its steps choose by the first sizes, so it need not be valid at all others."""

    def first_shape(self, rng):
        shape = [max(size, 2) for size in super().first_shape(rng)] or [rng.choice(self.sizes[2:])]
        for axis in rng.sample(range(len(shape)), rng.randint(1, min(len(shape), 3))):
            factor = rng.choice([n for n in (1, 1, 1, 2, 3, 8) if shape[axis] % n == 0 and shape[axis] > n])
            offset = rng.choice((0, 0, 0, 1, -1))
            shape[axis] = factor * (self.g.size(shape[axis] // factor - offset) + offset)
        if len(shape) > 1 and rng.random() < 0.15:  # As both sides of an attention score are.
            shape[-2:] = [min(shape[-2:], key=current)] * 2
        return tuple(shape)

    def steps(self):
        return STEPS | {ResizableGraph.refactor: 4, ResizableGraph.grow: 3, ResizableGraph.excerpt: 2}

    def refactor(self, rng, x):
        """A reshape that has to divide by a size."""
        return self.g.reshape(x, shape=rng.sample(x.shape, len(x.shape)))

    def grow(self, rng, x):
        """A cat with a piece that has a size of its own, as a cache has."""
        if not x.shape:
            return None
        axis = rng.randrange(len(x.shape))
        piece = self.partner((*x.shape[:axis], self.g.size(rng.choice((2, 5, 8))), *x.shape[axis + 1 :]), x.dtype)
        return self.g.cat(*rng.sample([x, piece], 2), axis=axis)

    def excerpt(self, rng, x):
        if not x.shape or x.shape[axis := rng.randrange(len(x.shape))] < 4:
            return None
        start = self.g.size(rng.randint(2, current(x.shape[axis]) // 2))
        return self.narrow(x, axis, start, rng.choice((x.shape[axis], start + 2)))

    def positions(self, shape, limit):
        return super().positions(shape, limit) if is_static(limit) else self.input(shape, torch.int64, limit)

    def arguments_at(self, graph, device):
        """Each is laid out by the same rule at all sizes, so that calls share plans."""
        args, values = [], by_symbol(graph.sizes)
        updated, rng = {target for target, _ in graph.updates}, random.Random(str(graph.sizes))
        for position, (node, source) in enumerate(zip(graph.inputs, self.sources.values(), strict=True)):
            if source.layout is None:
                args.append(rng.choice((0.5, -1.25, 3.0)) if node.dtype in FLOATS else rng.randrange(2**40))
                continue
            rule = random.Random(f"{self.graph.sizes} {position} {len(graph.nodes)}")
            layout = random_layout(rule, node.shape, writable=node in updated)
            limit = source.limit if source.limit is None else max(evaluated(source.limit, values), 1)
            memory = random_values(rng, layout.elements(node.shape), node.dtype, limit=limit).to(device)
            args.append(memory.as_strided(node.shape, layout.strides, layout.offset))
        return args
