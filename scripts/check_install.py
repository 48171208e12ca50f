"""Installs the project as a user would, in a new environment outside the checkout, and tries it there.

It needs uv, which the `lint` extra brings, and a package index.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from environment import NEWEST_TORCH, ROOT, TORCH

MOST_IMPORT_SHARE = 0.10
MOST_ENTRY_POINT_SHARE = 0.01
STORED_REPRO = ROOT / "tests/tools/samples/format1_norm_backward.repro"
UV = (sys.executable, "-m", "uv", "--quiet")
# CPU time, since it does not count what else the machine is doing.
TIME_IMPORTS = """
import json, time
start = time.process_time()
import thunder
middle = time.process_time()
from thunder_fuser import fuser_ex
print(json.dumps([middle - start, time.process_time() - middle]))
"""
TIME_ENTRY_POINT = """
import json, os, time
from importlib import metadata
(entry_point,) = metadata.entry_points(group="torch.backends", name="thunder_fuser")
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
start = time.process_time()
import torch
middle = time.process_time()
entry_point.load()()
print(json.dumps([middle - start, time.process_time() - middle]))
"""
# Thunder comes first, so only the entry point can have prepared it for this torch.
TRAIN = """
import thunder
from thunder.dynamo import thunderfx

import copy
import torch
from thunder_fuser import fuser_ex, fusions, options

def losses(model, compiled):
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(10):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(compiled(x), x.flip(1))
        loss.backward()
        optimizer.step()
        seen.append(loss.item())
    return seen

torch.manual_seed(0)
x = torch.randn(16, 32)
first = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.LayerNorm(32))
expected = losses(eager := copy.deepcopy(first), eager)
with options(enable="emulator"):
    for way_in in (thunder.jit, thunderfx, torch.compile):
        choice = {"backend": "thunder_fuser"} if way_in is torch.compile else {"executors": [fuser_ex]}
        compiled = way_in(model := copy.deepcopy(first), **choice)
        seen = losses(model, compiled)
        torch.testing.assert_close(seen, expected, rtol=1e-4, atol=0)
        assert seen[-1] < 0.9 * seen[0] and fusions(compiled)
        print(f"Under {way_in.__name__}, the loss fell from {seen[0]:.3f} to {seen[-1]:.3f}, as in eager.")
"""


def run(*command, folder):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "THUNDER_FUSER_"))}
    environment["THUNDER_FUSER_CACHE_DIR"] = str(folder / "cache")
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\n{' '.join(map(str, command))} exited with {done.returncode}")
    return done.stdout


def git_url(folder):
    """That of a new repository with the tracked files as they are now. A shallow checkout could not be cloned."""
    repository = folder / "repository"
    tracked = run("git", "-C", ROOT, "ls-files", folder=folder).splitlines()
    run("git", "init", repository, folder=folder)
    git = "git", "-C", ROOT, "--git-dir", repository / ".git", "--work-tree", ROOT
    run(*git, "add", "--", *tracked, folder=folder)
    run(*git, "-c", "user.name=check", "-c", "user.email=", "commit", "--no-gpg-sign", "-m", "Snapshot", folder=folder)
    return f"git+{repository.as_uri()}"


def gpu_packages(folder):
    """The version of torch, and of each package for CUDA."""
    listed = json.loads(run(sys.executable, "-m", "uv", "pip", "list", "-p", "venv", "--format=json", folder=folder))
    return {
        row["name"]: row["version"] for row in listed if row["name"].startswith(("torch", "triton", "cuda", "nvidia"))
    }


def install(folder, options):
    if options.git:
        project = f"thunder-fuser @ {git_url(folder)}"
    else:
        run(*UV, "build", "--python", sys.executable, "--out-dir", folder, ROOT, folder=folder)  # By way of the sdist.
        (project,) = folder.glob("*.whl")
    run(*UV, "venv", "--python", options.python, "venv", folder=folder)
    torch = NEWEST_TORCH if options.torch == "newest" else options.torch
    run(*UV, "pip", "install", "--python", "venv", torch, folder=folder)
    before = gpu_packages(folder)
    run(*UV, "pip", "install", "--python", "venv", project, folder=folder)
    after = gpu_packages(folder)
    if changes := [f"{name} {old} by {after.get(name)}" for name, old in before.items() if after.get(name) != old]:
        sys.exit(f"the installation replaced {', '.join(changes)}")
    print(f"The installation kept torch {after['torch']} and its packages for CUDA.")
    return folder / "venv" / "bin"


def check_files(folder):
    (installed,) = folder.glob("venv/lib/*/site-packages/thunder_fuser")
    tracked = run("git", "-C", ROOT / "thunder_fuser", "ls-files", folder=folder).splitlines()
    if missing := [name for name in {*tracked, "py.typed"} if not (installed / name).is_file()]:
        sys.exit(f"not shipped: {', '.join(sorted(missing))}")
    print(f"All {len(tracked)} files of the package are installed.")


def check_demo_and_repro(programs, folder):
    shown = run(programs / "thunder-fuser", "demo", folder=folder)
    repro = re.search(r"^# >>> thunder_fuser repro.*?^# <<< thunder_fuser repro.*?$", shown, re.MULTILINE | re.DOTALL)
    if not repro:
        sys.exit(f"{shown}\nthe demo showed no repro")
    (folder / "pasted.py").write_text(repro.group() + "\n")
    print("The demo ran. Its repro, pasted into a file:", run(programs / "python", "pasted.py", folder=folder).strip())
    run(programs / "thunder-fuser", "explain", "pasted.py", folder=folder)


def check_stored_repro(programs, folder):
    print("A stored repro:", run(programs / "python", STORED_REPRO, folder=folder).strip())


def check_training(programs, folder):
    (folder / "train.py").write_text(TRAIN)
    print(run(programs / "python", "train.py", folder=folder).strip())


def check_import_time(programs, folder):
    for script, subject, library, most in (
        (TIME_IMPORTS, "Importing the executor", "Thunder", MOST_IMPORT_SHARE),
        (TIME_ENTRY_POINT, "The entry point", "torch", MOST_ENTRY_POINT_SHARE),
    ):
        times = [json.loads(run(programs / "python", "-c", script, folder=folder)) for _ in range(3)]
        theirs, ours = map(min, zip(*times, strict=True))
        print(f"{subject} adds {ours:.3f} s to {library}'s {theirs:.2f} s: {ours / theirs:.1%}.")
        if ours > most * theirs:
            sys.exit(f"that is more than {most:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true", help="from a git URL, not from a wheel")
    parser.add_argument("--torch", default=TORCH, help=f"installed first: a requirement, or `newest`; default: {TORCH}")
    parser.add_argument("--python", default=sys.executable)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="thunder-fuser-install-") as name:
        folder = Path(name)
        programs = install(folder, options)
        check_files(folder)
        check_training(programs, folder)
        check_demo_and_repro(programs, folder)
        check_stored_repro(programs, folder)
        check_import_time(programs, folder)


if __name__ == "__main__":
    main()
