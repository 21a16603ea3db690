"""A recall task that a window cannot solve, and that `TopKBlocks` solves with the same number of blocks.

A sequence lists some facts, each a name and a value, then a stretch of noise, and then asks for values by name.
Each query sees three blocks: under the window the last three, and under `TopKBlocks` its own and two that it chose.

    python examples/recall.py
"""

import torch
from torch import nn
from torch.nn import functional

from blocksparse import BlockPattern2d, TopKBlocks
from blocksparse.nn import BlockSparseAttention

NAMES, VALUES, FACTS, NOISE, BLOCK = 64, 16, 32, 16, 4
PATTERNS = {"window": BlockPattern2d.window(BLOCK, before=2), "top-k": TopKBlocks(BLOCK, k=2)}


def batch(size):
    """Each token's name and value, and the answers. A question has the value `VALUES`."""
    names, values = torch.rand(size, NAMES).argsort(1)[:, :FACTS], torch.randint(VALUES, (size, FACTS))
    asked = torch.rand(size, FACTS).argsort(1)[:, :8]
    all_names = torch.cat([names, NAMES + torch.randint(NAMES, (size, NOISE)), names.gather(1, asked)], 1)
    all_values = torch.cat([values, torch.randint(VALUES, (size, NOISE)), torch.full_like(asked, VALUES)], 1)
    return all_names, all_values, values.gather(1, asked)


class Model(nn.Module):
    def __init__(self, pattern, dim=128):
        super().__init__()
        self.names, self.values = nn.Embedding(2 * NAMES, dim), nn.Embedding(VALUES + 1, dim)
        self.attention = BlockSparseAttention(dim, 1, pattern, causal="strict")
        self.head = nn.Linear(dim, VALUES)

    def forward(self, names, values):
        return self.head(self.attention(self.names(names) + self.values(values))[:, FACTS + NOISE :])


def train(pattern, steps=400):
    """The share of right answers on new sequences."""
    torch.manual_seed(0)
    model = Model(pattern)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(steps):
        names, values, answers = batch(32)
        optimizer.zero_grad()
        functional.cross_entropy(model(names, values).mT, answers).backward()
        optimizer.step()
    names, values, answers = batch(256)
    return float((model(names, values).argmax(2) == answers).float().mean())


if __name__ == "__main__":
    print(f"guessing {1 / VALUES:.0%}")
    for name, pattern in PATTERNS.items():
        print(f"{name:<8} {train(pattern):.0%}")
