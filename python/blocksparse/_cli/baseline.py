"""The demo model as it is written without this package: dense masks and a Python loop."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..demo import ByteModel


def plain_copy(model: ByteModel, length: int) -> ByteModel:
    """A model with the same weights and results, for sequences of up to `length` bytes."""
    device = model.head.weight.device
    visible = model.config.time.mask(length, device=device).tril()

    def masked_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, visible[..., : q.shape[2], : k.shape[2]])

    plain = copy.deepcopy(model)
    layer: Any
    for layer in plain.layers:
        layer.recurrence.run = _python_loop
        layer.attention.attend = masked_attention
        up, down = layer.mlp.up, layer.mlp.down
        layer.mlp = _MaskedMLP(up, down, model.config.latent.mask(up.out_features, device).flatten())
    return plain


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
