"""Every case of traps.py and reported.py against eager. `python tests/cases/check.py FILE` runs one file by itself."""

import pytest
import thunder

from tests.cases import check, reported, traps
from thunder_fuser import fuser_ex, fusions

CASES = {name: case for module in (traps, reported) for name, case in vars(module).items() if name.startswith("case_")}


@pytest.mark.parametrize("name", CASES)
def test_case_matches_eager(name, device):
    check.check(CASES[name], device, [fuser_ex])


@pytest.mark.parametrize("name", ["case_one_input_sliced_twice", "case_packed_heads_sliced_and_scaled"])
def test_slices_make_one_kernel(name, device):
    jitted, _ = check.observe(CASES[name], device, lambda fn: thunder.jit(fn, executors=[fuser_ex]))
    (fusion,) = fusions(jitted)
    assert sum(len(segment.launches) for segment in fusion.segments if segment.cuda_source) == 1
