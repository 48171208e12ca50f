"""Dynamo's own account of what it has compiled."""

from __future__ import annotations

import sys

from ....runtime.activity import Compilation


def dynamo_compilations(since: float) -> list[Compilation]:
    """Each includes what its backend did at once. Dynamo remembers its last 64."""
    utils = sys.modules.get("torch._dynamo.utils")
    return [
        Compilation(
            f"Dynamo's trace of {metrics.co_name}",
            (metrics.recompile_reason or "its first call").strip().partition("\n")[0],
            metrics.start_time_us / 1e6,
            metrics.duration_us / 1e6,
        )
        for metrics in (utils.get_compilation_metrics() if utils else ())
        if metrics.is_forward and metrics.co_name and metrics.duration_us and metrics.start_time_us >= since * 1e6
    ]
