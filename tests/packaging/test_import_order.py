import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import thunder_fuser

PACKAGE = Path(thunder_fuser.__file__).parent
# A part may import its own layer and earlier ones.
LAYERS = [
    {"debug_options"},
    {"indexing"},
    {"ir"},
    {"scheduling"},
    {"codegen"},
    {"compiler"},
    {"runtime"},
    {"diagnostics"},
    {"repro"},
    {"fusion"},
    {"frontends"},
    {"executor"},
    {"__init__"},
    {"triage"},
    {"cli"},
    {"__main__"},
]
RANKS = {part: rank for rank, layer in enumerate(LAYERS) for part in layer}
KNOW_THUNDER = {"debug_options", "frontends", "executor", "triage"}


def imports(source, package):
    """Full names, also of what is imported inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def violations(path, source):
    part = path.parts[0].removesuffix(".py")
    assert part in RANKS, f"give {part} its place in LAYERS"
    for name in imports(source, ".".join(("thunder_fuser", *path.parent.parts))):
        top, second, *_ = *name.split("."), "__init__"
        is_upward = top == "thunder_fuser" and RANKS.get(second, RANKS["__init__"]) > RANKS[part]
        if (is_upward and second != "__version__") or (top == "thunder" and part not in KNOW_THUNDER):
            yield f"{path} imports {name}"


def test_imports_run_one_way():
    sources = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
    assert len(sources) > len(LAYERS)
    assert [found for path, source in sources.items() for found in violations(path, source)] == []


@pytest.mark.parametrize(
    "source",
    ["from ..runtime import plan", "def f():\n from .. import codegen", "import thunder_fuser", "import thunder.core"],
)
def test_an_import_the_wrong_way_is_found(source):
    assert list(violations(Path("ir/graph.py"), source))
