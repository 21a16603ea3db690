"""Captured tensors that a step only indexes: the engine reads them in place, and writes their gradients in place."""

import pytest
import torch
from torch.nn import functional as F

from blocksparse import scan, while_loop

from .compare import assert_equals_loop, assert_same, gradients, leaf, native, python_loop

STEPS = 70

# How the table's memory lies, given its shape.
LAYOUTS = {
    "dense": lambda shape, dtype: leaf(*shape, dtype=dtype),
    "transposed": lambda shape, dtype: leaf(*shape[::-1], dtype=dtype).permute(2, 1, 0),
    "with gaps": lambda shape, dtype: leaf(*shape[:2], 2 * shape[2] + 1, dtype=dtype)[..., 1::2],
    "expanded": lambda shape, dtype: leaf(1, *shape[1:], dtype=dtype).expand(shape),
    "at an offset": lambda shape, dtype: leaf(shape[0] + 1, *shape[1:], dtype=dtype)[1:],
}


def indexing(table, axis, rate):
    def step(h, t):
        x = table[(slice(None),) * axis + (t,)]
        h = torch.tanh(rate * h + x) * x
        return h, h

    return step


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(("rows", "width", "threads"), [(1, 40, 1), (7, 300, 2), (37, 2, 3), (5, 17, 2)])
def test_a_sequence_that_is_indexed_by_time(layout, axis, rows, width, threads, set_threads):
    set_threads(threads)
    shape = [rows, width]
    shape.insert(axis, STEPS)
    table, rate = LAYOUTS[layout](shape, torch.float64), leaf(width)
    assert_equals_loop(indexing(table, axis, rate), leaf(rows, width), torch.arange(STEPS), [table, rate])


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"checkpoint": 16}])
def test_times_that_repeat_and_count_from_the_end(axis, dtype, options):
    shape = [6, 64]
    shape.insert(axis, 19)
    table = (0.3 * torch.randn(shape, dtype=dtype)).requires_grad_()
    times = torch.randint(-19, 19, (STEPS,))
    assert_equals_loop(indexing(table, axis, 0.5), torch.zeros(6, 64, dtype=dtype), times, [table], **options)


READS = {
    "two columns": lambda table, t: table[:, :, t] * table[:, :, t // 2],
    "a column and a row": lambda table, t: table[:, :, t] + table[:, t % 48, :48],
    "other rows": lambda table, t: table[:, :, t] * table.flip(0)[:, :, t],
    "one row for all": lambda table, t: table[:, :, t] * table[3, :, t],
    "a part of each row": lambda table, t: table[:, :, 5:][:, :, t % 60],
    "every other column": lambda table, t: table[:, :, ::2][:, :, t // 2],
    "merged axes": lambda table, t: table.flatten(1)[:, t * 40, None] + table[:, :, t],
    "a sum as well": lambda table, t: table[:, :, t] + table.mean(2),
    "a fixed column as well": lambda table, t: table[:, :, t] * table[:, :, 0],
    "several columns at once": lambda table, t: table[:, :, torch.stack([t, t // 3, t])].sum(2),
    "a time for each row": lambda table, t: table[torch.arange(10), :, (t + torch.arange(10)) % STEPS],
}


@pytest.mark.parametrize("read", READS)
def test_a_table_that_is_read_in_several_ways(read, set_threads):
    set_threads(3)
    table = leaf(10, 48, STEPS)

    def step(h, t):
        h = torch.sin(h + READS[read](table, t))
        return h, h

    assert_equals_loop(step, leaf(10, 48), torch.arange(STEPS), [table])


@pytest.mark.parametrize("use", ["embedding", "tied", "columns"])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_table_that_all_rows_share(use, threads, set_threads):
    set_threads(threads)
    table = leaf(32, 500) if use == "columns" else leaf(500, 32)

    def step(h, words):
        h = torch.tanh(h + (table[:, words].T if use == "columns" else F.embedding(words, table)))
        return h, F.linear(h, table).amax(1) if use == "tied" else h

    assert_equals_loop(step, leaf(50, 32), torch.randint(500, (300, 50)), [table])


@pytest.mark.parametrize("axis", [1, 2])
def test_rows_that_stop_at_different_times(axis):
    table, ends = leaf(12, STEPS, 200).movedim(1, axis).contiguous(), torch.randint(1, STEPS - 1, (12,))

    def body(state):
        h, t = state
        rows = torch.arange(12)
        return torch.sin(h + (table[rows, t] if axis == 1 else table[rows, :, t])), t + 1

    start = torch.zeros(12, 200, dtype=torch.float64), torch.zeros(12, dtype=torch.int64)
    actual, _ = while_loop(lambda state: state[1] < ends, body, start, backend="native")
    _, all_steps = python_loop(lambda state, _: (body(state), body(state)[0]), start, steps=STEPS - 1)
    expected = all_steps[ends - 1, torch.arange(12)]
    assert_same(actual, expected)
    assert_same(gradients(actual, [table]), gradients(expected, [table]))


@pytest.mark.parametrize("axis", [0, 2])
def test_a_time_beyond_the_table_raises_torchs_error(axis):
    table = torch.randn(64, 64, 64)
    with pytest.raises(IndexError, match="index 64 is out of bounds"):
        native(indexing(table, axis, 0.5), torch.zeros(64, 64), torch.arange(65))


@pytest.mark.parametrize("axis", [0, 2])
def test_a_table_that_has_changed_is_read_anew(axis):
    table, init, times = torch.randn(32, 32, 32), torch.zeros(32, 32), torch.arange(32)
    step = indexing(table, axis, 0.5)
    for _ in range(4):
        table.data.normal_()
        assert_same(native(step, init, times), python_loop(step, init, times))


def test_the_gradient_of_a_frequent_word_is_as_accurate_as_the_loops():
    steps, rows, table = 20_000, 16, torch.zeros(5000, 8, requires_grad=True)
    words = torch.zeros(steps, rows, dtype=torch.int64)
    _, ys = scan(lambda h, each: (h, F.embedding(each, table)), torch.zeros(()), words, backend="native")
    (found,) = torch.autograd.grad(ys, table, torch.full_like(ys, 0.1))
    # The loop adds up one gradient for each step, in single precision.
    in_loop, each_step = torch.zeros(()), torch.full((rows,), 0.1).sum()
    for _ in range(steps):
        in_loop += each_step
    exact = steps * rows * torch.tensor(0.1).item()
    assert abs(found[0, 0].item() - exact) <= 4 * abs(in_loop.item() - exact)
    assert not found[1:].any()
