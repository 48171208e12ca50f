"""The commands of `thunder-fuser`, which lead from the log of a crash to a small bug report."""

from collections.abc import Callable

Warn = Callable[[str], None]  # It writes a message to standard error.


class UsageError(Exception):
    """A command cannot do what it was asked. The message says why, and needs no traceback."""
