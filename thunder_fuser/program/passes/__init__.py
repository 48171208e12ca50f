"""The passes, each a function from a program to a program, and their order."""

from __future__ import annotations

from collections.abc import Callable

from ..statements import Program
from .aliases import resolve_aliases
from .attention import (
    drop_unread_attention_gradients,
    fold_constant_masks,
    lay_out_masks,
    reuse_attention_with_dropout,
    share_additive_masks,
)
from .buffers import snapshot_buffers
from .checkpoints import recompute_checkpoints
from .chunks import chunk_losses
from .chunks.headroom import make_room_for_sums
from .counts import order_after_counts
from .cse import eliminate_common_subexpressions
from .dead_code import remove_dead_code
from .directions import split_directions
from .draws import seed_draws
from .functionalize import functionalize_writes
from .in_place import scatter_in_place
from .layouts import relax_unseen_layouts
from .outer_products import multiply_outer_products
from .padded_products import pad_products
from .partition import form_regions
from .permutations import gather_through_permutations
from .rematerialize import rematerialize
from .snapshots import snapshot_overwritten_values
from .write_order import order_writes

Pass = Callable[[Program], Program]

PASSES: tuple[Pass, ...] = (
    recompute_checkpoints,  # First, while each statement still has the direction that the frontend gave it.
    split_directions,
    multiply_outer_products,
    pad_products,
    seed_draws,
    reuse_attention_with_dropout,
    relax_unseen_layouts,  # Before the writes, so that a read only for strides does not keep one.
    functionalize_writes,
    scatter_in_place,
    snapshot_overwritten_values,
    resolve_aliases,  # After the snapshots, which tell a tensor's versions apart by the aliases.
    remove_dead_code,
    eliminate_common_subexpressions,
    drop_unread_attention_gradients,
    fold_constant_masks,
    lay_out_masks,
    share_additive_masks,
    gather_through_permutations,
    remove_dead_code,
    snapshot_buffers,
    chunk_losses,
    order_writes,  # The passes after it move statements, and keep to this order.
    order_after_counts,
    form_regions,
    rematerialize,
    remove_dead_code,
    make_room_for_sums,  # Last, when it is known what the backward saves.
)


def run_passes(program: Program, observe: Callable[[str, Program], None] | None = None) -> Program:
    """From a frontend's program to one with regions. `observe` gets the name and the result of each pass."""
    for transform in PASSES:
        program = transform(program)
        if observe is not None:
            observe(transform.__name__, program)
    return program
