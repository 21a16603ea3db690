"""A layer in the style of the Dragon Hatchling model, made sparse by one BlockSparseConfig.

Each head lifts a token into many ReLU latents. Those are both the queries and the keys of strictly causal
attention without a softmax, and all heads share one head of values: the tokens themselves. `config.latent`
says which latents exist, and `config.time` says which blocks of the past a token sees.

    python examples/dragon_hatchling.py
"""

import pydoc_data.topics

import torch
from torch import nn
from torch.nn import functional

from blocksparse import BlockPattern1d, BlockPattern2d, BlockSparseConfig, attention
from blocksparse.nn import LatentLinear


def norm(x):
    return functional.layer_norm(x, x.shape[-1:])


def rotate(x, latents, of):
    """Rotary positions for the `latents` out of `of`, which must come in adjacent pairs."""
    frequencies = 65536 ** (-latents[::2].to(x.dtype) / of)
    angles = torch.arange(x.shape[-2], device=x.device)[:, None] * frequencies
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


class DragonHatchling(nn.Module):
    """`[batch, length, dim]` to the same. Only the active latents are ever computed."""

    def __init__(self, dim, heads, latents, config):
        super().__init__()
        if config.latent.block_size % 2 or latents % 2:
            raise ValueError(
                "rotary positions turn pairs of latents, so blocks and latents must be even in size"
            )
        self.config, self.latents = config, latents
        self.lifts = nn.ModuleList(
            LatentLinear(dim, latents, config.latent, bias=False) for _ in range(heads)
        )
        self.gates = nn.ModuleList(
            LatentLinear(dim, latents, config.latent, bias=False) for _ in range(heads)
        )
        self.decoder = nn.Parameter(0.02 * torch.randn(heads, latents, dim))

    def forward(self, x):
        active = self.config.latent.indices(self.latents, x.device)
        lifted = torch.stack([lift(x, compact=True) for lift in self.lifts], 1).relu()
        q = rotate(lifted, active, self.latents)
        recalled = attention(q, q, x[:, None], self.config.time, causal="strict", normalize="none")
        of_heads = zip(self.gates, norm(recalled).unbind(1), strict=True)
        gates = torch.stack([gate(head, compact=True) for gate, head in of_heads], 1).relu()
        return norm(x + norm(torch.einsum("bhtn,hnd->btd", lifted * gates, self.decoder[:, active])))


def main(steps=150, dim=64, latents=1024, length=256, batch=4):
    """Train a byte-level model of two passes through one layer, and return the losses."""
    torch.manual_seed(0)
    config = BlockSparseConfig(
        latent=BlockPattern1d.from_blocks(32, range(0, latents // 32, 4)),
        time=BlockPattern2d.window(32, 1) | BlockPattern2d.columns(32, [0]),
    )
    layer = DragonHatchling(dim, heads=2, latents=latents, config=config)
    model = nn.Sequential(nn.Embedding(256, dim), layer, layer, nn.Linear(dim, 256))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    text = torch.tensor(list("".join(pydoc_data.topics.topics.values()).encode()))

    losses = []
    for step in range(steps):
        tokens = text[torch.randint(len(text) - length, (batch, 1)) + torch.arange(length + 1)]
        loss = functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 25 == 0 or step == steps - 1:
            print(f"step {step:4}  loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
