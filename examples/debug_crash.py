"""A job that dies inside a fusion, because one label is out of range.

    python examples/debug_crash.py > job.log       # It fails, and the last repro in the log is the culprit.
    thunder-fuser extract job.log > repro.py
    thunder-fuser run repro.py                     # It fails in the same way, without this script.

Without a GPU, set THUNDER_FUSER_ENABLE=emulator for the first command.
"""

import thunder
import torch
import torch.nn.functional as F

from thunder_fuser import fuser_ex

CLASSES = 10


def loss(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.gelu(F.layer_norm(x, x.shape[-1:])) @ weight, labels)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    fast = thunder.jit(loss, executors=[fuser_ex], debug_options=thunder.DebugOptions(print_repros=True))
    labels = torch.arange(1, CLASSES + 1, device=device)  # They should have been counted from 0.
    print(fast(torch.randn(CLASSES, 32, device=device), torch.randn(32, CLASSES, device=device), labels).item())


if __name__ == "__main__":
    main()
