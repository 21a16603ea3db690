"""Seeded random steps: operators, shapes, broadcasting, layouts, options, and which leaves need gradients.

For a long run, outside the test suite: `PYTHONPATH=tests python -m scan.random_steps FIRST_SEED COUNT`.
"""

import random
import sys

import torch
from torch.nn import functional as F

from blocksparse._native.runtime import instruction_sets
from blocksparse._runtime import instruction_set

from .compare import assert_equals_loop, python_loop, tensors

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

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.dtype = rng.choice([torch.float64, torch.float64, torch.float32])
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
            rng.choice([self.unary, self.binary, self.binary, self.binary, self.along, self.product])()
        self.next_carry = [self.towards(index) for index in range(len(self.init))]
        self.outputs = [rng.choice([self.pick(), *self.next_carry]) for _ in range(rng.randint(0, 2))]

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


if __name__ == "__main__":
    first_seed, count = map(int, sys.argv[1:])
    for each in range(first_seed, first_seed + count):
        try:
            check(each)
        except Exception as error:
            print(each, type(error).__name__, " ".join(str(error).split())[:250], flush=True)
