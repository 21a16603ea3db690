"""The steps that the scan benchmarks time, each written once for torch and JAX alike.

A workload takes a namespace of functions (`torch` or `jax.numpy`-like) and the captured tensors, and returns the step.
"""

from typing import Any, NamedTuple

import torch


class Workload(NamedTuple):
    make_step: Any
    weights: tuple
    init: Any
    xs: Any


def gated():
    def make_step(_):
        def step(h, inputs):
            a, x = inputs
            h = a * h + x
            return h, h

        return step

    return Workload(make_step, (), torch.zeros(8, 256), (torch.rand(4096, 8, 256), torch.randn(4096, 8, 256)))


def gru(hidden=128):
    def make_step(ops, w_in, w_hidden, b_in, b_hidden):
        def step(h, x):
            from_x, from_h = x @ w_in + b_in, h @ w_hidden + b_hidden
            reset = ops.sigmoid(from_x[:, :hidden] + from_h[:, :hidden])
            update = ops.sigmoid(from_x[:, hidden : 2 * hidden] + from_h[:, hidden : 2 * hidden])
            candidate = ops.tanh(from_x[:, 2 * hidden :] + reset * from_h[:, 2 * hidden :])
            h = (1 - update) * candidate + update * h
            return h, h

        return step

    shapes = [(64, 3 * hidden), (hidden, 3 * hidden), (3 * hidden,), (3 * hidden,)]
    weights = tuple(torch.randn(shape) / hidden**0.5 for shape in shapes)
    return Workload(make_step, weights, torch.zeros(16, hidden), torch.randn(512, 16, 64))


def ssm():
    def make_step(ops, a):
        def step(h, inputs):
            dt, u, b, c = inputs
            h = ops.exp(dt[:, :, None] * a) * h + (dt * u)[:, :, None] * b[:, None, :]
            return h, (h * c[:, None, :]).sum(-1)

        return step

    xs = (0.1 * torch.rand(1024, 4, 256), torch.randn(1024, 4, 256), *torch.randn(2, 1024, 4, 16))
    return Workload(make_step, (-torch.rand(256, 16) - 0.5,), torch.zeros(4, 256, 16), xs)


def crf():
    def make_step(ops, transitions):
        def step(alpha, emissions):
            alpha = ops.logsumexp(alpha[:, :, None] + transitions, 1) + emissions
            return alpha, alpha

        return step

    return Workload(make_step, (torch.randn(32, 32) - 4,), torch.zeros(16, 32), torch.randn(512, 16, 32))


def delta():
    def make_step(_):
        def step(state, inputs):
            q, k, v, beta = inputs
            error = beta[:, None, None] * (v[:, None, :] - k[:, None, :] @ state)
            state = state + k[:, :, None] * error
            return state, (q[:, None, :] @ state)[:, 0]

        return step

    q, k, v = torch.randn(3, 1024, 8, 64)
    xs = (q, torch.nn.functional.normalize(k, dim=-1), v, torch.rand(1024, 8))
    return Workload(make_step, (), torch.zeros(8, 64, 64), xs)


def pendulum():
    def make_step(ops, gravity, damping):
        def step(state, push):
            angle, speed = state
            speed = speed + 0.01 * (push - gravity * ops.sin(angle) - damping * speed)
            angle = angle + 0.01 * speed
            return (angle, speed), angle

        return step

    weights = (torch.tensor(9.81), torch.tensor(0.5))
    return Workload(make_step, weights, (torch.rand(4), torch.zeros(4)), torch.randn(100_000, 4))


WIDE = {"gated": gated, "gru": gru, "ssm": ssm, "crf": crf, "delta": delta}
