"""The import hook and the entry point, tried on modules made for the purpose, in processes without torch."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TABLE = "import torch\ntorch_auto_registered_ops = [\n    torch.Tensor.rename,\n    torch.Tensor.kept,\n]\n"
OLD_TORCH = "class Tensor:\n    kept = align_as = align_to = has_names = refine_names = rename = 1\n"
NEW_TORCH = "class Tensor:\n    kept = 1\n"


@pytest.fixture
def run(tmp_path):
    """Runs a script beside the given files. It has the standard library and the checkout, and `compat` is imported."""

    def run(script, files=None):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        script = "import sys, _thunder_fuser_compat as compat\n" + textwrap.dedent(script)
        environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
        done = subprocess.run(
            [sys.executable, "-S", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


def thunder_files(table=TABLE, version="0.2.6", torch=NEW_TORCH):
    return {
        "torch.py": torch,
        "thunder/__init__.py": "from .torch import default_torch_ops",
        "thunder/__about__.py": f"__version__ = {version!r}",
        "thunder/torch/__init__.py": "",
        "thunder/torch/default_torch_ops.py": table,
    }


IMPORT_THUNDER = """
    compat.install()
    try:
        import thunder
        print(thunder.default_torch_ops.torch_auto_registered_ops)
    except AttributeError:
        print("fails")
    print(compat.state(compat.CURES[0]))
"""


def test_actions_run_once_and_in_order_and_leave_nothing_behind(run):
    script = """
        import importlib.util
        finders = list(sys.meta_path)
        compat.after_import("one", lambda: print("first", sys.modules["one"].value))
        compat.after_import("one", lambda: print("second"))
        compat.after_import("two", lambda: print("third"))
        print(len(sys.meta_path) - len(finders), importlib.util.find_spec("one").name)
        import one, two
        importlib.reload(one)
        compat.after_import("one", lambda: print("at once"))
        print(sys.meta_path == finders, type(one.__loader__).__name__, one.__spec__.loader is one.__loader__)
    """
    printed = run(script, {"one.py": "value = 7", "two.py": ""})
    assert printed == ["1 one", "first 7", "second", "third", "at once", "True SourceFileLoader True"]


def test_an_action_outlasts_an_import_that_fails(run):
    script = """
        compat.after_import("one", lambda: print("acted"))
        try:
            import one
        except AttributeError:
            print("failed")
        sys.is_ready = True
        import one
    """
    assert run(script, {"one.py": "import sys\nsys.is_ready"}) == ["failed", "acted"]


def test_the_entry_point_needs_only_the_standard_library_and_never_raises(run):
    script = """
        finders, sys.meta_path = sys.meta_path, None
        compat.install()
        sys.meta_path = finders
        print({compat.state(cure) for cure in compat.CURES})
        compat.install()
        compat.install()
        print({compat.state(cure) for cure in compat.CURES}, len(compat._finder.waiting[compat.CURES[0].module].edits))
        print(sorted({name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names))
    """
    assert run(script) == [
        "{'failed: the import hook is not installed'}",
        "{'waits for its module'} 1",
        "['__main__', '_thunder_fuser_compat']",
    ]


def test_the_hook_can_be_installed_while_thunder_is_half_imported(run):
    files = thunder_files(torch=NEW_TORCH + "import _thunder_fuser_compat\n_thunder_fuser_compat.install()")
    files["thunder/__init__.py"] = "import torch as pytorch\n" + files["thunder/__init__.py"]
    script = "import thunder; print(compat.state(compat.CURES[0]), 'thunder_fuser' in sys.modules)"
    assert run(script, files) == ["installed False"]


def test_an_edit_neither_reads_nor_writes_cached_bytecode(run):
    assert run(IMPORT_THUNDER, thunder_files()) == ["[1]", "installed"]
    assert run(IMPORT_THUNDER, {"torch.py": OLD_TORCH}) == ["[1, 1]", "not needed with this torch"]
    assert run(IMPORT_THUNDER, {"torch.py": NEW_TORCH}) == ["[1]", "installed"]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (thunder_files(version="0.3.0"), "written for Thunder 0.2.6, not 0.3.0"),
        (thunder_files(table="import torch\ntorch.Tensor.rename"), "is not that of Thunder 0.2.6"),
    ],
)
def test_a_thunder_that_is_not_recognised_is_left_alone(run, files, reason):
    outcome, state = run(IMPORT_THUNDER, files)
    assert outcome == "fails"
    assert state.startswith("failed: ") and reason in state
