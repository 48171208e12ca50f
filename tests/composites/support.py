"""Runs a definition and its gradient as a program, and compares both with eager."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from thunder_fuser.composites import COMPOSITES, Composite, Traced
from thunder_fuser.program import ProgramBuilder, Value, interpreter, passes


def tensors_in(arguments):
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def traced(builder, arguments):
    def argument(x):
        return Traced(builder, builder.argument(Value(tuple(x.shape), x.dtype, x.device)))

    return tree_map_only(torch.Tensor, argument, arguments)


def takes(function, args, kwargs):
    """Whether the function's composite takes a call on these tensors."""
    return COMPOSITES[function].takes(*traced(ProgramBuilder(), (args, kwargs)))


def cotangent_for(shape, dtype):
    """The same numbers in every dtype."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(dtype)


def by_program(define, args, kwargs):
    """The results, the tensor arguments afterwards, and the gradient of each of those, or None."""
    b = ProgramBuilder()
    traced_args, traced_kwargs = traced(b, (args, kwargs))
    results, pullback = Composite(define, lambda: True).trace(traced_args, traced_kwargs)
    given = dict(zip(b.arguments, (x.detach().clone() for x in tensors_in((args, kwargs))), strict=True))
    b.backward = True
    grads = [b.cotangent(result.value.like()) if result.dtype.is_floating_point else None for result in results]
    given |= {grad: cotangent_for(grad.shape, grad.dtype) for grad in grads if grad}
    gradients = {x.value: gradient.value for x, gradient in pullback([grad and Traced(b, grad) for grad in grads])}
    program = b.build([result.value for result in results], gradients.values())
    # These give draws their numbers, and the backward the old value of what an in-place op overwrites.
    for transform in (passes.split_directions, passes.seed_draws, passes.snapshot_overwritten_values):
        program = transform(program)
    values = interpreter.run(program.statements, given)
    found = {x: values[gradient] for x, gradient in zip(gradients, program.gradients, strict=True)}
    made = tuple(values[result.value] for result in results)
    return made if len(made) > 1 else made[0], [given[x] for x in b.arguments], [found.get(x) for x in b.arguments]


def by_eager(function, args, kwargs, *, in_float64=False):
    """The same as `by_program`. It differentiates the arguments that require a gradient."""

    def copy(x):
        return (x.double() if in_float64 and x.is_floating_point() else x).clone()

    args, kwargs = tree_map_only(torch.Tensor, copy, (args, kwargs))
    tensors = tensors_in((args, kwargs))
    edges = {x: torch.autograd.graph.get_gradient_edge(x) for x in tensors if x.requires_grad}
    result, gradients = function(*args, **kwargs), {}
    if edges and (tracked := [x for x in tensors_in(result) if x.requires_grad]):
        found = torch.autograd.grad(tracked, list(edges.values()), [cotangent_for(x.shape, x.dtype) for x in tracked])
        gradients = dict(zip(edges, found, strict=True))
    return result, tensors, [gradients.get(x) for x in tensors]


def assert_as_eager(function, define, args, kwargs):
    """Eager gives the dtypes and shapes, and eager in float64 the values.

    A 16-bit result that is rounded once is within a last place of those. Gradients may read a rounded result, so their
    error counts against the largest of them.
    """
    result, arguments, gradients = by_program(define, args, kwargs)
    eager = by_eager(function, args, kwargs)[0]
    exact, exact_arguments, exact_gradients = by_eager(function, args, kwargs, in_float64=True)
    results = tensors_in(result)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in tensors_in(eager)]
    eps = max(torch.finfo(x.dtype).eps if x.is_floating_point() else 0 for x in (*results, *arguments))

    def assert_close(what, actual, expected, scale):
        tolerances = {"rtol": max(eps, 1e-12), "atol": max(eps, 1e-12) * scale, "equal_nan": True}
        torch.testing.assert_close(actual.double(), expected.double(), **tolerances, msg=lambda text: f"{what}: {text}")

    for at, (ours, expected) in enumerate(zip(results, tensors_in(exact), strict=True)):
        assert_close(f"result {at}", ours, expected, 0.01)
    for at, (argument, gradient, expected) in enumerate(zip(arguments, gradients, exact_gradients, strict=True)):
        assert_close(f"argument {at}", argument, exact_arguments[at], 0.01)
        if expected is not None:
            assert gradient is not None and (gradient.shape, gradient.dtype) == (argument.shape, argument.dtype)
            assert_close(f"gradient {at}", gradient, expected, expected.nan_to_num(0, 0, 0).abs().max().item())
