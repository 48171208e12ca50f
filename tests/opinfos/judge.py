"""Runs a program in eager and compiled, and says how the two differ."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-4, torch.float16: 6e-3, torch.bfloat16: 4e-2}
SEEDS = 32  # A few draws of a coin often agree under two.


@dataclass
class Observation:
    values: dict = field(default_factory=dict)  # Results, gradients, and inputs afterwards.
    facts: dict = field(default_factory=dict)  # By kind and subject, all that has to be equal.
    has_drawn: bool = False


def _copy(x, dtype):
    """A leaf with the same strides and offset, on memory of its own."""
    if x.layout != torch.strided:
        return x.detach().clone().requires_grad_(x.requires_grad)
    memory = x.new_empty(0).set_(x.untyped_storage().clone())
    memory = memory.to(dtype) if dtype and x.is_floating_point() else memory
    return memory.as_strided(x.shape, x.stride(), x.storage_offset()).detach().requires_grad_(x.requires_grad)


def _address(x):
    return x.untyped_storage().data_ptr() if x.layout == torch.strided and x.numel() else None


def _generator_states():
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_available() else [])]


def observe(program, compile_=lambda function: function, *, seed=0, dtype=None):
    """The observation, and what `compile_` returned."""
    function, compiled, state = program.built(compile_, dtype)
    args = [_copy(x, dtype) for x in program.tensors]
    inputs, seen = {f"input {at}": x for at, x in enumerate(args)} | state, Observation()
    torch.manual_seed(seed)
    states = _generator_states()
    returned = function(*args)
    seen.has_drawn = not all(map(torch.equal, states, _generator_states()))
    results = tree_leaves(tuple(returned) if isinstance(returned, tuple) else returned)
    seen.facts["fields", "the result"] = getattr(returned, "__match_args__", None), len(results)
    for at, x in enumerate(results):
        seen.values[name := f"result {at}"] = x.detach().clone() if isinstance(x, Tensor) else x
        if isinstance(x, Tensor):
            seen.facts["requires_grad", name] = x.requires_grad
            if _address(x):
                seen.facts["alias", name] = [key for key, y in inputs.items() if _address(y) == _address(x)]
                seen.facts["strides", name] = [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]
    seen.values |= {name: x.detach().clone() for name, x in inputs.items()}
    if roots := [x for x in results if isinstance(x, Tensor) and x.requires_grad]:
        noise = torch.Generator().manual_seed(0)
        cotangents = [torch.randn(x.shape, generator=noise).bfloat16().to(x.device, x.dtype) for x in roots]
        torch.autograd.backward(roots, cotangents)
        for name, x in inputs.items():
            seen.values[f"{name} after the backward"] = x.detach()
            if x.requires_grad:
                seen.values[f"the gradient of {name}"] = x.grad
    return seen, compiled


def _close(got, want, tolerance):
    if not (want.is_floating_point() or want.is_complex()):
        return got == want
    got, want = (x.to(torch.complex128 if want.is_complex() else torch.float64) for x in (got, want))
    finite = want[want.isfinite()].abs()
    scale = max(finite.median().item(), 0.1) if finite.numel() else 1.0
    return torch.isclose(got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _type(x):
    return f"{str(x.dtype)[6:]}{list(x.shape)} on {x.device}" if isinstance(x, Tensor) else type(x).__name__


class Expectation:
    """What eager does with a program. The constructor raises if eager rejects it."""

    def __init__(self, program, dtype, *, is_uninitialized=False):
        self._program, self._tolerance = program, TOLERANCES.get(dtype, 0)
        self._eager, _ = observe(program)
        # Our random numbers are not eager's, so only what other seeds leave the same is compared.
        again = (observe(program, seed=seed)[0] for seed in range(1, SEEDS if self._eager.has_drawn else 2))
        changes = (self._mismatch(name, x, exact=False) for seen in again for name, x in seen.values.items())
        self._random = set(self._eager.values) if is_uninitialized or any(changes) else set()

    @cached_property
    def _exact(self):
        with suppress(Exception):
            return observe(self._program, dtype=torch.float64)[0].values
        return {}

    def differences(self, seen):
        """Each as its kind and a text, the gravest first."""
        for name, want in self._eager.values.items():
            if name in seen.values and _type(got := seen.values[name]) != _type(want):
                kind = "none" if None in (got, want) and name.startswith("the gradient") else "value"
                is_lost = kind == "none" and got is None and bool(want.to_dense().ne(0).any())
                yield "value" if is_lost else kind, f"{name} is {_type(got)}, not {_type(want)}"
            elif name in seen.values and name not in self._random and (text := self._mismatch(name, got, exact=True)):
                yield "value", f"{name}: {text}"
            elif name not in seen.values and isinstance(want, Tensor) and "gradient" in name and want.ne(0).any():
                yield "value", f"{name} is missing"
        for (kind, name), want in self._eager.facts.items():
            if (got := seen.facts.get((kind, name))) != want:
                yield kind, f"{kind} of {name}: {got}, not {want}"

    def _mismatch(self, name, got, *, exact):
        want = self._eager.values[name]
        if not isinstance(want, Tensor):
            return None if got == want or (got != got and want != want) else f"{got!r:.60}, not {want!r:.60}"
        if _type(got) != _type(want):
            return f"{_type(got)}, not {_type(want)}"
        got, want = got.to_dense(), want.to_dense()
        tolerance = max(TOLERANCES.get(want.dtype, TOLERANCES[torch.float32]), self._tolerance) if exact else 1e-7
        is_right = _close(got, want, tolerance)
        if (
            exact
            and not is_right.all()
            and isinstance(wide := self._exact.get(name), Tensor)
            and wide.shape == got.shape
        ):
            is_right |= _close(got, wide.to_dense(), tolerance)  # It may be nearer to the truth than eager is.
        if is_right.all():
            return None
        wrong = ~is_right
        return (
            f"{int(wrong.sum())} of {wrong.numel()} differ: {got[wrong][:3].tolist()}, not {want[wrong][:3].tolist()}"
        )
