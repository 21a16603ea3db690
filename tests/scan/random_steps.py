"""Seeded random steps: operators, shapes, broadcasting, layouts, options, and which leaves need gradients.

For a long run, outside the test suite: `PYTHONPATH=tests python -m scan.random_steps FIRST_SEED COUNT`.
"""

import itertools
import os
import random
import sys
import warnings
from collections import deque
from functools import partial
from unittest import mock

import torch
from torch.nn import functional as F

from blocksparse import FallbackWarning, UnsupportedError, scan, while_loop
from blocksparse._native.runtime import instruction_sets
from blocksparse._runtime import instruction_set
from blocksparse._scan.backends import pool
from blocksparse.nn import Scan

from .compare import (
    assert_equals_loop,
    assert_leaves_the_same,
    assert_same,
    gradients,
    native,
    python_loop,
    tensors,
)
from .zoo.model import Model

EXTENTS = [1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 33, 40, 70]
MOST_ELEMENTS = 12_000
SMOOTH = [
    torch.tanh, torch.sigmoid, torch.sin, torch.cos, torch.neg, torch.atan, torch.erf, F.softplus, F.silu,
    torch.detach, lambda a: (-a * a).exp(), lambda a: (a * a + 1).log(), lambda a: (a * a + 0.5).rsqrt(),
    lambda a: 0.3 * a + 0.1, lambda a: (a * 1).mul_(0.5).tanh_(),
]  # fmt: skip
KINKED = [torch.relu, torch.abs, lambda a: a.clamp(-0.53, 0.71), lambda a: (a > 0.123).to(a.dtype)]
SMOOTH_PAIRS = [
    torch.add,
    torch.sub,
    torch.mul,
    lambda a, b: a / (b * b + 1),
    lambda a, b: torch.lerp(a, b, 0.3),
]
KINKED_PAIRS = [lambda a, b: torch.maximum(a, b + 0.0137), lambda a, b: torch.where(a > b + 0.0137, a, 2 * b)]
SMOOTH_ALONG = [
    lambda a, axis: a.mean(axis), lambda a, axis: a.sum(axis, keepdim=True) / a.shape[axis],
    lambda a, axis: a.logsumexp(axis), lambda a, axis: a.softmax(axis), lambda a, axis: a.flip(axis),
    lambda a, axis: a.cumsum(axis) / a.shape[axis], lambda a, axis: a.roll(2, axis),
    lambda a, axis: a.select(axis, -1), lambda a, axis: a.movedim(axis, -1), lambda a, axis: a.chunk(2, axis)[-1],
    lambda a, axis: torch.cat([a, a.sin()], axis), lambda a, axis: a.flatten(max(axis - 1, 0), axis),
    lambda a, axis: torch.stack([a, -a], axis), lambda a, axis: a.movedim(axis, 0)[::2].movedim(0, axis),
    lambda a, axis: a.index_select(axis, torch.tensor([0, a.shape[axis] - 1, 0])),
    lambda a, axis: F.pad(a, (1, 2)), lambda a, axis: a.unsqueeze(axis),
]  # fmt: skip
KINKED_ALONG = [lambda a, axis: a.amax(axis, keepdim=True)]


class RandomStep:
    """A list of instructions over a growing list of values: the carry, the slices, the weights, then results."""

    def __init__(self, seed, dtypes=(torch.float64, torch.float64, torch.float32)):
        self.random = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.dtype = rng.choice(dtypes)
        # In float32, rounding could put the two runs on different sides of a kink.
        self.has_kinks = self.dtype == torch.float64
        rows, width, depth = (rng.choice(EXTENTS) for _ in range(3))
        depth = min(depth, max(MOST_ELEMENTS // (rows * width), 1))
        self.shapes = (
            [(rows, width)] * 5
            + [(rows, width, depth)] * 2
            + [(rows, depth), (rows, 1), (rows,), (width,), ()]
        )
        self.length = rng.choice([1, 2, 3, 5, 9, 17, 21, 37])
        self.init = [self.leaf(rng.choice(self.shapes)) for _ in range(rng.randint(1, 3))]
        self.xs = [self.leaf((self.length, *rng.choice(self.shapes))) for _ in range(rng.randint(0, 3))]
        self.weights = []
        self.instructions = []
        self.values = [*self.init, *(leaf[0] for leaf in self.xs)]
        for _ in range(rng.randint(1, 14)):
            rng.choice(self.moves())()
        self.next_carry = [self.towards(index) for index in range(len(self.init))]
        self.outputs = [rng.choice([self.pick(), *self.next_carry]) for _ in range(rng.randint(0, 2))]

    def moves(self):
        return [self.unary, self.binary, self.binary, self.binary, self.along, self.product]

    def leaf(self, shape, scale=1.0):
        rng, tensor = self.random, scale * torch.randn(shape, dtype=self.dtype)
        layout = rng.random()
        if shape and layout < 0.15:
            tensor = tensor.movedim(0, -1).contiguous().movedim(-1, 0)
        elif shape and layout < 0.25:
            tensor = tensor.repeat_interleave(2, -1)[..., 1::2]
        elif shape and layout < 0.3:
            tensor = tensor[..., :1].expand(shape)
        return tensor.requires_grad_(rng.random() < 0.7)

    def emit(self, function, *operands):
        value = function(*(self.values[operand] for operand in operands))
        if operands and value.numel() > 4 * MOST_ELEMENTS:
            return operands[0]
        self.instructions.append((function, operands))
        self.values.append(value)
        return len(self.values) - 1

    def weight(self, shape, scale=1.0):
        self.weights.append(weight := self.leaf(shape, scale))
        return self.emit(lambda: weight)

    def pick(self):
        recent = len(self.values) - 1 - int(self.random.expovariate(0.5))
        return (
            recent if recent >= 0 and self.random.random() < 0.6 else self.random.randrange(len(self.values))
        )

    def choose(self, smooth, kinked):
        return self.random.choice(smooth + kinked * self.has_kinks)

    def unary(self):
        self.emit(self.choose(SMOOTH, KINKED), self.pick())

    def along(self):
        operand, function = self.pick(), self.choose(SMOOTH_ALONG, KINKED_ALONG)
        if rank := self.values[operand].ndim:
            axis = max(self.random.randrange(rank), self.random.randrange(rank))
            self.emit(lambda a: function(a, axis), operand)

    def fitted(self, operand, shape):
        """`operand`, made to broadcast to `shape`, with axis 0 kept where it can be."""

        def fit(a):
            while a.ndim > len(shape):
                a = a.mean(-1)
            a = a.reshape(a.shape + (1,) * (len(shape) - a.ndim))
            for axis, extent in enumerate(shape):
                a = a.narrow(axis, 0, extent) if a.shape[axis] >= extent else a.mean(axis, keepdim=True)
            return a

        return operand if self.values[operand].shape == shape else self.emit(fit, operand)

    def binary(self):
        first = self.pick()
        shape = self.values[first].shape
        if self.random.random() < 0.3:
            second = self.weight(
                [extent if self.random.random() < 0.7 else 1 for extent in shape[self.random.randint(0, 1) :]]
            )
        else:
            second = self.fitted(self.pick(), shape)
        self.emit(self.choose(SMOOTH_PAIRS, KINKED_PAIRS), *self.random.sample([first, second], 2))

    def product(self):
        first, kind = self.pick(), self.random.random()
        shape = self.values[first].shape
        if not shape:
            return
        if kind < 0.6:
            matrix = self.weight((self.random.choice([shape[-1], *EXTENTS]), shape[-1]), shape[-1] ** -0.5)
            self.emit(F.linear, first, self.emit(torch.tanh, matrix) if kind < 0.15 else matrix)
        elif len(shape) == 3:
            self.emit(lambda a, b: b.expand(shape).mT @ a / shape[1], first, self.fitted(self.pick(), shape))
        else:
            self.emit(lambda a, b: a.unsqueeze(-1) * b.unsqueeze(-2), first, self.fitted(self.pick(), shape))

    def towards(self, index):
        shape = self.init[index].shape
        alike = [
            at
            for at, value in enumerate(self.values)
            if value.shape == shape and at < len(self.init) + len(self.xs)
        ]
        if self.random.random() < 0.15:
            return self.random.choice(alike)
        new = self.fitted(self.pick(), shape)
        if self.random.random() < 0.3:
            return self.emit(lambda a: (0.5 * a).tanh().expand(shape), new)
        return self.emit(lambda old, a: 0.6 * old + 0.3 * a.tanh(), index, new)

    def __call__(self, carry, x):
        values = [*carry, *x]
        for function, operands in self.instructions:
            values.append(function(*(values[operand] for operand in operands)))
        return [values[at] for at in self.next_carry], [values[at] for at in self.outputs]


def check(seed):
    step = RandomStep(seed)
    rng = step.random
    options = {"steps": step.length, "reverse": rng.random() < 0.3, "out_dim": rng.choice([0, 0, -1])}
    outputs = len(tensors(python_loop(step, step.init, step.xs, **options)))
    used = rng.sample(range(outputs), rng.randint(1, outputs))
    threads = torch.get_num_threads()
    torch.set_num_threads(rng.choice([1, 2, 2, 3]))
    try:
        with instruction_set(rng.choice([*instruction_sets(), *instruction_sets()[-1:] * 2])):
            checkpoint = rng.choice([None, None, None, 1, 4, 100])
            tolerance = 1e-8 if step.dtype == torch.float64 else 3e-3
            assert_equals_loop(
                step,
                step.init,
                step.xs,
                step.weights,
                used=used,
                checkpoint=checkpoint,
                tolerance=tolerance,
                **options,
            )
    finally:
        torch.set_num_threads(threads)


LEFT_TO_TORCH = [
    lambda a: a.logcumsumexp(-1) - 1, lambda a: torch.fft.fft(a).real / a.shape[-1],
    lambda a: torch.fft.fft(a, 300).real[..., : a.shape[-1]] / a.shape[-1],
    lambda a: torch.special.i0(a.tanh()), lambda a: a.flatten().topk(1).values * a.tanh(),
]  # fmt: skip
DRAWS = [
    lambda a: a + 0.1 * torch.randn_like(a), lambda a: F.dropout(a, 0.25), lambda a: a * torch.rand(()),
    lambda a: torch.bernoulli(a.sigmoid()) + a, lambda a: torch.distributions.Normal(a, 0.1).rsample(),
    lambda a: a + torch.distributions.Gamma(a.sigmoid() + 1, 5.0).rsample(),
    lambda a: a.flatten()[torch.multinomial(a.flatten().softmax(0), 1)] * a.tanh(),
]  # fmt: skip
SAMPLES = [
    lambda a: F.dropout(a, 0.5), lambda a: a * torch.rand_like(a), lambda a: a + 0.1 * torch.randn_like(a),
    lambda a: a + 0.1 * torch.empty_like(a).exponential_(2),
    lambda a: a.flatten()[torch.multinomial(a.flatten().softmax(0), a.numel(), True)].view(a.shape),
]  # fmt: skip


class EffectfulStep(RandomStep, torch.nn.Module):
    """Also has effects, and the other things that a step may do. Two made from one seed start out equal."""

    def __init__(self, seed):
        torch.nn.Module.__init__(self)
        self.kept, self.changed, self.counts, self.tolerance = {}, [], [], 1e-7
        super().__init__(seed, (torch.float64,))
        # Making it has run each instruction once.
        self.values = []
        self.kept = {key: value.detach() for key, value in self.kept.items()}

    def moves(self):
        effects = [self.keep, self.change, self.draw, self.guard, self.call_out, self.in_complex, self.slope]
        rare = [self.count, self.autocast, self.long_fold, self.late_branch]
        return super().moves() * 2 + effects + self.random.sample(rare, 2)

    def keep(self):
        key, reads = len(self.kept), self.random.random() < 0.7

        def function(a):
            old, self.kept[key] = self.kept.get(key, a), a.tanh()
            return a + 0.5 * old if reads else a

        self.emit(function, self.pick())

    def change(self):
        operand, is_tracked = self.pick(), self.random.random() < 0.5
        self.changed.append(buffer := torch.zeros(self.values[operand].shape, dtype=self.dtype))
        self.emit(lambda a: buffer.mul_(0.5).add_(a if is_tracked else a.detach()).clone(), operand)
        buffer.detach_()

    def draw(self):
        self.emit(self.random.choice(DRAWS), self.pick())

    def guard(self):
        self.emit(lambda a: a * 0.5 if torch.isfinite(a).all() else -a, self.pick())

    def late_branch(self):
        self.changed.append(clock := torch.zeros(()))
        limit = self.random.choice([4, 12, 100])
        self.emit(lambda a: a.sin() if clock.add_(1) < limit else a.cos(), self.pick())

    def call_out(self):
        function = self.random.choice(LEFT_TO_TORCH)
        self.emit(lambda a: function(a.reshape(a.shape or 1)), self.pick())

    def in_complex(self):
        self.emit(lambda a: (torch.polar(a.sigmoid(), a) * (1 - 0.5j) / (a + 2j)).conj().imag, self.pick())

    def slope(self):
        def function(a):
            with torch.enable_grad():
                a = a * 1 if a.requires_grad else a.detach().requires_grad_()
                (found,) = torch.autograd.grad(a.sin().square().sum(), a, create_graph=True)
            return found * 1

        self.emit(function, self.pick())

    def count(self):
        counter, recent, limit = itertools.count(), deque([0], maxlen=2), self.random.choice([4, 12])
        self.counts.append(0)

        def in_list():
            self.counts[0] += 1
            return self.counts[0]

        tick = self.random.choice(
            [lambda: next(counter), in_list, lambda: recent.append(recent[-1] + 1) or recent[-1]]
        )
        self.emit(lambda a: a * (1 if tick() < limit else -1), self.pick())

    def autocast(self):
        operand, self.tolerance = self.pick(), 0.1
        if shape := self.values[operand].shape:
            matrix = self.weight((shape[-1], shape[-1]), shape[-1] ** -0.5)
            self.emit(
                torch.autocast("cpu")(lambda a, b: F.linear(a.float(), b.float()).double()), operand, matrix
            )

    def long_fold(self):
        ramp = torch.linspace(1, 2, 100_000)
        fold = self.random.choice([torch.mean, lambda a: a.cumsum(0)[-1] / len(a), torch.var])
        self.emit(lambda a: a * fold(a.mean().float().tanh() + ramp).double(), self.pick())
        self.tolerance = max(self.tolerance, 1e-4)

    def state(self):
        return [*self.kept.values(), *self.changed, torch.tensor(self.counts), torch.rand(2)]


class InverseSlope(torch.autograd.Function):
    """Its backward has a check, which holds."""

    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return a.tanh()

    @staticmethod
    def backward(ctx, gradient):
        (a,) = ctx.saved_tensors
        return gradient * torch.linalg.inv(a.cosh().square().clamp(max=1e9)[..., None, None])[..., 0, 0]


class ErringStep(EffectfulStep):
    """Also has operators that raise at some steps, or might."""

    def moves(self):
        return [*super().moves(), *[self.attempt, self.unused, self.checked_backward, self.exponential] * 2]

    def attempt(self):
        self.changed.append(clock := torch.zeros((), dtype=torch.long))
        table, first = (
            torch.rand(self.random.choice([4, 12, 100]), dtype=self.dtype),
            self.random.choice([0, -16]),
        )
        uses_result = self.random.random() < 0.5

        def function(a):
            try:
                factor = table[clock.add_(1)[None] + first]
            except IndexError:
                return a.sin()
            return a * factor[0] if uses_result else a * 1

        self.emit(function, self.pick())

    def unused(self):
        function = self.random.choice(LEFT_TO_TORCH)
        self.emit(lambda a: (function(a.reshape(a.shape or 1)), a * 1)[1], self.pick())

    def checked_backward(self):
        self.emit(InverseSlope.apply, self.pick())

    def exponential(self):
        time = self.random.choice([lambda a: 1, lambda a: a.sin().mean(), lambda a: 1j * a.sin().mean()])
        self.emit(lambda a, b: a * (time(a) * b).matrix_exp()[0, 1].real, self.pick(), self.weight((2, 2)))


class PickingStep(EffectfulStep):
    """Also reads and writes its values, and tables, at places that move with a clock."""

    def moves(self):
        return [*super().moves(), *[self.look_up, self.read_at, self.write_at, self.write_at] * 4]

    def place(self, shape, axis, is_window):
        """A function that gives the next index along one axis of `shape`."""
        self.changed.append(clock := torch.zeros((), dtype=torch.long))
        length = self.random.randint(1, shape[axis]) if is_window else 1
        speed, back = self.random.choice([1, 1, 5]), self.random.choice([0, 0, shape[axis]])

        def index():
            start = clock.add_(1) // 2 * speed % (shape[axis] - length + 1)
            return *[slice(None)] * axis, slice(start - back, start + length) if is_window else start - back

        return index

    def place_in(self, operand):
        shape = self.values[operand].shape
        return self.place(shape, self.random.randrange(len(shape)), self.random.random() < 0.5)

    def look_up(self):
        operand = self.pick()
        shape = list(self.values[operand].shape)
        shape.insert(axis := self.random.randint(0, len(shape)), self.random.choice([1, 3, 20]))
        index = self.place(shape, axis, is_window=False)
        self.emit(lambda a, table: a * table[index()], operand, self.weight(shape))

    def read_at(self):
        if self.values[operand := self.pick()].ndim:
            index = self.place_in(operand)
            self.emit(lambda a: a[index()] * 1, operand)

    def write_at(self):
        operand, way = self.pick(), self.random.randrange(4)
        if not self.values[operand].ndim:
            return
        index, other = self.place_in(operand), self.place_in(operand)

        def function(old, b):
            new, at = old.clone(), index()
            if way == 0:
                new[at] = old[at].sin() + b.mean()
            elif way == 1:
                new[at] = new[at] * 0.5 + new[other()].mean()
            elif way == 2:
                new[at] += b.mean() * old[other()].mean()
            else:
                new[at] *= b.mean().tanh()
            return new

        self.emit(function, operand, self.pick())


class SampledStep(RandomStep):
    """Draws in several ways, and has complex inputs and outputs. Its first carry is a total of the second."""

    def __init__(self, seed):
        super().__init__(seed, (torch.float64,))
        # For each complex leaf, the part that the instructions read.
        self.parts = [self.random.choice([None, "real", "imag"]) for _ in self.init + self.xs]
        leaves = [
            leaf
            if part is None
            else torch.complex(leaf, leaf.flip(-1)).detach().requires_grad_(leaf.requires_grad)
            for leaf, part in zip(self.init + self.xs, self.parts, strict=True)
        ]
        self.init, self.xs = leaves[: len(self.init)], leaves[len(self.init) :]

    def moves(self):
        return [*super().moves() * 2, lambda: self.emit(self.random.choice(SAMPLES), self.pick())]

    def __call__(self, carry, x):
        real = [getattr(leaf, part or "real") for leaf, part in zip(carry[1:] + x, self.parts, strict=True)]
        new, y = super().__call__(real[: len(self.init)], real[len(self.init) :])
        pairs = zip(new, carry[1:], strict=True)
        new = [leaf + 0.5j * old if old.is_complex() else leaf for leaf, old in pairs]
        return [0.5 * carry[0] + new[0], *new], [*y, *(leaf * (1 - 2j) for leaf in y[:1]), new[-1]]


def check_samples(seed):
    """Every sequence counts as long, and half of the scans start with a number, so that they run in parts."""
    rng = random.Random(seed)
    options = {"reverse": rng.random() < 0.3, "out_dim": rng.choice([0, 0, -1])}
    starts_as_number, checkpoint = rng.random() < 0.5, rng.choice([None, None, 3])

    def make():
        step = SampledStep(seed)
        total = 0.0 if starts_as_number else torch.zeros_like(step.init[0])
        return Model(step, [total, *step.init], step.xs, tuple(step.weights))

    run = partial(native, checkpoint=checkpoint)
    try:
        with mock.patch.object(pool, "LEAST_BYTES", 64):
            assert_leaves_the_same(make, run, 1e-7, steps=make().step.length, **options)
    except UnsupportedError as refusal:
        if "laid out" not in str(refusal):
            raise


def check_errors(seed):
    check_effects(seed, ErringStep)


def check_picks(seed):
    check_effects(seed, PickingStep)


def check_effects(seed, kind=EffectfulStep):
    """A step with effects, through `scan`, `nn.Scan` or `while_loop`, against Python's loop."""
    rng, found = random.Random(seed), []
    way, reverse, checkpoint = (
        rng.choice(["scan", "scan", "layer", "while"]),
        rng.random() < 0.3,
        rng.choice([None, 3]),
    )
    for is_ours in (False, True):
        step = kind(seed)
        options = {"reverse": reverse and way != "while"}
        layer, results = Scan(step, **options, checkpoint=checkpoint, backend="native"), []

        def run(backend, step=step, layer=layer, options=options):
            if way == "while":
                pick = lambda c: [leaf[c[1]] for leaf in step.xs]  # noqa: E731
                loop = lambda c: c[1] < step.length, lambda c: (step(c[0], pick(c))[0], c[1] + 1)
                return while_loop(*loop, (step.init, torch.tensor(0)), backend=backend)[0], []
            layer.backend = backend
            if way == "layer":
                return layer(step.init, step.xs, steps=step.length)
            return scan(
                step, step.init, step.xs, steps=step.length, **options, checkpoint=checkpoint, backend=backend
            )

        # Twice, since the second call may find what the first has left in the caches.
        for _ in range(2):
            if is_ours:
                with warnings.catch_warnings(action="ignore", category=FallbackWarning):
                    results.append(run("auto") if step.counts else _natively_if_it_can(run))
            else:
                carry, ys = python_loop(step, step.init, step.xs, steps=step.length, **options)
                results.append((carry, [] if way == "while" else ys))
        leaves = tensors(results) + step.state()
        inputs = [leaf for leaf in step.init + step.xs + step.weights if leaf.requires_grad]
        used = found[0][0] if found else [at for at, leaf in enumerate(leaves) if leaf.requires_grad]
        found.append((used, leaves, gradients(leaves, inputs, used)))
    assert_same(found[1][1:], found[0][1:], step.tolerance)


# The limits that docs/scan.md states.
REFUSALS = (
    "branches on",
    "read different values",
    "laid out",
    "needs a gradient only after",
    "catches an error",
    "out of range",
)


def _natively_if_it_can(run):
    """A refusal must have left everything as it was."""
    try:
        return run("native")
    except UnsupportedError as refusal:
        if not any(cause in str(refusal) for cause in REFUSALS):
            raise
    return run("torch")


if __name__ == "__main__":
    os.environ["BLOCKSPARSE_STRICT"] = "1"
    (first_seed, count), mismatches = map(int, sys.argv[1:]), 0
    for each, function in itertools.product(
        range(first_seed, first_seed + count),
        (check, check_effects, check_errors, check_samples, check_picks),
    ):
        try:
            function(each)
        except Exception as error:
            mismatches += 1
            print(
                each, function.__name__, type(error).__name__, " ".join(str(error).split())[:250], flush=True
            )
    sys.exit(mismatches > 0)
