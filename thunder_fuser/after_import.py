"""Runs a function once a module has been imported. The import hook is shared with the cures for a newer torch."""

from _thunder_fuser_compat import after_import

__all__ = ["after_import"]
