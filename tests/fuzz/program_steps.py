"""More steps of a random program: scans, scatters, windows, top-k, float8 and linear layers on a few rows."""

import torch

from thunder_fuser.indexing.integers import ceil_div
from thunder_fuser.ir.graph import FLOAT8S


def scan(program, rng, x):
    axis, forms = program.axis(x), ["{0}.cumsum({1})", "{0}.cumsum({1})", "{0}.flip({1}).cumsum({1}).flip({1})"]
    if x.is_floating_point():  # Factors near one, since otherwise their order decides whether the product overflows.
        forms += ["({0}.tanh() / 64 + 1).cumprod({1})", "{0}.logcumsumexp({1})", "{0}.softmax({1}).cumsum({1})"]
    exact = ["{0}.cummax({1}).values", "torch.cummin({0}, {1})[0]"] * program.may_have_corners(x)
    exact += ["{0}.cummax({1}).indices"] * x.exact
    form = rng.choice(forms + exact)
    return program.let(form.format(x, axis), x.exact and (form in exact or not x.is_floating_point()))


def _distinct(program, count, limit):
    """Positions that do not repeat, since eager leaves open which of two values stays."""
    start = program.input((1,), torch.int64, limit)
    return f"(torch.arange({count}, device={start}.device) + {start}) % {limit}"


def _along(index, axis, shape):
    """A vector of positions as an index for each element."""
    return f"({index}).view({[-1 if at == axis else 1 for at in range(len(shape))]}).expand({shape})"


def accumulate(program, rng, x):
    if not x.numel() or x.dtype == torch.bool:
        return None
    axis = program.axis(x) % x.ndim
    shape, limit = list(x.shape), rng.choice((1, 3, 8, x.shape[axis] + 1))
    base = program.partner((*shape[:axis], limit, *shape[axis + 1 :]), x.dtype, broadcasts=False)
    reductions = ["sum"] + ["mean"] * x.is_floating_point()
    reductions += ["amax", "amin"] * (program.may_have_corners(x) and program.may_have_corners(base))
    reduction = f"{rng.choice(reductions)!r}, include_self={rng.random() < 0.5}"
    by_row = [f"index_add({axis}, {{0}}, {{1}})", f"index_add({axis}, {{0}}, {{1}}, alpha=2)"]
    by_row += ["index_put(({0},), {1}, accumulate=True)"] * (axis == 0)
    form = rng.choice(
        [*by_row, f"scatter_add({axis}, {{0}}, {{1}})", f"scatter_reduce({axis}, {{0}}, {{1}}, {reduction})"]
    )
    index = program.input([shape[axis]] if form in by_row else shape, torch.int64, limit)
    target = f"torch.zeros_like({base})" if rng.random() < 0.4 else base
    return program.let(f"{target}.{form.format(index, x)}", x.exact and base.exact and not x.is_floating_point())


def overwrite(program, rng, x):
    """Into a new tensor, or in place as into a cache."""
    if not x.numel():
        return None
    axis = program.axis(x) % x.ndim
    shape, count = list(x.shape), x.shape[axis]
    limit, in_place = count + rng.choice((1, 5, count + 1)), not program.trains and x.exact and rng.random() < 0.4
    larger = (*shape[:axis], limit, *shape[axis + 1 :])
    base = program.input(larger, x.dtype) if in_place else program.partner(larger, x.dtype, broadcasts=False)
    index, suffix = _distinct(program, count, limit), "_" if in_place else ""
    forms = [f"index_copy{suffix}({axis}, {index}, {x})", f"scatter{suffix}({axis}, {_along(index, axis, shape)}, {x})"]
    forms += [f"scatter{suffix}({axis}, {_along(index, axis, shape)}, 1)"]
    forms += [f"index_put{suffix}(({index},), {x})"] * (axis == 0)
    line = f"{base}.{rng.choice(forms)}"
    if not in_place:
        return program.let(line, x.exact and base.exact)
    program.inputs[base.name].written = True
    program.run_in_place(f"{base}[{':, ' * axis}{index}] = {x}" if rng.random() < 0.3 else line)
    return base


def index_by_tensors(program, rng, x):
    if not x.ndim or not x.numel():
        return None
    shape, first = rng.choice(((3,), (8,), (2, 3))), rng.randrange(x.ndim)
    keys = [str(program.input(shape, torch.int64, size)) for size in x.shape[first : first + rng.choice((1, 1, 2))]]
    return program.let(f"{x}[{', '.join([':'] * first + keys)}]", x.exact)


def top_k(program, rng, x):
    if not x.numel():
        return None
    x, axis = program.floating(x), program.axis(x)
    x = program.let(f"{x}.float()", x.exact) if x.dtype == torch.float64 else x  # Torch would select among these.
    length = x.shape[axis]
    k = rng.choice([k for k in (1, 2, 3, 8, 16) if k <= length])
    call = f".topk({k}, {axis}, largest={rng.random() < 0.7})"
    if not program.trains and (program.special or not x.exact or rng.random() < 0.5):
        return program.let(f"{x}{call}.values", x.exact)
    # Eager leaves the order of a tie open, so these keys have none. They still carry the gradient of `x`.
    levels = program.partner(x.shape, x.dtype, exact=True, broadcasts=False)
    ramp = _along(f"torch.arange({length}, device={x}.device)", axis % x.ndim, list(x.shape))
    keys = f"({levels}.detach().float().clamp(-4, 4).round() * {length} + {ramp} + ({x} - {x}.detach()))"
    return program.let(f"{keys}{call}{rng.choice(('.values / 64', '[0] / 64', '.indices'))}", exact=True)


def _image(program, rng, x):
    """`x` with a batch, channels and one to three spatial axes."""
    x = program.floating(x)
    if not x.numel():
        raise IndexError("which empty images eager takes depends on the device")
    if x.ndim < 3 or x.ndim > 5 or (x.ndim == 3 and rng.random() < 0.6):
        shape = (
            [*[1] * rng.choice((3 - x.ndim, 4 - x.ndim, 4 - x.ndim)), *x.shape] if x.ndim < 4 else [-1, *x.shape[-3:]]
        )
        x = program.let(f"{x}.reshape({shape})", x.exact)
    return x, x.ndim - 2


def pool(program, rng, x):
    x, rank = _image(program, rng, x)
    size, kinds = rng.choice((1, 2, 2, 3, 3)), ["avg", "avg", "adaptive_avg"]
    kind = rng.choice(kinds + ["max", "max", "adaptive_max"] * program.may_have_corners(x))
    if "adaptive" in kind:
        how = str([rng.choice((1, 2, 3, length // 2 + 1)) for length in x.shape[2:]])
    else:
        how = f"{size}, {rng.choice((1, 2, size))}, {rng.randint(0, size // 2)}, ceil_mode={rng.random() < 0.3}"
        how += f", count_include_pad={rng.random() < 0.5}" if kind == "avg" else f", dilation={rng.choice((1, 1, 2))}"
    return program.let(f"F.{kind}_pool{rank}d({x}, {how})", x.exact and "max" in kind)


def resize(program, rng, x):
    x, rank = _image(program, rng, x)
    # Whether an infinity with a weight of zero spoils a result differs between eager's own kernels.
    weighted = [("linear", "bilinear", "trilinear")[rank - 1]] * 2 + ["bicubic"] * (rank == 2)
    mode = rng.choice(["nearest", "nearest-exact", *([] if program.special else weighted)])
    sizes = [rng.choice((1, 2, 3, length + 1, length // 2 + 1)) for length in x.shape[2:]]
    how = rng.choice((f"size={sizes}", "scale_factor=2", f"scale_factor={rng.choice((0.5, 1.5, 3))}"))
    how += f", align_corners={rng.random() < 0.3}" if mode in weighted else ""
    return program.let(f"F.interpolate({x}, {how}, mode={mode!r})", x.exact and mode not in weighted)


def rearrange(program, rng, x):
    if rng.random() < 0.25:
        return program.let(f"{x}.unfold({program.axis(x)}, {rng.choice((1, 2, 3))}, {rng.choice((1, 2, 4))})", x.exact)
    x, rank = _image(program, rng, x)
    widths = [rng.randint(0, min(length - 1, 3)) for length in reversed(x.shape[2:]) for _ in "ab"]
    forms = [f"F.pad({x}, {widths}, mode={mode!r})" for mode in ("reflect", "replicate", "circular")]
    if rank == 2:
        forms += [f"F.unfold({x}, {rng.choice((1, 2, 3))}, padding={rng.choice((0, 1))}, stride={rng.choice((1, 2))})"]
        forms += [f"F.pixel_shuffle({x}, 2)"] * 3 * (x.shape[1] % 4 == 0)
        forms += [f"F.pixel_unshuffle({x}, 2)"] * 3 * (x.shape[2] % 2 == x.shape[3] % 2 == 0)
    return program.let(rng.choice(forms), x.exact)


def convolve(program, rng, x):
    x, rank = _image(program, rng, x)
    if program.special or rank == 3:  # Eager's kernels differ on whether padding times an infinity is NaN.
        return None
    size, channels = rng.choice((1, 2, 3, 3, 4)), x.shape[1]
    weight = program.input((channels, 1, *[size] * rank), x.dtype)
    bias = program.input((channels,), x.dtype) if rng.random() < 0.5 else None
    how = f"stride={rng.choice((1, 1, 2))}, padding={rng.choice((0, size // 2, size - 1))}, groups={channels}"
    return program.let(f"F.conv{rank}d({x}, {weight}, {bias}, {how})")


def float8(program, rng, x):
    """Of exact values only, since the cast is a jump. Its gradient would be rounded to 8 bits too."""
    x = program.floating(x)
    source = x if x.exact else program.partner(x.shape, x.dtype, exact=True)
    codes = f"({source}.detach() * {rng.choice((1, 16))}).to({rng.choice(FLOAT8S)})"
    return program.let(f"{codes}.to({x.dtype}) * {x}")


def linear(program, rng, x):
    """`x` is the rows or the weight. A narrow layer would stay with torch, so `x` is repeated until it is wide."""
    x = program.floating(x)
    if not x.numel():
        return None
    rows = rng.choice([n for n in (1, 1, 2, 3, 4, 8, 16, 17, 24, 32) if x.numel() % n == 0])
    copies = ceil_div(64, x.numel() // rows)
    x = program.let(f"{x}.reshape({rows}, -1)" + f".repeat(1, {copies})" * (copies > 1), x.exact)
    other = program.input((rng.choice((16, 17, 40) if rows <= 8 else (1, 1, 2, 8)), x.shape[1]), x.dtype)
    x, weight = (x, other) if rows <= 8 else (other, x)
    bias = program.input(weight.shape[:1], x.dtype) if rng.random() < 0.5 else None
    return program.let(f"F.linear({x}, {weight}, {bias}) / {x.shape[1]}")


STEPS = {
    scan: 3, accumulate: 2, overwrite: 2, index_by_tensors: 1, top_k: 2, pool: 2, resize: 2, rearrange: 2, convolve: 1,
    float8: 1, linear: 1,
}  # fmt: skip
