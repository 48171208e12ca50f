"""Graphs that come in any size. Each function takes a builder and about how many ops to make."""

import torch

from thunder_fuser.compiler import compile_graph
from thunder_fuser.indexing.strides import dense_strides
from thunder_fuser.scheduling.arguments import ArgumentLayout
from thunder_fuser.scheduling.target import H100

from ..compiler.support import Builder

f32 = torch.float32


def chain(g, ops):
    x = g.input((4, 32), f32)
    for step in range(ops):
        x = g.add(x, step % 7 / 8) if step % 2 else g.mul(x, -1)
    return [x]


def diamonds(g, ops):
    """Each level reads the one before at two positions, so inlining would double the code at every level."""
    x = g.input((4, 32), f32)
    for _ in range(ops // 4):
        x = g.mul(g.add(g.tanh(x), g.flip(x, axes=[1])), 0.5)
    return [x]


def norms(g, ops):
    x = g.input((16, 32), f32)
    for level in range(ops // 4):
        axes = [level // 3 % 2]
        x = g.tanh(g.sub(x, g.broadcast_along(g.mean(x, axes=axes), x, axes)))
    return [x]


def nested_slices_and_cats(g, ops):
    x = g.input((2, 64), f32)
    for level in range(ops // 4):
        cut = 1 + level * 37 % 3 * 16
        x = g.cat(g.narrow(x, 1, cut, 64), g.neg(g.narrow(x, 1, 0, cut)), axis=1)
    return [x]


def nested_reshapes(g, ops):
    x = g.input((6, 35), f32)
    for level in range(ops // 2):
        x = g.reshape(g.permute(x, order=[1, 0]), shape=[(10, 21), (14, 15), (6, 35)][level % 3])
    return [x]


def sum_of_inputs(g, ops):
    x = g.input((32,), f32)
    for _ in range(ops - 1):
        x = g.add(x, g.input((32,), f32))
    return [x]


def cat_of_inputs(g, ops):
    return [g.cat(*(g.input((2, 3), f32) for _ in range(ops)), axis=1)]


def many_outputs(g, ops):
    x = g.input((4, 32), f32)
    return [g.add(x, number) for number in range(ops)]


def many_updates(g, ops):
    for _ in range(ops):
        x = g.input((32,), f32)
        g.update(x, g.mul(x, 2))
    return []


FAMILIES = (
    chain, diamonds, norms, nested_slices_and_cats, nested_reshapes, sum_of_inputs, cat_of_inputs, many_outputs,
    many_updates,
)  # fmt: skip


def graph_of_size(family, ops):
    g = Builder()
    return g.build(*family(g, ops))


def plan(graph, strides=None, target=H100):
    """Needs no tensor. The inputs are contiguous unless `strides` says otherwise."""
    strides = strides or [dense_strides(node.shape) for node in graph.inputs]
    return compile_graph(graph, [ArgumentLayout(each) for each in strides], target)
