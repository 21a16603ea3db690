import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from blocksparse import BlockPattern1d, BlockPattern2d, FallbackWarning, UnsupportedError
from blocksparse._native import runtime
from blocksparse._runtime import instruction_set
from blocksparse.nn import BlockSparseLinear, _linear_ops
from layers.support import assert_equals_dense, dense_forward, dense_weight, random_layer

backends = pytest.mark.parametrize("backend", ["native", "torch"])


@pytest.mark.parametrize(
    ("backend", "name"), [("torch", "portable")] + [("native", name) for name in runtime.instruction_sets()]
)
def test_random_layers_equal_the_dense_product(backend, name):
    draw = random.Random(0)
    with instruction_set(name):
        for seed in range(100):
            block = draw.choice([1, 2, 3, 4, 7, 8, 12, 16, 32, 33, 64])
            inputs, outputs = (draw.randint(1, 5) * block + draw.choice([-1, 0, 0, 1]) for _ in range(2))
            dtype = draw.choice([torch.float32, torch.float64])
            options = {"bias": seed % 2 == 0, "backend": backend, "dtype": dtype}
            layer = random_layer(inputs, outputs, block, draw.choice([0, 0.3, 0.7, 1]), seed, **options)
            rows = draw.choice([(), (0,), (2, 0), (1,), (3,), (4,), (7,), (2, 3, 4), (25,), (130,)])
            tolerance = 1e-5 if dtype == torch.float32 else 1e-13
            assert_equals_dense(layer, torch.randn(*rows, inputs, dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize(("rows", "features", "block"), [(2, 1000, 64), (70, 500, 32), (3000, 70, 16)])
def test_layers_large_enough_for_threads(rows, features, block):
    assert_equals_dense(
        random_layer(features, features + 9, block, backend="native"), torch.randn(rows, features)
    )


@backends
@pytest.mark.parametrize("rows", [2, 30])
@pytest.mark.parametrize(
    "view",
    [
        lambda rows, cols: torch.randn(cols, rows).T,
        lambda rows, cols: torch.randn(2 * rows, 3 * cols)[1::2, ::3],
        lambda rows, cols: torch.randn(rows, cols + 3)[:, 1:-2],
        lambda rows, cols: torch.randn(()).expand(rows, cols),
        lambda rows, cols: torch.randn(cols).expand(rows, cols),
        lambda rows, cols: torch.randn(rows, 1).expand(rows, cols),
        lambda rows, cols: torch.randn(rows, cols, dtype=torch.cfloat).conj().imag,
    ],
)
def test_any_strides(backend, rows, view):
    layer = random_layer(27, 20, 8, backend=backend)
    layer.weight.data = layer.weight.data.mT
    assert_equals_dense(layer, view(rows, 27), view(rows, 20))


@backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_short_floats_accumulate_in_float32(backend, dtype):
    layer = random_layer(4096, 8, 8, 1, backend=backend, dtype=dtype)
    assert_equals_dense(layer, torch.randn(5, 4096, dtype=dtype), tolerance=torch.finfo(dtype).eps)
    nn.init.ones_(layer.weight), nn.init.zeros_(layer.bias)
    assert layer(torch.full((4096,), 1.5, dtype=dtype)).tolist() == [6144] * 8


@backends
@pytest.mark.parametrize("rows", [1, 9])
def test_nan_travels_only_through_tiles_and_never_from_padding(backend, rows):
    layer = BlockSparseLinear(19, 10, BlockPattern2d.from_pairs(8, [(0, 0), (1, 2)]), backend=backend)
    layer.weight.data[1, 2:] = layer.weight.data[1, :, 3:] = torch.nan
    assert_equals_dense(layer, torch.randn(rows, 19))
    x = torch.randn(rows, 19)
    x[:, 8:17] = torch.nan
    y = layer(x)
    assert y[:, :8].isfinite().all() and y[:, 8:].isnan().all()
    y.sum().backward()
    assert not layer.weight.grad[1, 2:].any() and not layer.weight.grad[1, :, 3:].any()


def test_the_operators_for_other_devices_equal_the_kernels(monkeypatch):
    monkeypatch.setattr(_linear_ops, "_GATHERED_NUMBERS", 100)
    layer = random_layer(13, 10, 4).requires_grad_(False)
    x, grad = torch.randn(11, 13), torch.randn(11, 10)
    for operator, in_torch, arguments in [
        ("block_linear", "_multiply_in_torch", (x, layer.weight, layer.bias, layer.layout, 10)),
        ("grad_input", "_grad_input_in_torch", (grad, layer.weight, layer.layout, 13)),
        ("grad_weight", "_grad_weight_in_torch", (grad, x, layer.layout, 4)),
    ]:
        assert_close(getattr(_linear_ops, in_torch)(*arguments), getattr(_linear_ops, operator)(*arguments))


def test_only_active_tiles_are_stored_and_dense_is_the_lower_triangle():
    layer = BlockSparseLinear(9, 8, BlockPattern2d.dense(4))
    assert list(layer.state_dict()) == ["weight", "bias", "layout"]
    assert layer.weight.shape == (3, 4, 4) and layer.layout.tolist() == [[0, 0], [1, 0], [1, 1]]
    assert "tiles=3 of 6" in repr(layer) and "dense_lower_triangular" in repr(layer)
    assert len(BlockSparseLinear(9, 8, BlockPattern2d.full(4)).weight) == 6


def test_initial_weights_follow_each_outputs_own_inputs():
    layer = BlockSparseLinear(100, 96, BlockPattern2d.from_pairs(32, [(0, 0), (0, 1), (1, 3)]))
    largest = dense_weight(layer).unflatten(0, (3, 32)).abs().amax((1, 2))
    assert_close(largest, torch.tensor([1 / 8, 1 / 2, 0]).double(), rtol=0.15, atol=0)
    assert not layer.weight[2, :, 4:].any() and layer.bias.isfinite().all()


def test_from_dense_keeps_the_tiles_of_largest_norm():
    linear = nn.Linear(5, 3, dtype=torch.float64).eval()
    linear.weight.data = torch.tensor([[1, 1, 0, 0, -3], [1, 1, 0, 2, 0], [0, 0, 5, 0, 1.0]]).double()
    linear.bias.requires_grad_(False)
    generator = torch.get_rng_state()
    layer = BlockSparseLinear.from_dense(linear, 2, 0.4)
    assert layer.pattern == BlockPattern2d.from_pairs(2, [(0, 0), (0, 2), (1, 1)])
    back = layer.to_dense()
    assert back.weight.tolist() == [[1, 1, 0, 0, -3], [1, 1, 0, 0, 0], [0, 0, 5, 0, 0]]
    assert torch.equal(back.bias, linear.bias) and back.bias.data_ptr() != linear.bias.data_ptr()
    assert back.weight.dtype == torch.float64 and not back.bias.requires_grad and not back.training
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize(("density", "tiles"), [(0, 0), (0.07, 7), (0.071, 8), (1, 100)])
def test_from_dense_rounds_up(density, tiles):
    layer, x = BlockSparseLinear.from_dense(nn.Linear(29, 30, bias=False), 3, density), torch.randn(2, 29)
    assert len(layer.weight) == tiles
    assert_close(layer(x), layer.to_dense()(x))


def test_what_has_no_kernel_falls_back_or_is_refused():
    layer, x = random_layer(6, 5, 2, dtype=torch.cfloat), torch.randn(3, 6, dtype=torch.cfloat)
    with pytest.warns(FallbackWarning, match="complex64"):
        assert_close(layer(x), layer.to_dense()(x))
    layer.backend = "native"
    with pytest.raises(UnsupportedError, match="complex64"):
        layer(x)
    with pytest.raises(UnsupportedError, match="meta"):
        random_layer(6, 5, 2, device="meta", backend="native")(torch.ones(6, device="meta"))


def test_the_output_may_be_changed_in_place_and_a_frozen_weight_saves_no_input():
    layer, x = random_layer(6, 5, 2).requires_grad_(False), torch.randn(2, 3, 6, requires_grad=True)
    hidden = x * 1
    y = layer(hidden).relu_()
    hidden += 1
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in (y, dense_forward(layer, x).relu())))


def test_bad_arguments_are_named():
    layer = random_layer(6, 5, 2)
    with pytest.raises(TypeError, match="pattern must be a BlockPattern2d"):
        BlockSparseLinear(2, 2, BlockPattern1d.dense(2))
    with pytest.raises(TypeError, match=r"in_features=2\.5"):
        BlockSparseLinear(2.5, 2, BlockPattern2d.full(2))
    with pytest.raises(ValueError, match=r"density=1\.5"):
        BlockSparseLinear.from_dense(nn.Linear(2, 2), 2, 1.5)
    with pytest.raises(ValueError, match=r"\(\.\.\., 6\), got \(4, 3\)"):
        layer(torch.ones(4, 3))
    with pytest.raises(ValueError, match=r"\(4, 6\) is torch.float64"):
        layer(torch.ones(4, 6).double())
    with pytest.raises(ValueError, match="on meta"):
        layer(torch.ones(4, 6, device="meta"))


def test_huge_sizes_work_or_are_refused():
    empty = BlockSparseLinear(3, 2, BlockPattern2d.from_pairs(2**28, [(2**60, 0)]), backend="native")
    for rows in (1, 20):
        y = empty(torch.ones(rows, 3, requires_grad=True))
        y.sum().backward()
        assert torch.equal(y, torch.zeros(rows, 2))
    with pytest.raises(ValueError, match="at most 2"):
        _linear_ops.block_linear(torch.ones(0, 3), torch.ones(0, 1, 1), None, empty.layout, 2**40)
