"""The samples of PyTorch's own OpInfos and ModuleInfos, as programs that a user might write."""

import copy
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

import torch
from torch import Tensor, nn

DTYPES = (torch.float32, torch.bfloat16, torch.int64)
# An op is called as a function, as a method, in place on an input, in place on a copy that requires grad, and on inputs
# whose last axis is outermost in memory.
OP_VARIANTS = ("function", "method", "in-place", "in-place-on-copy", "permuted")
MODULE_VARIANTS = ("module", "module-permuted")
MOST_ELEMENTS = 20_000
MOST_CANDIDATES = 400
_LITERALS = (type(None), type(...), bool, int, float, complex, str, slice, torch.dtype, torch.layout)
_LITERALS += (torch.memory_format,)


@dataclass(frozen=True)
class Program:
    """Its tensors are arguments, and all else is written into its source."""

    source: str
    tensors: list[Tensor]
    names: dict  # The globals of the source. `op` is the function or the module.

    def __str__(self):
        return " ".join([self.source[:150], *(f"{str(x.dtype)[6:]}{list(x.shape)}" for x in self.tensors[:6])])

    def built(self, compile_: Callable, dtype=None):
        """The function to call, what `compile_` returned, and the state of a new copy of any module."""
        names = {"torch": torch, "inf": math.inf, "nan": math.nan, **self.names}
        exec(f"def program({', '.join(f't{at}' for at in range(len(self.tensors)))}): return {self.source}", names)
        if not isinstance(names["op"], nn.Module):
            return (compiled := compile_(names["program"])), compiled, {}
        module = copy.deepcopy(names["op"]).to(dtype)
        names["op"] = compile_(module)
        return names["program"], names["op"], dict((*module.named_parameters(), *module.named_buffers()))


def program_of(op, args, kwargs, spelling="op({first}{rest})"):
    tensors, names = {}, {"op": op}

    def text(x):
        if isinstance(x, Tensor):
            tensors[id(x)] = x
            return f"t{list(tensors).index(id(x))}"
        if type(x) in (list, tuple, torch.Size):
            items = "".join(f"{text(item)}, " for item in x)
            return f"[{items}]" if type(x) is list else f"({items})"
        if type(x) in _LITERALS or isinstance(x, torch.device):
            return repr(str(x) if isinstance(x, torch.device) else x)
        names[name := f"c{len(names)}"] = x
        return name

    first, *rest = *map(text, args), *(f"{name}={text(x)}" for name, x in kwargs.items())
    separator = ", " if spelling.startswith("op(") and rest else ""
    return Program(spelling.format(first=first + separator, rest=", ".join(rest)), list(tensors.values()), names)


@cache
def op_infos():
    from torch.testing._internal import common_methods_invocations as database

    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # Nobody compiles a `manual_seed`.
    return {op.full_name: op for op in database.op_db if "jiterator" not in op.name}


@cache
def module_infos():
    from torch.testing._internal.common_modules import module_db

    return {info.name: info for info in module_db if not info.is_lazy}


def subjects(variant, dtype, device):
    """The names of the ops or the modules that have this variant."""
    if variant in MODULE_VARIANTS:
        return list(module_infos()) if dtype.is_floating_point else []
    has_gradient = dtype.is_floating_point or variant != "in-place-on-copy"
    ops = (op for op in op_infos().values() if op.supports_dtype(dtype, device) and has_gradient)
    return [op.full_name for op in ops if _spelling(op, variant)]


def _spelling(op, variant):
    if variant in ("function", "permuted"):
        return "op({first}{rest})"
    name = getattr(op.method_variant if variant == "method" else op.inplace_variant, "__name__", "?")
    receiver = "{first}.clone()" if variant == "in-place-on-copy" else "{first}"
    return f"{receiver}.{name}({{rest}})" if hasattr(Tensor, name) else None


def _op_programs(op, variant, dtype, device):
    tracked = op.supports_autograd and dtype in op.supported_backward_dtypes(device) and variant != "in-place"
    for sample in op.sample_inputs(device, dtype, requires_grad=tracked and dtype.is_floating_point):
        if not (sample.broadcasts_input and variant.startswith("in-place")):
            yield program_of(op.op, (sample.input, *sample.args), sample.kwargs, _spelling(op, variant))


def _module_programs(info, dtype, device):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        for sample in info.module_inputs_func(info, device=device, dtype=dtype, requires_grad=True, training=training):
            if (call := sample.forward_input) is not None:
                module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                program = program_of(module.to(device, dtype).train(training), call.args, call.kwargs)
                yield Program(
                    f"{program.source}  # {module.extra_repr()!r}, {training=}", program.tensors, program.names
                )


def _permuted(program):
    def moved(x):
        if x.ndim < 2 or x.layout != torch.strided:
            return x
        return x.detach().movedim(-1, 0).contiguous().movedim(0, -1).requires_grad_(x.requires_grad)

    return Program(program.source, list(map(moved, program.tensors)), program.names)


def programs(name, variant, dtype, device, seed=0) -> Iterator[Program]:
    """Those that differ most from the earlier ones come first. Empty and tiny tensors come late."""
    torch.manual_seed(seed)
    random.seed(seed)
    is_module = variant in MODULE_VARIANTS
    make = (
        partial(_module_programs, module_infos()[name])
        if is_module
        else partial(_op_programs, op_infos()[name], variant)
    )
    found = islice(make(dtype, device), MOST_CANDIDATES)
    found = [program for program in found if all(x.numel() <= MOST_ELEMENTS for x in program.tensors)]
    if variant.endswith("permuted"):
        found = [_permuted(program) for program in found if any(x.ndim > 1 for x in program.tensors)]
    if seed:
        random.Random(seed).shuffle(found)
    candidates, covered = [(_traits(program), program) for program in found], set()
    while candidates:
        scores = [(len(traits - covered) + 0.5) * _weight(program) for traits, program in candidates]
        traits, program = candidates.pop(scores.index(max(scores)))
        covered |= traits
        yield program


def _traits(program):
    words = program.source.replace("(", ",").replace(")", ",").split(",")
    return {*words, *((at, x.ndim, x.dtype) for at, x in enumerate(program.tensors))}


def _weight(program):
    smallest = min((x.numel() for x in program.tensors[:1]), default=2)
    return 0.25 if any(not x.numel() for x in program.tensors) else 0.5 if smallest == 1 else 1
