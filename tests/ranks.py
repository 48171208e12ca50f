import os
import subprocess
import sys


def run_two_ranks(script, folder):
    """Runs `script RANK FOLDER` twice at once in the emulator, with one cache of kernels."""
    cache = folder / "cache"
    environment = os.environ | {
        "THUNDER_FUSER_ENABLE": "emulator",
        "THUNDER_FUSER_CACHE_DIR": str(cache),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    ranks = [subprocess.Popen([sys.executable, script, str(rank), folder], env=environment) for rank in range(2)]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    assert any(path.is_file() for path in cache.rglob("*"))
