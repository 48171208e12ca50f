import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import thunder_fuser

PACKAGE = Path(thunder_fuser.__file__).parent
# A part may import its own layer and earlier ones.
LAYERS = [
    {"source"},
    {"debug_options"},
    {"fuel"},
    {"indexing"},
    {"ir"},
    {"program"},
    {"composites"},
    {"scheduling"},
    {"codegen"},
    {"compiler"},
    {"runtime"},
    {"diagnostics"},
    {"repro"},
    {"fusion"},
    {"resizable_fusion"},
    {"lookahead"},
    {"host"},
    {"frontends"},
    {"executor", "backend", "inspection", "profiling"},
    {"__init__"},
    {"triage"},
    {"cli"},
    {"__main__"},
]
RANKS = {part: rank for rank, layer in enumerate(LAYERS) for part in layer}
# The files and folders that may import Thunder, or a part of ours that does.
KNOW_THUNDER = [
    "__init__.py",  # It loads the executor only once Thunder is imported, or when a name of it is asked for.
    "debug_options.py",
    "executor.py",
    "frontends/thunder",
    "inspection.py",  # It asks Thunder only about what the backend did not compile, and only if it is imported.
    "triage/demo.py",
    "triage/doctor.py",
    "triage/patches_page.py",
]
BRING_THUNDER = [
    "thunder",
    *(f"thunder_fuser.{name}" for name in ("executor", "frontends.thunder", "fuser_ex")),
]
COMPUTED = "a name that is computed at run time"


def imports(source, package):
    """Full names, also of what is imported inside functions, or by a call of `import_module` or `__import__`."""
    nodes = list(ast.walk(ast.parse(source)))
    importers = {"import_module", "__import__"}
    importers |= {node.asname for node in nodes if isinstance(node, ast.alias) and node.name in importers}
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in importers:
            is_literal = node.args and isinstance(node.args[0], ast.Constant)
            yield resolve_name(node.args[0].value, package) if is_literal else COMPUTED


def violations(path, source):
    part = path.parts[0].removesuffix(".py")
    assert part in RANKS, f"give {part} its place in LAYERS"
    knows_thunder = any(path.is_relative_to(allowed) for allowed in KNOW_THUNDER)
    for name in imports(source, ".".join(("thunder_fuser", *path.parent.parts))):
        top, second, *_ = *name.split("."), "__init__"
        is_upward = top == "thunder_fuser" and RANKS.get(second, RANKS["__init__"]) > RANKS[part]
        may_be_thunder = name == COMPUTED or any(f"{name}.".startswith(f"{known}.") for known in BRING_THUNDER)
        if (is_upward and second != "__version__") or (may_be_thunder and not knows_thunder):
            yield f"{path} imports {name}"


def test_imports_run_one_way():
    sources = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
    assert len(sources) > len(LAYERS)
    assert [found for path, source in sources.items() for found in violations(path, source)] == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("ir/graph.py", "from ..runtime import plan"),
        ("ir/graph.py", "def f():\n from .. import codegen"),
        ("ir/graph.py", "import thunder_fuser"),
        ("ir/graph.py", "import thunder.core"),
        ("ir/graph.py", "importlib.import_module('..runtime', __package__)"),
        ("program/passes/cse.py", "import thunder.core"),
        ("composites/losses.py", "from ..frontends.thunder import proxies"),
        ("triage/minify.py", "import thunder"),
        ("triage/minify.py", "from ..executor import REGISTRY"),
        ("triage/minify.py", "from .. import fuser_ex"),
        ("triage/minify.py", "import_module('thunder.core')"),
        ("triage/minify.py", "from importlib import import_module as load\nload('thunder')"),
        ("triage/minify.py", "__import__('thunder')"),
        ("triage/minify.py", "import_module('thun' + 'der')"),
    ],
)
def test_an_import_the_wrong_way_is_found(path, source):
    assert list(violations(Path(path), source))


TORCHS_OWN = {"_base", "_version", "_schema", "_current_level", "_backend_from_string", "_sdpa_kernel"}
TORCHS_OWN |= {"_enter_inference_mode", "_exit_inference_mode", "_replace"}  # The last is any named tuple's.


def private_names(source):
    """Those that it takes from anything but itself, torch and our own package."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.partition(".")[0] == "thunder":
            yield from (alias.name for alias in node.names if alias.name.startswith("_"))
        is_private = isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr) and node.attr not in TORCHS_OWN
        if is_private and not re.match(r"self$|torch\b", ast.unparse(node.value)):
            yield node.attr


def test_thunders_private_names_stand_in_one_file():
    paths = [PACKAGE / "executor.py", *(PACKAGE / "frontends/thunder").rglob("*.py")]
    found = {path.name: names for path in paths if (names := set(private_names(path.read_text())))}
    assert found.pop("internals.py") >= {"_call_ctx", "_torch_to_thunder_function_map"}
    assert found == {}


WITHOUT_THUNDER = """
import runpy, sys
from importlib import import_module

class Refuser:
    def find_spec(self, name, path, target=None):
        if name == "thunder":
            attempts.append(name)
            raise ImportError("Thunder is not installed")

attempts = []
sys.meta_path.insert(0, Refuser())
sample, *modules = sys.argv[1:]
for module in modules:
    import_module(module)
runpy.run_path(sample, run_name="__main__")
assert sys.modules["thunder_fuser.cli"].main(["explain", sample]) == 0
assert not attempts
try:
    import_module("thunder_fuser.triage.demo")
except ImportError as error:
    print(error)
"""


def test_repros_and_the_other_commands_need_no_thunder():
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.glob("triage/[a-z]*.py")]
    commands = [f"thunder_fuser.triage.{path.stem}" for path in paths if str(path) not in KNOW_THUNDER]
    sample = PACKAGE.parent / "tests/tools/samples/format1_norm_backward.repro"
    command = [sys.executable, "-c", WITHOUT_THUNDER, sample, "thunder_fuser.cli", "thunder_fuser.fusion", *commands]
    done = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "PASS" in done.stdout and done.stdout.endswith("Thunder is not installed\n")
    assert "thunder_fuser.triage.minify" in commands
