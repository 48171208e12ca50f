"""Writes the repro of a call of one fusion, under a heading that says where the fusion came from."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..debug_options import DISABLE, DUMP, ENABLE, Options
from ..ir import Graph
from ..program.sources import Line
from ..runtime import devices
from ..runtime.errors import FusionError
from ..scheduling.settings import Overrides
from ..scheduling.target import H100, Target
from .arguments import Argument, describe_all
from .call_data import TitledCall, encode
from .call_spec import CallSpec
from .script import render
from .versions import versions

_LONGEST_COMMENT = 200
_MOST_SOURCE_LINES = 30
# A script states its `device` in place of "emulator", and its `overrides` in place of "autotune". It must not wait
# for a debugger, and the other two options change no kernel.
_NOT_REPLAYED = frozenset({"emulator", "autotune", "wait_debugger", "flight_recorder", "progress"})


@dataclass(frozen=True)
class ReproWriter:
    """Holds what is the same in every repro of one fusion."""

    name: str
    graph: Graph
    device: torch.device
    backward: bool
    source_lines: Sequence[Line]

    def script(self, args: Sequence[Argument], options: Options, overrides: Overrides, **settings: Any) -> str:
        """`settings` are more fields of the `CallSpec`."""
        titled = self._titled(args, options, overrides, **settings)
        return render(titled.call, titled.title, titled.comments)

    def description(self, args: Sequence[Any], options: Options, overrides: Overrides) -> bytes:
        """The same as data, for the flight record. It takes the arguments themselves, and reads no tensor."""
        return encode(self._titled(describe_all(self.graph, args, read=False), options, overrides))

    @property
    def subject(self) -> str:
        return f"{self.name}, {'backward' if self.backward else 'forward'}"

    def _titled(self, args: Sequence[Argument], options: Options, overrides: Overrides, **settings: Any) -> TitledCall:
        call = CallSpec(
            self.graph,
            args=args,
            target=self._target(),
            device=self.device.type,
            enable=sorted(options.enable - _NOT_REPLAYED),
            disable=sorted(options.disable - _NOT_REPLAYED),
            overrides=overrides,
            **settings,
        )
        return TitledCall(call, self._title(), [*_environment_comments(options), *self._source_comments()])

    def _target(self) -> Target:
        try:
            return devices.describe(self.device)
        except FusionError:  # The call fails with this same error, and should still carry a repro.
            return replace(H100, name="a card that could not be used")

    def _title(self) -> str:
        title = self.subject
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            title += f", rank {torch.distributed.get_rank()} of {torch.distributed.get_world_size()}"
        return title

    def _source_comments(self) -> list[str]:
        if not self.source_lines:
            return []
        lines = [f"  {format_line(line)}" for line in self.source_lines]
        if len(lines) > _MOST_SOURCE_LINES:
            lines[_MOST_SOURCE_LINES:] = [f"  and {len(lines) - _MOST_SOURCE_LINES} more lines"]
        return ["Source:", *(line[:_LONGEST_COMMENT].rstrip() for line in lines)]


def _environment_comments(options: Options) -> list[str]:
    comments = [", ".join(f"{name} {version or 'none'}" for name, version in versions().items())]
    variables = {DUMP: options.dump, ENABLE: options.enable, DISABLE: options.disable}
    if settings := [f"{variable}={','.join(sorted(names))}" for variable, names in variables.items() if names]:
        comments.append(f"Options: {' '.join(settings)}")
    return comments


def format_line(line: Line) -> str:
    """With the end of the path: enough to find the file, without the name of the user's home folder."""
    file, number, text = line
    return f"{os.path.join(*Path(file).parts[-2:]) if file else '?'}:{number}: {text.strip()}"
