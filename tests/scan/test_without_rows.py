"""Steps whose rows meet, or that have none, and how the threads share them all the same."""

import pytest
import torch
from torch.distributions import Normal
from torch.nn import functional as F

from blocksparse import UnsupportedError, explain, scan

from .compare import assert_equals_loop, leaf

SECOND_PASS, SHARED = "in a second pass", "on several threads"

MIXING = {
    "a mean": lambda h, x: F.mse_loss(h, x),
    "a norm, beside the state": lambda h, x: (h, h.norm(), h),
    "extremes": lambda h, x: (h.max(), h[:, :3].amin(0)),
    "a weighted mean": lambda h, x: (h * x.exp()).sum() / x.exp().sum(),
    "a product and a count": lambda h, x: (h[:, 0].exp().prod(), (h > 0).sum()),
    "cross entropy": lambda h, x: F.cross_entropy(h, x.argmax(1)),
    "a checked likelihood": lambda h, x: Normal(h, x.exp()).log_prob(x).sum(),
    "one fold after another": lambda h, x: h.sum(1).logsumexp(0),
    "a number for each row": lambda h, x: h.sum(1) / h.abs().sum(),
}


def with_output(output, weight):
    def step(h, x):
        h = torch.tanh(h @ weight + x)
        return h, output(h, x)

    return step


@pytest.mark.parametrize("name", MIXING)
def test_outputs_that_mix_rows(name, set_threads):
    set_threads(3)
    weight = leaf(12, 12, scale=0.2)
    arguments = with_output(MIXING[name], weight), leaf(13, 12), leaf(21, 13, 12)
    assert_equals_loop(*arguments, [weight])
    assert SECOND_PASS in str(explain(*arguments))


@pytest.mark.parametrize("options", [{"reverse": True}, {"out_dim": 1}, {"checkpoint": 4}], ids=str)
def test_a_second_pass_with_options(options):
    weight = leaf(12, 12, scale=0.2)
    step = with_output(lambda h, x: h[:, :2].mean(0), weight)
    assert_equals_loop(step, leaf(13, 12), leaf(21, 13, 12), [weight], **options)


def test_both_passes_use_an_operator_that_is_left_to_torch():
    weight = leaf(12, 12, scale=0.2)

    def step(h, x):
        rotation = torch.linalg.qr(weight).Q
        h = torch.tanh(h @ rotation + x)
        return h, h.norm() * rotation[0, 0]

    arguments = step, leaf(13, 12), leaf(21, 13, 12)
    assert_equals_loop(*arguments, [weight])
    plan = explain(*arguments)
    assert plan.left_to_torch and SECOND_PASS in str(plan)


def test_a_second_pass_in_the_backward_with_a_replay():
    def step(h, rate):
        return torch.sin(h * rate), None

    assert_equals_loop(step, leaf(40, 60), leaf(21))


def test_a_check_of_a_mixed_value_that_fails_late_takes_the_other_branch():
    def step(h, x):
        total = (h + x).sum()
        return h + x, total if total < 1e6 else -total

    xs = torch.ones(30, 16, 20, dtype=torch.float64)
    xs[25] = 1e6
    with pytest.raises(UnsupportedError, match="branches on"):
        scan(step, xs[0], xs, backend="native")
    assert_equals_loop(step, xs[0], xs[:25])


@pytest.mark.parametrize(
    "step",
    [lambda h, x: (h - h.mean() + x, h.sum()), lambda h, x: (h + x, h - h.mean())],
    ids=["in the carry", "in a large output"],
)
def test_rows_that_meet_stay_in_one_pass(step):
    arguments = step, leaf(16, 20), leaf(9, 16, 20)
    assert_equals_loop(*arguments)
    with torch.no_grad():
        assert SECOND_PASS not in str(explain(*arguments))


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("shape", [(301, 333), (3, 40_001)], ids=str)
def test_threads_share_a_large_grid(set_threads, threads, shape):
    set_threads(threads)
    speed = leaf(*shape, scale=0.1)

    def step(state, pulse):
        u, before = state
        laplacian = u.roll(1, 0) + u.roll(-1, 1) - 2 * u
        after = (u - 0.5 * before + speed * laplacian + pulse).tanh()
        return (after - after.mean(0), u), after.amax(1)

    arguments = step, (leaf(*shape), leaf(*shape)), leaf(10)
    assert_equals_loop(*arguments, [speed])
    assert SHARED in str(explain(*arguments))


def test_a_fault_in_the_last_share_is_raised(set_threads):
    set_threads(2)
    xs = torch.ones(9, 300, 300, dtype=torch.int64)

    def step(grid, x):
        return (grid.roll((1, 1), (0, 1)) + 7) // x, None

    assert_equals_loop(step, xs[0], xs)
    assert SHARED in str(explain(step, xs[0], xs))
    xs[7, -1, -1] = 0
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        scan(step, xs[0], xs, backend="native")
