"""The commands of `thunder-fuser`, which lead from the log of a crash to a small bug report."""


class UsageError(Exception):
    """A command cannot do what it was asked. The message says why, and needs no traceback."""
