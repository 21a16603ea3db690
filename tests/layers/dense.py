"""A reference for `BlockSparseLinear`: its tiles written one by one into a dense float64 matrix."""

import torch

from blocksparse import BlockPattern2d
from blocksparse.nn import BlockSparseLinear


def random_layer(inputs, outputs, block, density=0.5, seed=0, **options):
    torch.manual_seed(seed)
    grid = torch.rand(-(-outputs // block), -(-inputs // block)) < density
    return BlockSparseLinear(inputs, outputs, BlockPattern2d.from_grid(block, grid), **options)


def dense_weight(layer):
    block = layer.block_size
    matrix = torch.zeros(layer.out_features, layer.in_features, dtype=torch.float64)
    for (row, col), tile in zip(layer.layout.tolist(), layer.weight.double().cpu(), strict=True):
        place = matrix[row * block : (row + 1) * block, col * block : (col + 1) * block]
        place.copy_(tile[: place.shape[0], : place.shape[1]])
    return matrix


def dense_forward(layer, x):
    y = x.double().cpu() @ dense_weight(layer).T
    return y if layer.bias is None else y + layer.bias.double().cpu()


def assert_equals_dense(layer, x, cotangent=None, tolerance=1e-5):
    """Compare the output and every gradient, relative to the largest magnitude in each."""
    leaves = [x.requires_grad_(), *layer.parameters()]
    y, expected = layer(x), dense_forward(layer, x)
    assert y.dtype == x.dtype and y.is_contiguous()
    cotangent = torch.randn_like(y) if cotangent is None else cotangent
    found = y, *torch.autograd.grad(y, leaves, cotangent)
    wanted = (
        expected,
        *torch.autograd.grad(expected, leaves, cotangent.double().cpu(), materialize_grads=True),
    )
    for one, other in zip(found, wanted, strict=True):
        scale = max(1, other.abs().max().item()) if other.numel() else 1
        torch.testing.assert_close(one.double().cpu(), other.double().cpu(), rtol=0, atol=tolerance * scale)
