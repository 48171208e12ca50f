"""From a log to a small bug report: the work behind the commands of `thunder-fuser`."""


class UsageError(Exception):
    """A command cannot do what it was asked. The message says why, and needs no traceback."""
