"""Prints the path of a Python that has the project's dependencies, after making .venv if there is none.

    python3 scripts/environment.py [EXTRA ...]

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
VENV = ROOT / ".venv"
TORCH = "torch==2.11.0"  # The version that the project is developed and measured on.
PYTHONS = ("3.13", "3.12", "3.11", "3.10")
MODULES = {
    None: ("torch", "thunder", "cuda.bindings", "rich", "numpy", "networkx"),
    "test": ("pytest", "xdist", "hypothesis", "transformers", "matplotlib"),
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

    oldest = re.search(r'"torch>=([\d.]+)"', project).group(1)
    try:
        return (
            all(importlib.util.find_spec(module) for extra in (None, *extras) for module in MODULES[extra])
            and minor(oldest) <= minor(metadata.version("torch"))
            and f'"lightning-thunder=={metadata.version("lightning-thunder")}"' in project
            and any([*metadata.distributions(name=name)] for name in ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"))
        )
    except ImportError:
        return False


def make_venv():
    named = filter(None, (shutil.which(f"python{version}") for version in PYTHONS))
    candidates = [sys.executable] if is_supported() else list(named)
    if not candidates:
        sys.exit(f"Python {PYTHONS[-1]} to {PYTHONS[0]} is needed. Set PYTHON to the path of one.")
    if not any(succeeds(python, "-m", "venv", VENV) for python in candidates):
        sys.exit("Could not make .venv. On Debian and Ubuntu, install python3-venv.")


def install(python, extras):
    say(f"Installing {TORCH} and the other dependencies in .venv. It takes about 6 GB, and a few minutes at first.")
    wanted = [TORCH, "-e", str(ROOT) + (f"[{','.join(extras)}]" if extras else "")]
    pip = [python, "-m", "pip", "install", "--quiet"]
    if not succeeds(*pip, "uv"):
        sys.exit("pip could not install anything. Is there a network?")
    # uv is several times as quick, but does not read pip's settings, such as those for a mirror.
    if not succeeds(python, "-m", "uv", "pip", "install", "--quiet", "--python", python, *wanted):
        say("Trying again with pip.")
        if not succeeds(*pip, *wanted):
            sys.exit("The installation failed; see above. Running the command again resumes it.")


def main(extras):
    if unknown := [extra for extra in extras if extra not in MODULES]:
        sys.exit(f"{unknown[0]!r} is not one of {', '.join(filter(None, MODULES))}")
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    python, digest = VENV / "bin" / "python", hashlib.sha256(f"{ROOT}{TORCH}{project}".encode()).hexdigest()[:16]
    stamps = [VENV / f"installed-{extra}-{digest}" for extra in ("base", *extras)]
    if python.exists() and all(stamp.exists() for stamp in stamps):
        return python
    if Path(sys.prefix).resolve() != VENV and has_dependencies(extras, project):
        say(f"Using {sys.executable}, which has the dependencies.")
        return sys.executable
    if not (python.exists() and (VENV / "bin" / "pip").exists()):
        make_venv()
    install(python, extras)
    for stamp in stamps:
        stamp.touch()
    return python


if __name__ == "__main__":
    print(os.fspath(main(sys.argv[1:])))
