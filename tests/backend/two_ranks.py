"""One rank of test_distributed.py: `python two_ranks.py RANK FOLDER`."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from thunder_fuser import fusions

RANKS = 2
WIDTH = 512  # So each weight fills a bucket of DDP, and Dynamo cuts the graph between them.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + F.gelu(self.linear(self.norm(x)))


class Model(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def with_ddp(model, mesh):
    return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend="thunder_fuser")


def with_fsdp2(model, mesh):
    for block in model.blocks:
        block.compile(backend="thunder_fuser")
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check(wrap, mesh, rank):
    torch.manual_seed(0)
    torch._dynamo.reset()
    model = Model([Block(), Block()])
    alone = copy.deepcopy(model)
    wrapped = wrap(model, mesh)
    for rows in (4, 6):  # The second size makes the graphs symbolic.
        batches = torch.randn(RANKS, rows, WIDTH)
        alone(batches).square().mean().backward()
        wrapped(batches[rank]).square().mean().backward()
        for ours, whole in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.full_tensor() if isinstance(ours, DTensor) else ours.grad, whole.grad)
        assert len(fusions(wrapped)) >= 4


def check_dtensor(mesh):
    def fn(x):
        return (x.softmax(0) * x).sum(1)  # The softmax runs along the sharded axis, so it needs a collective.

    whole = torch.randn(4, 8, requires_grad=True)
    sharded, compiled = distribute_tensor(whole, mesh, [Shard(0)]), torch.compile(fn, backend="thunder_fuser")
    compiled(sharded).full_tensor().square().sum().backward()
    fn(whole).square().sum().backward()
    torch.testing.assert_close(sharded.grad.full_tensor(), whole.grad)
    assert fusions(compiled)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    check(with_ddp, mesh, rank)
    check(with_fsdp2, mesh, rank)
    check_dtensor(mesh)
    dist.destroy_process_group()
