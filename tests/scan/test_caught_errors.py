"""Steps that choose their way by whether an operator raises."""

import pytest
import torch
from torch.nn import functional as F

from blocksparse import FallbackWarning, UnsupportedError, scan

from .compare import (
    assert_equals_loop,
    assert_falls_back,
    assert_same,
    gradients,
    leaf,
    native,
    python_loop,
    ramp,
)

TABLE = torch.linspace(-1, 1, 5, dtype=torch.float64)


def step_through(function):
    return lambda h, x: (torch.tanh(0.5 * h + function(x)),) * 2


def trying(attempt, uses_result=True):
    def tried(x):
        try:
            result = attempt(x)
        except (RuntimeError, IndexError):
            return -x
        return x * result if uses_result else x

    return tried


def root(x):
    return torch.linalg.cholesky(torch.diag(x)).diagonal()


# Each with an input for which it raises, and one for which it does not.
ATTEMPTS = {
    "cholesky": (root, -1, 1),
    "index": (lambda x: TABLE[x.long()], 9, 0),
    "index without axes": (lambda x: TABLE[x[0].long()], 9, 0),
    "one_hot": (lambda x: F.one_hot(x[0].long(), 3), 9, 0),
    "integer division": (lambda x: 7 // x.long(), 0, 5),
    "multinomial": (lambda x: torch.multinomial(x.detach(), 1), -1, 1),
    "left to torch": (lambda x: torch.histc(x.detach().log(), 3), -1, 1),
}


@pytest.mark.parametrize("name", ATTEMPTS)
def test_an_error_in_the_first_steps_only(name):
    attempt, bad, good = ATTEMPTS[name]
    assert_falls_back(lambda: step_through(trying(attempt)), "catches an error.*test_caught", ramp(bad, good))


@pytest.mark.parametrize("uses_result", [True, False])
@pytest.mark.parametrize("name", ATTEMPTS)
def test_an_error_in_the_last_steps_only(name, uses_result):
    attempt, bad, good = ATTEMPTS[name]
    step, init, xs, results = step_through(trying(attempt, uses_result)), leaf(3), ramp(good, bad), []
    with pytest.warns(FallbackWarning):
        for run in (python_loop, scan):
            torch.manual_seed(0)
            results.append(run(step, init, xs))
    assert_same(*results)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: x.expand(2, 3).view(-1),
        lambda x: x + torch.ones(2),
        lambda x: x @ torch.ones(2, 2),
        lambda x: x[5],
    ],
    ids=["strides", "broadcasting", "product", "constant index"],
)
def test_an_error_that_no_value_would_avoid_is_no_obstacle(attempt):
    assert_equals_loop(step_through(trying(attempt)), leaf(3), leaf(20, 3))


def test_a_bad_index_is_an_error_though_nothing_depends_on_it():
    with pytest.raises(IndexError):
        native(step_through(lambda x: (TABLE[x.long()], x)[1]), leaf(3), ramp(0, 9))


def test_an_unused_index_beside_a_used_one_of_the_same_bounds():
    def looked_up(x):
        TABLE[x.long()]
        return TABLE[(x * 0).long()] * x

    with pytest.raises(IndexError):
        native(step_through(looked_up), leaf(3), ramp(0, 9))


def with_slope(slope):
    class Sloped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * slope(*ctx.saved_tensors)

    return step_through(Sloped.apply)


@pytest.mark.parametrize("checkpoint", [None, 7])
@pytest.mark.parametrize("name", ["cholesky", "index", "integer division", "left to torch"])
def test_an_error_that_a_backward_catches(name, checkpoint):
    attempt, bad, good = ATTEMPTS[name]
    step, init, xs = with_slope(trying(attempt)), leaf(3), ramp(good, bad)
    with pytest.warns(FallbackWarning, match="scan's backward"):
        found = gradients(scan(step, init, xs, checkpoint=checkpoint), [xs])
    assert_same(found, gradients(python_loop(step, init, xs), [xs]))
    result = native(step, init, xs, checkpoint=checkpoint)
    with pytest.raises(UnsupportedError):
        gradients(result, [xs])


def test_an_error_in_a_backward_is_torchs():
    result = native(with_slope(root), leaf(3), ramp(1, -1))
    with pytest.raises(torch.linalg.LinAlgError):
        result[1].sum().backward()


@pytest.mark.parametrize("checkpoint", [None, 7])
def test_a_check_in_a_backward_that_holds(checkpoint):
    assert_equals_loop(with_slope(root), leaf(3), ramp(1, 2), checkpoint=checkpoint)
