"""What `Loop` costs beside the same step given to `scan` directly. It should be within 10%."""

import torch
from torch import nn

from blocksparse import Loop, scan
from harness import check_agreement, race, report


def compare(label, cell, xs, h0, parameters=(), lengths=None):
    loop = Loop()
    loop.layer("h", cell, loop.input("x"), loop.prev("h", initial=h0))
    leaves = [xs.requires_grad_(), *parameters]

    def step(h, x):
        h = cell(x, h)
        return h, h

    runs = {
        "ours": lambda: loop({"x": xs}, stack="h", last="h", lengths=lengths, backend="native").stacked["h"],
        "scan": lambda: scan(step, h0, xs, lengths=lengths, backend="native")[1],
    }
    expected = runs["scan"]()
    check_agreement(label, [runs["ours"]()], [expected])
    cotangent = torch.randn_like(expected)
    forwards = {name: torch.no_grad()(run) for name, run in runs.items()}
    trains = {
        name: lambda run=run: torch.autograd.grad(run(), leaves, cotangent) for name, run in runs.items()
    }
    report(f"{label} forward", race(forwards, seconds=0.5), target=0.91)
    report(f"{label} train", race(trains, seconds=0.5), target=0.91)


if __name__ == "__main__":
    torch.manual_seed(0)
    gru, gate = nn.GRUCell(64, 128), torch.rand(256, requires_grad=True)
    xs, h0, ragged = torch.randn(512, 16, 64), torch.zeros(16, 128), torch.linspace(512, 100, 16).long()
    compare("gru", gru, xs, h0, list(gru.parameters()))
    compare("gru, ragged", gru, xs, h0, list(gru.parameters()), ragged)
    compare("gated", lambda x, h: gate * h + x, torch.randn(4096, 8, 256), torch.zeros(8, 256), [gate])
