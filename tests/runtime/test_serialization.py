"""What the disk cache holds comes back the same, and can name nothing outside its vocabulary."""

import json
import math
import operator
import struct
from collections import defaultdict
from functools import partial

import pytest
import torch

from thunder_fuser.codegen.kernel_plan import Buffer
from thunder_fuser.runtime.serialization import Unstorable, Vocabulary, dumps, loads

VOCABULARY = Vocabulary(("thunder_fuser.codegen.kernel_plan",), (operator.add,))


def copied(*things):
    return loads(dumps(things, VOCABULARY), tuple, VOCABULARY)


def test_values_keep_their_types():
    things = (True, 1, 1.0, -0.0, 2**70, 1 - 2j, "1", None, ..., slice(1, None), [(), {1: {2}}], torch.Size([3]))
    things += (torch.int8, torch.channels_last, torch.device("cuda", 1), torch.ops.aten.mm.default, operator.add)
    things += (defaultdict(list, {1: [2]}),)
    assert repr(copied(*things)) == repr(things)
    assert struct.pack("3d", *copied(math.nan, -math.nan, -math.inf)) == struct.pack(
        "3d", math.nan, -math.nan, -math.inf
    )


def test_objects_keep_their_identities():
    a, b = (Buffer("in0", (4,), (1,), torch.int8) for _ in "ab")
    first, second, third = copied(a, b, a)
    assert first is third and first is not second and vars(first) == vars(a)


def test_a_tensor_keeps_its_layout_and_identity():
    tensor = torch.arange(12, dtype=torch.bfloat16).view(3, 4)[1:, ::2].t()
    first, second = copied(tensor, tensor)
    assert first is second
    torch.testing.assert_close(first, tensor, check_stride=True, rtol=0, atol=0)


@pytest.mark.parametrize("thing", [lambda: 0, operator.sub, torch.load, Vocabulary(()), partial(print), b"bytes"])
def test_anything_else_is_unstorable(thing):
    with pytest.raises(Unstorable):
        dumps(thing, VOCABULARY)


def test_deep_nesting_is_unstorable():
    nested = ()
    for _ in range(10**4):
        nested = (nested,)
    with pytest.raises(Unstorable):
        dumps(nested, VOCABULARY)


@pytest.mark.parametrize(
    ("forms", "item"),
    [
        ([], ["named", "posix:system"]),
        ([], ["named", "torch.serialization:load"]),
        ([], ["named", "thunder_fuser.runtime.disk_cache:write"]),
        ([], ["named", "thunder_fuser.codegen.kernel_plan:replace"]),
        ([], ["torch", "load"]),
        ([], ["op", "aten", "mm", "__class__"]),
        ([], ["op", "profiler", "_record_function_enter", "default"]),
        ([], ["again", 7]),
        ([], ["unknown"]),
        ([["subprocess:Popen", []]], ["object", 0]),
        ([["thunder_fuser.runtime.plan:Plan", []]], ["object", 0]),
    ],
)
def test_text_that_names_anything_else_is_a_miss(forms, item):
    assert loads(json.dumps([[], ["tuple", 1]]).encode(), tuple, VOCABULARY) == (1,)
    assert loads(json.dumps([forms, ["tuple", item]]).encode(), tuple, VOCABULARY) is None
