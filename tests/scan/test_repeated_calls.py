"""A step that has been seen before is recorded at most once a call. It must still see every change."""

import random
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from blocksparse import FallbackWarning, scan
from blocksparse._scan.capture.probe import Probe

from .compare import assert_equals_loop, assert_same, gradients, leaf, native, python_loop

INIT, XS = torch.ones(3), torch.linspace(-1, 1, 900).reshape(300, 3)


def step_through(function):
    return lambda h, x: (0.5 * h + function(x),) * 2


def warm_up():
    for _ in range(2):
        scan(step_through(torch.sin), INIT, XS, backend="native")


def test_a_known_step_needs_no_second_recording(monkeypatch):
    warm_up()
    monkeypatch.setattr(Probe, "capture", None)
    step = step_through(torch.sin)
    assert_same(scan(step, INIT, XS * 2, backend="native"), python_loop(step, INIT, XS * 2))


def seeded(run, step, *inputs):
    """The results, the gradients and the generator's last state."""
    torch.manual_seed(3)
    result = run(step, INIT, XS)
    return result, gradients(result, inputs) if inputs else (), torch.get_rng_state()


def test_a_known_step_that_draws_needs_no_second_recording(monkeypatch):
    weight = leaf(3, dtype=torch.float32)
    step = step_through(lambda x: F.dropout(x * weight, 0.3) + torch.randn(3))
    native(step, INIT, XS)
    monkeypatch.setattr(Probe, "capture", None)
    assert_same(seeded(native, step, weight), seeded(python_loop, step, weight))


def seed_by_no_name():
    getattr(torch, "MANUAL_SEED".lower())(4)


@pytest.fixture(params=["alone", "beside another thread"])
def _company(request):
    done = threading.Event()
    thread = threading.Thread(target=int if request.param == "alone" else done.wait)
    thread.start()
    yield
    done.set()
    thread.join()


@pytest.mark.usefixtures("_company")
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda: torch.manual_seed(3), int),
        (partial(torch.manual_seed, 3), int),
        (partial(torch.default_generator.manual_seed, 3), int),
        (seed_by_no_name, int),
        (int, seed_by_no_name),
    ],
    ids=["to the state that it is in", "by a function", "by a method", "before the draw", "after the draw"],
)
def test_a_known_step_that_takes_to_setting_the_generator_falls_back(before, after):
    calls = [int, int]
    step = step_through(lambda x: x + (calls[0](), torch.randn(3), calls[1]())[1])
    for _ in range(2):
        native(step, INIT, XS)
    calls[:] = before, after
    with pytest.warns(FallbackWarning, match="sets the state of a generator"):
        assert_same(seeded(scan, step), seeded(python_loop, step))


@pytest.mark.parametrize(
    "make",
    [
        lambda value: lambda x: x * value,
        lambda value: lambda x: x * int(10 * value),
        lambda value: lambda x: F.leaky_relu(x, negative_slope=value),
        lambda value: lambda x: x + torch.tensor([value, 0, 1]),
        lambda value: lambda x: x + torch.Tensor([value]),
        lambda value: lambda x: x * np.float64(value),
        lambda value: lambda x, array=np.full(3, value, np.float32): x + torch.as_tensor(array),  # noqa: B008
        lambda value: lambda x, weight=torch.full((3,), value): x * weight,  # noqa: B008
        lambda value: lambda x, weight=torch.rand(9)[:: int(4 * value)][:3]: x * weight,  # noqa: B008
        lambda value: lambda x: x[int(value > 0.4) :].sum(),
        lambda value: torch.sin if value > 0.4 else torch.cos,
    ],
)
def test_a_change_between_calls_is_seen(make):
    warm_up()
    for value in (0.5, 0.5, 0.5, 0.25, 0.25, 0.5):
        step = step_through(make(value))
        assert_same(scan(step, INIT, XS, backend="native"), python_loop(step, INIT, XS))


def test_a_weight_that_is_unfrozen_gets_its_gradient():
    weight = torch.ones(3)
    step = step_through(lambda x: x * weight)
    for _ in range(3):
        scan(step, INIT, XS, backend="native")
    weight.requires_grad_()
    assert_same(*(gradients(run(step, INIT, XS), [weight]) for run in (native, python_loop)))


def in_turn(*functions):
    return lambda: lambda x, turns=iter(functions * 300): next(turns)(x)  # noqa: B008


def hooked():
    layer = torch.nn.Identity()
    layer.register_forward_hook(lambda *_, calls=[]: calls.append(1))
    return lambda x: torch.sin(layer(x))


@pytest.mark.parametrize(
    "make",
    [
        in_turn(torch.sin, torch.cos),
        in_turn(torch.cos, *[torch.sin] * 19),
        lambda: lambda x: torch.sin(x) if random.random() < 0.9 else x,
        lambda: lambda x: torch.sin(x) if x[0] < 0 else x,
        hooked,
    ],
)
def test_a_step_that_turns_impure_falls_back(make):
    warm_up()
    results = []
    with pytest.warns(FallbackWarning):
        for run in (python_loop, scan):
            torch.manual_seed(0)
            random.seed(1)
            results.append(run(step_through(make()), INIT, XS))
    assert_same(*results)


def test_a_number_that_the_backward_has_built_in():
    for eps in (0.2, 0.2, 0.1):
        assert_equals_loop(step_through(lambda x, eps=eps: torch.logit(x, eps)), leaf(3), leaf(20, 3))


def test_numbers_that_only_the_backward_uses_follow_those_of_the_forward():
    for slope in (0.1, 0.1, 0.3, 0.3):
        assert_equals_loop(
            step_through(lambda x, slope=slope: F.leaky_relu(x, slope) / slope), leaf(3), leaf(20, 3)
        )


class Reversed(torch.autograd.Function):
    """Its forward runs no operator."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class ReversedSine(Reversed):
    @staticmethod
    @torch.enable_grad()
    def forward(ctx, x):
        return x.sin()


def with_rounded_residuals(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.round, lambda saved: saved):
        return x.sin()


@pytest.mark.parametrize(
    "functions",
    [
        (lambda x: x * 2, lambda x: (x * 2).detach_()),
        (lambda x: x.view_as(x), Reversed.apply),
        (torch.sin, ReversedSine.apply),
        (torch.sin, with_rounded_residuals),
    ],
    ids=["detach_", "a Function without operators", "a Function with gradients on", "saved tensor hooks"],
)
def test_the_same_operators_with_another_backward(functions):
    init, xs = leaf(3), leaf(20, 3)
    for which in (0, 0, 1, 1, 0):
        step = step_through(lambda x, function=functions[which]: function(x) * x)
        assert_same(*(gradients(run(step, init, xs), [init, xs]) for run in (native, python_loop)))
