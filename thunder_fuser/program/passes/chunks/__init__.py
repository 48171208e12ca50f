"""Runs a linear layer and the loss behind it in chunks of rows, so that the logits never exist whole.

    forward:  z = call product(x, w)              forward:  for each chunk of x:
              loss = f(z)                                     z = call product(x_i, w);  rows_i = f(z)
    backward: dz = df(z) * grad          ->                   z = write(df(z), z)
              dx = call product(dz, w)                        dx_i = call product(z, w);  dw += call product(z, x_i)
              dw = call product(dz, x)            backward: dx * grad, dw * grad

The pass knows no loss by name. It takes any work on a product that treats each row by itself, and that ends in numbers
for each row or in the product's gradients. The loop is unrolled, so its kernels are ordinary fusions that share plans.
"""

from __future__ import annotations

from contextlib import suppress

from .... import debug_options
from ...dataflow import downstream
from ...statements import Product, Program
from ..cse import eliminate_common_subexpressions
from ..dead_code import remove_dead_code
from .gradients import with_early_gradients, with_logits_again
from .logits import LogitsFlow, Readers
from .loop import in_chunks
from .rows import NotRowwise
from .sizing import Bounds, chunk_bounds, may_be_large


def chunk_losses(program: Program) -> Program:
    if "chunked_loss" in debug_options.current().disable:
        return program
    # A checkpoint puts layers into the backward too, so the direction does not tell them from gradients.
    gradients = downstream(program.backward, program.cotangents)
    layers = [s for s in program.statements if isinstance(s, Product) and gradients.isdisjoint(s.results)]
    if not (candidates := list(filter(may_be_large, layers))):
        return program
    readers, layer_ids = Readers(program), {layer.id for layer in layers}
    for candidate in candidates:
        with suppress(NotRowwise):
            if (flow := LogitsFlow(readers.current(candidate), readers, layer_ids)).is_loss:
                program = remove_dead_code(_chunked(program, flow))
                readers = Readers(program)
    return program


def _chunked(program: Program, flow: LogitsFlow) -> Program:
    product, bounds = flow.product, chunk_bounds(flow)
    if all(statement.backward == product.backward for statement in flow.statements):
        return in_chunks(program, product, bounds)
    with suppress(NotRowwise):
        return _merged_in_chunks(with_early_gradients(program, flow), product, bounds)
    program, again = with_logits_again(program, flow)
    return _merged_in_chunks(in_chunks(program, product, bounds), again, bounds)


def _merged_in_chunks(program: Program, product: Product, bounds: Bounds) -> Program:
    """Work has moved to the product's direction, which may then pad the weight twice."""
    program = eliminate_common_subexpressions(program)
    return in_chunks(program, Readers(program).current(product), bounds)
