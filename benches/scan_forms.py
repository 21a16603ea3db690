"""One light, wide step in the forms that people call it in, against the Python loop: `python benches/scan_forms.py`.

The step takes little time, so these rows show what is spent around it: on layouts, first steps and noise.
"""

import torch
import torch.nn.functional as F

import blocksparse
from harness import check_agreement, race, report
from scan_short import python_loop

STEPS, ROWS, WIDTH = 1024, 16, 256


def compare(label, drive=lambda x: x, dtype=torch.float32, dim=0, init=None):
    rate = (0.9 * torch.rand(WIDTH)).to(dtype).requires_grad_()
    xs = torch.randn(STEPS, ROWS, WIDTH, dtype=dtype).movedim(0, dim).contiguous().requires_grad_()
    init, cotangent = torch.zeros(ROWS, WIDTH, dtype=dtype) if init is None else init, torch.randn_like(xs)

    def step(h, x):
        h = rate * h + drive(x)
        return h, h

    def training(run):
        def call():
            torch.manual_seed(0)
            return torch.autograd.grad(run(), [rate, xs], cotangent)

        return call

    calls = {
        "ours": training(lambda: blocksparse.scan(step, init, xs, dim=dim, out_dim=dim, backend="native")[1]),
        "loop": training(lambda: python_loop(step, init, xs, dim)[1]),
    }
    check_agreement(label, calls["ours"](), calls["loop"]())
    report(label, race(calls, seconds=0.5))


if __name__ == "__main__":
    compare("h = a·h + x")
    compare("from a carry of 0.0", init=0.0)
    compare("time on the last axis", dim=2)
    compare("complex", dtype=torch.complex64)
    compare("with dropout", lambda x: F.dropout(x, 0.1))
    compare("with normal noise", lambda x: x + torch.randn_like(x))
    compare("with a sample", lambda x: x + x.gather(1, torch.multinomial(x.softmax(1), 1)))
