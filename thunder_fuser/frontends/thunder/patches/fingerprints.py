"""Checksums of the functions of Thunder's that the patches assume.

They are taken from the source files, so that a module can be checked before anyone has imported it.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import thunder

VERSION = "0.2.6"
FINGERPRINTS: dict[str, str] = {
    "__init__.py:_with_cache_info_ctx": "a7160235",
    "__init__.py:jit": "a59455db",
    "clang/__init__.py:_elementwise_binary_wrapper": "1466c829",
    "clang/__init__.py:floor_divide": "14106c30",
    "clang/__init__.py:getitem": "238e241a",
    "clang/__init__.py:where": "ed143aa3",
    "clang/utils.py:maybe_broadcast_impl": "be12e665",
    "core/interpreter.py:InterpreterRuntimeCtx": "30eb822f",
    "core/interpreter.py:MutMappingWrapperMethods": "5262551d",
    "core/interpreter.py:WrappedValue": "552f2486",
    "core/interpreter.py:_binary_op": "914681c0",
    "core/interpreter.py:_call_dispatch": "1abba03f",
    "core/interpreter.py:interpret": "d3eb6a81",
    "core/jit_ext.py:JitCtx": "d6dbd860",
    "core/jit_ext.py:_infer_name_postfix_from_provenance": "5e8545c3",
    "core/jit_ext.py:build_value_from_wrapped": "ea79f020",
    "core/jit_ext.py:general_jit_lookaside": "1e43d70d",
    "core/jit_ext.py:thunder_general_jit": "69852592",
    "core/jit_ext.py:unpack_inputs": "152ac983",
    "core/module.py:ThunderModule": "094730da",
    "core/trace.py:TraceCtx": "cc071f3c",
    "core/trace_interpreter.py:interpret_trace": "30bffdf9",
    "core/transforms.py:_get_gradfn_and_executor": "8e91952f",
    "core/update_aliases.py:_is_inplace_op": "de92e03f",
    "core/update_aliases.py:insert_alias_updates": "9459a72e",
    "core/update_aliases.py:replace_args_with_alias_map": "20ef3f49",
    "core/utils.py:AutocastStack": "8701874b",
    "core/utils.py:elementwise_type_promotion": "062f369d",
    "core/vjp_utils.py:make_aug_forward_and_backward": "aacc918d",
    "dynamo/compiler.py:ThunderCompiler": "adca6fd7",
    "dynamo/splitter.py:_splitter": "deda4e17",
    "dynamo/utils.py:_get_example_input_tensor_metadata": "1e1574ee",
    "dynamo/utils.py:checkpoint_converter": "faef933c",
    "dynamo/utils.py:get_nodes_in_unsupported_ctx_regions": "f20c889b",
    "dynamo/utils.py:get_proxy_inputs_from_node": "d651e695",
    "dynamo/utils.py:is_node_supported_by_thunder": "735e0b12",
    "dynamo/utils.py:try_execute_thunder_symbol": "d3b2abd7",
    "executors/data_dependent_partition.py:consecutive_fusion": "25dce4f0",
    "executors/torch_autograd.py:connect_to_autograd": "39e66ee6",
    "executors/torchex.py:no_autocast": "867041d6",
    "torch/__init__.py:_copy_": "acf0fcb3",
    "torch/__init__.py:copy_": "8ff69ff1",
    "torch/__init__.py:floor_divide": "73970cda",
    "torch/__init__.py:getitem": "50674a5b",
    "torch/langctx.py:TorchCtx": "ce5e8cc4",
    "transforms/autodiff.py:grad_transform_on_trace": "48201ab5",
    "transforms/autodiff.py:split_into_forward_and_backward": "3e6e6be7",
    "transforms/cudagraph.py:CUDAGraphRunner": "2243b1a4",
    "transforms/cudagraph.py:CUDAGraphTransform": "a45169cf",
}


@cache
def fingerprint(function: str) -> str | None:
    """The checksum of the function or class named as `file:name`, or None if there is none."""
    file, _, name = function.partition(":")
    try:
        source = Path(thunder.__path__[0], file).read_text(encoding="utf-8")
    except OSError:
        return None
    text = definition(source, name)
    return text and f"{zlib.crc32(text.encode()):08x}"


def definition(source: str, name: str) -> str | None:
    """A definition goes on while its lines are empty, are indented, or close its signature."""
    found = re.search(rf"\n(?:def|class) {name}\b.*\n(?:(?:[ )].*)?\n)*", source)
    return found and found.group().strip()


def difference(functions: Iterable[str]) -> str | None:
    """How this Thunder differs from the one that the patches were written for."""
    if thunder.__version__ != VERSION:
        return f"Thunder's version is {thunder.__version__}, not {VERSION}"
    for function in functions:
        if (found := fingerprint(function)) != FINGERPRINTS[function]:
            return f"thunder/{function} " + (f"has been changed (its checksum is {found})" if found else "is missing")
    return None
