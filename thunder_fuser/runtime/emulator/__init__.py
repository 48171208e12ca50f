"""Runs the generated CUDA source on the CPU, and catches faults that a GPU would not report."""

from .module import Module, configuration, configured

__all__ = ["Module", "configuration", "configured"]
