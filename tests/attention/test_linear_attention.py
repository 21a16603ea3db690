import io
import random

import pytest
import torch

import blocksparse as bs
from attention.reference import assert_near
from blocksparse import linear_attention
from blocksparse._native import runtime
from blocksparse._runtime import instruction_set


def dense(q, k, v, *, causal, scale=None, decay=None, state=None):
    """The definition, in float64."""
    _, heads, length, depth = q.shape
    q, k, v = (x.double().repeat_interleave(heads // x.shape[1], 1) for x in (q, k, v))
    scale = max(depth, 1) ** -0.5 if scale is None else scale
    decay = (torch.ones(heads) if decay is None else decay).double()[:, None, None]
    p = torch.arange(length)[:, None]
    out = scale * (q @ k.mT * decay ** (p - p.T).abs()).tril(-1 if causal == "strict" else 0) @ v
    last = k.mT @ (v * decay ** (length - 1 - p))
    if state is not None:
        out, last = out + scale * decay ** (p + 1) * q @ state.double(), last + decay**length * state.double()
    return out, last


def with_gradients(function, tensors, **options):
    tensors = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    outputs = function(**tensors, **options)
    generator = torch.Generator().manual_seed(1)
    loss = sum((y * torch.randn(y.shape, generator=generator).bfloat16()).sum() for y in outputs)
    return [*outputs, *torch.autograd.grad(loss, list(tensors.values()))]


def inputs(length=70, dtype=torch.float64):
    shapes = {"q": (2, 2, length, 3), "k": (2, 1, length, 3), "v": (2, 2, length, 2), "state": (2, 2, 3, 2)}
    tensors = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
    return tensors | {"decay": torch.tensor([0.9, 0.5], dtype=dtype)}


@pytest.mark.parametrize("seed", range(40))
def test_random_calls_equal_the_definition(seed, backend):
    pick = random.Random(seed).choice
    batch, heads, length = pick([0, 1, 1, 1, 2, 2]), pick([1, 4]), pick([0, 1, 2, 31, 64, 65, 129, 300])
    depth, width = pick([0, 1, 7, 40, 40, 300]), pick([0, 1, 5, 64, 100, 100])
    dtype, tolerance = pick([(torch.float64, 1e-11), (torch.float32, 2e-5), (torch.bfloat16, 2e-2)])

    def tensor(*shape):
        order = pick([(0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)])
        return torch.randn([shape[axis] for axis in order]).to(dtype).permute(order)

    tensors = {
        "q": tensor(batch, heads, length, depth),
        "k": tensor(batch, min(heads, pick([1, 2, 4])), length, depth),
        "v": tensor(batch, min(heads, pick([1, 2, 4])), length, width),
    }
    if pick([True, True, False]):
        tensors["decay"] = torch.tensor([pick([1, 0.999, 0.9, 0.1, 1e-20]) for _ in range(heads)]).double()
    if pick([True, False]):
        tensors["state"] = tensor(batch, heads, depth, width)
    options = {"causal": pick([True, "strict"]), "scale": pick([None, 0.3])}
    with instruction_set(pick(runtime.instruction_sets())):
        got = with_gradients(linear_attention, tensors, **options, backend=backend)
    assert (got[0].dtype, got[1].dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    for index, pair in enumerate(zip(got, with_gradients(dense, tensors, **options), strict=True)):
        assert_near(*pair, tolerance, f"result {index}")


@pytest.mark.parametrize("causal", [True, "strict"])
def test_pieces_equal_the_whole(causal, backend):
    *tokens, state, decay = inputs(150).values()
    options = {"causal": causal, "decay": decay, "backend": backend}
    whole, outs = linear_attention(*tokens, state=state, **options), []
    for piece in zip(*(x.split([1, 0, 80, 1, 68], 2) for x in tokens), strict=True):
        out, state = linear_attention(*piece, state=state, **options)
        outs.append(out)
    assert_near(torch.cat(outs, 2), whole[0], 1e-12)
    assert_near(state, whole[1], 1e-12)


@pytest.mark.parametrize("causal", [True, "strict"])
@pytest.mark.parametrize("name", ["k", "v"])
def test_nan_reaches_no_query_that_does_not_see_it(name, causal, backend):
    tensors, first = inputs(), 20 + (causal == "strict")
    clean = linear_attention(**tensors, causal=causal, backend=backend)[0]
    tensors[name][:, :, 20] = torch.nan
    out = linear_attention(**tensors, causal=causal, backend=backend)[0]
    assert_near(out[:, :, :first], clean[:, :, :first], 1e-12)
    assert out[:, :, first:].isnan().all()


def test_the_gradient_of_decay_stays_accurate_on_a_long_sequence():
    single = inputs(20_000, torch.float32)
    double = {name: x.double() for name, x in single.items()}
    got, expected = (with_gradients(linear_attention, x, causal=True)[-1] for x in (single, double))
    assert_near(got, expected, 1e-5)


def test_second_derivatives_and_transforms_run_in_torch():
    tensors = {name: x.requires_grad_() for name, x in inputs(4).items()}

    def call(*values, backend="torch"):
        return linear_attention(**dict(zip(tensors, values, strict=True)), causal=True, backend=backend)

    values = list(tensors.values())
    assert torch.autograd.gradcheck(call, values, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, values, fast_mode=True)
    with pytest.warns(bs.FallbackWarning, match="torch.func"):
        mapped = torch.vmap(lambda q: call(q, *values[1:], backend="auto")[0])(torch.stack([values[0]] * 2))
    assert_near(mapped[1], call(*values)[0], 1e-12)
    with pytest.raises(bs.UnsupportedError, match="create_graph"):
        torch.autograd.grad(call(*values, backend="native")[0].sum(), values[0], create_graph=True)


def test_it_compiles_and_exports_for_any_length():
    class Model(torch.nn.Module):
        def forward(self, q, k, v, state, decay):
            return linear_attention(q, k, v, causal="strict", state=state, decay=decay, backend="native")

    compiled = torch.compile(Model(), fullgraph=True, dynamic=True, backend="aot_eager")
    along = {2: torch.export.Dim("length")}
    shapes = {"q": along, "k": along, "v": along, "state": None, "decay": None}
    torch.export.save(torch.export.export(Model(), (), inputs(), dynamic_shapes=shapes), file := io.BytesIO())
    for model in (compiled, torch.export.load(io.BytesIO(file.getvalue())).module()):
        for tensors in (inputs(9), inputs(130)):
            expected = with_gradients(dense, tensors, causal="strict")
            for pair in zip(with_gradients(model, tensors), expected, strict=True):
                assert_near(*pair, 1e-11)


def test_autocast_narrows_the_inputs_and_not_the_state(backend):
    tensors = inputs(dtype=torch.float32)
    with torch.autocast("cpu"):
        out, state = linear_attention(**tensors, causal=True, backend=backend)
    expected = dense(**tensors | {name: tensors[name].bfloat16() for name in "qkv"}, causal=True)
    assert out.dtype == torch.bfloat16
    assert_near(out, expected[0], 1e-2)
    assert_near(state, expected[1], 1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"causal": False}, ValueError, "causal=False"),
        ({"decay": [0.5, 1.5]}, ValueError, r"decay=\[0.5, 1.5\] must lie in"),
        ({"decay": [0.0, 1.0]}, ValueError, "must lie in"),
        ({"decay": [0.5]}, ValueError, r"decay has shape \(1,\)"),
        ({"decay": 0.5}, TypeError, "decay is of type float"),
        ({"state": torch.zeros(2, 2, 2, 3)}, ValueError, r"state has shape .* \(2, 2, 3, 2\)"),
        ({"q": torch.zeros(2, 2, 1, 3).double()}, ValueError, "lengths"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        linear_attention(**inputs() | {"causal": True} | change)


def test_decay_is_checked_under_a_transform_too():
    q, k, v = (inputs()[name] for name in "qkv")
    with pytest.raises(ValueError, match="must lie in"):
        torch.func.grad(lambda d: linear_attention(q, k, v, causal=True, decay=d, backend="torch")[0].sum())(
            torch.tensor([0.5, 1.5])
        )
