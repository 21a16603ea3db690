"""Short and heavy steps, where the cost of a call decides: `auto` and `nn.Scan` beside the Python loop."""

import torch
from torch import nn

from blocksparse import scan
from blocksparse.nn import Scan
from harness import check_agreement, race, report


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, h, x):
        h = self.cell(x, h)
        return h, h


class Decay(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.rand(8))

    def forward(self, h, x):
        h = self.a * h + x
        return h, h


class ConvLSTM(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gates = nn.Conv2d(2 * channels, 4 * channels, 3, padding=1)

    def forward(self, state, x):
        i, f, g, o = self.gates(torch.cat([x, state[0]], 1)).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h


def python_loop(step, carry, xs, dim=0):
    ys = []
    for x in xs.unbind(dim):
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys, dim)


def compare(label, step, init, xs, ours, targets, peer=python_loop, most=300):
    inputs, runs = [xs.requires_grad_(), *step.parameters()], {"ours": ours, peer.__name__: peer}
    expected = peer(step, init, xs)[1]
    check_agreement(label, [ours(step, init, xs)[1]], [expected])
    cotangent = torch.randn_like(expected)
    with torch.no_grad():
        times = race(
            {name: lambda run=run: run(step, init, xs) for name, run in runs.items()}, seconds=0.2, most=most
        )
    report(f"{label} forward", times, target=targets[0])
    trains = {
        name: lambda run=run: torch.autograd.grad(run(step, init, xs)[1], inputs, cotangent)
        for name, run in runs.items()
    }
    report(f"{label} train", race(trains, seconds=0.2, most=most), target=targets[1])


@torch.inference_mode()
def in_inference_mode(label, step, init, xs):
    init, xs = init.clone(), xs.clone()
    runs = {"ours": lambda: scan(step, init, xs), "python_loop": lambda: python_loop(step, init, xs)}
    report(f"{label} inference", race(runs, seconds=0.2, most=300))


def torch_backend(step, init, xs):
    return scan(step, init, xs, backend="torch")


def as_layer(step):
    layer = Scan(step)
    return lambda _, init, xs: layer(init, xs)


if __name__ == "__main__":
    torch.manual_seed(0)
    gru, decay, image = Recurrent(nn.GRUCell(32, 64)), Decay(), torch.zeros(8, 64, 16, 16)
    compare("GRU, 8 steps", gru, torch.zeros(4, 64), torch.randn(8, 4, 32), scan, (0.85, 0.85))
    in_inference_mode("GRU, 8 steps", gru, torch.zeros(4, 64), torch.randn(8, 4, 32))
    for length in (2, 4, 16, 24, 32, 40, 48, 64, 256):
        compare(
            f"GRU, {length} steps",
            gru,
            torch.zeros(4, 64),
            torch.randn(length, 4, 32),
            scan,
            (0.9, 0.9),
            torch_backend,
        )
    compare("ConvLSTM", ConvLSTM(64), (image, image), torch.randn(10, *image.shape), scan, (0.9, 0.9))
    compare("Scan, GRU", gru, torch.zeros(1, 64), torch.randn(16, 1, 32), as_layer(gru), (4, 3))
    compare("Scan, a·h + x", decay, torch.zeros(8), torch.randn(32, 8), as_layer(decay), (2, 2))
