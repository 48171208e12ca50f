"""A checkpoint in dynamo's graph, traced in line as `thunder.jit` traces one.

Thunder would keep the body inside one symbol, where its passes see neither a write nor the ends of an autocast block.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from thunder.core import prims
from thunder.core.jit_ext import record_source_loc_in_symbol_header
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.pytree import tree_flatten, tree_map
from thunder.core.trace import get_tracectx

from ..proxies import tensors

CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint


def _checkpoint(body: Callable[..., Any], *args: Any, **_options: Any) -> Any:
    """The backward recomputes all that the body makes. Later code gets the results under new names, which are saved."""
    scope = get_tracectx().peek_scope()
    start = len(scope)
    results = body(*args)
    given = {x.name for x in tensors(tree_flatten(args)[0])}
    for bsym in scope[start:]:
        for made in tensors(bsym.flat_outs):
            if made.name not in given:
                made.tags.add(ProxyTag.RECOMPUTE_IN_BACKWARD)
    return tree_map(lambda x: _kept(x) if isinstance(x, TensorProxy) and x.name not in given else x, results)


def _kept(result: TensorProxy) -> TensorProxy:
    renamed = prims.shallow_copy(result)
    renamed.tags.intersection_update(result.tags - {ProxyTag.RECOMPUTE_IN_BACKWARD})
    return renamed


LOOKASIDES: dict[Callable[..., Any], Callable[..., Any]] = {CHECKPOINT: record_source_loc_in_symbol_header(_checkpoint)}
