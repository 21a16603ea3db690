"""The sparse layers beside their dense peers: the targets, then other densities, blocks and row counts."""

import argparse
import warnings

import torch
from torch import nn

from blocksparse import BlockPattern1d
from blocksparse.nn import BlockSparseLinear, LatentLinear, LatentMLP
from harness import check_agreement, race, report


def compare(label, ours, peers, x, *, forward_target=None, train_target=None, seconds=0.25):
    """Race `(function, parameters)` pairs forward and, those that have parameters, in training."""
    contenders = {"ours": ours, **peers}
    x = x.requires_grad_()
    cotangent = torch.randn_like(ours[0](x))

    def forward(function):
        return torch.no_grad()(lambda: function(x))

    def train(function, parameters):
        return lambda: torch.autograd.grad(function(x), [x, *parameters], cotangent)

    forwards = {name: forward(function) for name, (function, _) in contenders.items()}
    trains = {name: train(*pair) for name, pair in contenders.items() if pair[1]}
    for kind, runs, target in (("forward", forwards, forward_target), ("train", trains, train_target)):
        if len(runs) > 1:
            results = [run() if kind == "forward" else run()[0] for run in runs.values()]
            check_agreement(label, results[:1] * (len(results) - 1), results[1:])
            report(f"{label} {kind}", race(runs, seconds=seconds, most=200), target=target)


def with_parameters(module, function=None):
    return function or module, list(module.parameters())


def tiles(*, block=32, density=0.1, rows=1024, **targets):
    layer = BlockSparseLinear.from_dense(nn.Linear(2048, 2048), block, density, backend="native")
    peers = {"dense": with_parameters(layer.to_dense())}
    label = f"b{block} {density:.0%} {rows} rows"
    compare(label, with_parameters(layer), peers, torch.randn(rows, 2048), **targets)
    return layer


def beside_bsr(layer):
    with warnings.catch_warnings(action="ignore"):
        weight = layer.to_dense().weight.detach().to_sparse_bsr(layer.block_size)
    peers = {"BSR": (lambda x: nn.functional.linear(x, weight, layer.bias), None)}
    compare("b32 10% 1024 rows", with_parameters(layer), peers, torch.randn(1024, 2048), forward_target=3)


def latent(kind, *, block=64, rows=2048, **targets):
    pattern = BlockPattern1d.from_scores(block, torch.rand(4096), 0.25)
    layer, mask = kind(512, 4096, pattern), pattern.mask(4096).flatten()

    def masked(x):
        if kind is LatentMLP:
            return layer.down(layer.up(x).relu() * mask)
        return nn.functional.linear(x, layer.weight, layer.bias) * mask

    label = f"{kind.__name__[6:]} b{block} {rows} rows"
    peers = {"masked": with_parameters(layer, masked)}
    compare(label, with_parameters(layer), peers, torch.randn(rows, 512), **targets)


def targets():
    beside_bsr(tiles(forward_target=5, train_target=5))
    tiles(density=0.5, forward_target=1, train_target=1)
    latent(LatentMLP, train_target=3)


def densities():
    for density in (0.02, 0.25, 0.75, 1):
        tiles(density=density)


def blocks():
    for block in (1, 2, 4, 8, 16, 24, 64, 128, 256):
        tiles(block=block)


def rows():
    for count in (1, 4, 8, 16, 64, 256):
        tiles(rows=count)
    for count in (1, 16):
        tiles(rows=count, density=0.5)


def latents():
    for kind in (LatentMLP, LatentLinear):
        for block, count in ((64, 1), (64, 64), (1, 2048), (8, 2048), (256, 2048)):
            latent(kind, block=block, rows=count)


if __name__ == "__main__":
    groups = {group.__name__: group for group in (targets, densities, blocks, rows, latents)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"some of {', '.join(groups)}; by default all")
    for name in parser.parse_args().groups or groups:
        torch.manual_seed(0)
        print(f"-- {name}")
        groups[name]()
