"""One suite for both machines: it runs on the GPU where there is one, and in the emulator where there is none."""

import functools
import os

import pytest
import torch

from thunder_fuser import source
from thunder_fuser.runtime import activity, plan_cache, planner
from thunder_fuser.scheduling import size_ranges

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    os.environ["THUNDER_FUSER_ENABLE"] = ",".join(filter(None, ("emulator", os.environ.get("THUNDER_FUSER_ENABLE"))))
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THUNDER_FUSER_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(scope="session", autouse=True)
def verified_passes():
    from thunder_fuser.program import passes, verifier

    def verified(transform):
        @functools.wraps(transform)
        def run(program):
            verifier.verify(result := transform(program))
            return result

        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "PASSES", tuple(map(verified, passes.PASSES)))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_plans_of_other_tests():
    """A test that patches the compiler must neither get a plan from before the patch, nor leave one behind."""
    plan_cache.clear()


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """Plans and graphs go to an empty disk cache. The function forgets those in memory, but keeps loaded kernels."""
    monkeypatch.setenv("THUNDER_FUSER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(source, "_is_patched", False)

    def restart():
        plan_cache._entries.clear()
        torch.compiler.reset()

    return restart


@pytest.fixture
def scheduled(monkeypatch):
    """The graph of each run of the compiler from here on."""
    graphs, compile_graph = [], planner.compile_graph
    monkeypatch.setattr(planner, "compile_graph", lambda *args: graphs.append(args[0]) or compile_graph(*args))
    return graphs


@pytest.fixture
def compilations(monkeypatch):
    """The subject of each translation, trace and plan from here on."""
    subjects, compiling = [], activity.compiling
    monkeypatch.setattr(
        activity, "compiling", lambda subject, cause: subjects.append(subject) or compiling(subject, cause)
    )
    return subjects


@pytest.fixture
def nothing_is_small(monkeypatch):
    """The tensors of a test then get the ranges that large ones would."""
    monkeypatch.setattr(size_ranges, "_FEW_ELEMENTS", 4)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
