"""The parts of `thunder_fuser.profile()`: its rows, how they come from torch's profiler, and their table."""
