"""Writes the repro of a call of one fusion, under a heading that says where the fusion came from."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..debug_options import DISABLE, DUMP, ENABLE, Options
from ..ir import Graph
from ..runtime import devices
from ..runtime.errors import FusionError
from ..scheduling.settings import Override
from ..scheduling.target import H100, Target
from .arguments import Argument
from .call_spec import CallSpec
from .script import render
from .versions import versions

_LONGEST_COMMENT = 200
_MOST_SOURCE_LINES = 30
# A script has `device` in place of the first and `overrides` in place of the second, and must not wait for a debugger.
_NOT_REPLAYED = frozenset({"emulator", "autotune", "wait_debugger"})


@dataclass(frozen=True)
class ReproWriter:
    """Holds what is the same in every repro of one fusion."""

    name: str
    graph: Graph
    device: torch.device
    backward: bool
    source_lines: Sequence[tuple[str, int, str]]  # The file, number and text of each line of the user's code.

    def script(
        self,
        args: Sequence[Argument],
        options: Options,
        overrides: Mapping[int, Override],
        *,
        with_saved_inputs: bool = False,
    ) -> str:
        call = CallSpec(
            self.graph,
            args=args,
            target=self._target(),
            device=self.device.type,
            enable=sorted(options.enable - _NOT_REPLAYED),
            disable=sorted(options.disable),
            overrides=overrides,
            saved_inputs=Path() if with_saved_inputs else None,
        )
        return render(call, self._title(), [*_environment_comments(options), *self._source_comments()])

    def _target(self) -> Target:
        try:
            return devices.describe(self.device)
        except FusionError:  # The call fails with this same error, and should still carry a repro.
            return replace(H100, name="a card that could not be used")

    def _title(self) -> str:
        title = f"{self.name}, {'backward' if self.backward else 'forward'}"
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            title += f", rank {torch.distributed.get_rank()} of {torch.distributed.get_world_size()}"
        return title

    def _source_comments(self) -> list[str]:
        if not self.source_lines:
            return []
        lines = [f"  {_short_path(file)}:{number}: {text.strip()}" for file, number, text in self.source_lines]
        if len(lines) > _MOST_SOURCE_LINES:
            lines[_MOST_SOURCE_LINES:] = [f"  and {len(lines) - _MOST_SOURCE_LINES} more lines"]
        return ["Source:", *(line[:_LONGEST_COMMENT].rstrip() for line in lines)]


def _environment_comments(options: Options) -> list[str]:
    comments = [", ".join(f"{name} {version or 'none'}" for name, version in versions().items())]
    variables = {DUMP: options.dump, ENABLE: options.enable, DISABLE: options.disable}
    if settings := [f"{variable}={','.join(sorted(names))}" for variable, names in variables.items() if names]:
        comments.append(f"Options: {' '.join(settings)}")
    return comments


def _short_path(file: str) -> str:
    """The end of the path: enough to find the file, without the name of the user's home folder."""
    return os.path.join(*Path(file).parts[-2:]) if file else "?"
