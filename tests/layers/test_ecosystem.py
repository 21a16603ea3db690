"""The layers under torch's compilers, modes and transforms."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from blocksparse import BlockPattern1d, FallbackWarning
from blocksparse.nn import LatentLinear, LatentMask, LatentMLP
from layers.support import assert_equals_dense, dense_forward, random_layer

SOME = BlockPattern1d.from_blocks(4, [0, 2])
ops = torch.ops.blocksparse


def every_layer(backend="auto"):
    return nn.Sequential(
        random_layer(10, 12, 4, backend=backend),
        LatentMLP(12, 16, SOME, torch.tanh, backend=backend),
        LatentMask(BlockPattern1d.from_blocks(2, [0, 1, 4]), backend=backend),
        LatentLinear(12, 11, SOME, backend=backend),
        LatentLinear(11, 9, BlockPattern1d.from_blocks(4, [1]), backend=backend),
        random_layer(9, 7, 4, seed=2, bias=False, backend=backend),
    )


def value_and_gradients(function, model, x):
    y = function(x.requires_grad_())
    return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_operators_pass_opcheck(dtype):
    layer = random_layer(10, 7, 4, dtype=dtype)
    x, grad = (torch.randn(3, width, dtype=dtype, requires_grad=True) for width in (10, 7))
    torch.library.opcheck(ops.block_linear, (x, layer.weight, layer.bias, layer.layout, 7))
    torch.library.opcheck(ops.block_linear_grad_input, (grad, layer.weight, layer.layout, 10))
    torch.library.opcheck(ops.block_linear_grad_weight, (grad, x, layer.layout, 4))


def test_forward_and_backward_are_one_operator_each():
    with torch.profiler.profile() as profile:
        random_layer(10, 7, 4)(torch.ones(2, 3, 10, requires_grad=True)).sum().backward()
    ours = {event.name for event in profile.events() if event.name.startswith("blocksparse::")}
    assert ours == {f"blocksparse::block_linear{part}" for part in ("", "_grad_input", "_grad_weight")}


@pytest.mark.parametrize(("backend", "dynamic"), [("native", False), ("native", True), ("torch", False)])
def test_compile_takes_the_whole_graph(backend, dynamic):
    torch.compiler.reset()
    model = every_layer(backend)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for x in (torch.randn(2, 3, 10), torch.randn(5, 4, 10))[: 1 + dynamic]:
        assert_close(value_and_gradients(compiled, model, x), value_and_gradients(model, model, x))


def test_compiled_code_follows_a_new_pattern_and_a_loaded_layout():
    torch.compiler.reset()
    model, x = every_layer(), torch.randn(3, 10)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled(x)
    model[1].pattern = BlockPattern1d.from_blocks(4, [1, 3])
    model[0].load_state_dict(random_layer(10, 12, 4, 0.9).state_dict())
    assert_close(compiled(x), model(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_batch_free(strict, tmp_path):
    model, rows = every_layer(), torch.export.Dim("rows")
    program = torch.export.export(model, (torch.randn(2, 3, 10),), dynamic_shapes=({0: rows},), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    x = torch.randn(7, 3, 10)
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_autocast_acts_as_on_nn_linear(backend):
    model, x = every_layer(backend), torch.randn(5, 10)
    with torch.autocast("cpu", torch.bfloat16):
        y, gradients = value_and_gradients(model, model, x)
        assert copy.deepcopy(model).double()(x.double()).dtype == torch.float64
    assert y.dtype == torch.bfloat16
    assert_close((y.float(), gradients), value_and_gradients(model, model, x), atol=0.02, rtol=0.05)


def test_inference_mode():
    model, x = every_layer("native"), torch.randn(5, 10)
    with torch.inference_mode():
        found = model(x.clone()), every_layer("native")(x)
    assert_close(found, (model(x),) * 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    model, x = every_layer("native"), torch.randn(5, 10, requires_grad=True)
    checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    assert_close([leaf.grad for leaf in (x, *model.parameters())], value_and_gradients(model, model, x)[1])


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_meta_tensors_give_shapes(backend):
    model = every_layer(backend).to("meta")
    y, gradients = value_and_gradients(model, model, torch.ones(5, 10, device="meta"))
    assert y.shape == (5, 7) and all(gradient.is_meta for gradient in gradients)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_first_and_second_derivatives(backend):
    layer = random_layer(5, 7, 3, 0.7, backend=backend).double()

    def function(x, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    leaves = torch.randn(2, 5, dtype=torch.float64, requires_grad=True), layer.weight, layer.bias
    assert gradcheck(function, leaves, check_batched_grad=True) and gradgradcheck(function, leaves)


def test_transforms_and_forward_mode_fall_back_and_are_right():
    layer, x = random_layer(5, 7, 3).double(), torch.randn(4, 5, dtype=torch.float64)
    with pytest.warns(FallbackWarning, match=r"torch\.func"):
        assert_close(torch.func.vmap(torch.func.jacrev(layer))(x)[1], layer.to_dense().weight)
    with pytest.warns(FallbackWarning, match="forward-mode"), forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent
    assert_close(tangent, dense_forward(layer, x) - layer.bias)


def test_latent_layers_under_vmap():
    model, x = every_layer()[1:5], torch.randn(4, 12)
    assert_close(torch.func.vmap(model)(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_on_a_gpu(backend):
    assert_equals_dense(random_layer(70, 50, 16, backend=backend).cuda(), torch.randn(9, 70, device="cuda"))
    model, x = every_layer(backend), torch.randn(5, 10)
    on_gpu = copy.deepcopy(model).cuda()
    expected = value_and_gradients(model, model, x)
    assert_close(value_and_gradients(on_gpu, on_gpu, x.detach().cuda()), expected, check_device=False)
