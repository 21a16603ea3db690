"""The demo model as it is written without this package: dense masks and a Python loop."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._patterns import TopKBlocks
from ..demo import ByteModel


def plain_copy(model: ByteModel, length: int) -> ByteModel:
    """A model with the same weights and results, for sequences of up to `length` bytes."""
    device = model.head.weight.device
    time = model.config.time
    fixed = (time._fixed if isinstance(time, TopKBlocks) else time).mask(length, device=device).tril()

    def masked_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        visible = fixed[..., : q.shape[2], : k.shape[2]]
        if isinstance(time, TopKBlocks):
            visible = visible | _best_blocks(q, k, visible, time)
        return F.scaled_dot_product_attention(q, k, v, visible)

    plain = copy.deepcopy(model)
    layer: Any
    for layer in plain.layers:
        layer.recurrence.run = _python_loop
        layer.attention.attend = masked_attention
        up, down = layer.mlp.up, layer.mlp.down
        layer.mlp = _MaskedMLP(up, down, model.config.latent.mask(up.out_features, device).flatten())
    return plain


@torch.no_grad()
def _best_blocks(q: Tensor, k: Tensor, fixed: Tensor, top: TopKBlocks) -> Tensor:
    """The keys of the earlier blocks that each query chooses, among those that `fixed` does not show it."""
    length = k.shape[2]
    size = min(top.block_size, length)
    block = torch.arange(length, device=k.device) // size
    means = torch.stack([keys.mean(2) for keys in k.split(size, dim=2)], dim=3)
    is_open = (block[::size] < block[:, None]) & ~fixed[..., ::size]
    best = (q @ means).masked_fill(~is_open, -torch.inf).topk(min(top.k, means.shape[3])).indices
    is_best = is_open.new_zeros(*q.shape[:3], means.shape[3]).scatter(3, best, True)
    return (is_best & is_open)[..., block]


def _python_loop(state: Tensor, inputs: Tensor) -> Tensor:
    # What does not depend on the state is done for all steps at once, as a careful author would.
    gates, updates = inputs.chunk(2, dim=-1)
    states = []
    for gate, update in zip(gates.sigmoid().unbind(1), updates.unbind(1), strict=True):
        state = torch.lerp(state, update, gate)
        states.append(state)
    return torch.stack(states, dim=1)


class _MaskedMLP(nn.Module):
    def __init__(self, up: nn.Linear, down: nn.Linear, mask: Tensor) -> None:
        super().__init__()
        self.up, self.down, self.mask = up, down, mask

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(self.up(x).relu() * self.mask)
        return y
