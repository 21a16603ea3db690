import runpy
from pathlib import Path

import torch

from attention.reference import assert_near
from blocksparse import BlockPattern1d, BlockPattern2d, BlockSparseConfig

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "dragon_hatchling.py"))


def test_the_layer_equals_dense_products_times_the_masks():
    torch.manual_seed(0)
    config = BlockSparseConfig(BlockPattern1d.from_blocks(4, [0, 3, 4]), BlockPattern2d.window(4, 1))
    layer = example["DragonHatchling"](8, 2, 24, config).double()
    x, norm = torch.randn(2, 21, 8, dtype=torch.float64), example["norm"]

    def lift(layers, tokens):
        return (tokens @ torch.stack([each.weight.T for each in layers])).relu() * config.latent.mask(24)

    lifted = lift(layer.lifts, x[:, None])
    q = example["rotate"](lifted, torch.arange(24), 24)
    recalled = (q @ q.mT * config.time.mask(21).tril(-1) * 12**-0.5) @ x[:, None]
    expected = norm(x + norm((lifted * lift(layer.gates, norm(recalled)) @ layer.decoder).sum(1)))

    got, cotangent = layer(x), torch.randn_like(x)
    assert_near(got, expected, 1e-10)
    for pair in zip(
        *(torch.autograd.grad(y, layer.parameters(), cotangent) for y in (got, expected)), strict=True
    ):
        assert_near(*pair, 1e-9)


def test_it_learns():
    losses = example["main"](steps=25, dim=32, latents=128, length=96)
    assert losses[-1] < losses[0] - 1.5
