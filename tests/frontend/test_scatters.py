"""The gradients of indirect loads, where many loads read one element."""

import pytest
import torch
import torch.nn.functional as F

from tests.frontend.support import assert_as_accurate_as_eager, assert_matches_eager, fx, jit, observe, randn, work
from thunder_fuser import fusions

LOADS = {
    "rows": lambda table, index: table[index],
    "rows by a matrix": lambda table, index: table[index.view(2, -1)],
    "columns": lambda table, index: table[:, index],
    "elements": lambda table, index: table[index, index.flip(0)],
    "behind a slice": lambda table, index: table[1:, None, index],
    "from the end": lambda table, index: table[index - 4],
    "index_select": lambda table, index: table.index_select(1, index),
    "gather": lambda table, index: table.gather(0, index.view(-1, 8)),
    "take_along_dim": lambda table, index: table.take_along_dim(index.view(-1, 1), 0),
    "embedding": lambda table, index: F.embedding(index, table),
}


@pytest.mark.parametrize("name", LOADS)
def test_a_16_bit_gradient_of_thousands_of_repeats_is_as_accurate_as_eagers(name, device):
    table, index = randn(device, 4, 8, dtype=torch.bfloat16), torch.randint(4, (8192,), device=device)
    assert_as_accurate_as_eager(lambda table, index: LOADS[name](table, index) * 2, table, index)


@pytest.mark.parametrize("wrap", [jit, fx])
def test_gradients_are_eagers(wrap, device, eager_for_inductor):
    def fn(table, index):
        return [load(table, index) * 2 for load in LOADS.values()], table[[0, 0, 3]], table[..., index[:3], None]

    assert_matches_eager(fn, randn(device, 4, 8), torch.randint(4, (16,), device=device), wrap=wrap)


def test_the_gradient_of_indexing_needs_no_atomics_and_repeats_bit_for_bit(device):
    jitted = jit(lambda table, index: table[index] * 1.1)
    args = randn(device, 4, 64), torch.randint(4, (8192,), device=device)
    torch.testing.assert_close(observe(jitted, args), observe(jitted, args), atol=0, rtol=0)
    assert work(jitted, backward=True) == ["fusion"]
    assert [node.attrs["ordered"] for node in fusions(jitted)[-1].graph.nodes if node.op == "scatter"] == [True]
