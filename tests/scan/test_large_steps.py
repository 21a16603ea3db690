"""Steps with many operations or tiles, and steps that run short of memory."""

import subprocess
import sys

import pytest
import torch

from blocksparse import BlockPattern2d
from blocksparse.nn import BlockSparseLinear

from .compare import assert_equals_loop, leaf


@pytest.mark.parametrize(("block", "outputs", "inputs"), [(2, 61, 59), (8, 250, 256), (16, 75, 70)])
def test_a_sparse_layer_with_many_or_ragged_tiles(block, outputs, inputs):
    layer = BlockSparseLinear(inputs, outputs, BlockPattern2d.window(block, 4, 3), dtype=torch.float64)

    def step(h, x):
        y = layer(h + x)
        return y[:, :1].tanh() + h / 2, y

    assert_equals_loop(step, leaf(5, inputs), leaf(6, 5, inputs), list(layer.parameters()))


def test_many_slices_are_read_and_assigned():
    def step(h, x):
        new = h.clone()
        for at in range(150):
            new[:, at] = new[:, (7 * at) % 150] * 0.5 + x[:, at]
        return new, new

    assert_equals_loop(step, leaf(2, 150), leaf(4, 2, 150))


SWEEP = """
import resource, torch, blocksparse
torch.set_num_threads(2)
w = torch.randn(1024, 1024, requires_grad=True)
a, xs = torch.eye(3) + 0.1, torch.randn(6, 96, 1024)

def step(h, x):
    h = (h @ w).tanh() + torch.linalg.solve(a, x.view(3, -1)).reshape_as(x)
    return h, (h[:, :, None] * h[:, None, :24]).cumsum(1).sum(2)

def run():
    blocksparse.scan(step, xs[0], xs, backend="native")[1].sum().backward()

run()
outcomes = set()
for megabytes in (512, 96, 64, 48, 32, 16, 8, 2, 0):
    used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + (megabytes << 20), resource.RLIM_INFINITY))
    try:
        run()
        outcomes.add("result")
    except (MemoryError, RuntimeError) as error:
        assert isinstance(error, MemoryError) or "alloc" in str(error), error
        outcomes.add("error")
    resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
run()
print(sorted(outcomes))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_DATA and /proc")
def test_shrinking_memory_ends_in_results_or_exceptions():
    done = subprocess.run([sys.executable, "-c", SWEEP], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.strip()) == (0, "['error', 'result']"), done.stderr
