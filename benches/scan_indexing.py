"""A light step that indexes tables and buffers, against the Python loop: `python benches/scan_indexing.py`."""

import torch
import torch.nn.functional as F

import blocksparse
from harness import check_agreement, race, report
from scan_short import python_loop

STEPS, ROWS, WIDTH = 256, 16, 256


def compare(label, step, init, xs, inputs):
    cotangent = torch.randn(STEPS, ROWS, WIDTH)
    runs = {
        "ours": lambda: blocksparse.scan(step, init, xs, backend="native")[1],
        "loop": lambda: python_loop(step, init, xs)[1],
    }
    forward = {name: torch.no_grad()(lambda run=run: [run()]) for name, run in runs.items()}
    train = {
        name: lambda run=run: torch.autograd.grad(run(), inputs, cotangent) for name, run in runs.items()
    }
    for mode, calls in {"forward": forward, "train": train}.items():
        check_agreement(label, calls["ours"](), calls["loop"]())
        report(f"{label} {mode}", race(calls, seconds=0.3))


def reading(label, shape, read, xs):
    rate, table = (0.9 * torch.rand(WIDTH)).requires_grad_(), torch.randn(shape, requires_grad=True)

    def step(h, x):
        h = rate * h + read(table, x)
        return h, h

    compare(label, step, torch.zeros(ROWS, WIDTH), xs, [rate, table])


def delay_line(slots):
    rate, xs = (0.9 * torch.rand(WIDTH)).requires_grad_(), torch.randn(STEPS, ROWS, WIDTH, requires_grad=True)

    def step(state, x):
        ring, t = state[0].clone(), state[1]
        ring[:, t] = h = rate * state[0][:, t] + x
        return (ring, (t + 1) % slots), h

    compare(f"a ring of {slots}", step, (torch.zeros(ROWS, slots, WIDTH), torch.tensor(0)), xs, [rate, xs])


if __name__ == "__main__":
    times, words = torch.arange(STEPS), torch.randint(20_000, (STEPS, ROWS))
    reading("xs[:, t]", (ROWS, STEPS, WIDTH), lambda xs, t: xs[:, t], times)
    reading("xs[:, :, t]", (ROWS, WIDTH, STEPS), lambda xs, t: xs[:, :, t], times)
    reading("xs[:, t : t + 4]", (ROWS, STEPS + 3, WIDTH), lambda xs, t: xs[:, t : t + 4].mean(1), times)
    reading("an embedding", (20_000, WIDTH), lambda table, each: F.embedding(each, table), words)
    delay_line(64)
