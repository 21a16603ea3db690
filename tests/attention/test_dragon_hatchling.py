import runpy
from pathlib import Path

import pytest
import torch

from attention.reference import assert_near
from blocksparse import BlockPattern1d, BlockPattern2d, BlockSparseConfig

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "dragon_hatchling.py"))


@pytest.mark.parametrize("time", [BlockPattern2d.window(4, 1), BlockPattern2d.dense(4)])
def test_the_layer_equals_dense_products_times_the_masks(time):
    torch.manual_seed(0)
    config = BlockSparseConfig(BlockPattern1d.from_blocks(4, [0, 3, 4]), time)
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


def test_token_by_token_from_a_constant_state_equals_the_whole_sequence():
    layer = example["DragonHatchling"](8, 2, 24, BlockSparseConfig.dense(4, 4))
    model = torch.nn.Sequential(torch.nn.Embedding(256, 8), layer, layer, torch.nn.Linear(8, 256)).double()
    tokens, states, pieces = torch.randint(256, (2, 70)), (None, None), []
    for start in range(70):
        logits, states = example["stream"](model, tokens[:, start : start + 1], states, start)
        assert [state.shape for state in states] == [(2, 2, 24, 8)] * 2
        pieces.append(logits)
    assert_near(torch.cat(pieces, 1), model(tokens), 1e-10)


def test_a_windowed_layer_runs_in_bfloat16():
    layer = example["DragonHatchling"](
        8, 2, 24, BlockSparseConfig(BlockPattern1d.dense(4), BlockPattern2d.window(4, 1))
    )
    x = torch.randn(2, 21, 8)
    expected = layer(x)
    assert_near(layer.bfloat16()(x.bfloat16()), expected, 0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_learns_and_writes(dtype, capsys):
    losses = example["main"](steps=25, dim=32, latents=128, length=96, dtype=dtype)
    assert "\nThe " in capsys.readouterr().out
    assert losses[-1] < losses[0] - 1.5
