"""Rounding and bounding of plain integers."""

from __future__ import annotations


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
