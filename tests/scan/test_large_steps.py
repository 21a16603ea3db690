"""Steps with many operations, tiles or elements, and steps that run short of memory."""

import subprocess
import sys

import pytest
import torch

from blocksparse import BlockPattern2d, explain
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


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3},
        {"kernel_size": (4, 2), "stride": 2, "padding": 1, "groups": 2},
        {"kernel_size": 2, "stride": (3, 1), "dilation": 2, "output_padding": (2, 1), "padding": (0, 1)},
    ],
)
def test_a_small_transposed_convolution_is_compiled(options):
    layer = torch.nn.ConvTranspose2d(4, 6, dtype=torch.float64, **options)
    problem = lambda h, x: (h / 2 + x, layer(h)), leaf(2, 4, 5, 3), leaf(4, 2, 4, 5, 3)
    assert_equals_loop(*problem, list(layer.parameters()))
    assert "left to torch" not in str(explain(*problem))


def test_a_ring_buffer_is_updated_in_place():
    def step(state, x):
        ring, at = state
        return (ring.index_copy(1, at, x), (at + 1) % 7), x.sum()

    problem = step, (leaf(3, 1000), torch.zeros(1, dtype=torch.int64)), leaf(20, 3, 1)
    assert_equals_loop(*problem)
    plans = str(explain(*problem))
    assert plans.count("1000] scatter") == 2
    assert "1000] copy" not in plans


SWEEP = """
import resource, sys, torch, blocksparse
torch.set_num_threads(2)
a = torch.eye(3) + 0.1

def run(width):
    w, xs = torch.ones(width, width, requires_grad=True), torch.ones(5, 12, width)

    def step(h, x):
        h = (h @ w).tanh() + torch.linalg.solve(a, x.view(3, -1)).reshape_as(x)
        return h, (h[:, :, None] * h[:, None, :24]).cumsum(1).sum(2)

    blocksparse.scan(step, xs[0], xs, backend="native")[1].sum().backward()

run(256)
outcomes = set()
# Each width is well above the last, so that no memory of an earlier call is large enough.
for width, megabytes in zip(range(1024, 4096, 128), (512, 64, 48, 40, 32, 24, 16, 12, 8, 4)):
    used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + (megabytes << 20), resource.RLIM_INFINITY))
    try:
        run(width)
        outcomes.add("result")
    except (MemoryError, RuntimeError) as error:
        assert isinstance(error, MemoryError) or "alloc" in str(error), error
        outcomes.add("error")
    resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
run(256)
assert "sympy" not in sys.modules, "a large import without memory can crash Python"
print(sorted(outcomes))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_DATA and /proc")
def test_shrinking_memory_ends_in_results_or_exceptions():
    done = subprocess.run([sys.executable, "-c", SWEEP], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.strip()) == (0, "['error', 'result']"), done.stderr
