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

from environment import ROOT, TORCH

MOST_IMPORT_SHARE = 0.10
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


def run(*command, folder):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "THUNDER_FUSER_"))}
    environment["THUNDER_FUSER_CACHE_DIR"] = str(folder / "cache")
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\n{' '.join(map(str, command))} exited with {done.returncode}")
    return done.stdout


def install(folder, options):
    if options.git:
        project = f"thunder-fuser @ git+{ROOT.as_uri()}"
    else:
        run(*UV, "build", "--python", sys.executable, "--out-dir", folder, ROOT, folder=folder)  # By way of the sdist.
        (project,) = folder.glob("*.whl")
    run(*UV, "venv", "--python", options.python, "venv", folder=folder)
    run(*UV, "pip", "install", "--python", "venv", project, options.torch, folder=folder)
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


def check_import_time(programs, folder):
    times = [json.loads(run(programs / "python", "-c", TIME_IMPORTS, folder=folder)) for _ in range(3)]
    thunders, ours = map(min, zip(*times, strict=True))
    print(f"Importing adds {ours:.2f} s to Thunder's {thunders:.2f} s: {ours / thunders:.1%}.")
    if ours > MOST_IMPORT_SHARE * thunders:
        sys.exit(f"that is more than {MOST_IMPORT_SHARE:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true", help="from a git URL of the last commit, not from a wheel")
    parser.add_argument("--torch", default=TORCH, help=f"a requirement; default: {TORCH}")
    parser.add_argument("--python", default=sys.executable)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="thunder-fuser-install-") as name:
        folder = Path(name)
        programs = install(folder, options)
        check_files(folder)
        check_demo_and_repro(programs, folder)
        check_import_time(programs, folder)


if __name__ == "__main__":
    main()
