"""The cases against eager. `python tests/cases/check.py FILE` runs one file by itself."""

import pytest
import torch

from tests.cases import check, programs, reported, traps
from thunder_fuser import fusions


def cases_of(*modules):
    return {name: case for module in modules for name, case in vars(module).items() if name.startswith("case_")}


CASES = cases_of(traps, reported)
ALL_CASES = CASES | cases_of(programs)
# Dynamo hands no backend a graph for a backward hook on one of torch's own modules, so all of it runs in eager.
NEVER_TRACED = "case_module_backward_hook"


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", CASES)
def test_case_matches_eager_under_thunder(name, device):
    assert check.fault(CASES[name], device, "jit", None) is None


@pytest.mark.parametrize("name", ALL_CASES)
def test_case_matches_eager_through_the_backend(name, device):
    entries, report = programs.MAY_REPORT.get(name, ((), None))
    found = check.fault(ALL_CASES[name], device, "backend", report if "backend" in entries else None)
    assert found == ("nothing was fused" if name == NEVER_TRACED else None)


@pytest.mark.parametrize("name", ["case_one_input_sliced_twice", "case_packed_heads_sliced_and_scaled"])
def test_slices_make_one_kernel(name, device):
    jitted, *_ = check.observe(CASES[name], device, "jit")
    (fusion,) = fusions(jitted)
    assert sum(len(segment.launches) for segment in fusion.segments if segment.cuda_source) == 1
