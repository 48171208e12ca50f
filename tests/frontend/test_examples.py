import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.slow
def test_the_small_gpt_learns(capsys):
    losses = example("train_gpt")["main"](["--steps", "25", "--layers", "1"])
    assert losses[-1] < 0.7 * losses[0]
    assert int(capsys.readouterr().out.split()[-2]) > 0


@pytest.mark.slow
def test_generation_gives_eagers_tokens(capsys):
    pytest.importorskip("transformers")
    assert example("generate")["main"](["--tokens", "8"])
    assert not capsys.readouterr().out.splitlines()[-1].startswith("0 fusions")


def test_the_crash_is_reproduced_from_its_log(tmp_path):
    def run(*arguments):
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=EXAMPLES.parent)

    log, repro = tmp_path / "job.log", tmp_path / "repro.py"
    job = run(EXAMPLES / "debug_crash.py")
    assert job.returncode != 0
    log.write_text(job.stdout)
    repro.write_text(run("-m", "thunder_fuser", "extract", log).stdout)
    assert "g.gather(" in repro.read_text()
    replay = run(repro)
    assert replay.returncode != 0 and "FusionError" in replay.stderr
