from pathlib import Path

import pytest

from tests.ranks import run_two_ranks


@pytest.mark.slow
def test_ddp_fsdp_and_dtensor_over_gloo(tmp_path):
    """Two processes in the emulator, with one cache, get the gradients of one process."""
    run_two_ranks(Path(__file__).with_name("two_ranks.py"), tmp_path)
