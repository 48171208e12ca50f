"""Random programs with views, writes, calls and a backward.

Every tensor holds whole numbers and every op is exact or correctly rounded, so results can be compared for equality.
"""

import random
from dataclasses import dataclass

import torch

from thunder_fuser.program import Call, Program, ProgramBuilder, Scalar, Value
from thunder_fuser.program.ops import CONTIGUOUS, PRESERVED

from .support import CPU, tensor

SQUARE, ROW = (4, 4), (4,)
DTYPES = (torch.float32, torch.float32, torch.bfloat16, torch.float64)
printed = []  # What `_print` was given.


@dataclass
class Case:
    program: Program
    seed: int
    buffer: Value  # An argument that is only ever broadcast.
    from_buffer: set  # The buffer, and its casts and views.
    shared: set  # The overlapping arguments, and all that may be a view of one.

    def given(self):
        """New tensors for the arguments and the cotangents, with the same contents and strides each time."""
        generator = torch.Generator().manual_seed(self.seed)

        def numbers(shape, dtype):
            return torch.randint(-300, 300, shape, generator=generator).to(dtype)

        tensors = {x: numbers(x.shape, x.dtype) for x in (*self.program.arguments, *self.program.cotangents)}
        if self.seed % 4 == 0:
            tensors[self.program.arguments[0]].t_()
        for first, second in self.program.overlapping:
            memory, shift = numbers((6, 4), first.dtype), self.seed % 3
            tensors[first], tensors[second] = memory[:4], memory[shift : shift + 4]
        return tensors


def random_case(seed, steps):
    """Each of `steps` seeds one step, so a failure can be shrunk by leaving some out. From 0.7 on, it is backward."""
    maker = _Maker(seed)
    for step in (step for step in steps if step < 0.7):
        maker.step(step)
    results = maker.begin_backward()
    for step in (step for step in steps if step >= 0.7) if maker.b.backward else ():
        maker.step(step)
    return maker.finish(results)


def _reversed(x):
    return (x.flatten().flip(0).view(x.shape),)


def _view(x):
    return (x.detach(),)


def _increment(x):
    return (x.add_(1),)


def _negate(x):
    x.neg_()
    return ()


def _print(x):
    printed.append(x.clone())
    return ()


def _largest(x):
    return (x.max().item(),)


class _Maker:
    def __init__(self, seed):
        self.seed, self.rng, self.b = seed, random.Random(seed), ProgramBuilder()
        dtypes = (torch.float32, torch.float32, self.rng.choice(DTYPES))
        self.pool = [self.b.argument(tensor(SQUARE, dtype, requires_grad=True)) for dtype in dtypes]
        self.buffer = self.b.argument(tensor(ROW, self.rng.choice(DTYPES)))
        self.from_buffer = {self.buffer}
        self.overlapping = [self.pool[:2]] if self.rng.random() < 0.3 else []
        self.bases = {second: first for first, second in self.overlapping}  # Of each value that may be a view.
        self.broadcasts = set()  # They and their views cannot be written.
        self.of_forward = set()  # Once the backward has begun. It does not write to these.
        self.repeatable, self.draws = [], []
        writes = self.rng.choice((0, 1, 2, 4))
        self.weights = {
            self.unary: 3, self.binary: 6, self.cast: 2, self.view: 4, self.reduce: 1, self.moments: 0.3,
            self.alias: 1, self.lay_out: 1, self.again: 2, self.draw: 0.5, self.use_buffer: 1, self.call: 3,
            self.view_call: 0.7, self.effect: 0.3, self.number: 0.3, self.constant: 0.3, self.in_place: writes,
            self.copy: writes / 2, self.copy_half: writes / 8, self.writing_call: writes / 3,
        }  # fmt: skip

    def step(self, seed):
        self.rng = random.Random(seed)
        (action,) = self.rng.choices(list(self.weights), self.weights.values())
        if (value := action(self.pick())) is not None:
            self.pool.append(value)

    def begin_backward(self):
        self.rng = random.Random(self.seed)
        results = [self.pool[-1], *(self.pick() for _ in range(self.rng.randrange(4)))]
        if self.rng.random() < 0.85:
            self.b.backward, self.of_forward = True, set(map(self.base, self.pool))
            self.pool.append(self.b.cotangent(tensor(SQUARE)))
        return results

    def finish(self, results):
        self.rng = random.Random(-self.seed)
        gradients = [self.pool[-1], self.pick(), self.unary(self.pick()), self.binary(self.rng.choice(results))]
        program = self.b.build(results, gradients if self.b.backward else (), self.overlapping)
        shared = {x for x in (*self.pool, *self.bases) for first, _ in self.overlapping if self.base(x) is first}
        return Case(program, self.seed, self.buffer, self.from_buffer, shared)

    def pick(self, among=None):
        among = among or self.pool
        return self.rng.choice(among[-3:] if self.rng.random() < 0.5 else among)

    def partner(self, x):
        other = self.pick([value for value in self.pool if value.shape == x.shape])
        return other if other.dtype == x.dtype else self.b.cast(other, dtype=x.dtype)

    def base(self, x):
        return self.bases.get(x, x)

    def view_of(self, x, view):
        self.bases[view] = self.base(x)
        if x in self.broadcasts:
            self.broadcasts.add(view)
        return view

    def is_writable(self, x):
        return x not in self.broadcasts and self.base(x) not in self.of_forward

    def pure(self, name, *operands, **attrs):
        self.repeatable.append((name, operands, attrs))
        return self.b.apply(name, *operands, **attrs)

    def opaque(self, function, x, results, **traits):
        name = function.__name__.strip("_")
        return self.b.append(Call(name=name, function=function, operands=(x,), results=results, **traits))

    def write(self, source, target):
        return self.view_of(target, self.b.write(source, target, differentiable=False, fusible=self.rng.random() < 0.8))

    # The steps. Each takes a value of the pool, and may return one for it.

    def unary(self, x):
        return self.pure(*self.rng.choice([("neg", x), ("clone", x), ("add", x, 1.0), ("mul", x, 2.0)]))

    def binary(self, x):
        return self.pure(self.rng.choice(("add", "sub", "maximum")), *self.rng.sample((x, self.partner(x)), 2))

    def again(self, _):
        if self.repeatable:
            name, operands, attrs = self.pick(self.repeatable)
            return self.b.apply(name, *operands, **attrs)

    def cast(self, x):
        cast = self.pure("cast", x, dtype=self.rng.choice([dtype for dtype in DTYPES if dtype != x.dtype]))
        if self.rng.random() < 0.7:
            return cast
        self.pool.append(cast)
        return self.pure("cast", cast, dtype=x.dtype)

    def view(self, x):
        rank, kind = len(x.shape), self.rng.randrange(4)
        if x.shape in ((), ROW):
            wide = self.b.broadcast(x, shape=SQUARE, axes=(self.rng.randrange(2),)[:rank])
            self.broadcasts.add(wide)
            return self.view_of(x, wide)
        if kind == 0:
            return self.view_of(x, self.b.permute(x, order=tuple(reversed(range(rank)))))
        if kind == 1 and x.shape[0] > 1:
            return self.half(x, self.rng.randrange(x.shape[0] // 2 + 1))
        if kind == 2 and self.rng.random() < 0.3:
            return self.view_of(x, self.b.contiguous(x, order=tuple(range(rank))))
        shapes = [(x.numel,), (1, x.numel), *([(x.numel // 4, 4)] if x.numel % 4 == 0 else [])]
        return self.view_of(x, self.b.reshape(x, shape=self.rng.choice(shapes)))

    def half(self, x, start):
        zeros, stop = (0,) * (len(x.shape) - 1), (start + x.shape[0] // 2, *x.shape[1:])
        return self.view_of(x, self.b.slice(x, start=(start, *zeros), stop=stop, step=(1,) * len(x.shape)))

    def reduce(self, x):
        if x.shape:
            return self.pure(self.rng.choice(("sum", "amax")), x, axes=(self.rng.randrange(len(x.shape)),))

    def moments(self, x):
        if x.shape[:1] == (2,):  # A sum of two does not depend on their order.
            name, attrs = self.rng.choice([("mean", {}), ("var", {"correction": 0})])
            self.pool.append(self.b.floor(self.b.mean(x, axes=(0,))))
            return self.b.fmod(self.b.floor(self.b.apply(name, x, axes=(0,), **attrs)), 128.0)

    def alias(self, x):
        return self.view_of(x, self.b.alias(x))

    def lay_out(self, x):
        # A read for strides alone would count as the last read of an overlapping argument, until it is relaxed.
        if self.overlapping or self.rng.random() < 0.5:
            return self.b.lay_out(self.b.neg(x), layout=CONTIGUOUS)
        return self.b.lay_out(self.b.neg(x), self.partner(x), layout=PRESERVED)

    def draw(self, _):
        self.draws.append(self.rng.choice([*self.draws, len(self.draws)]))
        self.b.begin_draws(self.draws[-1])
        return self.b.floor(self.b.mul(self.b.next_draw(SQUARE, CPU), 64.0))

    def constant(self, x):
        return self.pure("full", Scalar(self.rng.choice((0.0, 3.0)), x.dtype), shape=x.shape, device=CPU)

    def use_buffer(self, x):
        if x.shape == SQUARE and x.dtype.itemsize >= self.buffer.dtype.itemsize and not self.b.backward:
            small = self.buffer if self.buffer.dtype == x.dtype else self.b.cast(self.buffer, dtype=x.dtype)
            wide = self.b.broadcast(small, shape=SQUARE, axes=(self.rng.randrange(2),))
            self.from_buffer.update((small, wide))
            return self.b.sub(x, wide)

    def call(self, x):
        return self.opaque(_reversed, x, (x.like(),))[0]

    def view_call(self, x):
        return self.view_of(x, *self.opaque(_view, x, (x.like(),), aliases=((0, 0),)))

    def effect(self, x):
        self.opaque(_print, x, (), is_effect=True)

    def number(self, x):
        (number,) = self.opaque(_largest, x, (Value(),))
        other = self.pick()
        return self.pure("add", other, Scalar(x if x.shape == () else number, other.dtype))

    def in_place(self, x):
        if self.is_writable(x):
            new = self.b.add(x, 1.0) if self.rng.random() < 0.5 else self.binary(x)
            while self.rng.random() < 0.3:  # The source has other readers, names or views.
                self.pool.append(self.view(new) if self.rng.random() < 0.3 else new)
                new = self.alias(new) if self.rng.random() < 0.5 else new
            return self.write(new, x)

    def copy(self, x):
        if self.is_writable(x):
            source = self.partner(x)  # Torch refuses one that overlaps the target.
            return self.write(self.b.clone(source) if self.base(source) is self.base(x) else source, x)

    def copy_half(self, x):
        if self.is_writable(x) and x.shape and x.shape[0] > 1:
            return self.write(self.half(x, 0), self.half(x, x.shape[0] // 2))

    def writing_call(self, x):
        if self.is_writable(x) and self.rng.random() < 0.7:
            return self.view_of(x, *self.opaque(_increment, x, (x.like(),), writes=(0,), aliases=((0, 0),)))
        if self.is_writable(x):
            self.opaque(_negate, x, (), writes=(0,))
