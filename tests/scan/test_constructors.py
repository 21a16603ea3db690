"""Tensors that a step makes of 0-d tensors, as a diffusion sampler does of its time."""

import itertools
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

from blocksparse import UnsupportedError, scan

from .compare import assert_equals_loop, leaf, native, python_loop

# The first steps are alike, so that a value that was taken for a constant would not show in them.
TIMES = torch.cat([torch.zeros(6), torch.arange(30) * 1.25])
DTYPES = [torch.bool, torch.int32, torch.int64, torch.float32, torch.float64]

MAKERS = {
    "full": lambda t, **options: torch.full((2, 3), t, **options),
    "full_like": lambda t, **options: torch.full_like(torch.ones(3, 2, dtype=torch.float64).T, t, **options),
    "new_full": lambda t, **options: torch.ones(1, dtype=torch.float64).new_full((3,), t, **options),
    "a list of one": lambda t, **options: torch.tensor([t], **options),
    "with an integer": lambda t, **options: torch.as_tensor((t, 3, True), **options),
    "a matrix": lambda t, **options: torch.tensor([[t, 0.1], [t == 5, t]], **options),
}


@pytest.mark.parametrize("name", MAKERS)
def test_values_and_dtypes_are_torchs(name):
    for given, wanted in itertools.product(DTYPES, [None, *DTYPES]):

        def step(h, t, wanted=wanted):
            return h, MAKERS[name](t, dtype=wanted)

        arguments = step, torch.zeros(()), TIMES.to(given)
        try:
            expected = python_loop(*arguments)[1]
        except TypeError:
            with pytest.raises(TypeError):
                native(*arguments)
            continue
        try:
            actual = native(*arguments)[1]
        except UnsupportedError:
            # Only where a number might not fit.
            assert expected.dtype != torch.float64
            assert wanted is not None or given == torch.float64
            actual = scan(*arguments, backend="torch")[1]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_sampler_trains_through_a_batch_of_times():
    model = torch.nn.Linear(5, 4).double()

    def step(x, t):
        times = torch.full((len(x),), t, dtype=torch.long)
        x = x - 0.1 * model(torch.cat([x, (times / 40)[:, None]], 1)).tanh()
        return x, x

    assert_equals_loop(step, leaf(3, 4), torch.arange(40).flip(0), model.parameters())


def test_a_number_that_is_read_from_a_slice_has_no_gradient():
    assert_equals_loop(lambda h, x: (h * 0.5 + x * torch.tensor([x[0].detach()]), h), leaf(3), leaf(40, 3))


def test_a_matrix_of_a_robots_heading():
    def step(pose, turn):
        rotation = torch.tensor([[turn.cos(), -turn.sin()], [turn.sin(), turn.cos()]])
        rotation[0, 1] *= 0.5
        return rotation @ pose, pose

    assert_equals_loop(step, leaf(2), torch.randn(40, dtype=torch.float64))


@pytest.mark.parametrize(
    "make",
    [
        lambda t: torch.tensor([t, 1e40, 10**20]),
        lambda t: torch.full((2,), t.to(torch.uint16)),
        torch.autocast("cpu")(lambda t: torch.tensor([t.half()])),
    ],
)
@pytest.mark.filterwarnings("ignore::blocksparse.FallbackWarning")
def test_what_torch_accepts_is_accepted(make):
    arguments = lambda h, t: (h, make(t)), torch.zeros(()), TIMES.repeat(10)
    torch.testing.assert_close(scan(*arguments), python_loop(*arguments), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_number_has_no_tangent():
    def step(h, x):
        return h + x * torch.full((), x) * torch.tensor([x])[0], None

    with forward_ad.dual_level():
        xs = forward_ad.make_dual(TIMES, torch.ones_like(TIMES))
        results = [
            run(step, torch.zeros(()), xs)[0]
            for run in (partial(scan, backend="torch", checkpoint=5), python_loop)
        ]
        torch.testing.assert_close(*[forward_ad.unpack_dual(each).tangent for each in results])


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda t: torch.full((2,), t * 100, dtype=torch.int8), RuntimeError),
        (lambda t: torch.tensor([[t, t], [t]]), ValueError),
    ],
)
def test_torchs_errors_stay(make, error):
    with pytest.raises(error):
        scan(lambda h, t: (h, make(t)), torch.zeros(()), TIMES.long())
