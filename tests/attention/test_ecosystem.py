"""Attention under the rest of torch: compilers, transforms, autocast and tensors without data."""

import functools
import io
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import blocksparse as bs
from attention.reference import assert_near, random_inputs, reference, results_and_gradients
from blocksparse import BlockPattern2d as Pattern

PATTERN = Pattern.window(4, 1) | Pattern.columns(4, [0])
PER_HEAD = [PATTERN, Pattern.random(3, 2, 0)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def every_option(length=40, dtype=torch.float32):
    torch.manual_seed(0)
    return {
        "causal": "strict",
        "scale": 0.4,
        "window": 20,
        "q_offset": torch.tensor([-2, 3]),
        "kv_offset": torch.tensor([-2, 3]),
        "key_mask": torch.rand(2, length) < 0.8,
        "document_ids": (torch.rand(2, length) < 0.1).cumsum(1),
        "alibi": torch.rand(2, dtype=dtype),
        "bias": torch.randn(length, length, dtype=dtype),
        "return_lse": True,
    }


def assert_all_near(got, expected, tolerance=1e-5):
    for pair in zip(got, expected, strict=True):
        assert_near(*pair, tolerance)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "blocksparse":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_operators_pass_opcheck(dtype, backend):
    q, k, v = random_inputs(dtype=dtype)
    options = every_option() | {"dropout_p": 0.2} if dtype == torch.float32 else {"causal": True}
    with Calls() as seen:
        results_and_gradients(
            bs.attention, q.mT.contiguous().mT, k[:, :1], v, PER_HEAD, backend=backend, **options
        )
    (forward, arguments), (backward, saved) = seen.calls
    torch.library.opcheck(forward, arguments)
    torch.library.opcheck(backward, [x.detach() if torch.is_tensor(x) else x for x in saved])


@pytest.mark.parametrize(("backend", "compiler"), [("native", "inductor"), ("torch", "aot_eager")])
def test_it_compiles_as_one_graph(backend, compiler):
    compiled = torch.compile(
        functools.partial(bs.attention, backend=backend), fullgraph=True, backend=compiler
    )
    got, expected = (
        results_and_gradients(f, *random_inputs(), PER_HEAD, **every_option()) for f in (compiled, reference)
    )
    assert_all_near(got, expected)


def test_one_graph_serves_every_length_and_offset_but_not_another_pattern():
    graphs = []

    @torch.compile(fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def step(q, k, v, pattern, offset):
        return bs.attention(q, k, v, pattern, causal=True, q_offset=offset, window=9, backend="native")

    for pattern, count in ((PATTERN, 1), (Pattern.dense(4), 2)):
        for length in (20, 33, 47):
            q, k, v = random_inputs(length=length)
            q = q[:, :, :5].clone()
            assert_near(
                step(q, k, v, pattern, length - 5),
                reference(q, k, v, pattern, causal=True, q_offset=length - 5, window=9),
                1e-5,
            )
        assert len(graphs) == count


def test_compiled_dropout_draws_anew_and_obeys_the_seed():
    dropped = torch.compile(
        lambda *x: bs.attention(*x, PATTERN, causal=True, dropout_p=0.5), fullgraph=True, backend="aot_eager"
    )
    inputs, results = random_inputs(), []
    for _ in range(2):
        torch.manual_seed(0)
        results += [dropped(*inputs), dropped(*inputs)]
    assert torch.equal(results[0], results[2])
    assert not torch.equal(results[0], results[1])


class LastQueries(torch.nn.Module):
    def forward(self, q, k, v):
        return bs.attention(q[:, :, -3:], k, v, PATTERN, causal=True, q_offset=k.shape[2] - 3)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_any_length_after_saving(strict):
    length, file = torch.export.Dim("length", min=8), io.BytesIO()
    torch.export.save(
        torch.export.export(
            LastQueries(), tuple(random_inputs()), dynamic_shapes=[{2: length}] * 3, strict=strict
        ),
        file,
    )
    inputs = random_inputs(length=57)
    assert_near(
        torch.export.load(file).module()(*inputs), reference(*inputs, PATTERN, causal=True)[:, :, -3:], 1e-5
    )


def test_tracers_record_the_operator_and_not_its_result():
    inputs, others = random_inputs(), [torch.randn(2, 2, 40, 8) for _ in "qkv"]

    def attend(q, k, v):
        return bs.attention(q, k, v, PATTERN, causal=True)

    for options in ({}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}):
        traced = make_fx(attend, **options)(*inputs)
        assert torch.equal(traced(*others), attend(*others))


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode])
def test_tensors_without_data(mode):
    with mode():
        q, k, v = (
            torch.empty(2, 2, 40, width, dtype=torch.float16, requires_grad=True) for width in (8, 8, 5)
        )
        out, lse = bs.attention(q, k, v, PER_HEAD, dropout_p=0.1, **every_option())
        out.sum().backward()
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (
        (2, 2, 40, 5),
        torch.float16,
        (2, 2, 40),
        torch.float32,
    )
    assert (k.grad.shape, k.grad.dtype) == (k.shape, torch.float16)


def test_the_default_device_and_dtype_do_not_matter(backend):
    inputs = random_inputs()
    expected = results_and_gradients(reference, *inputs, PATTERN, causal=True)[0]
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            out = bs.attention(*inputs, PATTERN, causal=True, backend=backend)
    finally:
        torch.set_default_dtype(torch.float32)
    assert out.dtype == torch.float32
    assert_near(out, expected, 1e-5)


def test_autocast_rounds_the_inputs_and_still_sums_in_float32(backend):
    q, k, v = random_inputs()
    options = {"causal": True, "backend": backend}
    with torch.autocast("cpu", torch.bfloat16):
        got = results_and_gradients(bs.attention, q, k.bfloat16(), v, PATTERN, **options)
        assert bs.attention(q.double(), k.double(), v.double(), PATTERN, **options).dtype == torch.float64
    assert [x.dtype for x in got] == [torch.bfloat16, torch.float32, torch.bfloat16, torch.float32]
    assert_all_near(
        got,
        results_and_gradients(bs.attention, q.bfloat16(), k.bfloat16(), v.bfloat16(), PATTERN, **options),
        0,
    )


def test_training_after_inference_mode_and_changing_the_result_in_place(backend):
    attend = functools.partial(bs.attention, pattern=Pattern.window(5, 2), causal=True, backend=backend)
    with torch.inference_mode():
        inferred = attend(*random_inputs())
    out = attend(*random_inputs(requires_grad=True))
    assert torch.equal(out, inferred)
    out.sum().backward(retain_graph=True)
    out += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(use_reentrant, backend):
    attend = functools.partial(bs.attention, pattern=PATTERN, causal=True, dropout_p=0.3, backend=backend)
    gradients = []
    for run in (attend, functools.partial(checkpoint, attend, use_reentrant=use_reentrant)):
        torch.manual_seed(0)
        inputs = random_inputs(requires_grad=True)
        run(*inputs).square().sum().backward()
        gradients.append([x.grad for x in inputs])
    assert_all_near(*gradients, 0)


@pytest.mark.filterwarnings("ignore::blocksparse.FallbackWarning")
@pytest.mark.parametrize("normalize", ["softmax", "none", "l1"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_derivatives_agree_with_finite_differences(normalize, backend):
    options = every_option(9, torch.float64) | {"normalize": normalize, "return_lse": normalize == "softmax"}
    learnt = [options.pop(name).requires_grad_() for name in ("alibi", "bias")]

    def attend(q, k, v, alibi, bias):
        torch.manual_seed(0)
        result = bs.attention(
            q, k, v, PER_HEAD, alibi=alibi, bias=bias, dropout_p=0.2, backend=backend, **options
        )
        return result[0] + result[1].clamp(min=-50)[..., None] if options["return_lse"] else result

    inputs = [*random_inputs(length=9, width=2, dtype=torch.float64, requires_grad=True), *learnt]
    assert torch.autograd.gradcheck(
        attend, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True, check_fwd_over_rev=True)


def second_derivative(attend, q):
    q = q.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(attend(q).sum(), q, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), q)[0]


def tangent(attend, q):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(attend(forward_ad.make_dual(q, q.cos()))).tangent


@pytest.mark.parametrize(
    "transform",
    [
        second_derivative,
        tangent,
        lambda attend, q: torch.func.vmap(attend)(torch.stack([q, 2 * q])),
        lambda attend, q: torch.func.hessian(lambda x: attend(x * q).sum())(torch.ones(8)),
        lambda attend, q: torch.autograd.functional.jacobian(
            lambda x: attend(x).sum((0, 1, 2)), q, vectorize=True
        ),
    ],
)
def test_what_rust_cannot_differentiate_is_right_in_torch_or_refused(transform):
    q, k, v = random_inputs()
    options = every_option() | {"k": k, "v": v, "pattern": PER_HEAD, "return_lse": False}
    with pytest.warns(bs.FallbackWarning):
        got = transform(functools.partial(bs.attention, **options), q)
    assert_near(got, transform(functools.partial(reference, **options), q), 1e-4)
    with pytest.raises(bs.UnsupportedError):
        transform(functools.partial(bs.attention, backend="native", **options), q)


def test_an_eager_call_does_not_import_the_compiler():
    script = (
        "import sys, torch, blocksparse as bs\n"
        "q = torch.ones(1, 1, 4, 4, requires_grad=True)\n"
        "bs.attention(q, q, q, bs.BlockPattern2d.dense(2), causal=True).sum().backward()\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
