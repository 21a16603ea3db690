"""scan's engine against hand-written kernels: `python benches/scan_engine.py [lstm] [sizes] [biquad]`, or all."""

import sys

import scipy.signal
import torch
from torch import nn

import blocksparse
from harness import check_agreement, race, report

# Rows, inputs, hidden units and steps, and the targets forward and in training.
LSTMS = {(16, 64, 128, 512): (1.2, 3.5), (64, 512, 512, 128): (1, 1.5), (1, 256, 512, 500): (1, 1)}
OTHER_SIZES = [(32, 32, 32, 512), (32, 50, 50, 256), (16, 200, 200, 100), (20, 650, 650, 35)]


def against_fused_lstm(rows, inputs, hidden, length, targets):
    fused, cell = nn.LSTM(inputs, hidden), nn.LSTMCell(inputs, hidden)
    cell.load_state_dict({name.removesuffix("_l0"): value for name, value in fused.state_dict().items()})
    xs, cotangent = torch.randn(length, rows, inputs, requires_grad=True), torch.randn(length, rows, hidden)
    init = torch.zeros(rows, hidden), torch.zeros(rows, hidden)

    def step(state, x):
        state = cell(x, state)
        return state, state[0]

    runs = {
        "ours": (lambda: blocksparse.scan(step, init, xs, backend="native")[1], cell),
        "nn.LSTM": (lambda: fused(xs)[0], fused),
    }

    def forward(run, _):
        return torch.no_grad()(lambda: [run()])

    def train(run, module):
        return lambda: torch.autograd.grad(run(), [xs, *module.parameters()], cotangent)

    for mode, target in zip((forward, train), targets, strict=True):
        label = f"LSTM {rows} x {inputs}>{hidden} {mode.__name__}"
        calls = {name: mode(*each) for name, each in runs.items()}
        check_agreement(label, calls["ours"](), calls["nn.LSTM"]())
        report(label, race(calls, seconds=0.4), target=target)


def lstm():
    for each, targets in LSTMS.items():
        against_fused_lstm(*each, targets)


def sizes():
    for each in OTHER_SIZES:
        against_fused_lstm(*each, (None, None))


def biquad():
    b, a = (torch.tensor(each, dtype=torch.float32) for each in scipy.signal.butter(2, 0.1))
    samples = torch.randn(441_000)

    def step(state, x):
        y = b[0] * x + state[0]
        return (b[1] * x - a[1] * y + state[1], b[2] * x - a[2] * y), y

    calls = {
        "ours": lambda: blocksparse.scan(step, (torch.zeros(()), torch.zeros(())), samples, backend="native")[
            1
        ],
        "lfilter": lambda: scipy.signal.lfilter(b.numpy(), a.numpy(), samples.numpy()),
    }
    check_agreement("biquad", [calls["ours"]()], [calls["lfilter"]()])
    report("biquad, 441,000 samples", race(calls), target=2)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (lstm, sizes, biquad)}
    for chosen in sys.argv[1:] or parts:
        torch.manual_seed(0)
        parts[chosen]()
