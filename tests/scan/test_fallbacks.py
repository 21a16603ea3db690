"""Steps that a recording cannot stand for. Each must run as the plain loop, and say why."""

import ctypes
import mmap
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from blocksparse import FallbackWarning, UnsupportedError, scan
from blocksparse._scan import native, prepare

from .compare import (
    assert_equals_loop,
    assert_falls_back,
    assert_same,
    gradients,
    leaf,
    python_loop,
    ramp,
    seed_everything,
)


def through(function):
    return lambda: lambda h, x: (0.5 * h + function(x),) * 2


def assigned_data(x):
    holder = torch.zeros_like(x)
    holder.data = x.detach() * 2
    return holder + x


def hooked(x):
    x = x * 1
    x.register_hook(lambda grad: grad * 2)
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x[0].item(),
        lambda x: x if x[0] > 0 else -x,
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.detach().numpy()[0]),
        lambda x: x * float(np.asarray(x.detach())[0]),
        lambda x: x + torch.from_dlpack(x.detach()),
        lambda x: x * str(x).count("-"),
        lambda x: x * torch.tensor([x[:1].detach()]),
        lambda x: x * torch.Tensor([x[0].detach()]),
        lambda x: x[None][:, [x.argmax(), x.argmin(), x.argmax()]][0],
        lambda x: x[: x.argmax() + 1].sum(),
        lambda x: x * torch.equal(x, x.abs()),
        lambda x: x[x > 0].sum(),
        lambda x: x * x.nonzero().shape[0],
        assigned_data,
        hooked,
    ],
)
def test_a_step_that_looks_at_values(function):
    xs = leaf(100, 3).detach()
    # The first steps are alike, so comparing recordings cannot be what catches it.
    xs[1] = xs[0]
    assert_falls_back(through(function), "value|memory|hook|different operations", xs.requires_grad_())


class ReadsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * abs(grad.tolist()[0])


def test_a_backward_that_looks_at_values():
    assert_falls_back(through(ReadsInBackward.apply), "tolist")


class WantsNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 2 if second is None else second / 0


def test_a_function_that_wants_none_for_a_missing_gradient():
    assert_falls_back(through(lambda x: WantsNone.apply(x)[0]), "set_materialize_grads")


def test_a_step_that_turns_gradients_back_on():
    weight = leaf(3)
    with torch.no_grad(), pytest.warns(FallbackWarning, match="turns gradients on"):
        carry, _ = scan(torch.enable_grad()(lambda h, x: (h + x * weight, None)), leaf(3), leaf(20, 3))
    assert carry.requires_grad


def with_own_generator(make, draw):
    def make_step():
        generator = make(1)
        return lambda h, x: (h + x if draw(generator) < 0.9 else h - x,) * 2

    return make_step


@pytest.mark.parametrize(
    "make_step",
    [
        through(lambda x: x if random.random() < 0.9 else -x),
        through(lambda x: x + 0 * (torch.manual_seed(1) and torch.randn(3))),
        through(lambda x: x + torch.randn(3, generator=torch.Generator())),
        through(lambda x: x if np.random.rand() < 0.9 else -x),
        with_own_generator(random.Random, lambda generator: generator.random()),
        with_own_generator(
            lambda seed: [*map(str, range(99)), random.Random(seed)], lambda held: held[-1].random()
        ),
        with_own_generator(np.random.default_rng, lambda generator: generator.random()),
        with_own_generator(np.random.RandomState, lambda generator: generator.rand()),
    ],
)
def test_a_step_that_draws_random_numbers(make_step):
    assert_falls_back(make_step, "random numbers")


class NoisyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (np.random.randn() < 2)


@pytest.mark.parametrize("function", [lambda x: x * (np.random.randn() < 2), NoisyBackward.apply])
@pytest.mark.parametrize("earlier_draws", [0, 1])
def test_a_draw_is_seen_while_numpy_holds_a_spare_normal_number(function, earlier_draws):
    np.random.seed(1)
    np.random.randn(earlier_draws)
    with pytest.raises(UnsupportedError, match="random numbers"):
        scan(through(function)(), leaf(3), leaf(20, 3), backend="native")


def test_a_draw_is_seen_after_numpy_is_given_another_bit_generator():
    scan(through(torch.sin)(), leaf(3), leaf(20, 3), backend="native")
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.MT19937(1))
    try:
        with pytest.raises(UnsupportedError, match="random numbers"):
            scan(through(lambda x: x * (np.random.rand() < 2))(), leaf(3), leaf(20, 3), backend="native")
    finally:
        np.random.set_bit_generator(before)


def test_a_draw_is_seen_in_the_step_that_loads_numpys_random_numbers():
    program = """
import numpy as np, torch, blocksparse
step = lambda h, x: (h + x * (np.random.rand() < 2),) * 2
print(blocksparse.explain(step, torch.zeros(3), torch.ones(50, 3)).reason)
"""
    assert "random numbers" in subprocess.check_output([sys.executable, "-c", program], text=True)


def with_gradient(change):
    class Changed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return change(gradient)

    return Changed.apply


@pytest.mark.parametrize(
    "function",
    [
        with_gradient(torch.t),
        with_gradient(torch.flatten),
        with_gradient(lambda gradient: gradient[:1]),
        with_gradient(lambda gradient: 1j * gradient),
        lambda x: torch.zeros_like(x).scatter_add(1, torch.zeros(2, 1, dtype=torch.int64), x),
    ],
)
def test_a_gradient_that_autograd_rejects_is_rejected(function):
    step, init, xs = through(function)(), leaf(2, 3), leaf(100, 2, 3)
    with pytest.raises(RuntimeError) as expected:
        python_loop(step, init, xs)[1].sum().backward()
    with pytest.warns(FallbackWarning, match="gradient of shape"):
        _, ys = scan(step, init, xs)
    with pytest.raises(RuntimeError) as actual:
        ys.sum().backward()
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("gradients_of", [lambda g: (g, None, g), lambda g: (g, g), lambda g: (1.0, None)])
def test_gradients_that_do_not_match_the_inputs_are_rejected(gradients_of):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            return x * factor

        @staticmethod
        def backward(ctx, gradient):
            return gradients_of(gradient)

    with pytest.warns(FallbackWarning, match="ScaledBackward returned"):
        _, ys = scan(through(lambda x: Scaled.apply(x, 2.0))(), leaf(3), leaf(100, 3))
    with pytest.raises((RuntimeError, TypeError)):
        ys.sum().backward()


def counting(use):
    def make_step():
        # The search for Python state cannot see into this.
        tape = mmap.mmap(-1, 1000)

        def step(h, x):
            tape.read(1)
            return (use(h, x, tape.tell() - 1),) * 2

        return step

    return make_step


SPARSE = torch.eye(3, dtype=torch.float64).to_sparse()
TABLE = [torch.full((3,), float(index), dtype=torch.float64) for index in range(100)]


@pytest.mark.parametrize(
    "use",
    [
        lambda h, x, count: h + x * count,
        lambda h, x, count: h + x * (count / 2),
        lambda h, x, count: h + x if count % 2 else h * x,
        lambda h, x, count: h + x * TABLE[count],
        lambda h, x, count: h + x * torch.tensor(count),
        lambda h, x, count: (h.detach() if count % 2 else h) + x,
    ],
)
def test_steps_that_differ(use):
    assert_falls_back(counting(use), "the first steps")


def test_code_that_writes_to_memory_unseen_as_an_extension_may():
    def extension(x):
        result = torch.zeros_like(x)
        with torch._C.DisableTorchFunction():
            ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
        return x + result

    assert_falls_back(through(extension), "does not give what torch gave")


OWN_GENERATOR = torch.Generator()


@torch.library.custom_op("blocksparse_tests::spikes", mutates_args=())
def spikes(chances: torch.Tensor) -> torch.Tensor:
    return (torch.rand_like(chances) < chances).to(chances)


@torch.library.custom_op("blocksparse_tests::own_noise", mutates_args=())
def own_noise(like: torch.Tensor) -> torch.Tensor:
    return torch.randn(like.shape, generator=OWN_GENERATOR, dtype=like.dtype)


def test_a_custom_operator_that_draws_without_saying_so():
    silent_at_first = ramp(-1, 1)
    assert_falls_back(through(lambda x: x + spikes(x.detach())), "lacks the tag", silent_at_first)


def test_checkpoint_does_not_run_such_an_operator_again():
    found, init, xs = [], leaf(3), leaf(20, 3)
    for options in ({}, {"checkpoint": 5}):
        seed_everything()
        result = scan(through(lambda x: x * spikes(x.detach()))(), init, xs, backend="torch", **options)
        found.append(gradients(result, [xs]))
    assert_same(*found)


def test_a_custom_operator_with_a_generator_of_its_own():
    zeros = torch.zeros(3, dtype=torch.float64)
    with pytest.raises(UnsupportedError, match="does not give what torch gave"):
        scan(through(lambda x: x + own_noise(zeros))(), leaf(3), leaf(20, 3), backend="native")


def test_a_packed_sequence_whose_sizes_change():
    def padded(x):
        first = (x[0] > 1.5).long()
        packed = torch.nn.utils.rnn.PackedSequence(
            torch.cat([x, x[:1] * 2]), torch.stack([2 + first, 2 - first])
        )
        return torch.nn.utils.rnn.pad_packed_sequence(packed)[0][1].sum()

    xs = torch.linspace(0, 3, 300, dtype=torch.float64).view(100, 3).requires_grad_()
    assert_falls_back(through(padded), "not as in its first steps", xs)


def test_a_mask_that_selects_nothing_at_first():
    xs = leaf(100, 3).detach()
    xs[:2] = -1
    assert_falls_back(through(lambda x: x[x > 0].sum()), "shape of its result", xs.requires_grad_())


def test_a_compiled_function_inside_the_step():
    gate, xs = torch.compile(lambda x: x * x.sigmoid(), backend="aot_eager"), leaf(20, 3)
    gate(xs[0])
    assert_equals_loop(through(gate)(), leaf(3), xs)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x + x.detach().view(torch.int64) % 2, "reinterprets"),
        (lambda x: torch.mv(SPARSE, x), "sparse_coo"),
        (lambda x: (x * 1)[x.argmax()].exp_() + x, "indexed by a tensor"),
    ],
)
def test_what_the_engine_lacks(function, cause):
    assert_falls_back(through(function), cause)


@pytest.mark.parametrize(
    "register", ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"]
)
def test_module_hooks_fire_at_every_step(register):
    layer, calls = torch.nn.Linear(3, 3).double(), []
    getattr(layer, register)(lambda *_: calls.append(1))
    with pytest.warns(FallbackWarning, match="`calls`|backward hook"):
        scan(lambda h, x: (layer(h) + x,) * 2, leaf(3), leaf(20, 3))[1].sum().backward()
    assert len(calls) == 20


def test_an_array_that_the_step_writes_through():
    def make_step():
        array = np.zeros(3)
        return lambda h, x: (h + x + torch.from_numpy(array).add_(x.detach() * 0 + 1),) * 2

    assert_falls_back(make_step, "`array`")


def test_dual_tensors_run_the_loop():
    step, xs = through(torch.sin)(), torch.randn(20, 3)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(xs, torch.ones_like(xs))
        with pytest.warns(FallbackWarning, match="forward-mode"):
            results = scan(step, xs[0], dual)[1], python_loop(step, xs[0], dual)[1]
        assert_same(*(torch.autograd.forward_ad.unpack_dual(ys).tangent for ys in results))


def test_a_captured_subclass_runs_the_loop():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **(kwargs or {}))
            return result * 2 if func is torch.mul else result

    weight = torch.ones(3, dtype=torch.float64).as_subclass(Doubling)
    assert_falls_back(through(lambda x: torch.mul(x, weight)), "Doubling")


@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (lambda x: TABLE[5][x.long()], 3, IndexError),
        (lambda x: TABLE[5].gather(0, x.long()), -1, RuntimeError),
        (lambda x: TABLE[5].scatter(0, x.long(), 1.0), 2**40, RuntimeError),
        (lambda x: 5 // x.long(), 0, RuntimeError),
        (lambda x: torch.linalg.solve(torch.diag(x), x), 0, torch.linalg.LinAlgError),
        (lambda x: torch.linalg.cholesky(torch.diag(x))[0], -1, torch.linalg.LinAlgError),
    ],
)
def test_data_that_fails_late_raises_what_torch_raises(function, bad, error):
    xs = torch.ones(30, 3, dtype=torch.float64)
    xs[25, 1] = bad
    with pytest.raises(error) as caught:
        scan(through(function)(), xs[0], xs, backend="native")
    assert not isinstance(caught.value, UnsupportedError)


def test_a_torch_that_fails_the_self_check_gets_the_loop(monkeypatch):
    native.self_check.cache_clear()
    prepare.cache.clear()
    monkeypatch.setattr("blocksparse._scan.torch_private.node_inputs", None)
    try:
        assert_falls_back(through(torch.sin), "self-check")
    finally:
        native.self_check.cache_clear()
