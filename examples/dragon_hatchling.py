"""A layer in the style of the Dragon Hatchling model, made sparse by one BlockSparseConfig.

Each head lifts a token into many ReLU latents. Those are both the queries and the keys of strictly causal
attention without a softmax, and all heads share one head of values: the tokens themselves. `config.latent`
says which latents exist, and `config.time` says which blocks of the past a token sees. When that is the whole
past, `linear_attention` does the same work in linear time, and text is generated from a state of constant size.

    python examples/dragon_hatchling.py
"""

import pydoc_data.topics

import torch
from torch import nn
from torch.nn import functional

from blocksparse import BlockPattern1d, BlockPattern2d, BlockSparseConfig, attention, linear_attention
from blocksparse.nn import LatentLinear


def norm(x):
    return functional.layer_norm(x, x.shape[-1:])


def rotate(x, latents, of, start=0):
    """Rotary positions for the `latents` out of `of`, which must come in adjacent pairs."""
    # 16-bit floats cannot count positions, and torch has no complex bfloat16.
    wide = torch.promote_types(x.dtype, torch.float32)
    frequencies = 65536 ** (-latents[::2].to(wide) / of)
    angles = torch.arange(start, start + x.shape[-2], device=x.device)[:, None] * frequencies
    pairs = torch.view_as_complex(x.to(wide).unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2).to(x.dtype)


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
        if not self.config.time.is_sparse:
            return self.advance(x)[0]
        lifted, q = self.lift(x, 0)
        recalled = attention(q, q, x[:, None], self.config.time, causal="strict", normalize="none")
        return self.mix(x, lifted, recalled)

    def advance(self, x, state=None, start=0):
        """The result and the new state for tokens from position `start` on, which see the whole past."""
        if self.config.time.is_sparse:
            raise ValueError("a state sums the whole past, so config.time must be dense")
        lifted, q = self.lift(x, start)
        recalled, state = linear_attention(q, q, x[:, None], causal="strict", state=state)
        return self.mix(x, lifted, recalled), state

    def lift(self, x, start):
        active = self.config.latent.indices(self.latents, x.device)
        lifted = torch.stack([lift(x, compact=True) for lift in self.lifts], 1).relu()
        return lifted, rotate(lifted, active, self.latents, start)

    def mix(self, x, lifted, recalled):
        active = self.config.latent.indices(self.latents, x.device)
        of_heads = zip(self.gates, norm(recalled).unbind(1), strict=True)
        gates = torch.stack([gate(head, compact=True) for gate, head in of_heads], 1).relu()
        return norm(x + norm(torch.einsum("bhtn,hnd->btd", lifted * gates, self.decoder[:, active])))


def stream(model, tokens, states=(None, None), start=0):
    """The logits of `tokens`, which follow the `start` tokens that made `states`, and the new states."""
    embed, *layers, head = model
    x, later = embed(tokens), []
    for layer, state in zip(layers, states, strict=True):
        x, state = layer.advance(x, state, start)
        later.append(state)
    return head(x), later


@torch.no_grad()
def generate(model, prompt, count):
    """`count` more bytes, each at the same cost."""
    text = list(prompt)
    logits, states = stream(model, torch.tensor([text]))
    for _ in range(count):
        token = torch.multinomial((logits[:, -1].float() / 0.7).softmax(-1), 1)
        logits, states = stream(model, token, states, len(text))
        text.append(int(token))
    return bytes(text)


def main(steps=300, dim=64, latents=1024, length=256, batch=4, dtype=torch.float32):
    """Train a byte-level model of two passes through one layer, print a sample, and return the losses."""
    torch.manual_seed(0)
    config = BlockSparseConfig(
        latent=BlockPattern1d.from_blocks(32, range(0, latents // 32, 4)),
        time=BlockPattern2d.dense(32),
    )
    layer = DragonHatchling(dim, heads=2, latents=latents, config=config)
    model = nn.Sequential(nn.Embedding(256, dim), layer, layer, nn.Linear(dim, 256)).to(dtype)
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
    print(generate(model, b"The ", 200).decode(errors="replace"))
    return losses


if __name__ == "__main__":
    main()
