import pytest
import torch
from torch.testing import assert_close

from blocksparse import BlockPattern1d, Loop
from blocksparse.nn import LatentLinear, LatentMask, LatentMLP
from layers.support import random_layer

SCATTERED, ONE_RUN = BlockPattern1d.from_blocks(4, [0, 2]), BlockPattern1d.from_blocks(4, [1])
LAYERS = {
    "tiles": lambda width: random_layer(width, width, 4, 0.7),
    "mask": lambda width: LatentMask(SCATTERED),
    "linear": lambda width: LatentLinear(width, width, SCATTERED),
    "linear, one run": lambda width: LatentLinear(width, width, ONE_RUN),
    "mlp": lambda width: LatentMLP(width, width + 4, SCATTERED),
    "mlp, one run": lambda width: LatentMLP(width, width + 4, ONE_RUN),
}


@pytest.mark.parametrize("shape", [(3, 12), (2, 3, 11), (11,)])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_stays_native_inside_a_step(kind, shape):
    torch.manual_seed(0)
    loop, xs = Loop(), torch.randn(40, *shape, dtype=torch.float64, requires_grad=True)
    mixed = loop.layer("mixed", LAYERS[kind](shape[-1]), loop.prev("h", initial=torch.ones(shape)))
    loop.layer("h", lambda x, mixed: (x + mixed).tanh(), loop.input("x"), mixed)
    loop.double()

    def results(backend):
        hs = loop({"x": xs}, stack="h", backend=backend).stacked["h"]
        return hs, torch.autograd.grad(hs.square().sum(), [xs, *loop.parameters()])

    assert_close(results("native"), results("torch"))
