"""One rank of test_distributed.py: `python two_ranks.py RANK FOLDER`."""

import copy
import sys
from pathlib import Path

import thunder
import thunder.distributed
import torch
import torch.distributed as dist
from torch import nn

from thunder_fuser import fuser_ex, fusions, why_unfused

RANKS = 2


def check(wrap, rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    alone, batches = copy.deepcopy(model), torch.randn(RANKS, 4, 8)
    alone(batches).square().mean().backward()
    compiled = wrap(thunder.jit(model, executors=[fuser_ex]))
    compiled(batches[rank]).square().mean().backward()
    for name, whole in alone.named_parameters():
        gradient = compiled.get_parameter(name).grad
        expected = whole.grad if gradient.shape == whole.shape else whole.grad.chunk(RANKS)[rank]
        torch.testing.assert_close(gradient, expected)
    assert len(fusions(compiled)) >= 4
    assert all(f"rank {rank}" in fusion.repro().lower() for fusion in fusions(compiled))


def check_dtensor():
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    x = distribute_tensor(torch.arange(8.0), DeviceMesh("cpu", list(range(RANKS))), [Shard(0)])
    compiled = thunder.jit(lambda x: torch.mul(x, x), executors=[fuser_ex])
    torch.testing.assert_close(compiled(x).full_tensor(), torch.arange(8.0).square())
    assert not fusions(compiled) and any("DTensor" in reason for reason in why_unfused(compiled))


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=RANKS)
    check(thunder.distributed.ddp, rank)
    check(lambda jitted: thunder.distributed.fsdp(jitted, device=torch.device("cpu")), rank)
    check_dtensor()
    dist.destroy_process_group()
