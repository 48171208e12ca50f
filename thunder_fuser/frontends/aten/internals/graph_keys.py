"""Describes one of Dynamo's graphs, and the state of torch that its trace depends on. The rest is Unstorable."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._guards import TracingContext, active_fake_mode
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import _config as symbolic_config
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves

from ....runtime.fingerprint import described, refuse_patched
from ....runtime.serialization import OURS, Unstorable, is_within
from .tracing import SYMBOLIC, enabled_attention_backends

# All that these run is in their subgraphs.
_HIGHER_ORDER_OPS = ("tag_activation_checkpoint", "autograd_function_apply")
# `tensor_dict` says whether an argument keeps its address.
_METADATA = ("stack_trace", "recompute", "ac_graph_id", "custom", "tensor_dict")
_SWITCH_PREFIXES = ("TORCH_", "PYTORCH_")


def described_call(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    """All that a trace of the graph on these inputs depends on, as JSON values."""
    context = TracingContext.try_get()
    if context is None or context.fake_mode is None or context.fake_mode.shape_env is None:
        raise Unstorable("Dynamo did not make the graph")
    if context.fakify_first_call:
        raise Unstorable("DDP calls the result with fake tensors, which a cached one does not take")
    if not autograd_cache.should_use_local_autograd_cache() or autograd_cache.should_bundle_autograd_cache():
        raise Unstorable("AOTAutograd's cache is off, or is set up for precompilation")
    describer = _Describer()
    inputs = list(map(describer.input, example_inputs))
    # Torch replays only the guards on those symbols that are arguments.
    given = set(describer.symbols)
    graphs = [(name, describer.graph(part)) for name, part in module.named_modules()]
    if describer.symbols - given:
        raise Unstorable("a number depends on data, or is a float that changes")
    shape_env = context.fake_mode.shape_env
    ranges = sorted(f"{symbol} {shape_env.var_to_range[symbol]}" for symbol in given)
    guards = sorted(str(guard.expr) for guard in shape_env.guards)
    cards = sorted({str(device): _card(device) for device in describer.devices if device.type == "cuda"}.items())
    return inputs, graphs, ranges, guards, repr(shape_env.settings), cards, _modes(), library_switches()


def can_evaluate_masks() -> bool:
    """If not, a translation keeps masks that another process could drop, and so must not be stored."""
    return not active_fake_mode() and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class _Describer:
    def __init__(self) -> None:
        self.symbols: set[sympy.Basic] = set()
        self.devices: set[torch.device] = set()
        self._storages: dict[int, int] = {}
        self._text_of = cache(str)

    def input(self, given: Any) -> Any:
        if isinstance(given, torch.SymInt):
            return self._example(given)
        if type(given) not in (Tensor, torch.nn.Parameter):
            raise Unstorable(f"an input is a {type(given).__name__}")
        example = self._tensor(given)
        storage = self._storages.setdefault(given.untyped_storage()._cdata, len(self._storages))
        base = None if given._base is None else self._tensor(given._base)
        traits = given.is_leaf, given.is_inference(), given.untyped_storage().nbytes() == 0
        return (
            type(given).__name__,
            example,
            storage,
            base,
            traits,
            str(getattr(given, "grad_dtype", None) if given.is_leaf else None),
        )

    def graph(self, part: torch.nn.Module) -> Any:
        if not isinstance(part, fx.GraphModule) or "_checkpoint_context_fn" in part.meta:
            raise Unstorable("the graph calls a module, or has a checkpoint with a policy")
        numbers = {node: number for number, node in enumerate(part.graph.nodes)}

        def argument(given: Any) -> Any:
            if isinstance(given, fx.Node):
                return numbers[given]
            if isinstance(given, slice):
                return ["slice", *map(argument, (given.start, given.stop, given.step))]
            if isinstance(given, tuple | list | dict):
                return [type(given).__name__, *map(argument, given.items() if isinstance(given, dict) else given)]
            return described(given)

        return [
            (
                node.op,
                _target(part, node),
                argument((node.args, node.kwargs)),
                [self._example(example) for example in tree_leaves(node.meta.get("example_value"))],
                [repr(node.meta.get(name)) for name in _METADATA],
            )
            for node in part.graph.nodes
        ]

    def _example(self, example: Any) -> Any:
        if isinstance(example, SYMBOLIC):
            expression = example.node.expr
            self.symbols |= expression.free_symbols
            return self._text_of(expression), repr(example.node.hint)
        if isinstance(example, Tensor):
            if type(example) is not FakeTensor:
                raise Unstorable(f"the graph has a {type(example).__name__}")
            return self._tensor(example)
        return described(example)

    def _tensor(self, x: Tensor) -> Any:
        if x.layout != torch.strided or x.is_nested or x.is_quantized or x.device.type not in ("cpu", "cuda"):
            raise Unstorable("a tensor is not strided, or is on another kind of device")
        self.devices.add(x.device)
        layout = [n if type(n) is int else self._example(n) for n in (*x.shape, *x.stride(), x.storage_offset())]
        return layout, str(x.dtype), str(x.device), x.requires_grad, x.is_conj(), x.is_neg()


def _target(part: fx.GraphModule, node: fx.Node) -> Any:
    target: Any = node.target
    if node.op in ("placeholder", "output"):
        return None
    if node.op == "call_method":
        receiver = node.args[0].meta.get("example_value") if isinstance(node.args[0], fx.Node) else None
        if not isinstance(receiver, Tensor) or not hasattr(Tensor, target):
            raise Unstorable(f"{target} is no method of a tensor")
        return described(getattr(Tensor, target))
    if node.op != "call_function":
        if not isinstance(getattr(part, target, None), fx.GraphModule):
            raise Unstorable("the graph holds a tensor or another object")
        return target
    if isinstance(target, HigherOrderOperator) and target.name() in _HIGHER_ORDER_OPS:
        return target.name()
    description = described(target)
    try:
        if not is_within(getattr(target, "__module__", None) or "", (OURS,)):
            autograd_cache.check_node_safe(node)  # Some of torch's own functions read tables of this process.
    except autograd_cache.BypassAOTAutogradCache as reason:
        raise Unstorable(str(reason)) from None
    return description


def _modes() -> Any:
    refuse_patched(torch, torch.nn.functional, Tensor)
    function_modes = torch.overrides._get_current_function_mode_stack()
    if torch._C._len_torch_dispatch_stack() or any(type(mode) is not DeviceContext for mode in function_modes):
        raise Unstorable("a mode of the user's is active")
    if torch._C._functorch.peek_interpreter_stack() is not None:
        raise Unstorable("one of torch.func's transforms is active")
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks and any(isinstance(hook, fx.GraphModule) for hook in hooks):
        raise Unstorable("AOTAutograd inlines the hooks for saved tensors")
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    return repr(
        (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch._C._is_view_replay_enabled(),
            torch.autograd.forward_ad._current_level,
            autocast,
            torch.is_autocast_cache_enabled(),
            torch.get_deterministic_debug_mode(),
            torch._C._get_deterministic_fill_uninitialized_memory(),
            torch.get_default_dtype(),
            [mode.device for mode in function_modes],
            [sorted(each.get_config_copy().items()) for each in (config, symbolic_config)],
            sorted(item for item in os.environ.items() if item[0].startswith(_SWITCH_PREFIXES)),
        )
    )


def library_switches() -> str:
    """The switches by which an op such as attention, batch norm or einsum chooses other ops when it is traced."""
    backends = torch.backends
    return repr(
        (
            enabled_attention_backends(),
            backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
            (backends.cudnn.enabled, backends.cudnn.deterministic, backends.cudnn.benchmark),
            (backends.mkldnn.enabled, backends.cpu.get_cpu_capability()),
            (backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        )
    )


def _card(device: torch.device) -> Any:
    card = torch.cuda.get_device_properties(device)
    return card.name, card.major, card.minor, torch.cuda.current_device(), torch.backends.cudnn.version()
