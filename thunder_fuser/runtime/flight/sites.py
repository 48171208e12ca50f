"""What an executable records when it meets new argument layouts: their compilation, and then each launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from ...debug_options import Options
from ...ir import Graph
from ...scheduling.settings import Overrides
from ..layouts import Layouts
from . import recorder
from .layout import NUMBERS, Stage

# It takes a call's arguments, options and overrides, and returns a description that only `diagnostics` can read.
Describe = Callable[[Sequence[Any], Options, Overrides], bytes]


def recorded_scalars(graph: Graph, layouts: Layouts) -> dict[int, str]:
    """The position of each argument whose value a slot holds, with its type in the letters of `struct`."""
    by_value = [position for position, layout in enumerate(layouts) if layout is None][:NUMBERS]
    return {position: "d" if graph.inputs[position].dtype.is_floating_point else "q" for position in by_value}


class Sites:
    """The two places at which one plan writes to the flight record: `compiling` and `launches`.

    Without `describe`, or with the recorder off, it records nothing.
    """

    def __init__(self, describe: Describe | None, args: Sequence[Any], options: Options) -> None:
        self._describe = None if "flight_recorder" in options.disable else describe
        self._args, self._options = args, options
        self._without_overrides = self._description({})

    @contextmanager
    def compiling(self) -> Iterator[list[Future[Any]]]:
        """The compilation counts as unfinished until the futures that the block adds to the list are done too."""
        description = self._without_overrides
        mark = recorder.call_site(description, Stage.COMPILING)() if description else None
        futures: list[Future[Any]] = []
        yield futures

        def finish_if_all_are_done(_: object = None) -> None:
            if mark is not None and all(future.done() for future in futures):
                recorder.finish(mark)

        for future in futures:
            future.add_done_callback(finish_if_all_are_done)
        finish_if_all_are_done()

    def launches(
        self, graph: Graph, layouts: Layouts, overrides: Overrides, symbol_count: int | None = None
    ) -> recorder.Begin | None:
        """What a launcher calls first. That of a range passes `symbol_count` values ahead of the scalars."""
        description = self._description(overrides) if overrides else self._without_overrides
        letters = "q" * (symbol_count or 0) + "".join(recorded_scalars(graph, layouts).values())
        stage = Stage.LAUNCHING if symbol_count is None else Stage.LAUNCHING_RESIZED
        return recorder.call_site(description, stage, letters[:NUMBERS]) if description else None

    def _description(self, overrides: Overrides) -> bytes | None:
        try:
            return self._describe(self._args, self._options, overrides) if self._describe else None
        except (TypeError, ValueError) as error:  # An op of an extension may have an attribute that JSON cannot hold.
            recorder.warn(error)
            return None
