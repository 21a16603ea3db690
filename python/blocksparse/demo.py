"""The small byte-level language model that `blocksparse train` trains, written with the public API alone."""

from typing import Any

import torch
from torch import Tensor, nn

from . import BlockPattern2d, BlockSparseConfig, TopKBlocks, attention
from .nn import LatentMLP, Scan

__all__ = ["ByteModel"]

# Saved weights have these shapes.
_BYTES = 256
_WIDTH = 128
_HEADS = 2
_HIDDEN = 1024
_LAYERS = 2


class ByteModel(nn.Module):
    """Maps `[B, T]` bytes, as int64, to `[B, T, 256]` logits of the byte that follows each.

    A layer is a gated recurrence, attention under `config.time` and an MLP under `config.latent`. The
    recurrence tells positions apart, so there is no position table and any length works.
    """

    def __init__(self, config: BlockSparseConfig, *, backend: str = "auto") -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(_BYTES, _WIDTH)
        self.layers = nn.ModuleList(_Layer(config, backend) for _ in range(_LAYERS))
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, _BYTES)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        logits: Tensor = self.head(self.norm(x))
        return logits

    @torch.no_grad()
    def sample(self, prompt: bytes, length: int, *, temperature: float = 0.7) -> bytes:
        """`length` bytes that continue `prompt`. It keeps no cache, and so suits short samples."""
        if not prompt:
            raise ValueError(f"prompt={prompt!r} is empty; give at least one byte")
        if not temperature > 0:
            raise ValueError(f"temperature={temperature} must be above 0")
        tokens = torch.tensor([list(prompt)], device=self.head.weight.device)
        for _ in range(length):
            odds = (self(tokens)[:, -1] / temperature).softmax(-1)
            tokens = torch.cat([tokens, torch.multinomial(odds, 1)], dim=1)
        return bytes(tokens[0, len(prompt) :].tolist())


class _Layer(nn.Module):
    def __init__(self, config: BlockSparseConfig, backend: str) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(_WIDTH) for _ in range(3))
        self.recurrence = _Recurrence(backend)
        self.attention = _Attention(config.time, backend)
        self.mlp = LatentMLP(_WIDTH, _HIDDEN, config.latent, backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        for norm, part in zip(self.norms, (self.recurrence, self.attention, self.mlp), strict=True):
            x = x + part(norm(x))
        return x


class _MovingAverage(nn.Module):
    def forward(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        gate, update = inputs.chunk(2, dim=-1)
        state = state + torch.sigmoid(gate) * (update - state)
        return state, state


class _Recurrence(nn.Module):
    """A moving average whose rate each byte sets for itself."""

    def __init__(self, backend: str) -> None:
        super().__init__()
        self.inputs = nn.Linear(_WIDTH, 2 * _WIDTH)
        self.out = nn.Linear(_WIDTH, _WIDTH)
        self._add_scan(backend)

    def _add_scan(self, backend: str) -> None:
        self.scan = Scan(_MovingAverage(), dim=1, out_dim=1, backend=backend)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Pickles of version 0.1 have a back end in place of the layer.
        if "backend" in state:
            self._add_scan(self.__dict__.pop("backend"))

    def run(self, state: Tensor, inputs: Tensor) -> Tensor:
        states: Tensor = self.scan(state, inputs)[1]
        return states

    def forward(self, x: Tensor) -> Tensor:
        inputs = self.inputs(x)
        y: Tensor = self.out(self.run(inputs.new_zeros(len(x), _WIDTH), inputs))
        return y


class _Attention(nn.Module):
    def __init__(self, pattern: BlockPattern2d | TopKBlocks, backend: str) -> None:
        super().__init__()
        self.pattern, self.backend = pattern, backend
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.out = nn.Linear(_WIDTH, _WIDTH)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        y: Tensor = attention(q, k, v, self.pattern, causal=True, backend=self.backend)
        return y

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, _HEADS, -1)).unbind(2))
        y: Tensor = self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return y
