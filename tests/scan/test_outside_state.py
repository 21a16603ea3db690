"""State outside the carry, where rows end one by one, where no step runs, and where it shares memory with `init`."""

import threading
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

from blocksparse import FallbackWarning, Loop, explain, scan, while_loop
from blocksparse.nn import Scan

from .compare import assert_leaves_the_same, leaf, native
from .zoo import Model


class Leaky(nn.Module):
    def __init__(self, start=None):
        super().__init__()
        self.level = start

    def forward(self, h, x):
        self.level = x if self.level is None else 0.9 * self.level + x
        return h, self.level


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("start", [None, torch.zeros(2)])
def test_state_for_each_row_is_warned_of_where_rows_end(backend, start):
    with pytest.warns(UserWarning, match=r"`step\.level` goes on changing"):
        scan(Leaky(start), torch.zeros(2), torch.ones(6, 2), lengths=torch.tensor([2, 4]), backend=backend)
    neuron = Leaky(start)
    with pytest.warns(UserWarning, match=r"`neuron\.level` goes on changing"):
        while_loop(lambda h: h < 9, lambda h: h + neuron(h, h)[1], torch.tensor([1.0, 5.0]), backend=backend)


def test_state_that_the_rows_share_is_not():
    neuron = Leaky()
    with warnings.catch_warnings(action="error"):
        native(
            lambda h, x: (h + neuron(h, x.new_ones(3))[1][0], x),
            *torch.ones(2, 2, 2),
            lengths=torch.tensor([1, 2]),
        )


def test_no_steps_leave_no_trace():
    neuron, norm, log = Leaky(level := torch.ones(4, 3)), nn.BatchNorm1d(3), []
    state = torch.get_rng_state()
    _, ys = scan(
        lambda h, x: (log.append(1), neuron(h, norm(x) + torch.rand(3)))[1], level, torch.ones(0, 4, 3)
    )
    assert ys.shape == (0, 4, 3) and neuron.level is level and log == []
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_loop_that_learns_its_rows_from_its_end_draws_once_a_step():
    loop = Loop()
    loop.end(loop.layer("done", lambda u: u > 2, loop.layer("u", lambda: torch.rand(2))), include_eos=True)
    drawn = loop(stack="u", max_seq_len=3).stacked["u"]
    torch.manual_seed(0)
    assert torch.equal(drawn, torch.rand(3, 2))


@pytest.mark.parametrize("start", [0, 1])
def test_init_may_be_a_part_of_what_the_step_fills(start):
    out = torch.ones(41, 3)

    def step(h, i):
        out[i] = h = h * 0.9
        return h, None

    native(step, out[start], torch.arange(40).roll(1 + start) if start else torch.arange(1, 41))
    torch.testing.assert_close(out.amin(), torch.tensor(0.9**40))


def test_a_loss_that_starts_as_zero_and_is_added_to_in_place():
    class Penalised(nn.Linear):
        loss = 0

        def forward(self, h, x):
            h = super().forward(h + x).tanh()
            self.loss += h.square().mean()
            return h, None

    def run(each):
        torch.manual_seed(0)
        cell = Penalised(3, 3).double()
        each(cell, leaf(3), leaf(30, 3))
        return cell.loss, torch.autograd.grad(cell.loss, cell.weight)

    torch.testing.assert_close(run(native), run(lambda *arguments: scan(*arguments, backend="torch")))


def test_a_layer_sees_what_is_set_on_an_argument_and_what_shares_its_memory():
    class Adding(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = torch.zeros(())

        def forward(self, h, x, other):
            self.count.add_(x)
            return h + other * getattr(other, "scale", 1), None

    layer, zero, ones, scaled = Scan(Adding()), torch.zeros(()), torch.ones(40), torch.ones(())
    assert layer(zero, ones, scaled)[0] == 40
    scaled.scale = 2
    assert layer(zero, ones, scaled)[0] == 80
    with pytest.warns(FallbackWarning, match="shares its memory"):
        assert layer(zero, ones, layer.step.count)[0] == sum(range(81, 121))


def test_a_count_that_a_library_keeps_is_seen_beside_other_threads():
    done, spy = threading.Event(), mock.Mock()
    threading.Thread(target=done.wait, daemon=True).start()
    with pytest.warns(FallbackWarning, match="spy"):
        scan(lambda h, x: (spy(), (h + x, None))[1], torch.zeros(()), torch.ones(300))
    done.set()
    assert spy.call_count == 300


def test_a_profiler_range_is_no_obstacle():
    def step(h, x):
        with torch.profiler.record_function("cell"):
            return (h * x).tanh(), h

    assert_leaves_the_same(lambda: Model(step, leaf(3), leaf(9, 3), ()))


def test_a_value_that_differs_between_steps_is_located():
    reason = explain(lambda h, x: (h * x.item(), None), torch.ones(()), torch.rand(9)).reason
    assert "test_outside_state.py" in reason and "x.item()" in reason
