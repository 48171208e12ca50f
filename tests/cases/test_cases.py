"""The cases against eager. `python tests/cases/check.py FILE` runs one file by itself."""

import warnings

import pytest
import torch

from tests.cases import check, programs, python_state, reported, traps
from tests.frontend.support import fuel
from thunder_fuser import fusions


def cases_of(*modules):
    return {name: case for module in modules for name, case in vars(module).items() if name.startswith("case_")}


CASES = cases_of(traps, reported, programs)
# Dynamo hands no backend a graph for a backward hook on one of torch's own modules, so all of it runs in eager.
NEVER_TRACED = "case_module_backward_hook"
# The programs that are about Thunder's tracing of Python, and so run by default under `thunder.jit` too.
ABOUT_TRACING = {
    *programs.MAY_REPORT,
    "case_buffer_is_rebound_each_call",
    "case_python_step_counter_in_module",
    "case_context_variable_changes",
    "case_branch_on_is_contiguous",
}
PYTHON_CASES = cases_of(python_state)
QUICK_PYTHON_CASES = (
    "dtype_is_compared_in_every_way",
    "intermediates_require_grad",
    "callers_inference_mode_is_asked",
    "two_arguments_are_one_tensor",
    "none_then_a_tensor",
    "one_function_twice_and_then_two",
    "list_goes_whole_to_a_function",
    "keys_of_a_batch_change",
    "closure_changes",
    "attribute_holds_the_last_result",
    "batch_is_edited",
    "cache_of_keys_grows",
    "table_is_made_once",
    "global_and_closure_are_assigned",
    "a_write_is_read_by_another_way",
)


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def marked(name, entry):
    # Inductor takes many seconds over each piece, and the ops of the other programs have suites of their own.
    is_slow = entry == "thunderfx" or (entry == "jit" and name in vars(programs) and name not in ABOUT_TRACING)
    return pytest.param(name, entry, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize(
    ("name", "entry"), [marked(name, entry) for entry in ("jit", "thunderfx", "backend") for name in CASES]
)
def test_case_matches_eager_or_reports(name, entry, device):
    entries, report = programs.MAY_REPORT.get(name, ((), None))
    found = check.fault(CASES[name], device, entry, report if entry in entries else None)
    assert found == ("nothing was fused" if name == NEVER_TRACED and entry != "jit" else None)


@pytest.mark.parametrize(
    ("name", "is_fused"),
    [
        *((f"case_{name}", False) for name in QUICK_PYTHON_CASES),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in PYTHON_CASES),
    ],
)
def test_python_is_followed_without_a_warning(name, is_fused, device):
    """The tracing is the same either way, and without fuel no kernel has to be compiled."""
    expected = check.observe(PYTHON_CASES[name], device, "eager")[1]
    with warnings.catch_warnings(), fuel(None if is_fused else 0):
        warnings.filterwarnings("error", "Under thunder.jit")
        compiled, actual, _ = check.observe(PYTHON_CASES[name], device, "jit")
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert bool(fusions(compiled)) == is_fused


@pytest.mark.parametrize("name", ["case_one_input_sliced_twice", "case_packed_heads_sliced_and_scaled"])
def test_slices_make_one_kernel(name, device):
    jitted, *_ = check.observe(CASES[name], device, "jit")
    (fusion,) = fusions(jitted)
    assert sum(len(segment.launches) for segment in fusion.segments if segment.cuda_source) == 1
