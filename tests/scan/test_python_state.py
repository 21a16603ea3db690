"""What a step changes among Python's objects ends as the loop leaves it, or the step runs as the loop and says why."""

import contextvars
import ctypes
import itertools
import queue
import random
import sys
import threading
import time
import types
import warnings
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from blocksparse import FallbackWarning, UnsupportedError, explain, scan

from .compare import assert_equals_loop, assert_leaves_the_same, assert_same, leaf, native, python_loop
from .zoo import Model

GLOBAL_COUNT = 0


def in_closure():
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return tick


def tick_global():
    global GLOBAL_COUNT
    GLOBAL_COUNT += 1
    return GLOBAL_COUNT


def in_global():
    global GLOBAL_COUNT
    GLOBAL_COUNT = 0
    return lambda: tick_global()


def in_default():
    def tick(calls=[]):  # noqa: B006
        calls.append(None)
        return len(calls)

    return tick


def in_dict():
    stats = {"calls": 0}
    return lambda: stats.update(calls=stats["calls"] + 1) or stats["calls"]


def in_module():
    module = types.ModuleType("counters")
    exec("total = 0\ndef tick():\n global total\n total += 1\n return total", vars(module))
    return lambda: module.tick()


class Ticker(nn.Module):
    def __init__(self):
        super().__init__()
        self.t = 0

    def forward(self):
        self.t += 1
        return self.t


class Slotted:
    __slots__ = ("t",)

    def __init__(self):
        self.t = 0

    def tick(self):
        self.t += 1
        return self.t


def in_class():
    class Shared:
        seen = 0

        def __call__(self):
            type(self).seen += 1
            return self.seen

    return Shared()


def in_function_attribute():
    def tick():
        tick.calls += 1
        return tick.calls

    tick.calls = 0
    return tick


def in_tensor_attribute():
    weight = torch.ones(())

    def tick():
        weight.calls = getattr(weight, "calls", 0) + 1
        return weight.calls

    return tick


def in_array(size):
    counts = np.zeros(size)

    def tick():
        counts[-1] += 1
        return counts[-1]

    return tick


def in_deque():
    recent = deque(range(-2, 1), maxlen=3)
    return lambda: recent.append(recent[-1] + 1) or recent[-1]


def in_order_of_keys(kind):
    turns = kind.fromkeys(range(1, 200))

    def tick():
        key = next(iter(turns))
        turns.move_to_end(key) if kind is OrderedDict else turns.setdefault(key, turns.pop(key))
        return key

    return tick


def in_context():
    count = contextvars.ContextVar("count", default=0)
    return lambda: count.set(count.get() + 1) and count.get()


def in_queue():
    seen = queue.SimpleQueue()
    return lambda: seen.put(None) or seen.qsize()


def in_memory(make):
    counts = make()

    def tick():
        counts[0] += 1
        return counts[0]

    return tick


def in_c_number():
    count = ctypes.c_int()
    return lambda: setattr(count, "value", count.value + 1) or count.value


def in_script_module():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit._script.script(Ticker())


def from_iterator(make):
    def make_tick():
        clock = make()
        return lambda: next(clock)

    return make_tick


COUNTS = [
    (in_closure, "`count`"),
    (in_global, "`GLOBAL_COUNT`"),
    (in_default, "`calls`"),
    (in_dict, r"`stats\['calls'\]`"),
    (in_module, "`total`"),
    (Ticker, r"`tick\.t`"),
    (lambda: Slotted().tick, r"`self\.t`"),
    (in_class, r"`Shared\.seen`"),
    (in_function_attribute, r"`tick\.calls`"),
    (in_tensor_attribute, r"`weight\.calls`"),
    (partial(in_array, 1), "`counts`"),
    (partial(in_array, 200_000), "`counts`"),
    (in_deque, "`recent`"),
    (in_context, "`count`"),
    (in_queue, "`seen`"),
    (partial(in_memory, lambda: memoryview(bytearray(1))), "`counts`"),
    (partial(in_memory, ctypes.c_int * 1), "`counts`"),
    (in_c_number, "`count`"),
    (in_script_module, "`tick"),
    (partial(in_order_of_keys, dict), "`turns`"),
    (partial(in_order_of_keys, OrderedDict), "`turns`"),
    (from_iterator(lambda: itertools.count(1)), "`clock`"),
    (from_iterator(lambda: iter(range(1, 200))), "`clock`"),
    (from_iterator(lambda: (each + 1 for each in range(200))), "`clock`"),
    (from_iterator(lambda: map(abs, list(range(1, 200)))), "`clock"),
    (lambda: partial(next, itertools.count(1)), "`tick"),
]


@pytest.mark.parametrize(("make", "name"), COUNTS)
def test_a_count_that_changes_the_step_only_later(make, name):
    tick = make()
    with pytest.warns(FallbackWarning, match=name):
        total, _ = scan(lambda c, x: (c + x if tick() <= 50 else c, None), torch.zeros(()), torch.ones(100))
    assert total == 50
    assert tick() == 101


def test_a_cycle_whose_first_values_are_alike():
    keep = itertools.cycle([1, 1, 1, 0])
    with pytest.warns(FallbackWarning, match="`keep`"):
        assert scan(lambda h, _: (h * next(keep) + 1, None), torch.zeros(()), steps=100)[0] == 1


def test_an_array_that_shares_its_memory_with_a_captured_tensor():
    array = np.zeros(1, dtype=np.float32)
    shared = torch.from_numpy(array)

    def step(h, _):
        array[:] += 1
        return h + shared, None

    with pytest.warns(FallbackWarning, match="`array`"):
        assert scan(step, torch.zeros(1), steps=100)[0] == 5050


class Penalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.penalties = nn.Parameter(torch.ones(())), []

    def forward(self, h, x):
        self.mem = h + x * self.w
        self.penalties.append(self.mem)
        return self.mem, None


@pytest.mark.filterwarnings("ignore::blocksparse.FallbackWarning")
@pytest.mark.parametrize("length", [10, 100])
def test_a_list_gets_every_step(length):
    cell = Penalised()
    scan(cell, torch.zeros(()), torch.ones(length))
    sum(cell.penalties).backward()
    assert (cell.mem, len(cell.penalties), cell.w.grad) == (length, length, length * (length + 1) / 2)


def test_a_refusal_and_explain_leave_no_trace():
    cell, count, generator = Penalised(), torch.zeros(()), torch.get_rng_state()

    def step(h, x):
        return cell(h + count.add_(1) + torch.rand(()), x)

    with pytest.raises(UnsupportedError, match=r"`cell\.penalties`"):
        native(step, torch.zeros(()), torch.ones(20))
    for init in (torch.zeros(()), 0.0):
        assert "penalties" in explain(step, init, torch.ones(20)).reason
    assert (cell.penalties, hasattr(cell, "mem"), count) == ([], False, 0)
    assert torch.equal(generator, torch.get_rng_state())


def test_explain_leaves_a_changed_tensor_its_history():
    weight = leaf(3)
    total = weight * 3
    explain(lambda h, x: (h + total.mul_(0.5).add_(x), None), leaf(3), leaf(50, 3))
    assert torch.equal(total, weight * 3)
    assert torch.autograd.grad(total.sum(), weight)[0].tolist() == [3, 3, 3]


def test_explain_leaves_a_lazy_module_usable():
    layer = nn.LazyLinear(3)
    assert explain(lambda h, x: (layer(h + x), None), torch.zeros(3), torch.ones(20, 3)).native
    assert 0 < layer.weight.abs().max() < 1
    assert layer(torch.ones(3)).shape == (3,)


def test_a_neuron_is_left_with_its_last_potential():
    import snntorch

    neuron = snntorch.Leaky(0.9, threshold=100.0)
    native(lambda mem, x: neuron(x, mem)[::-1], torch.zeros(1), torch.ones(24, 1))
    assert neuron.mem.item() == pytest.approx(9.2023, abs=1e-3)


class Holder(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.w, self.update = nn.Parameter(leaf(3).detach()), update
        self.a = self.b = self.c = leaf(3).detach()
        self.pair, self.named = (self.a * 2, self.a * 3), {"v": self.a * 4}

    def forward(self, h, x):
        y = self.update(self, h * self.w + x)
        return torch.tanh(y), y


def shifts(self, u):
    self.a, self.b = self.b, u
    return self.a + u


def swaps(self, u):
    self.pair = self.pair[1], self.pair[0] * 0.5 + u
    return self.pair[0] * u


def in_an_item(self, u):
    self.named["v"] = self.named["v"] * 0.5 + u
    return self.named["v"].sin()


def in_a_new_object(self, u):
    self.belief = torch.distributions.Normal(u, self.w.exp())
    self.a = self.belief.mean
    return u


def adds_then_replaces(self, u):
    self.named["v"] += u
    self.named["v"] = self.c = self.named["v"].tanh() * 0.5
    return u


def remembers_once(self, u):
    if not hasattr(self, "memo"):
        self.memo = self.w.exp() * float(np.sqrt(self.a.numpy()[0] ** 2))
    return u * self.memo


def detaches(self, u):
    self.a = (self.a * 0.9 + u).detach()
    return u - self.a


@pytest.mark.parametrize("options", [{}, {"reverse": True, "out_dim": 1}])
@pytest.mark.parametrize("length", [1, 2, 3, 20])
@pytest.mark.parametrize(
    "update", [shifts, swaps, in_an_item, in_a_new_object, adds_then_replaces, remembers_once, detaches]
)
def test_tensors_in_attributes_are_carried(update, length, options):
    def make():
        holder = Holder(update)
        return Model(holder, leaf(3), leaf(length, 3), (holder,))

    assert_leaves_the_same(make, **options)


def test_a_tensor_in_a_closure_is_carried():
    def run(loop):
        level = torch.zeros(3, dtype=torch.float64)

        def step(h, x):
            nonlocal level
            level = level * 0.5 + x
            return h + level, None

        return loop(step, xs[0], xs)[0], level

    xs = leaf(30, 3)
    assert_same(run(native), run(python_loop))


def test_a_global_hook_that_is_torch_code():
    layer = nn.Linear(3, 3).double()
    with nn.modules.module.register_module_forward_hook(lambda _, inputs, output: output.tanh()):
        assert_equals_loop(lambda h, x: (layer(h + x), h), leaf(3), leaf(20, 3), layer.parameters())


def test_a_backward_that_counts():
    class Counted(torch.autograd.Function):
        calls = 0

        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            Counted.calls += 1
            return grad

    with pytest.warns(FallbackWarning, match="in the backward.*calls"):
        scan(lambda h, x: (Counted.apply(h + x), None), leaf(3), leaf(100, 3))[0].sum().backward()
    assert Counted.calls == 100


@contextmanager
def meanwhile(work):
    def repeat():
        while not done.is_set():
            work()
            time.sleep(1e-4)

    done = threading.Event()
    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Trainer:
    def __init__(self):
        self.cell, self.beats = nn.GRUCell(3, 4), 0

    def step(self, h, x):
        return self.cell(x, h), None

    def beat(self):
        self.beats += 1


def test_other_threads_random_numbers_are_no_obstacle_to_a_step_that_uses_getattr():
    cell = nn.GRUCell(1, 1)

    def step(h, x):
        return cell(x, h) * getattr(cell, "gain", 1.0), None

    with meanwhile(random.random):
        assert all(explain(step, torch.ones(1), torch.ones(9, 1)).native for _ in range(30))


@pytest.mark.parametrize("work", [random.random, np.random.rand, None])
def test_what_other_threads_do_is_no_obstacle(work):
    trainer, xs = Trainer(), torch.randn(20, 2, 3)
    expected = python_loop(trainer.step, torch.zeros(2, 4), xs)
    with meanwhile(work or trainer.beat):
        for _ in range(30):
            assert_same(native(trainer.step, torch.zeros(2, 4), xs), expected)


@pytest.mark.parametrize(
    "make", [*(make for make, _ in COUNTS), lambda: random.random, lambda: lambda: np.random.rand()]
)
def test_other_threads_do_not_hide_what_the_step_does(make):
    tick = make()
    with meanwhile(random.random), pytest.raises(UnsupportedError, match=r"Python"):
        native(lambda h, x: (h + x * (tick() < 50), None), torch.zeros(()), torch.ones(100))


def test_many_threads_that_switch_often():
    cell, xs, interval = nn.GRUCell(3, 4), torch.randn(20, 2, 3), sys.getswitchinterval()

    def run(_):
        return native(lambda h, x: (cell(x, h), h), torch.zeros(2, 4), xs)[1]

    expected = run(None)
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(16) as pool:
            assert all(torch.equal(each, expected) for each in pool.map(run, range(160)))
    finally:
        sys.setswitchinterval(interval)


def test_an_attribute_from_an_earlier_backward_pass_is_not_walked_again():
    holder = Holder(in_a_new_object)
    for _ in range(3):
        native(holder, leaf(3), leaf(20, 3))[1].sum().backward()
    assert holder.w.grad.isfinite().all()
