import os
import subprocess
import sys
from pathlib import Path


def test_ddp_fsdp_and_dtensor_over_gloo(tmp_path):
    """Two processes in the emulator, with one cache, get the gradients of one process."""
    cache = tmp_path / "cache"
    environment = os.environ | {
        "THUNDER_FUSER_ENABLE": "emulator",
        "THUNDER_FUSER_CACHE_DIR": str(cache),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    script = Path(__file__).with_name("two_ranks.py")
    ranks = [subprocess.Popen([sys.executable, script, str(rank), tmp_path], env=environment) for rank in range(2)]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    assert any(path.is_file() for path in cache.rglob("*"))
