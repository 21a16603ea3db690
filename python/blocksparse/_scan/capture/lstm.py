"""`torch.lstm`, spelt as its cells while a step is recorded, with the same result."""

from typing import Any

import torch
from torch import Tensor

# A longer sequence is better left to torch's fused kernel.
_MOST_LSTM_TOKENS = 16


def is_short_lstm(args: Any) -> bool:
    """Of the arguments of `torch.lstm`: whether the sequence is short, not packed, and has no projection."""
    if len(args) != 9 or isinstance(args[1], Tensor):
        return False
    tokens, (hidden, cell), batch_first = args[0], args[1], args[8]
    return bool(0 < tokens.shape[int(batch_first)] <= _MOST_LSTM_TOKENS and hidden.shape == cell.shape)


def lstm_by_cells(tokens: Tensor, state: Any, weights: Any, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`torch.lstm`. Its fused kernel hides what the backward needs in an opaque workspace."""
    _, layers, dropout, is_training, is_bidirectional, batch_first = options
    directions, finals = 1 + is_bidirectional, []
    per_cell = len(weights) // (layers * directions)
    tokens = tokens.transpose(0, 1) if batch_first else tokens
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            at, order = layer * directions + direction, -1 if direction else 1
            pair, steps = (state[0][at], state[1][at]), []
            for token in tokens.unbind(0)[::order]:
                pair = torch.lstm_cell(token, pair, *weights[at * per_cell : (at + 1) * per_cell])
                steps.append(pair[0])
            outputs.append(torch.stack(steps[::order]))
            finals.append(pair)
        tokens = torch.cat(outputs, -1)
        if dropout and is_training and layer < layers - 1:
            tokens = torch.dropout(tokens, dropout, True)
    hidden, cell = (torch.stack(each) for each in zip(*finals, strict=True))
    return tokens.transpose(0, 1) if batch_first else tokens, hidden, cell
