"""Simulations, filters and solvers."""

import math

import torch
from torch import distributions as D
from torch import nn

from .model import Model, field, mlp, weight


@field("mechanics")
def hamiltonian_net(length):
    energy = mlp(4, 32, 32, 1)

    def step(z, _):
        with torch.enable_grad():
            z = z.requires_grad_()
            (slope,) = torch.autograd.grad(energy(z).sum(), z, create_graph=True)
        by_position, by_momentum = slope.chunk(2, -1)
        z = z + 0.1 * torch.cat([by_momentum, -by_position], -1)
        return z, z

    return Model(step, torch.randn(16, 4), torch.arange(length), (energy,))


@field("mechanics")
def molecular_dynamics(length):
    depth = torch.tensor(0.5, requires_grad=True)

    def step(state, _):
        position, velocity = state
        with torch.enable_grad():
            position = (position + 0.01 * velocity).requires_grad_()
            energy = (depth * (1 - torch.exp(1 - torch.pdist(position))) ** 2).sum()
            (slope,) = torch.autograd.grad(energy, position)
        return (position, velocity - 0.01 * depth * slope), position

    return Model(step, (torch.randn(5, 3), torch.zeros(5, 3)), torch.arange(length), (depth,))


@field("filtering")
def extended_kalman(length):
    log_process, log_sensor, dt = weight(2, scale=0.1), weight(1, scale=0.1), 0.05
    sensor = torch.tensor([[1.0, 0.0]])

    def step(state, reading):
        (angle, speed), spread = state[0].unbind(-1), state[1]
        mean, one = torch.stack([angle + dt * speed, speed - dt * angle.sin()], -1), torch.ones_like(angle)
        jacobian = torch.stack([one, dt * one, -dt * angle.cos(), one], -1).view(-1, 2, 2)
        spread = jacobian @ spread @ jacobian.mT + torch.diag(0.01 * log_process.exp())
        surprise = sensor @ spread @ sensor.T + torch.diag(log_sensor.exp())
        gain = spread @ sensor.T @ torch.linalg.inv(surprise)
        likelihood = D.MultivariateNormal(mean @ sensor.T, surprise).log_prob(reading)
        mean = mean + (gain @ (reading - mean @ sensor.T)[..., None])[..., 0]
        return (mean, spread - gain @ surprise @ gain.mT), likelihood

    init = torch.zeros(8, 2), torch.eye(2).repeat(8, 1, 1)
    return Model(step, init, torch.randn(length, 8, 1), (log_process, log_sensor))


@field("filtering")
def square_root_filter(length):
    transition, noise = weight(6, 6, scale=0.3), weight(6)

    def step(state, reading):
        mean, root = state
        root = torch.linalg.qr(torch.cat([root @ transition.T, torch.diag(noise.exp())])).R
        spread = root.T @ root
        mean = transition @ mean
        gain = spread[0] / (spread[0, 0] + 1)
        return (mean + gain * (reading - mean[0]), root), mean

    return Model(step, (torch.zeros(6), torch.eye(6)), torch.randn(length), (transition, noise))


@field("fluids")
def spectral_burgers(length):
    viscosity, waves = torch.tensor(0.05, requires_grad=True), torch.fft.rfftfreq(64, 1 / 64)

    def step(u, force):
        spectrum = torch.fft.rfft(u) - 0.005j * waves * torch.fft.rfft(u * u)
        u = torch.fft.irfft(spectrum * torch.exp(-0.01 * viscosity * waves**2)) + 0.01 * force
        return u, u

    init = torch.sin(torch.arange(64) * math.pi / 32).repeat(4, 1)
    return Model(step, init, torch.randn(length, 4, 64), (viscosity,))


@field("quantum physics")
def split_step_schroedinger(length):
    potential, kinetic = weight(32), torch.exp(-0.005j * torch.fft.fftfreq(32, 1 / 32) ** 2)

    def step(wave, pulse):
        wave = torch.fft.ifft(kinetic * torch.fft.fft(wave * torch.polar(torch.ones(32), pulse * potential)))
        return wave, wave.abs() ** 2

    return Model(step, torch.complex(*torch.randn(2, 32)), torch.rand(length), (potential,))


@field("quantum physics")
def pulse_control(length):
    drive = torch.complex(*torch.randn(2, 3, 3)).requires_grad_()

    def step(state, amplitude):
        state = torch.linalg.matrix_exp(-0.1j * amplitude * (drive + drive.mH)) @ state
        return state, state.angle()

    return Model(step, torch.complex(*torch.randn(2, 3)), torch.rand(length), (drive,))


@field("control")
def matrix_exponential(length):
    dynamics, control = weight(6, 6, scale=0.3), nn.Linear(2, 6)

    def step(x, inputs):
        dt, u = inputs
        x = torch.tanh(x @ torch.linalg.matrix_exp(dt * dynamics) + control(u))
        return x, x

    return Model(
        step, torch.zeros(4, 6), (torch.rand(length), torch.randn(length, 4, 2)), (dynamics, control)
    )


@field("control")
def riccati(length):
    a, b = weight(4, 4, scale=0.4), weight(4, 2)

    def step(cost, _):
        gain = torch.linalg.solve(torch.eye(2) + b.T @ cost @ b, b.T @ cost @ a)
        return torch.eye(4) + a.T @ cost @ (a - b @ gain), gain

    return Model(step, torch.eye(4), torch.arange(length), (a, b))


@field("robotics")
def rotation_tracker(length):
    bias = weight(3, 3, scale=0.01)

    def step(rotation, nudge):
        left, _, right = torch.linalg.svd(
            rotation @ torch.diag(torch.tensor([1.0, 1.2, 1.5])) + 0.1 * nudge + bias
        )
        return left @ right, rotation[0]

    return Model(step, torch.eye(3), torch.randn(length, 3, 3), (bias,))


@field("statistics")
def running_quantiles(length):
    scale = weight(1)

    def step(window, x):
        window = torch.cat([window[1:], scale * x])
        return window, (window.median(), window.sort().values[30], window.logcumsumexp(0)[-1])

    return Model(step, torch.randn(301), torch.randn(length, 1), (scale,))


@field("statistics")
def online_pca(length):
    rate = torch.tensor(0.1, requires_grad=True)

    def step(spread, x):
        spread = torch.lerp(spread, torch.outer(x, x), rate)
        assert torch.isfinite(spread).all()
        return spread, torch.linalg.eigvalsh(spread)

    return Model(step, torch.diag(torch.arange(1.0, 5)), torch.randn(length, 4), (rate,))
