"""The memory-bound patterns of real networks, as graphs."""

import math


def bias_tanh(g, x, bias):
    return g.cast(g.tanh(g.add(g.wide(x), g.wide(g.trailing(bias, x)))), dtype=x.dtype)


def bias_backward(g, x, grad):
    dx = g.cast(g.mul(g.wide(grad), g.cos(g.wide(x))), dtype=x.dtype)
    return dx, g.cast(g.sum(g.wide(dx), axes=[0]), dtype=x.dtype)


def rms_norm(g, x, weight):
    h, last = g.wide(x), [len(x.shape) - 1]
    scale = g.rsqrt(g.add(g.div(g.sum(g.mul(h, h), axes=last), x.shape[-1]), 1e-6))
    return g.cast(
        g.mul(g.mul(h, g.broadcast_along(scale, x, last)), g.wide(g.trailing(weight, x))), dtype=x.dtype
    ), scale


def add_rms_norm(g, x, residual, weight):
    h = g.cast(g.add(g.wide(x), g.wide(residual)), dtype=x.dtype)
    return rms_norm(g, h, weight)[0], h


def standardize(axes):
    def build(g, x):
        h = g.wide(x)
        mean, scale = g.mean(h, axes=axes), g.rsqrt(g.add(g.var(h, axes=axes, correction=0), 1e-5))
        return (
            g.cast(g.mul(g.sub(h, g.broadcast_along(mean, x, axes)), g.broadcast_along(scale, x, axes)), dtype=x.dtype),
            mean,
            scale,
        )

    return build


def softmax(axis):
    def build(g, x):
        h = g.wide(x)
        e = g.exp(g.sub(h, g.broadcast_along(g.amax(h, axes=[axis]), x, [axis])))
        return g.cast(g.div(e, g.broadcast_along(g.sum(e, axes=[axis]), x, [axis])), dtype=x.dtype)

    return build


def three_passes(g, x):
    centred = g.sub(x, g.broadcast_along(g.amax(x, axes=[1]), x, [1]))
    return g.div(centred, g.broadcast_along(g.sum(g.abs(centred), axes=[1]), x, [1]))


def layer_norm_backward(g, grad, x, mean, scale, weight):
    last, rows = [len(x.shape) - 1], list(range(len(x.shape) - 1))
    dy, scale = g.wide(grad), g.broadcast_along(scale, x, last)
    normed = g.mul(g.sub(g.wide(x), g.broadcast_along(mean, x, last)), scale)
    scaled = g.mul(dy, g.wide(g.trailing(weight, x)))
    first, second = (
        g.broadcast_along(g.div(g.sum(t, axes=last), x.shape[-1]), x, last) for t in (scaled, g.mul(scaled, normed))
    )
    dx = g.mul(g.sub(g.sub(scaled, first), g.mul(normed, second)), scale)
    return [g.cast(t, dtype=x.dtype) for t in (dx, g.sum(g.mul(dy, normed), axes=rows), g.sum(dy, axes=rows))]


def group_norm(g, x, weight):
    grouped = g.reshape(x, shape=(x.shape[0], 3, math.prod(x.shape[1:]) // 3))
    normed = g.reshape(standardize([2])(g, grouped)[0], shape=x.shape)
    return g.mul(normed, g.broadcast(weight, shape=x.shape, axes=[1]))


def batch_norm_with_running_mean(g, x, running):
    normed, mean, _ = standardize([0, 2, 3])(g, x)
    g.update(running, g.add(g.mul(running, 0.9), g.mul(mean, 0.1)))
    return normed


def _rotated(g, x, swapped, cos, sin):
    def table(t):
        return g.wide(g.broadcast(t, shape=x.shape, axes=[1, 3]))

    return g.cast(g.add(g.mul(g.wide(x), table(cos)), g.mul(g.wide(swapped), table(sin))), dtype=x.dtype)


def rope(g, x, cos, sin):
    width = x.shape[-1]
    low, high = g.narrow(x, 3, 0, width // 2), g.narrow(x, 3, width // 2, width)
    return _rotated(g, x, g.cat(g.neg(high), low, axis=3), cos, sin)


def rope_of_both(g, q, k, cos, sin):
    return rope(g, q, cos, sin), rope(g, k, cos, sin)


def packed_partial_rope(g, qkv, cos, sin):
    def one(heads):
        rotary = cos.shape[-1]
        return g.cat(rope(g, g.narrow(heads, 3, 0, rotary), cos, sin), g.narrow(heads, 3, rotary, qkv.shape[3]), axis=3)

    return one(g.narrow(qkv, 2, 0, 4)), one(g.narrow(qkv, 2, 4, 6))


def interleaved_rope(g, x, cos, sin):
    width, pairs = x.shape[-1], (*x.shape[:-1], x.shape[-1] // 2, 1)
    even, odd = (g.reshape(g.narrow(x, 3, start, width, 2), shape=pairs) for start in (0, 1))
    return _rotated(g, x, g.reshape(g.cat(g.neg(odd), even, axis=4), shape=x.shape), cos, sin)


def norm_then_rope(g, x, weight, cos, sin):
    return rope(g, rms_norm(g, x, weight)[0], cos, sin)


def rope_then_norm_backward(g, grad, x, mean, scale, weight, cos, sin):
    return layer_norm_backward(g, rope(g, grad, cos, sin), x, mean, scale, weight)


def split_gradient(g, a, b):
    first, second = a.shape[1], b.shape[1]
    return g.add(g.pad(a, 0, widths=[(0, 0, 0), (0, second, 0)]), g.pad(b, 0, widths=[(0, 0, 0), (first, 0, 0)]))


def cross_entropy(g, logits, target):
    h = g.wide(logits)
    total = g.add(g.amax(h, axes=[1]), g.log(g.sum_exp(h, axes=[1])))
    picked = g.reshape(g.gather(h, g.reshape(target, shape=(*target.shape, 1)), axis=1), shape=target.shape)
    return g.div(g.sum(g.sub(total, picked), axes=[0]), target.shape[0]), total


def cross_entropy_backward(g, logits, total, target):
    classes = g.trailing(g.iota(length=logits.shape[1], start=0, step=1, dtype=target.dtype), logits)
    chance = g.exp(g.sub(g.wide(logits), g.broadcast_along(total, logits, [1])))
    return g.cast(
        g.where(g.eq(classes, g.broadcast_along(target, logits, [1])), g.sub(chance, 1), chance), dtype=logits.dtype
    )


def dropout_add_norm(g, x, residual, weight, seed, offset):
    kept = g.where(g.lt(g.uniform(seed, offset, shape=x.shape), 0.9), g.mul(g.wide(x), 1 / 0.9), 0)
    return add_rms_norm(g, g.cast(kept, dtype=x.dtype), residual, weight)[0]


def embedding_norm(g, table, ids, weight):
    return rms_norm(g, g.take(table, ids, axis=0), weight)[0]


def adam_step(g, p, grad, m, v, rate):
    new_m, new_v = g.add(g.mul(m, 0.9), g.mul(grad, 0.1)), g.add(g.mul(v, v), g.mul(grad, grad))
    g.update(m, new_m)
    g.update(v, new_v)
    g.update(p, g.sub(p, g.mul(rate, g.div(new_m, g.add(g.sqrt(new_v), 1e-3)))))
    return ()


def transpose_add(g, a, b):
    return g.add(a, g.permute(b, order=[*range(len(b.shape) - 2), len(b.shape) - 1, len(b.shape) - 2]))


def reduce(op, axes, **attrs):
    return lambda g, x: g.apply(op, x, axes=axes, **attrs)
