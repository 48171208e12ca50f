"""Functions that move the patches of an image into its channels, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F

from ..indexing.sizes import is_integer
from ..program.ops import CONTIGUOUS, SUGGESTED
from .parsing import composite_of_parsed, per_axis
from .sliding import Sliding, added_back, sliding, taps_in, windowed
from .table import Differentiable, composite, is_float
from .values import Traced


def _regrouped(x: Traced, kept: int, split: Sequence[int], order: Sequence[int], merged: Sequence[int]) -> Traced:
    """All but the first `kept` axes are seen as `split`, put in `order`, and seen as `merged`."""
    outer = x.shape[:kept]
    permuted = x.reshape((*outer, *split)).apply("permute", order=(*range(kept), *(kept + axis for axis in order)))
    return permuted.reshape((*outer, *merged))


def _shuffled(x: Traced, factor: int) -> Traced:
    channels, height, width = x.shape[-3] // (factor * factor), *x.shape[-2:]
    split, merged = (channels, factor, factor, height, width), (channels, height * factor, width * factor)
    return _regrouped(x, x.ndim - 3, split, (0, 3, 1, 4, 2), merged)


def _unshuffled(x: Traced, factor: int) -> Traced:
    channels, height, width = x.shape[-3], x.shape[-2] // factor, x.shape[-1] // factor
    split, merged = (channels, height, factor, width, factor), (channels * factor * factor, height, width)
    return _regrouped(x, x.ndim - 3, split, (0, 2, 4, 1, 3), merged)


def _as_shuffled(x: Traced, a: Traced) -> Traced:
    return x.clone().laid_out(SUGGESTED if a.device.type == "cpu" and a.ndim == 4 else CONTIGUOUS, a)


def _has_factor(a: Traced, factor: Any) -> bool:
    return a.numel > 0 and a.ndim >= 3 and is_integer(factor) and factor > 0


def _can_shuffle(input: Traced, upscale_factor: Any) -> bool:
    return _has_factor(input, upscale_factor) and input.shape[-3] % (upscale_factor * upscale_factor) == 0


def _can_unshuffle(input: Traced, downscale_factor: Any) -> bool:
    return _has_factor(input, downscale_factor) and all(size % downscale_factor == 0 for size in input.shape[-2:])


@composite(F.pixel_shuffle, applies=_can_shuffle)
def _pixel_shuffle(input: Traced, upscale_factor: int) -> Differentiable:
    return _as_shuffled(_shuffled(input, upscale_factor), input), lambda g: [(input, _unshuffled(g, upscale_factor))]


@composite(F.pixel_unshuffle, applies=_can_unshuffle)
def _pixel_unshuffle(input: Traced, downscale_factor: int) -> Differentiable:
    result = _as_shuffled(_unshuffled(input, downscale_factor), input)
    return result, lambda g: [(input, _shuffled(g, downscale_factor))]


def _as_columns(image: Traced, windows: Sequence[Sliding]) -> Traced:
    (down, across), patches, kept = windows, windowed(image, windows), image.ndim - 3
    merged = image.shape[kept] * taps_in(windows), down.count * across.count
    return _regrouped(patches, kept, patches.shape[kept:], (0, 3, 4, 1, 2), merged)


def _as_image(columns: Traced, windows: Sequence[Sliding]) -> Traced:
    (down, across), channels = windows, columns.shape[-2] // taps_in(windows)
    split = channels, down.size, across.size, down.count, across.count
    paired = channels, down.count, down.size, across.count, across.size
    return added_back(_regrouped(columns.widened(), columns.ndim - 2, split, (0, 3, 1, 4, 2), paired), windows)


def _patches(shape: Sequence[int], size: Any, dilation: Any, padding: Any, stride: Any) -> list[Sliding] | None:
    """Unlike pooling, these functions take no sequence of one number."""
    if any(isinstance(given, Sequence) and len(given) != 2 for given in (size, dilation, padding, stride)):
        return None
    return sliding(tuple(shape), 2, size, stride, padding, dilation)


def _parsed_unfold(
    input: Traced, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> tuple[Traced, list[Sliding]] | None:
    if not is_float(input) or input.ndim not in (3, 4):
        return None
    return (input, windows) if (windows := _patches(input.shape, kernel_size, dilation, padding, stride)) else None


def _unfold(a: Traced, windows: Sequence[Sliding]) -> Differentiable:
    return _as_columns(a, windows).clone().laid_out(), lambda g: [(a, _as_image(g, windows))]


def _parsed_fold(
    input: Traced, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> tuple[Traced, list[Sliding]] | None:
    plane = None if isinstance(output_size, Sequence) and len(output_size) != 2 else per_axis(output_size, 2)
    if not is_float(input) or input.ndim not in (2, 3) or not plane or min(plane) < 1:
        return None
    windows = _patches((*input.shape[:-1], *plane), kernel_size, dilation, padding, stride)
    if not windows or input.shape[-2] % taps_in(windows) or input.shape[-1] != windows[0].count * windows[1].count:
        return None
    return input, windows


def _fold(a: Traced, windows: Sequence[Sliding]) -> Differentiable:
    return _as_image(a, windows).to(a.dtype).clone().laid_out(), lambda g: [(a, _as_columns(g, windows))]


composite_of_parsed(_parsed_unfold, _unfold, F.unfold)
composite_of_parsed(_parsed_fold, _fold, F.fold)
