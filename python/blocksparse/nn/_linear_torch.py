"""The block-sparse product in plain torch: gather each tile's inputs, multiply, and add up by line."""

import torch
from torch import Tensor
from torch.nn import functional

from ._checks import autocast_dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, layout: Tensor, out_features: int) -> Tensor:
    """`x @ W.T + bias` for 2-D `x`. The layout need not be sorted."""
    if autocast_dtype(x):
        with torch.autocast(x.device.type, enabled=False):
            return linear(x, weight, bias, layout, out_features)
    block = weight.shape[1]
    weight = clear_padding(widen(weight), layout, out_features, x.shape[1])
    products = torch.bmm(_gather(x, layout[:, 1], block), weight.mT)
    sums = products.new_zeros(-(-out_features // block), *products.shape[1:]).index_add(
        0, layout[:, 0], products
    )
    y = sums.transpose(0, 1).flatten(1)[:, :out_features]
    return (y if bias is None else y + bias).to(x.dtype).contiguous()


def grad_weight(grad: Tensor, x: Tensor, layout: Tensor, block_size: int) -> Tensor:
    """The layout's tiles of `grad.T @ x`, in float32 for 16-bit operands."""
    if autocast_dtype(x):
        with torch.autocast(x.device.type, enabled=False):
            return grad_weight(grad, x, layout, block_size)
    tiles = torch.bmm(_gather(grad, layout[:, 0], block_size).mT, _gather(x, layout[:, 1], block_size))
    return clear_padding(tiles, layout, grad.shape[1], x.shape[1])


def widen(tensor: Tensor) -> Tensor:
    """The tensor in the dtype that its sums are taken in."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def clear_padding(tiles: Tensor, layout: Tensor, out_features: int, in_features: int) -> Tensor:
    block = tiles.shape[1]
    if out_features % block == 0 and in_features % block == 0:
        return tiles
    features = layout[:, :, None] * block + torch.arange(block, device=layout.device)
    is_padding = (features[:, 0, :, None] >= out_features) | (features[:, 1, None, :] >= in_features)
    return tiles.masked_fill(is_padding, 0)


def pad_to_blocks(tensor: Tensor, block: int) -> Tensor:
    """The last axis as `[blocks, block]`, with zeros after a short last block."""
    features = tensor.shape[-1]
    padded = functional.pad(tensor, (0, -features % block)) if features % block else tensor
    return torch.unflatten(padded, -1, (-(-features // block), block))


def _gather(x: Tensor, blocks: Tensor, block: int) -> Tensor:
    """`[tiles, rows, block]`: for each tile, its block of `x`."""
    return pad_to_blocks(widen(x), block).transpose(0, 1).index_select(0, blocks)
