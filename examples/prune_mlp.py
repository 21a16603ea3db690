"""Train an MLP, prune its wide layers by blocks, and fine-tune what is left.

The task is to tell which of three interleaved spirals a point lies on.
"""

import argparse
import time

import torch
from torch import nn

from blocksparse.nn import BlockSparseLinear

ARMS = 3


def spirals(count):
    arm, radius = torch.randint(ARMS, (count,)), 0.1 + 0.9 * torch.rand(count)
    angle = 2 * torch.pi * (arm / ARMS + radius) + 0.2 * torch.randn(count)
    return 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm


def train(model, steps):
    """Train on fresh points, and return the milliseconds that a step took."""
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    start = time.perf_counter()
    for _ in range(steps):
        points, arms = spirals(256)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points), arms).backward()
        optimizer.step()
    return 1e3 * (time.perf_counter() - start) / steps


def main(width=512, block=32, density=0.15, steps=300):
    """Print and return the held-out accuracy after each stage."""
    torch.manual_seed(0)
    points, arms = spirals(4096)
    accuracies = {}

    def report(stage, step_ms=None):
        with torch.no_grad():
            accuracies[stage] = (model(points).argmax(1) == arms).float().mean().item()
        size = sum(parameter.numel() for parameter in model.parameters())
        speed = "" if step_ms is None else f"  {step_ms:.1f} ms a step"
        print(f"{stage:<11} accuracy {accuracies[stage]:6.1%}  {size:>9,} parameters{speed}")

    model = nn.Sequential(nn.Linear(2, width), nn.ReLU())
    for _ in range(2):
        model.extend([nn.Linear(width, width), nn.ReLU()])
    model.append(nn.Linear(width, ARMS))
    report("dense", train(model, steps))

    for index in (2, 4):
        model[index] = BlockSparseLinear.from_dense(model[index], block, density)
    report("pruned")

    # The pruned layers have new parameters, so fine-tuning needs a new optimizer.
    report("fine-tuned", train(model, steps))
    return accuracies


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512, help="features of the hidden layers")
    parser.add_argument("--block", type=int, default=32, help="side of a tile")
    parser.add_argument("--density", type=float, default=0.15, help="share of the tiles to keep")
    parser.add_argument("--steps", type=int, default=300, help="steps before and again after pruning")
    main(**vars(parser.parse_args()))
