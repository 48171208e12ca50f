"""Prints the path of a Python that has the project's dependencies, after making .venv if there is none.

    python3 scripts/environment.py [--newest] [EXTRA ...]

With --newest it is always that of .venv-newest, which gets the newest torch when it is made.
It needs only the standard library.
"""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = "torch==2.11.0"  # The version that the project is developed and measured on.
NEWEST_TORCH = "torch"
PYTHONS = ("3.13", "3.12", "3.11", "3.10")
MODULES = {
    None: ("torch", "thunder", "cuda.bindings", "rich", "numpy", "networkx"),
    "test": (
        "pytest",
        "xdist",
        "hypothesis",
        "expecttest",
        "transformers",
        "matplotlib",
        "peft",
        "lightning",
        "diffusers",
    ),
    "lint": ("ruff", "mypy", "uv"),
    "bench": ("transformers", "matplotlib"),
}


def say(text):
    print(text, file=sys.stderr, flush=True)


def succeeds(*command):
    return subprocess.run([str(part) for part in command], stdout=sys.stderr).returncode == 0


def is_supported():
    return "{}.{}".format(*sys.version_info) in PYTHONS


def has_dependencies(extras, project):
    """Whether this very Python will do, so that nothing needs a network."""
    if not is_supported():
        return False
    from importlib import metadata

    def minor(version):
        return tuple(map(int, version.split(".")[:2]))

    def can_import_thunder_first():
        """With a newer torch this takes our entry point. Of our commands, only the tests do it."""
        is_hooked = metadata.entry_points(group="torch.backends", name="thunder_fuser")
        return is_hooked or minor(metadata.version("torch")) <= minor(TORCH.partition("==")[2])

    oldest = re.search(r'"torch>=([\d.]+)"', project).group(1)
    try:
        return (
            all(importlib.util.find_spec(module) for extra in (None, *extras) for module in MODULES[extra])
            and minor(oldest) <= minor(metadata.version("torch"))
            and ("test" not in extras or can_import_thunder_first())
            and f'"lightning-thunder=={metadata.version("lightning-thunder")}"' in project
            and any([*metadata.distributions(name=name)] for name in ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"))
        )
    except ImportError:
        return False


def make_venv(venv):
    named = filter(None, (shutil.which(f"python{version}") for version in PYTHONS))
    candidates = [sys.executable] if is_supported() else list(named)
    if not candidates:
        sys.exit(f"Python {PYTHONS[-1]} to {PYTHONS[0]} is needed. Set PYTHON to the path of one.")
    if not any(succeeds(python, "-m", "venv", venv) for python in candidates):
        sys.exit(f"Could not make {venv.name}. On Debian and Ubuntu, install python3-venv.")


def install(venv, torch, extras):
    say(f"Installing {torch} and the other dependencies in {venv.name}. It takes about 6 GB, and a few minutes.")
    python = venv / "bin" / "python"
    wanted = [torch, "-e", str(ROOT) + (f"[{','.join(extras)}]" if extras else "")]
    pip = [python, "-m", "pip", "install", "--quiet"]
    if not succeeds(*pip, "uv"):
        sys.exit("pip could not install anything. Is there a network?")
    # uv is several times as quick, but does not read pip's settings, such as those for a mirror.
    uv = [python, "-m", "uv", "pip", "install", "--quiet", "--python", python, "--reinstall-package", "thunder-fuser"]
    if not succeeds(*uv, *wanted):
        say("Trying again with pip.")
        if not succeeds(*pip, *wanted):
            sys.exit("The installation failed; see above. Running the command again resumes it.")


def main(arguments):
    wants_newest = "--newest" in arguments
    extras = [argument for argument in arguments if argument != "--newest"]
    if unknown := [extra for extra in extras if extra not in MODULES]:
        sys.exit(f"{unknown[0]!r} is not one of {', '.join(filter(None, MODULES))}")
    venv, torch = (ROOT / ".venv-newest", NEWEST_TORCH) if wants_newest else (ROOT / ".venv", TORCH)
    # An editable installation holds a copy of the second file.
    project, hook = ((ROOT / name).read_text("utf-8") for name in ("pyproject.toml", "_thunder_fuser_compat.py"))
    python, digest = venv / "bin" / "python", hashlib.sha256(f"{ROOT}{torch}{project}{hook}".encode()).hexdigest()[:16]
    stamps = [venv / f"installed-{extra}-{digest}" for extra in ("base", *extras)]
    if python.exists() and all(stamp.exists() for stamp in stamps):
        return python
    if not wants_newest and Path(sys.prefix).resolve() != venv and has_dependencies(extras, project):
        say(f"Using {sys.executable}, which has the dependencies.")
        return sys.executable
    if not (python.exists() and (venv / "bin" / "pip").exists()):
        make_venv(venv)
    install(venv, torch, extras)
    for stamp in stamps:
        stamp.touch()
    return python


if __name__ == "__main__":
    print(os.fspath(main(sys.argv[1:])))
