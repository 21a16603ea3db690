"""Layers whose weight torch computes from other parameters, by a hook or a parametrization."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from blocksparse import BlockPattern1d, BlockPattern2d
from blocksparse.nn import BlockSparseLinear, LatentMLP

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
COMPUTED = {
    "pruned": lambda layer: prune.l1_unstructured(prune.l1_unstructured(layer, "weight", 0.5), "bias", 2),
    "weight_norm as a hook": nn.utils.weight_norm,
    "spectral_norm as a hook": nn.utils.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
}


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("is_sparse", [True, False])
@pytest.mark.parametrize("name", COMPUTED)
def test_a_conversion_has_the_current_weights_and_trains_if_they_do(name, is_sparse, trains):
    plain = BlockSparseLinear(8, 8, BlockPattern2d.window(2, 1)) if is_sparse else nn.Linear(8, 8)
    layer, x = COMPUTED[name](plain), torch.randn(5, 8)
    layer(x).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    layer.requires_grad_(trains).eval()
    converted = layer.to_dense() if is_sparse else BlockSparseLinear.from_dense(layer, 2, 1.0)
    torch.testing.assert_close(converted(x), layer(x))
    assert [each.requires_grad for each in converted.parameters()] == [trains] * 2


@pytest.mark.parametrize("name", COMPUTED)
def test_another_layout_loads_if_it_has_as_many_tiles(name):
    patterns = [BlockPattern2d.columns(2, columns) for columns in ([0, 1], [1, 3], [2])]
    saved, same_size, smaller = (COMPUTED[name](BlockSparseLinear(8, 8, each)).eval() for each in patterns)
    same_size.load_state_dict(saved.state_dict())
    x = torch.randn(5, 8)
    torch.testing.assert_close(same_size(x), saved(x))
    with pytest.raises(RuntimeError, match="cannot be resized"):
        smaller.load_state_dict(saved.state_dict())


@pytest.mark.parametrize("activation", [nn.InstanceNorm1d(5), nn.ReLU()])
def test_an_mlp_follows_its_definition_with_a_norm_or_a_replaced_forward(activation):
    pattern, x = BlockPattern1d.from_blocks(2, [0, 2]), torch.randn(1, 5, 8)
    mlp = LatentMLP(8, 8, pattern, activation)
    if isinstance(activation, nn.ReLU):
        mlp.up.forward = lambda x: nn.Linear.forward(mlp.up, x) + 1
    torch.testing.assert_close(mlp(x), mlp.down(activation(mlp.up(x)) * pattern.mask(8).flatten()))


def test_a_parameter_beside_a_plain_weight_is_not_taken_for_its_source():
    linear = nn.Linear(8, 8)
    linear.weight_scale = nn.Parameter(torch.ones(()), requires_grad=False)
    saved = BlockSparseLinear.from_dense(linear, 2, 0.5)
    assert saved.weight.requires_grad
    layer = BlockSparseLinear(8, 8, BlockPattern2d.full(2))
    layer.load_state_dict(saved.state_dict() | {"weight_scale": torch.ones(())}, strict=False)
    assert layer.pattern == saved.pattern
