"""ATen ops as ops of a program. What has no entry here may still have a decomposition into entries."""

from . import elementwise, factories, foreach, indexing, reductions, shapes, windows  # noqa: F401 (they fill the table)
from .table import OpTranslation, translation_for

__all__ = ["OpTranslation", "translation_for"]
