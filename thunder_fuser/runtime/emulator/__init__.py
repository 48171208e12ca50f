"""Runs the generated CUDA source on the CPU, and checks what a GPU would let pass."""

from .module import Module, configuration, configured

__all__ = ["Module", "configuration", "configured"]
