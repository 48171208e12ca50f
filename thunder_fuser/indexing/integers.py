"""Rounding and bounding of integers."""

from __future__ import annotations


def ceil_div(a: int, b: int) -> int:
    """`b` is positive. This is the form that torch gives to symbolic sizes too."""
    return (a + b - 1) // b


def next_power_of_two(at_least: int) -> int:
    """The smallest power of two that is not below `at_least`."""
    return 1 << max(at_least - 1, 0).bit_length()


def previous_power_of_two(at_most: int) -> int:
    """The largest power of two that is not above `at_most`, or 0 for 0."""
    return next_power_of_two(at_most + 1) // 2


def clamp(value: int, low: int, high: int) -> int:
    """`low` wins if the bounds cross."""
    return max(low, min(value, high))
