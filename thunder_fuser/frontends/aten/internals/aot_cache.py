"""Takes from AOTAutograd's cache what rebuilds its wrappers around a compiled graph, and gives that back later.

Torch makes the entry, rebuilds the wrappers and replays the guards on sizes. But its key describes Inductor, and it
keeps pickles without checksums in a folder that others may write. So for one call we stand in for its key and files.

With a torch that lacks what this needs, importing it fails, and the backend then traces every graph.
"""

from __future__ import annotations

import ast
import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

from torch import SymBool, SymFloat, SymInt
from torch._C import _functionalization
from torch._dynamo.convert_frame import compile_lock
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._inductor.output_code import OutputCode
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

WRAPPER_PACKAGES = ("torch._functorch._aot_autograd", __name__)
# An entry notes the type of each output, and how each view is undone.
WRAPPER_TYPES = (FakeTensor, FunctionalTensor, SymBool, SymFloat, SymInt, vars(_functionalization)["InverseReturnMode"])
_CACHE = autograd_cache.AOTAutogradCache
# Torch's functions that make the key, read an entry and write one.
_DIVERTED = [
    (owner, name, getattr(owner, name))
    for owner, name in ((autograd_cache, "autograd_cache_key"), (_CACHE, "_lookup"), (_CACHE, "save"))
]
_ONLY_FOR_LOGS = ("aot_joint_graph_str", "aot_forward_graph_str", "aot_backward_graph_str")
# The only names that the text of a stored guard may use.
_IN_GUARDS = "L abs float int max min round math math.ceil math.floor math.trunc torch torch.sym_float"


@dataclass
class Wrappers:
    """Torch's entry, in a form that can be stored."""

    entry: Any
    may_lack_cotangents: bool = False


class Exchange:
    """One call of AOTAutograd. It is given `wrappers` from the disk. Afterwards it has those of any new trace."""

    def __init__(self, key: str, wrappers: Wrappers | None = None) -> None:
        self.key, self.wrappers = key, wrappers
        self.fake_inputs: Sequence[Any] = ()
        self._contexts = TracingContext.get(), CompileContext.try_get()

    @staticmethod
    def asking_the_cache(compiler: Callable[..., Any]) -> Any:
        """AOTAutograd uses its cache only for a compiler of this type."""
        return SerializableAOTDispatchCompiler(OutputCode, compiler)

    @contextmanager
    def active(self, inference: Any, forward: Any, backward: Any) -> Iterator[None]:
        """The three functions run the graph, each on one list of arguments."""
        found, self.wrappers = self.wrappers, None
        for function in (inference, forward, backward):
            function._fx_graph_cache_key = self.key  # Without one, torch makes no entry.

        def key_of(_: Any, fake_inputs: Sequence[Any], *others: Any, **more: Any) -> tuple[str, list[str]]:
            self.fake_inputs = list(fake_inputs)
            return self.key, []

        def look_up(*_: Any, **more: Any) -> Any:
            with suppress(Exception):
                if found and _is_arithmetic(found.entry.guards_expr or "True"):
                    return _runnable(found.entry, inference, forward, backward), b""
            return None

        def save(_: str, entry: Any, *others: Any, **more: Any) -> None:
            with suppress(Exception):
                # Where inputs that share memory are written, AOTAutograd adds guards that its entry does not have.
                if not self._contexts[0].guards_context.aotautograd_guards:
                    self.wrappers = Wrappers(_storable(entry))

        with ExitStack() as stack:
            for (owner, name, original), ours in zip(_DIVERTED, (key_of, look_up, save), strict=True):
                stack.enter_context(mock.patch.object(owner, name, _in_this_thread(ours, original)))
            yield

    @contextmanager
    def as_when_compiling(self) -> Iterator[None]:
        """For a trace after Dynamo has finished. Its symbols have the values of the first call, which the key has.

        So the trace needs no guard on sizes but those that the entry has replayed.
        """
        with compile_lock, tracing(self._contexts[0]), compile_context(self._contexts[1]):
            yield


def _in_this_thread(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor may save a backward in another thread meanwhile."""
    thread = threading.get_ident()
    return lambda *args, **kwargs: (ours if threading.get_ident() == thread else original)(*args, **kwargs)


def _is_arithmetic(guards: str) -> bool:
    """Torch hands this text to `eval`."""
    nodes = ast.walk(ast.parse(guards, mode="eval"))
    names = {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
    return names <= set(_IN_GUARDS.split())


def _storable(entry: Any) -> Any:
    config = copy.copy(entry.sanitized_aot_config)
    for name in ("aot_autograd_arg_pos_to_source", "precompile_backend_id"):  # Only tracing needs them.
        object.__setattr__(config, name, None)
    entry = replace(entry, sanitized_aot_config=config, serialized_bw_module=None, **dict.fromkeys(_ONLY_FOR_LOGS))
    return _with_views(entry, lambda view: (type(view).__name__, view.as_tuple()))


def _runnable(entry: Any, inference: Any, forward: Any, backward: Any) -> Any:
    entry = _with_views(entry, lambda view: _view_step(*view))
    if entry.compiled_bw is None:
        return replace(entry, compiled_fw=_loading(entry.compiled_fw, inference))
    return replace(
        entry, compiled_fw=_loading(entry.compiled_fw, forward), compiled_bw=_loading(entry.compiled_bw, backward)
    )


def _view_step(name: str, fields: tuple[Any, ...]) -> Any:
    kind = getattr(_functionalization, name)
    if not issubclass(kind, _functionalization.ViewMeta):
        raise TypeError(f"{name} is no step of a view")
    return kind(fields)


def _loading(direction: Any, function: Any) -> Any:
    """Torch's own would look for Inductor's code."""
    direction = copy.copy(direction)
    direction.load = direction.post_compile = lambda *_: function
    return direction


def _with_views(entry: Any, convert: Callable[[Any], Any]) -> Any:
    """An output that is a view is made again from its base, by steps that are objects of C++."""

    def converted(output: Any) -> Any:
        if (views := copy.copy(output.view_meta_sequence)) is None:
            return output
        views.sequence, views.metadata = list(map(convert, views.sequence)), None
        return replace(output, view_meta_sequence=views)

    metadata = copy.copy(entry.runtime_metadata)
    metadata.output_info = list(map(converted, metadata.output_info))
    return replace(entry, runtime_metadata=metadata)
