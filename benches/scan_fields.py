"""Steps from many fields, written as their users write them. Each function returns `(step, init, xs, weights)`."""

import math

import torch
from torch import nn
from torch.nn import functional as F

import blocksparse


def trained(*tensors):
    return [tensor.requires_grad_() for tensor in tensors]


def kalman(length=2000):
    """Tracking: four states, two observations, float64."""
    eye = torch.eye(4, dtype=torch.float64)
    dynamics, sensor, noise, jitter = trained(
        eye + 0.1 * eye.roll(2, 1).triu(), eye[:2] + 0, 0.01 * eye, 0.5 * eye[:2, :2]
    )

    def step(state, z):
        mean, cov = state
        mean, cov = dynamics @ mean, dynamics @ cov @ dynamics.T + noise
        gain = torch.linalg.solve(sensor @ cov @ sensor.T + jitter, sensor @ cov).T
        mean = mean + gain @ (z - sensor @ mean)
        return (mean, (eye - gain @ sensor) @ cov), mean

    return step, (eye[0], eye), torch.randn(length, 2, dtype=torch.float64), [dynamics, sensor, noise, jitter]


def layer_norm_lstm(length=256):
    from_x, from_h = nn.Linear(64, 512, bias=False), nn.Linear(128, 512, bias=False)
    norms = nn.ModuleList([nn.LayerNorm(512), nn.LayerNorm(512), nn.LayerNorm(128)])

    def step(state, x):
        h, c = state
        i, f, g, o = (norms[0](from_x(x)) + norms[1](from_h(h))).chunk(4, 1)
        c = (f + 1).sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * norms[2](c).tanh()
        return (h, c), h

    with torch.no_grad():
        norms[1].weight.mul_(0.2)
    init = torch.zeros(16, 128), torch.zeros(16, 128)
    return step, init, torch.randn(length, 16, 64), [from_x.weight, from_h.weight, *norms.parameters()]


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, excess):
        ctx.save_for_backward(excess)
        return (excess > 0).float()

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + 25 * ctx.saved_tensors[0].abs()) ** 2


def spiking(length=500):
    """Leaky integrate-and-fire neurons with a surrogate gradient."""
    (decay,) = trained(torch.full((256,), 0.9))

    def step(state, drive):
        current, voltage = state
        current = 0.8 * current + drive
        voltage = decay * voltage + current
        spikes = Spike.apply(voltage - 1.0)
        return (current, voltage * (1 - spikes.detach())), spikes

    return step, (torch.zeros(32, 256), torch.zeros(32, 256)), 0.2 * torch.randn(length, 32, 256), [decay]


def loss_at_each_step(length=300):
    """A character model whose output is the mean loss of all its rows."""
    embed, cell, head = nn.Embedding(100, 32), nn.GRUCell(32, 64), nn.Linear(64, 100)

    def step(h, pair):
        h = cell(embed(pair[0]), h)
        return h, F.cross_entropy(head(h), pair[1])

    weights = [embed.weight, *cell.parameters(), *head.parameters()]
    return step, torch.zeros(32, 64), torch.randint(100, (length, 2, 32)), weights


def large_grid(length=60):
    """Heat on a 512 x 512 plate, which has no independent rows."""
    (conductance,) = trained(0.2 * torch.rand(512, 512))

    def step(u, heating):
        u = u + conductance * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u) + heating
        return u, u[256]

    return step, torch.randn(512, 512), torch.randn(length), [conductance]


def biquad(length=8000):
    """Audio: a second-order filter on each of eight clips."""
    b, a = trained(torch.tensor([0.2, 0.4, 0.2]), torch.tensor([-0.4, 0.2]))

    def step(state, x):
        y = b[0] * x + state[:, 0]
        return torch.stack([b[1] * x - a[0] * y + state[:, 1], b[2] * x - a[1] * y], dim=1), y

    return step, torch.zeros(8, 2), torch.randn(length, 8), [b, a]


def garch(length=3000):
    """Finance: the likelihood of 50 series of returns."""
    (raw,) = trained(torch.tensor([[-3.0], [-2.0], [0.2]]).repeat(1, 50))

    def step(variance, r):
        omega, alpha, beta = F.softplus(raw)
        likelihood = -0.5 * (math.log(2 * math.pi) + variance.log() + r**2 / variance)
        return omega + alpha * r**2 + beta * variance, likelihood

    return step, torch.ones(50), torch.randn(length, 50), [raw]


def epidemic(length=1000):
    """Epidemiology: an age-structured SEIR model for 20 regions, by the midpoint rule."""
    contacts, rates = trained(torch.rand(8, 8) / 8, torch.tensor([0.2, 0.1]))

    def slope(state, mobility):
        s, e, i, _ = state.unbind(-1)
        infected = mobility[:, None] * s * (i @ contacts.T)
        return torch.stack(
            [-infected, infected - rates[0] * e, rates[0] * e - rates[1] * i, rates[1] * i], -1
        )

    def step(state, mobility):
        state = state + 0.25 * slope(state + 0.125 * slope(state, mobility), mobility)
        return state, state[..., 2].sum(-1)

    return step, torch.tensor([0.99, 0, 0.01, 0]).repeat(20, 8, 1), torch.rand(length, 20), [contacts, rates]


def runoff(length=2000):
    """Hydrology: snow and soil buckets in 100 catchments."""
    melt_rate, capacity, shape, recession = weights = trained(
        *(torch.rand(100) + low for low in (2, 150, 1, 0))
    )

    def step(state, weather):
        snow, soil, store = state
        rain, temperature = weather
        melt = torch.minimum(snow, melt_rate * temperature.clamp(min=0))
        water = torch.where(temperature > 0, rain, 0.0) + melt
        recharge = water * (soil / capacity).clamp(1e-3, 1) ** shape
        flow = 0.1 * recession * store
        snow = snow - melt + torch.where(temperature > 0, 0.0, rain)
        return (snow, 0.98 * soil + water - recharge, store + recharge - flow), flow

    init = torch.zeros(100), torch.full((100,), 50.0), torch.zeros(100)
    return step, init, (5 * torch.rand(length, 100), 8 * torch.randn(length, 100)), weights


def viterbi(length=500):
    """Speech: the best path through 24 hidden states, with back-pointers."""
    transitions, emissions = trained(torch.randn(24, 24), torch.randn(40, 24))

    def step(score, symbol):
        best, came_from = (score.unsqueeze(2) + transitions.log_softmax(1)).max(dim=1)
        return best + emissions[symbol], came_from

    return step, torch.zeros(16, 24), torch.randint(40, (length, 16)), [transitions, emissions]


def advantages(length=2000):
    """Reinforcement learning: generalised advantage estimates for 64 environments."""

    def step(state, frame):
        advantage, next_value = state
        alive = 1.0 - frame["done"].float()
        error = frame["reward"] + 0.99 * next_value * alive - frame["value"]
        advantage = error + 0.99 * 0.95 * alive * advantage
        return (advantage, frame["value"]), advantage

    reward, value = torch.randn(2, length, 64)
    return (
        step,
        (torch.zeros(64), torch.zeros(64)),
        {"reward": reward, "value": value, "done": torch.rand(length, 64) < 0.02},
        [],
    )


def wave(length=400):
    """Seismic imaging: a damped wave on a 64 x 64 grid, read out along one line."""
    (speed,) = trained(0.3 + 0.1 * torch.rand(64, 64))
    source = torch.zeros(64, 64)
    source[32, 32] = 1

    def step(state, pulse):
        u, before = state
        laplacian = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u
        after = 1.99 * u - 0.99 * before + speed**2 * laplacian + pulse * source
        return (after, u), after[28]

    return step, (torch.zeros(64, 64), torch.zeros(64, 64)), torch.randn(length), [speed]


def attitude(length=1000):
    """Robotics: integrating 32 gyroscopes into quaternions."""
    bias, gain = trained(torch.zeros(3), torch.eye(3))

    def step(q, rate):
        w, v, turn = q[:, :1], q[:, 1:], 0.005 * F.linear(rate, gain, bias)
        change = torch.cat(
            [-(v * turn).sum(-1, keepdim=True), w * turn + torch.linalg.cross(v, turn)], dim=-1
        )
        q = F.normalize(q + change, dim=-1)
        return q, q

    return step, torch.eye(4)[[0] * 32], torch.randn(length, 32, 3), [bias, gain]


def holt_winters(length=1000):
    """Forecasting: level, trend and a weekly season for 128 series."""
    (logits,) = trained(torch.randn(3, 128) - 2)

    def step(state, y):
        level, trend, season = state
        alpha, beta, gamma = torch.sigmoid(logits)
        new_level = alpha * (y - season[:, 0]) + (1 - alpha) * (level + trend)
        new_trend = beta * (new_level - level) + (1 - beta) * 0.9 * trend
        newest = gamma * (y - new_level) + (1 - gamma) * season[:, 0]
        return (new_level, new_trend, torch.cat([season[:, 1:], newest[:, None]], 1)), level + trend + season[
            :, 0
        ]

    return step, (torch.zeros(128), torch.zeros(128), torch.zeros(128, 7)), torch.randn(length, 128), [logits]


def memory_network(length=200):
    """Machine learning: content-addressed writes to and reads from 32 slots."""
    control = nn.Linear(32 + 20, 3 * 20 + 1)

    def step(state, x):
        memory, read = state
        key, erase, add, sharpness = control(torch.cat([x, read], -1)).split([20, 20, 20, 1], -1)
        focus = (F.softplus(sharpness) * F.cosine_similarity(memory, key[:, None], dim=-1)).softmax(-1)
        memory = (
            memory * (1 - focus[..., None] * erase.sigmoid()[:, None])
            + focus[..., None] * add.tanh()[:, None]
        )
        read = torch.einsum("bn,bnw->bw", focus, memory)
        return (memory, read), read

    return (
        step,
        (torch.randn(16, 32, 20), torch.zeros(16, 20)),
        torch.randn(length, 16, 32),
        list(control.parameters()),
    )


def wide_rnn(length=128, width=2048, *, sparse=True):
    """A recurrent matrix with a tenth of its 32 x 32 tiles, or the same matrix stored dense."""
    torch.manual_seed(0)
    layer = blocksparse.nn.BlockSparseLinear.from_dense(nn.Linear(width, width), 32, 0.1)
    layer = layer if sparse else layer.to_dense()

    def step(h, x):
        h = torch.tanh(layer(h) + x)
        return h, h

    return step, torch.zeros(16, width), torch.randn(length, 16, width), list(layer.parameters())


CELLS = [kalman, layer_norm_lstm, spiking, loss_at_each_step, large_grid]
FIELDS = [biquad, garch, epidemic, runoff, viterbi, advantages, wave, attitude, holt_winters, memory_network]
