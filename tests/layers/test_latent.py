import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from blocksparse import BlockPattern1d, BlockPattern2d
from blocksparse.nn import LatentLinear, LatentMask, LatentMLP

SOME = BlockPattern1d.from_blocks(4, [0, 2, 9])
patterns = pytest.mark.parametrize(
    "pattern",
    [SOME, BlockPattern1d.dense(5), BlockPattern1d.dense(2**62)]
    + [BlockPattern1d.from_blocks(*given) for given in [(4, []), (4, [1, 2]), (1, [1, 3, 8]), (3, [0, 3])]],
    ids=str,
)
widths = pytest.mark.parametrize("width", [10, 11, 12])
shapes = pytest.mark.parametrize("rows", [(), (0,), (2, 3)])


def assert_same_values_and_gradients(found, expected, leaves):
    cotangent = torch.randn_like(expected)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y, leaves, cotangent) for y in (found, expected)))


@patterns
@widths
def test_mask_zeroes_inactive_features_even_nan(pattern, width):
    mask = pattern.mask(width, dtype=torch.bool).flatten()
    x = torch.randn(2, width).masked_fill(~mask, torch.nan).requires_grad_()
    layer = LatentMask(pattern)
    assert_same_values_and_gradients(layer(x), torch.where(mask, x, 0), [x])
    assert torch.equal(layer(torch.ones(width, dtype=torch.int32)), mask.int())
    assert not layer.state_dict() and not list(layer.buffers())


@patterns
@widths
@shapes
def test_linear_equals_the_dense_layer_times_the_mask(pattern, width, rows):
    layer = LatentLinear(5, width, pattern, bias=width != 11)
    x = torch.randn(*rows, 5, requires_grad=True)
    expected = nn.functional.linear(x, layer.weight, layer.bias) * pattern.mask(width).flatten()
    assert_close(layer(x, compact=True), expected[..., pattern.indices(width)])
    assert_same_values_and_gradients(layer(x), expected, [x, *layer.parameters()])


@patterns
@widths
@shapes
def test_mlp_equals_the_dense_one_times_the_mask(pattern, width, rows):
    layer = LatentMLP(5, width, pattern, torch.sigmoid)
    x = torch.randn(*rows, 5, requires_grad=True)
    expected = layer.down(layer.up(x).sigmoid() * pattern.mask(width).flatten())
    assert_same_values_and_gradients(layer(x), expected, [x, *layer.parameters()])


def test_linear_has_the_keys_and_initial_values_of_nn_linear():
    torch.manual_seed(0)
    dense = nn.Linear(5, 12)
    torch.manual_seed(0)
    assert_close(LatentLinear(5, 12, SOME).state_dict(), dense.state_dict())


def test_only_active_features_are_computed():
    for layer, products in ((LatentLinear(5, 16, SOME), 1), (LatentMLP(5, 16, SOME), 2)):
        with FlopCounterMode(display=False) as counter:
            layer(torch.ones(3, 5))
        assert counter.get_total_flops() == products * 2 * 3 * 5 * 8


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "activation", nn.Softmax(-1)),
        lambda layer: setattr(layer, "activation", nn.PReLU(12)),
        lambda layer: setattr(layer, "activation", nn.Sequential(nn.LayerNorm(12, elementwise_affine=False))),
        lambda layer: setattr(layer, "up", nn.Sequential(layer.up, nn.Tanh())),
        lambda layer: layer.down.register_forward_hook(lambda module, x, y: 2 * y),
        lambda layer: prune.random_unstructured(layer.up, "weight", 0.5).weight_orig.data.add_(1),
        lambda layer: setattr(layer, "pattern", BlockPattern1d.from_blocks(2, [1, 4])),
    ],
)
def test_mlp_keeps_its_definition_when_its_parts_change(change):
    layer, x = LatentMLP(5, 12, SOME), torch.randn(3, 5)
    layer(x)
    change(layer)
    assert_close(layer(x), layer.down(layer.activation(layer.up(x)) * layer.pattern.mask(12).flatten()))


@pytest.mark.parametrize("first_call", ["inference", "functorch", "fake"])
def test_a_first_call_in_some_mode_does_not_spoil_later_ones(first_call):
    from torch._subclasses import FakeTensorMode

    # A width of its own, so that this call is the one that fills the cache.
    width, x = 20 + len(first_call) + ord(first_call[0]), torch.randn(2, 3)
    layer = LatentLinear(3, width, SOME)
    if first_call == "inference":
        torch.inference_mode()(layer)(x)
    elif first_call == "functorch":
        torch.func.grad(lambda x: layer(x).sum())(x)
    else:
        with FakeTensorMode():
            assert LatentLinear(3, width, SOME)(torch.ones(2, 3)).shape == (2, width)
    layer(x).sum().backward()
    assert_close(layer.bias.grad, 2 * SOME.mask(width).flatten())


def test_layers_show_their_pattern():
    for layer in (LatentMask(SOME), LatentLinear(2, 3, SOME), LatentMLP(2, 3, SOME)):
        assert "active_blocks=[0, 2, 9]" in repr(layer)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="pattern must be a BlockPattern1d"):
        LatentMask(BlockPattern2d.full(2))
    with pytest.raises(ValueError, match="hidden=-1"):
        LatentMLP(2, -1, SOME)
    with pytest.raises(TypeError, match="activation"):
        LatentMLP(2, 2, SOME, nn.GELU)
    with pytest.raises(ValueError, match="backend='rust'"):
        LatentLinear(2, 2, SOME, backend="rust")
    with pytest.raises(ValueError, match=r"\(\.\.\., 2\), got \(4, 3\)"):
        LatentMLP(2, 8, SOME)(torch.ones(4, 3))
    with pytest.raises(ValueError, match=r"\(4, 2\) is torch.float64"):
        LatentLinear(2, 8, SOME)(torch.ones(4, 2).double())
