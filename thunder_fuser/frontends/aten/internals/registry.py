"""Dynamo's table of backends."""

from __future__ import annotations

from importlib.metadata import EntryPoint


def add_entry_point(name: str, target: str) -> None:
    """Does what installing the package does, for a clone that is only on the path. Nothing is loaded yet."""
    from torch._dynamo.backends import registry

    registry._BACKENDS.setdefault(name, EntryPoint(name, target, "torch_dynamo_backends"))
