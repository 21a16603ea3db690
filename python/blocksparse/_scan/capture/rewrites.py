"""Functions that are spelt another way while a step is recorded, with the same result."""

from typing import Any

import torch
from torch import Tensor

from ..._native.scan import is_basic_index
from .. import torch_private as private

# A longer sequence is better left to torch's fused kernel.
_MOST_LSTM_TOKENS = 16


def index_parts(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _is_position(part: Any) -> bool:
    return type(part) is Tensor and part.ndim == 0 and part.dtype in (torch.int32, torch.int64)


def assigns_at_tensor(target: Tensor, index: Any, value: Any) -> bool:
    parts = index_parts(index)
    return (
        any(map(_is_position, parts))
        and all(_is_position(part) or is_basic_index(part) for part in parts)
        and private.is_plain(target)
        and (type(value) in (int, float, bool) or (isinstance(value, Tensor) and private.is_plain(value)))
    )


def assign_at_tensor(target: Tensor, index: Any, value: Any) -> None:
    """`t[i] = v` with a 0-d tensor `i`, as in a ring buffer, without reading `i` into Python as torch does."""
    parts = index_parts(index)
    view = target[tuple(slice(None) if _is_position(part) else part for part in parts)]
    kept = [part for part in parts if type(part) is not int]
    gap = next((at for at, part in enumerate(kept) if part is ...), len(kept))
    axes = [at if at < gap else at - len(kept) for at, part in enumerate(kept) if _is_position(part)]
    # The copy is for a value that is a view of the target.
    value = value.to(view, copy=True) if isinstance(value, Tensor) else view.new_full((), value)
    while value.ndim > view.ndim - len(axes) and value.shape[0] == 1:
        value = value.squeeze(0)
    view.movedim(axes, list(range(len(axes)))).index_put_(tuple(filter(_is_position, parts)), value)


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
