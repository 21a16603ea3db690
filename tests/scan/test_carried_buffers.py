"""Large carries of which a step reads and writes a small part: output buffers, rings, caches and memories."""

import re

import pytest
import torch

from blocksparse import explain

from .compare import assert_equals_loop, leaf

ROWS, SLOTS, WIDTH = 6, 29, 20
EVERY_ROW, ALL = torch.arange(ROWS), slice(None)

# The buffer's shape, and its index at time `t`.
PLACES = {
    "first axis": ((SLOTS, ROWS, WIDTH), lambda t: t % SLOTS),
    "middle axis": ((ROWS, SLOTS, WIDTH), lambda t: (ALL, t % SLOTS)),
    "last axis": ((ROWS, WIDTH, SLOTS), lambda t: (..., t % SLOTS)),
    "a slot for each row": ((ROWS, SLOTS, WIDTH), lambda t: (EVERY_ROW, (t + EVERY_ROW) % SLOTS)),
    "a memory that rows share": ((SLOTS * ROWS, WIDTH), lambda t: (7 * t + 5 * EVERY_ROW) % (SLOTS * ROWS)),
}


def delay_line(place, rate):
    def step(state, x):
        buffer, t = state
        h = torch.tanh(rate * buffer[place(t - 3)] + x)
        buffer = buffer.clone()
        buffer[place(t)] = h
        return (buffer, t + 1), h

    return step


@pytest.mark.parametrize("name", PLACES)
@pytest.mark.parametrize("used", [None, [0], [2]])
@pytest.mark.parametrize("checkpoint", [None, 7])
def test_a_delay_line(name, used, checkpoint):
    (shape, place), rate = PLACES[name], leaf(WIDTH)
    init, xs = (leaf(*shape), torch.tensor(0)), leaf(70, ROWS, WIDTH)
    assert_equals_loop(delay_line(place, rate), init, xs, [rate], used=used, checkpoint=checkpoint)


@pytest.mark.parametrize("name", PLACES)
def test_a_step_takes_no_longer_for_a_longer_buffer(name):
    (shape, place), rate = PLACES[name], leaf(WIDTH)
    plan = str(explain(delay_line(place, rate), (leaf(*shape), torch.tensor(0)), leaf(70, ROWS, WIDTH)))
    kernels = re.findall(r"\[([\d, ]+)\] (\w+)", plan)
    over_slots = {kind for shape, kind in kernels if any(int(each) % SLOTS == 0 for each in shape.split(","))}
    assert over_slots == {"gather", "scatter"}
    assert "keeps the carry" not in plan


def swapped(buffer, t, x):
    moved = buffer.clone()
    moved[:, t % SLOTS], moved[:, (3 * t) % SLOTS] = buffer[:, (3 * t) % SLOTS] * x, buffer[:, t % SLOTS]
    return moved, moved[:, 0]


def read_after_the_write(buffer, t, x):
    buffer = buffer.index_copy(1, t[None] % SLOTS, x[:, None])
    return buffer, buffer[:, t // 3] * buffer[:, t % SLOTS] + buffer.mean(1)


def written_through_a_transpose(buffer, t, x):
    turned = buffer.permute(2, 1, 0).index_add(1, t[None] % SLOTS, (x * buffer[:, t // 3]).T[:, None].sin())
    return turned.permute(2, 1, 0), turned[:, t // 4].T


def only_read(buffer, t, x):
    return buffer, buffer[:, torch.stack([t // 3, t // 3, t // 5])].prod(1) * x


def written_reversed(buffer, t, x):
    return buffer.flip(1).index_copy(1, t[None] % SLOTS, (x * buffer[:, t // 3]).tanh()[:, None]), x


@pytest.mark.parametrize(
    "change", [swapped, read_after_the_write, written_through_a_transpose, only_read, written_reversed]
)
@pytest.mark.parametrize("is_permuted", [False, True])
def test_other_uses_of_a_buffer(change, is_permuted):
    def step(state, x):
        buffer, y = change(*state, x)
        return (buffer, state[1] + 1), y

    buffer = leaf(WIDTH, ROWS, SLOTS).permute(1, 2, 0) if is_permuted else leaf(ROWS, SLOTS, WIDTH)
    assert_equals_loop(step, (buffer, torch.tensor(0)), leaf(70, ROWS, WIDTH))
