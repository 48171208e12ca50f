"""Describes an installed GPU as a `Target`."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from typing import Any

import torch

from ...codegen.kernel_plan import Launch
from ...debug_options import current
from ...scheduling.target import PORTABLE_CLUSTER, Target
from .. import disk_cache
from ..errors import FusionError
from . import driver, nvrtc

OLDEST_ARCH = 80
_EMPTY_KERNEL = 'extern "C" __global__ void empty() {}'


def describe(device: torch.device) -> Target:
    driver.start()
    if not torch.cuda.is_available():
        raise FusionError("torch cannot use the GPU. Install a CUDA build of torch that the NVIDIA driver supports.")
    card: Any = torch.cuda.get_device_properties(device)  # torch's type stub lacks some of its fields.
    arch = 10 * card.major + card.minor
    if arch < OLDEST_ARCH:
        raise FusionError(
            f"the {card.name} is too old: it is sm_{arch}, and thunder_fuser needs sm_{OLDEST_ARCH} (Ampere) or newer. "
            "Use a newer card, or leave fuser_ex out of the executors."
        )
    target = Target(
        card.name,
        arch,
        card.multi_processor_count,
        card.shared_memory_per_block_optin,
        card.shared_memory_per_multiprocessor,
        card.L2_cache_size,
        card.max_threads_per_multi_processor,
        card.regs_per_multiprocessor,
    )
    if target.max_cluster == 1:
        return target
    index = torch.cuda.current_device() if device.index is None else device.index
    return dataclasses.replace(target, cluster_limit=_cluster_limit(target, index))


@functools.cache
def _cluster_limit(card: Target, device_index: int) -> int:
    """The largest cluster that any kernel can use on this device.

    The driver answers only for a given kernel, so we ask about the worst case, whose blocks each fill an SM.
    """
    compiled = nvrtc.compile_source(_EMPTY_KERNEL, card.arch, cached=disk_cache.is_used(current()))
    module = driver.Module(compiled.cubin, device_index)
    launch = Launch("empty", PORTABLE_CLUSTER * card.sms, card.max_threads, card.shared_per_block, 1, ())
    try:
        blocks = module.largest_cluster(launch)
    except FusionError as error:
        warnings.warn(f"thunder_fuser will use no clusters on the {card.name}, since {error}", stacklevel=2)
        return 1
    return 1 << (min(max(blocks, 1), PORTABLE_CLUSTER).bit_length() - 1)
