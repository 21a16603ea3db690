"""`while_loop` against Python's `while`."""

import itertools

import pytest
import torch

from blocksparse import FallbackWarning, Loop, ScanError, while_loop

from .compare import assert_same, gradients, leaf


@pytest.fixture(params=["auto", "native", "torch"])
def backend(request):
    return request.param


def python_while(cond_fn, body_fn, carry, max_steps=None):
    for _ in itertools.count() if max_steps is None else range(max_steps):
        if not cond_fn(carry):
            break
        carry = body_fn(carry)
    return carry


@pytest.mark.parametrize("max_steps", [None, 0, 1, 2, 128, 130])
@pytest.mark.parametrize("end", [0, 1, 2, 3, 128, 129, 700])
def test_values_gradients_and_draws_end_at_the_same_step(backend, end, max_steps):
    weight, init, found = leaf(3), (leaf(3), torch.tensor(0)), []

    def body(state):
        return torch.sin(0.5 * state[0] * weight.tanh() + torch.rand(3)), state[1] + 1

    for run in (python_while, lambda *args, **options: while_loop(*args, **options, backend=backend)):
        torch.manual_seed(1)
        result = run(lambda state: state[1] < end, body, init, max_steps=max_steps)
        found.append([result, gradients(result, [weight, init[0]]), torch.rand(2)])
    assert_same(*found)


@pytest.mark.parametrize("unmade", [False, True])
def test_each_row_stops_by_itself(backend, unmade):
    table, starts = leaf(300).detach().abs().requires_grad_(), torch.tensor([0, 300, 290, 150])

    def body(state):
        # A row that has stopped would index out of range.
        return state[0] + 1, state[1] + table[state[0]].log()

    init = starts, 0.0 if unmade else torch.zeros(4, dtype=torch.float64)
    _, totals = while_loop(lambda state: state[0] < 300, body, init, backend=backend)
    expected = torch.stack([table[start:].log().sum() for start in starts])
    assert_same([totals, gradients(totals, [table])], [expected, gradients(expected, [table])])


def test_second_derivatives(backend):
    def root(square):
        return while_loop(
            lambda x: (x * x - square).abs().max() > 1e-14,
            lambda x: (x + square / x) / 2,
            square,
            backend=backend,
        )

    assert torch.autograd.gradgradcheck(root, torch.tensor([2.0, 9], dtype=torch.float64, requires_grad=True))


def test_attributes_end_at_the_last_step(backend):
    norm = torch.nn.BatchNorm1d(2)
    while_loop(lambda x: x.mean() < 40, lambda x: x + 1 + 0 * norm(x), torch.eye(2), backend=backend)
    assert norm.num_batches_tracked == 40


def test_a_count_in_a_python_number():
    with pytest.warns(FallbackWarning, match="numbers in carry"):
        assert while_loop(lambda c: c[0] < 30, lambda c: (c[0] + 1, c[1] * 2), (0, torch.ones(()))) == (
            30,
            2**30,
        )


def test_export():
    class Halving(torch.nn.Module):
        def forward(self, x):
            return while_loop(lambda x: x > 1, lambda x: x / 2, x)

    exported = torch.export.export(Halving(), (torch.ones(3),)).module()
    assert exported(torch.tensor([0.5, 12, 1024])).tolist() == [0.5, 0.75, 1]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((None, abs, 1.0), {}, "cond_fn must be callable"),
        ((lambda x: x, abs, torch.ones(2)), {}, "cond_fn must return a boolean"),
        ((lambda x: x > 0, abs, torch.ones(2, 2)), {}, r"shape \(2, 2\)"),
        ((lambda c: c[0] > 0, abs, (torch.ones(2), torch.ones(3))), {}, r"axis 0 of carry\[1\]"),
        ((lambda x: x.sum() > 0, lambda x: x[:1], torch.ones(2)), {}, "shape of carry"),
        ((lambda x: x.sum() > 0, lambda x: x.neg_(), torch.ones(2)), {}, "modified its argument"),
        ((lambda x: x > 0, abs, torch.ones(())), {"max_steps": -1}, "max_steps must be at least 0"),
    ],
)
def test_a_bad_call_is_named(backend, arguments, options, message):
    with pytest.raises(ScanError, match=message):
        while_loop(*arguments, **options, backend=backend)


def test_a_sampling_loop_leaves_the_generator_at_its_end():
    loop = Loop()
    total = loop.layer("total", lambda t: t + torch.rand(4), loop.prev("total", initial=torch.zeros(4)))
    loop.end(loop.layer("done", lambda t: t > 80, total), include_eos=True)
    found = []
    for backend in ("torch", "native", "native"):
        torch.manual_seed(0)
        found.append([tuple(loop(stack=total, max_seq_len=1000, backend=backend)), torch.rand(2)])
    assert_same(found[1:], found[:1] * 2)
    assert loop.explain(stack=total, max_seq_len=1000).backend == "native"
