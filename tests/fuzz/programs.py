"""Random PyTorch functions, as source text. A function grows by one statement or a few for each seed.

Eager runs each statement as it is made, which tells its shape, and drops those that PyTorch rejects.
"""

import copy
import random
import re
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from thunder_fuser.indexing.strides import may_overlap_itself

from . import program_steps
from .budget import weighted
from .tensors import random_layout, random_shape, random_values, reshaped, some_axes

FLOATS = (*[torch.float32] * 6, *[torch.bfloat16] * 3, torch.float16, torch.float64)
MOST = 1500  # Elements of an input.


@dataclass
class Input:
    shape: tuple
    dtype: torch.dtype
    limit: int | None = None  # If it holds positions.
    written: bool = False


@dataclass(eq=False)
class Value:
    """`exact` says that every right implementation gives the same bits, so that a comparison cannot go either way."""

    name: str
    example: torch.Tensor
    exact: bool
    used: bool = False

    def __str__(self):
        self.used = True
        return self.name

    def __getattr__(self, name):
        return getattr(self.example, name)


def seeds_of(number):
    """The seeds of the program with this number: one for its first input, and one for each step."""
    return [f"{number} {step}" for step in range(random.Random(number).randint(3, 12))]


class RandomProgram:
    def __init__(self, seeds):
        self.seed = seeds[0]
        self.rng = rng = random.Random(self.seed)
        self.inputs, self.values, self.lines, self.names = {}, [], [], {"torch": torch, "F": F}
        self.trains, self.mutates = rng.random() < 0.45, False
        self.special = rng.random() < 0.3 and not self.trains
        dtype = rng.choice(FLOATS if self.trains or rng.random() < 0.8 else (torch.int64, torch.int32, torch.bool))
        latest = self.input(random_shape(rng, rng.choice((100, MOST))), dtype)
        steps = weighted(STEPS)
        for seed in seeds[1:]:
            self.rng = rng = random.Random(seed)
            x = latest if rng.random() < 0.75 else rng.choice(self.values)
            try:
                made = rng.choice(steps)(self, rng, x)
            except (RuntimeError, IndexError, ValueError, TypeError):
                continue
            latest = made if made is not None and made.numel() <= 4 * MOST else latest
        self.let(f"{self.floating(latest)} * 2")  # So that there is always something to fuse.
        self.rng = rng = random.Random(f"{seeds[0]} results")
        results = [v.name for v in self.values if v.name not in self.inputs and (not v.used or rng.random() < 0.1)]
        body = "".join(f"    {line}\n" for line in self.lines)
        self.source = f"def program({', '.join(self.inputs)}):\n{body}    return ({', '.join(results)},)\n"

    def __str__(self):
        return self.source + "\n".join(f"{name}: {spec}" for name, spec in self.inputs.items())

    def resizable(self):
        """Makes one size of the first input follow that input wherever the source names it, and returns that size."""
        shape = self.inputs["x0"].shape
        if max(shape, default=0) < 5:  # A smaller number may be an axis.
            return None
        header, body = self.source.split("\n", 1)
        body = re.sub(rf"(?<![\w.]){max(shape)}(?![\w.])", "n", body)
        self.source = f"{header}\n    n = x0.shape[{shape.index(max(shape))}]\n{body}"
        return max(shape)

    def resized(self, old, new):
        """The same source with other inputs. Eager may well reject it."""
        other = copy.copy(self)
        other.inputs = {
            name: replace(
                spec,
                shape=tuple(new if size == old else size for size in spec.shape),
                limit=new if spec.limit == old else spec.limit and min(spec.limit, new),
            )
            for name, spec in self.inputs.items()
        }
        return other

    def arguments(self, seed, device):
        """The same values and layouts for the same seed. Two inputs may be one tensor, or overlap."""
        rng, args, earlier = random.Random(seed), [], {}
        for spec in self.inputs.values():
            layout = random_layout(rng, spec.shape, writable=spec.written)
            count, kind = layout.elements(spec.shape), (spec.dtype, spec.limit)
            memory, other = earlier.get(kind, ((), None))
            is_writable = other is not None and not may_overlap_itself(other.shape, other.stride())
            if other is not None and other.shape == spec.shape and is_writable and rng.random() < 0.15:
                args.append(other)
                continue
            # Beside an in-place op, Thunder takes all arguments on one storage for the same tensor.
            if self.mutates or len(memory) <= count or rng.random() < 0.8:
                memory = random_values(rng, count, spec.dtype, limit=spec.limit, special=self.special).to(device)
            args.append(memory.as_strided(spec.shape, layout.strides, layout.offset).detach())
            earlier[kind] = memory, args[-1]
        return args

    # ---- Operands

    def input(self, shape, dtype, limit=None):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = Input(tuple(shape), dtype, limit)
        self.names[name] = torch.zeros(shape, dtype=dtype)
        value = Value(name, self.names[name], exact=True)
        self.values += [value] * (limit is None)
        return value

    def let(self, code, exact=False):
        name = f"t{len(self.lines)}"
        self.names[name] = eval(code, self.names)
        self.lines.append(f"{name} = {code}")
        self.values.append(Value(name, self.names[name], exact))
        return self.values[-1]

    def run_in_place(self, line):
        exec(line, self.names)
        self.lines.append(line)
        self.mutates = True

    def floating(self, x):
        return (
            x
            if x.is_floating_point()
            else self.let(f"{x}.clamp(-9, 9).float()" if x.dtype != torch.bool else f"{x}.float()", x.exact)
        )

    def partner(self, shape, dtype, *, exact=False, broadcasts=True):
        """A value that goes with this shape: an earlier one if any does, which makes a diamond."""
        rng, shape = self.rng, tuple(shape)
        earlier = [
            v
            for v in self.values
            if (v.exact or not exact) and (v.shape == shape or (broadcasts and _broadcasts_to(v.shape, shape)))
            if v.dtype == dtype or (broadcasts and v.is_floating_point() and dtype.is_floating_point)
        ]
        if earlier and rng.random() < 0.55:
            return rng.choice(earlier)
        if broadcasts and rng.random() < 0.5:
            shape = tuple(rng.choice((size, size, 1)) for size in shape[rng.randint(0, len(shape)) :])
        return self.input(shape, dtype)

    def ranked(self, x):
        """Thunder takes a CPU tensor of rank 0 for a number, and gives its gradient the wrong shape."""
        return self.let(f"{x}.reshape(1)", x.exact) if self.trains and not x.ndim else x

    def axis(self, x):
        return self.rng.choice(some_axes(self.rng, x.ndim)) - self.rng.choice((0, x.ndim))

    def may_have_corners(self, x):
        """At a corner, as of relu, the gradient jumps."""
        return x.exact or not self.trains

    # ---- Steps

    def unary(self, rng, x):
        if not x.is_floating_point():
            return self.let(
                rng.choice(("~{}", "{} * 3", "torch.remainder({}, 5)", "{} // 3", "{} << 2")).format(x), x.exact
            )
        forms = ["{}.tanh()", "{}.sigmoid()", "F.gelu({})", "F.silu({})", "F.softplus({})", "{}.erf()", "{} / 3"]
        forms += [
            "{}.tanh().exp()",
            "({}.square() + 1).rsqrt()",
            "({} ** 2 + 1).log()",
            "F.gelu({}, approximate='tanh')",
        ]
        exact = ["-{}", "{}.clone()", "{} * 2", "{}.detach()"] + ["{}.floor()", "{}.sign()"] * x.exact
        exact += ["{}.relu()", "{}.abs()", "{}.clamp(-0.6, 0.9)"] * self.may_have_corners(x)
        form = rng.choice(forms + exact)
        return self.let(form.format(x), x.exact and form in exact)

    def binary(self, rng, x):
        x, y = self.ranked(x), self.ranked(self.partner(x.shape, x.dtype))
        exact = ["{} + {}", "{} - {}"] + ["torch.maximum({}, {})"] * (
            self.may_have_corners(x) and self.may_have_corners(y)
        )
        forms = ["{} * {}", "{} * {}", "{} / ({}.square() + 1)", "torch.add({}, {}, alpha=0.5)"]
        form = rng.choice(exact + (forms if x.is_floating_point() else ["{} * {}", "{} ^ {}", "{} & {}"]))
        is_exact = x.exact and y.exact and (not x.is_floating_point() or (form in exact and x.dtype == y.dtype))
        return self.let(form.format(*rng.sample([x, y], 2)), is_exact)

    def where(self, rng, x):
        a = self.partner(x.shape, x.dtype, exact=True)
        x, y = self.ranked(x), self.ranked(self.partner(x.shape, x.dtype))
        mask = f"{a} {rng.choice(('>', '<=', '=='))} {x if x.exact and x.dtype == a.dtype else 0}"
        forms = [f"torch.where({mask}, {x}, {y})", f"{x}.masked_fill({mask}, 1)", f"{x}.tril({rng.randint(-1, 1)})"]
        return self.let(rng.choice(forms), x.exact and y.exact)

    def cast(self, rng, x):
        x = self.floating(x)
        return self.let(f"{x}.to({rng.choice(FLOATS)})", x.exact)

    def view(self, rng, x):
        order, shape = rng.sample(range(x.ndim), x.ndim), reshaped(rng, tuple(x.shape))
        forms = [f".reshape({shape})"] * 3 + [f".permute({order})"] * 2 + [".contiguous()", ".flatten()", ".squeeze()"]
        forms += [f".unsqueeze(0).expand({(rng.choice((2, 5)), *x.shape)})"]
        if x.ndim:
            forms += [f".transpose({self.axis(x)}, {self.axis(x)})", f".flip({some_axes(rng, x.ndim)})"]
        return self.let(f"{x}{rng.choice(forms)}", x.exact)

    def subscript(self, rng, x):
        def along(size):
            start, stop = (
                rng.choice(("", "", min(size, 1), size // 2, -(size // 3))),
                rng.choice(("", "", -1, size - size // 4, size + 5)),
            )
            return rng.choice((":", ":", f"{start}:{stop}", f"{start}:{stop}:{rng.choice((2, 2, 3))}", "-1"))

        return f"{x}[{', '.join(map(along, x.shape)) or '...'}]"

    def slice(self, rng, x):
        return self.let(self.subscript(rng, x), x.exact)

    def join(self, rng, x):
        axis = self.axis(x)
        y = self.partner(x.shape, x.dtype, broadcasts=False)
        half = x.shape[axis] // 2
        forms = [
            f"torch.cat([{x}, {y}], {axis})",
            f"torch.stack([{y}, {x}, {x}], {axis})",
            f"torch.cat([{y}, {x}], {axis})",
        ]
        forms += [
            f"torch.cat([{x}.narrow({axis}, {half}, {x.shape[axis] - half}), {x}.narrow({axis}, 0, {half})], {axis})"
        ]
        forms += [f"{x}.chunk(2, {axis})[0] + {x}.chunk(2, {axis})[-1]", f"{x}.repeat_interleave(2, {axis})"]
        return self.let(rng.choice(forms), x.exact and y.exact)

    def pad(self, rng, x):
        widths = [rng.choice((0, 1, 2, 8, -1)) for _ in range(2 * rng.randint(1, x.ndim))]
        return self.let(f"F.pad({x}, {widths}, value={rng.choice((0, 1))})", x.exact)

    def index(self, rng, x):
        axis = self.axis(x)
        shape, limit = list(x.shape), x.shape[axis]
        if not x.numel():
            return None
        shape[axis] = count = rng.choice((1, 3, 8, min(limit, 64)))
        form, shape = rng.choice(
            [("{0}.index_select({2}, {1})", [count]), ("{0}.gather({2}, {1})", shape)]
            + [("torch.take_along_dim({0}, {1}, {2})", shape)]
            + [("F.embedding({1}, {0})", [2, 3])] * (x.ndim == 2 and axis in (0, -2))
        )
        return self.let(form.format(x, self.input(shape, torch.int64, limit), axis), x.exact)

    def reduce(self, rng, x):
        axes = f"dim={some_axes(rng, x.ndim)}, keepdim={rng.random() < 0.6}"
        exact = [f".amax({axes})", f".amin({axes})"] * self.may_have_corners(x)
        exact += [f".argmax({self.axis(x)})", f".gt(0).any({self.axis(x)})"] * x.exact
        forms = [f".sum({axes})"] * 2 + [".sum()"]
        forms += [f".mean({axes})", f".var({axes}, correction=0)", f".logsumexp({axes})"] * x.is_floating_point()
        form = rng.choice(exact + forms)
        return self.let(f"{x}{form}", x.exact and (form in exact or not x.is_floating_point()))

    def normalize(self, rng, x):
        x, kind = self.floating(x), rng.choice(("softmax", "log_softmax", "layer", "rms", "group", "batch", "centre"))
        if "softmax" in kind:
            return self.let(f"{x}.{kind}({self.axis(x)})")
        if kind == "centre":
            return self.let(f"{x} - {x}.mean({some_axes(rng, x.ndim)}, keepdim=True)")
        shape = tuple(x.shape[-rng.choice((1, 1, 2)) :] if kind in ("layer", "rms") else x.shape[1:2])
        weight, bias = (self.partner(shape, x.dtype, broadcasts=False) if rng.random() < 0.7 else None for _ in "wb")
        if kind in ("group", "batch") and self.special:
            weight = None  # Eager folds it into the mean, so an infinite one gives NaN where the formula does not.
        if kind == "group" and 0 in x.shape[2:]:
            raise IndexError("the newest torch refuses groups without positions, and older ones give NaN gradients")
        if kind == "group":
            groups = rng.choice([n for n in (1, 2, 3, 4) if x.shape[1] % n == 0])
            return self.let(f"F.group_norm({x}, {groups}, {weight}, {bias}, eps=0.1)")
        if kind == "batch" and x.ndim < 2:
            raise IndexError("eager takes a tensor without channels only if it is empty")
        if kind == "batch":
            return self.let(f"F.batch_norm({x}, None, None, {weight}, {bias}, training=True, eps=0.1)")
        return self.let(f"F.{kind}_norm({x}, {shape}, {weight}{f', {bias}' * (kind == 'layer')}, eps=0.1)")

    def matmul(self, rng, x):
        """On more than a few rows it stays with torch, and so cuts the fusion in two."""
        x = self.floating(x)
        return self.let(f"{x} @ {self.input((x.shape[-1], rng.choice((3, 8))), x.dtype)} / {max(x.shape[-1], 1)}")

    def mutate(self, rng, x):
        """The target is an input or a fresh tensor: of anything else, the layouts decide what it shares memory with."""
        if self.trains or x.name not in self.inputs:
            x = self.let(f"{x} * 2", x.exact) if self.trains or rng.random() < 0.5 else self.input(x.shape, x.dtype)
        if x.name in self.inputs:
            self.inputs[x.name].written = True
        # Thunder's autodiff does not see a write through a view.
        target = self.slice(rng, x) if rng.random() < 0.4 and not self.trains else x
        other = f"{self.partner(target.shape, x.dtype, exact=True)}.clone()"
        line = f"{target}." + rng.choice((f"add_({other})", f"copy_({other})", "mul_(2)", "zero_()", "neg_()"))
        self.run_in_place(line)
        x.used = rng.random() < 0.7
        return x


def _broadcasts_to(shape, full):
    return len(shape) <= len(full) and all(a in (1, b) for a, b in zip(shape[::-1], full[::-1], strict=False))


_P = RandomProgram
STEPS = {
    _P.unary: 6, _P.binary: 10, _P.where: 2, _P.cast: 2, _P.view: 7, _P.slice: 3, _P.join: 4, _P.pad: 2, _P.index: 3,
    _P.reduce: 5, _P.normalize: 5, _P.matmul: 1, _P.mutate: 4,
} | program_steps.STEPS  # fmt: skip
