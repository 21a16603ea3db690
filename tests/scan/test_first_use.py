"""Families of operators load as they are needed, so a step must work as the first that a process runs."""

import subprocess
import sys

import pytest

SCRIPT = """
import torch, blocksparse
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

class Step(torch.nn.Module):
    def forward(self, h, x):
        h = 0.5 * h + {expression}
        return h, h

def loop(h, xs):
    return h, torch.stack([h := Step()(h, x)[0] for x in xs])

def outcome(run):
    torch.manual_seed(0)
    xs = torch.rand(6, 1, 4, dtype=torch.float64, requires_grad=True)
    ys = run(torch.zeros_like(xs[0]), xs)[1]
    return ys, torch.autograd.grad(ys.square().sum(), xs)

module = blocksparse.nn.Scan(Step(), backend="native")
torch.testing.assert_close(outcome({run}), outcome(loop))
"""


@pytest.mark.parametrize(
    ("expression", "run"),
    [
        ("x * torch.multinomial(x, 1)", "module"),
        ("x[:, (x[0, 0] * 4).long()]", "module"),
        ("(x * 1j + x).exp().real", "module"),
        ("x.sin()", "lambda *given: checkpoint(module, *given, use_reentrant=False)"),
        ("F.avg_pool1d(x, 3, 1, 1)", "torch.compile(module, backend='aot_eager', fullgraph=True)"),
    ],
)
def test_the_first_step_of_a_process(expression, run):
    subprocess.run([sys.executable, "-c", SCRIPT.format(expression=expression, run=run)], check=True)
