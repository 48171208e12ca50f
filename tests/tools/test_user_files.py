"""No command, and no command that one advises, may destroy a user's file."""

import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from thunder_fuser.cli import main
from thunder_fuser.diagnostics.script_files import file_name

from .support import SAMPLES, loaded, script

FIRST, LAST = script("fusion0", 8), script("fusion1", 16, "cos")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_saved_inputs(name):
    shutil.copyfile(SAMPLES / "format1_saved_inputs.repro", f"{name}.py")
    shutil.copyfile(SAMPLES / "format1_saved_inputs.npz", f"{name}.npz")


def snapshot():
    return {path: (path.lstat().st_ino, path.is_file() and path.read_bytes()) for path in Path().rglob("*")}


def minify(output, condition="grep -q npz {}"):
    return main(["minify", "r.py", "-o", output, "--while", condition])


@pytest.mark.parametrize("command", [["run"], ["explain"], ["minify", "-o", "small.py"]], ids=lambda words: words[0])
@pytest.mark.parametrize("name", ["repro.py", "it's a $log", "./-"])
def test_advice_is_quoted_and_names_no_existing_file(command, name, capsys):
    for file in ("repro.py", name):
        Path(file).write_text("step 1\n" + FIRST)
    os.symlink("nowhere", "repro2.py")
    assert main([*command, name]) == 2
    assert shlex.split(capsys.readouterr().err.partition("first: ")[2])[1:] == ["extract", name, ">", "repro3.py"]


@pytest.mark.parametrize("command", ["run", "explain", "minify -o small.py"])
@pytest.mark.parametrize("second", [LAST, LAST.partition("\n")[2], LAST.partition("\n")[0]], ids=len)
def test_a_file_with_several_repros_is_refused(command, second, capsys):
    Path("out.log").write_text(FIRST + second)
    assert main([*command.split(), "out.log"]) == 2
    err = capsys.readouterr().err
    assert "holds 2 repros" in err and "thunder-fuser extract out.log" in err


def read_only(path):
    path.write_text(FIRST)
    path.chmod(0o444)


def link(path):
    Path("elsewhere").write_text(FIRST)
    path.symlink_to("elsewhere" if path.parent == Path() else "../elsewhere")


OBSTACLES = {
    "program": (lambda path: path.write_text("print('mine')\n"), "is not an unedited repro"),
    "edited": (lambda path: path.write_text(FIRST.replace("g.sin", "g.tan")), "is not an unedited repro"),
    "added to": (lambda path: path.write_text(FIRST + "# a note\n"), "is not an unedited repro"),
    "two repros": (lambda path: path.write_text(FIRST + LAST), "is not an unedited repro"),
    "read-only": (read_only, "is read-only"),
    "link": (link, "is a symbolic link"),
    "broken link": (lambda path: path.symlink_to("nowhere"), "is a symbolic link"),
    "fifo": (os.mkfifo, "is not a regular file"),
    "folder": (Path.mkdir, "is a folder"),
}


@pytest.mark.parametrize("output", ["x.py", "new/../x.py"])
@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_minify_refuses_to_replace(obstacle, output, capsys):
    make, cause = OBSTACLES[obstacle]
    with_saved_inputs("r")
    make(Path("x.py"))
    before = snapshot()
    assert minify(output, "touch tried {}") == 2
    assert f"x.py {cause}" in capsys.readouterr().err and snapshot() == before


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("-", "standard output"),
        ("z.npz", "suffix of saved inputs"),
        ("new/../r.py", "would overwrite r.py"),
        ("r.txt", "data would overwrite"),
        ("absent.py", "absent.npz is not the saved inputs"),
        ("plain.py", "plain.npz is not the saved inputs"),
        ("swapped.py", "swapped.npz is not the saved inputs"),
    ],
)
def test_minify_refuses_a_name_that_would_lose_data(output, cause, capsys):
    for name in ("r", "absent", "plain", "swapped"):
        with_saved_inputs(name)
    os.remove("absent.py")
    Path("plain.py").write_text(FIRST)
    np.savez("swapped.npz", weights=np.ones(3))
    before = snapshot()
    assert minify(output) == 2
    assert cause in capsys.readouterr().err and snapshot() == before


def test_minify_replaces_its_own_output_and_leaves_no_stale_data():
    with_saved_inputs("r")
    for condition in ("grep -q npz {}", "grep -q npz {}", "true {}", "grep -q npz {}"):
        assert minify("small.py", condition) == 0
        small = loaded(Path("small.py").read_text(), "small.py")
        assert Path("small.npz").exists() == bool(small.saved_inputs) == ("npz" in condition)


def test_minify_keeps_an_edit_made_during_the_search(capsys):
    Path("r.py").write_text(FIRST)
    assert minify("small.py", "test ! -e small.py || echo '# mine' >> small.py; true {}") == 2
    assert "not an unedited repro" in capsys.readouterr().err and Path("small.py").read_text().endswith("# mine\n")


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_extract_all_leaves_alone_and_says_so(obstacle, capsys):
    make, cause = OBSTACLES[obstacle]
    Path("log").write_text(FIRST + LAST + FIRST)
    Path("all").mkdir()
    make(mine := Path("all", file_name(FIRST)))
    (stale := Path("all", file_name(LAST))).write_text(script("fusion9", 16, "cos"))
    before = snapshot()[mine]
    assert main(["extract", "log", "--all", "all"]) == 0
    out, err = capsys.readouterr()
    assert out == f"{stale}\n" and err.count(f"{mine} {cause}, so it is left alone") == 1
    assert snapshot()[mine] == before and stale.read_text() == LAST
