"""Trains a small GPT to continue sequences of numbers.

    python examples/train_gpt.py [--steps 200]

Without a GPU, set THUNDER_FUSER_ENABLE=emulator.
"""

import argparse

import thunder
import torch
import torch.nn.functional as F
from torch import nn

from thunder_fuser import fuser_ex, fusions

VOCABULARY, LENGTH = 64, 32


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        packed = self.qkv(self.norm(x)).split(width, dim=-1)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in packed)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape)
        x = x + self.dropout(self.out(attended))
        return x + self.dropout(self.mlp(x))


class GPT(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4, layers: int = 2, dropout: float = 0.1) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(LENGTH, width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.tokens(tokens) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def batches(count: int, device: str, size: int = 8):
    """Sequences that count in steps of 1, 2 or 3, with the next number as each target."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        start = torch.randint(VOCABULARY, (size, 1), generator=generator)
        step = torch.randint(1, 4, (size, 1), generator=generator)
        numbers = ((start + step * torch.arange(LENGTH + 1)) % VOCABULARY).to(device)
        yield numbers[:, :-1], numbers[:, 1:]


def train(model: nn.Module, steps: int, device: str):
    """Yields the loss of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for tokens, targets in batches(steps, device):
        loss = model(tokens, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    model = thunder.jit(GPT(layers=options.layers).to(device), executors=[fuser_ex])

    losses = []
    for step, loss in enumerate(train(model, options.steps, device)):
        losses.append(loss)
        if step % 20 == 0 or step == options.steps - 1:
            print(f"step {step:4}  loss {loss:.3f}")
    print(f"{len(fusions(model))} fusions")
    return losses


if __name__ == "__main__":
    main()
