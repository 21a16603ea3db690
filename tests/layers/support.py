"""What the tests of `BlockSparseLinear` share: random layers, and a dense float64 reference."""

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


def all_kernels(layer, x):
    y = layer(x)
    return [y.detach(), *torch.autograd.grad(y, [x, layer.weight], y)]


class Results(torch.utils.data.Dataset):
    """Each item runs every kernel on enough work for threads. A spawned worker can import it from here."""

    def __init__(self):
        self.cases = [
            (
                random_layer(width, width, block, backend="native"),
                torch.randn(rows, width, requires_grad=True),
            )
            for rows, width, block in [(2, 700, 32), (40, 300, 4), (2000, 64, 16)]
        ]

    def __len__(self):
        return len(self.cases)

    def __getitem__(self, index):
        return all_kernels(*self.cases[index])
