"""Steps that draw random numbers."""

import math
from dataclasses import dataclass

import torch
from torch import distributions as D
from torch import nn
from torch.nn import functional as F

from .model import Model, field, mlp, weight


@field("stochastic differential equations")
def euler_maruyama(length):
    drift, diffusion, dt = mlp(4, 32, 4), mlp(4, 32, 4), 0.01

    def step(y, _):
        y = y + drift(y) * dt + torch.sigmoid(diffusion(y)) * math.sqrt(dt) * torch.randn_like(y)
        return y, y

    return Model(step, torch.randn(32, 4), torch.arange(length), (drift, diffusion))


@field("finance")
def heston(length):
    speed, level, wobble = (torch.tensor(each, requires_grad=True) for each in (2.0, 0.04, 0.3))

    def step(state, dt):
        price, variance = state
        first, second = torch.randn(2, 200)
        root = (variance.clamp(min=1e-4) * dt).sqrt()
        variance = variance + speed * (level - variance) * dt + wobble * root * (0.7 * second - 0.7 * first)
        return (price * torch.exp(root * first - 0.5 * root**2), variance), price.mean()

    init = torch.ones(200), torch.full((200,), 0.04)
    return Model(step, init, torch.full((length,), 1 / 250), (speed, level, wobble))


@field("finance")
def jump_diffusion(length):
    size = torch.tensor(0.1, requires_grad=True)

    def step(price, rate):
        jumps = D.Poisson(rate.expand(50)).sample()
        price = price * torch.exp(0.01 * torch.randn(50) - size * jumps)
        return price, price

    return Model(step, torch.ones(50), torch.rand(length), (size,))


@dataclass
class Belief:
    deterministic: torch.Tensor
    stochastic: torch.Tensor


def state_space_model(length, width, distribution):
    cell, prior, posterior = nn.GRUCell(16 + 4, 64), mlp(64, 64, width), mlp(64 + 16, 64, width)

    def step(belief, inputs):
        action, observation = inputs
        h = cell(torch.cat([belief.stochastic, action], -1), belief.deterministic)
        p, q = distribution(prior(h)), distribution(posterior(torch.cat([h, observation], -1)))
        z = q.rsample().flatten(1)
        return Belief(h, z), (z, D.kl_divergence(q, p))

    xs = torch.randn(length, 16, 4), torch.randn(length, 16, 16)
    return Model(step, Belief(torch.zeros(16, 64), torch.zeros(16, 16)), xs, (cell, prior, posterior))


@field("world models")
def gaussian_rssm(length):
    def gaussian(output):
        mean, spread = output.chunk(2, -1)
        return D.Independent(D.Normal(mean, F.softplus(spread) + 0.1), 1)

    return state_space_model(length, 32, gaussian)


@field("world models")
def categorical_rssm(length):
    def categorical(output):
        return D.Independent(D.OneHotCategoricalStraightThrough(logits=output.view(-1, 4, 4)), 1)

    return state_space_model(length, 16, categorical)


@field("filtering")
def particle_filter(length):
    decay, noise = torch.tensor(0.9, requires_grad=True), torch.tensor(0.5, requires_grad=True)

    def step(particles, observation):
        particles = decay * particles + noise * torch.randn_like(particles)
        log_weights = D.Normal(particles, 1.0).log_prob(observation)
        ancestors = torch.multinomial(log_weights.softmax(0), len(particles), replacement=True)
        return particles[ancestors], log_weights.logsumexp(0)

    return Model(step, torch.randn(100), torch.randn(length), (decay, noise))


@field("language")
def lstm_with_dropout(length):
    first, second, dropout = nn.LSTMCell(32, 64), nn.LSTMCell(64, 64), nn.Dropout(0.3)

    def step(state, x):
        lower = first(x, state[0])
        upper = second(dropout(lower[0]), state[1])
        return (lower, upper), upper[0]

    return Model(step, (None, None), torch.randn(length, 8, 32), (first, second))


@field("speech")
def zoneout(length):
    cell = nn.LSTMCell(32, 64)

    def step(state, x):
        kept = [torch.bernoulli(torch.full_like(each, 0.1)) for each in state]
        state = tuple(
            k * old + (1 - k) * new for k, old, new in zip(kept, state, cell(x, state), strict=True)
        )
        return state, state[0]

    return Model(step, (torch.zeros(8, 64),) * 2, torch.randn(length, 8, 32), (cell,))


@field("language")
def sampling_decoder(length):
    embedding, cell, head = nn.Embedding(100, 32), nn.GRUCell(32, 64), nn.Linear(64, 100)

    def step(state, _):
        h = cell(embedding(state[1]), state[0])
        words = D.Categorical(logits=head(h))
        token = words.sample()
        return (h, token), (token, words.log_prob(token))

    init = torch.zeros(8, 64), torch.zeros(8, dtype=torch.int64)
    return Model(step, init, torch.arange(length), (embedding, cell, head))


@field("language")
def scheduled_sampling(length):
    cell, head = nn.GRUCell(10, 16), nn.Linear(16, 10)

    def step(state, truth):
        h, guess = state
        h = cell(torch.where(torch.rand(4, 1) < 0.5, truth, guess), h)
        return (h, F.gumbel_softmax(head(h), hard=True)), head(h)

    return Model(step, (torch.zeros(4, 16), torch.zeros(4, 10)), torch.randn(length, 4, 10), (cell, head))


@field("reinforcement learning")
def policy_rollout(length):
    policy, log_spread = mlp(3, 16, 1), weight(1)

    def step(state, _):
        actions = D.TransformedDistribution(D.Normal(policy(state), log_spread.exp()), D.TanhTransform(1))
        action = actions.rsample()
        state = 0.9 * state + 0.1 * torch.cat([state[:, 1:], action], -1)
        return state, actions.log_prob(action)

    return Model(step, torch.randn(6, 3), torch.arange(length), (policy, log_spread))


@field("reinforcement learning")
def thompson_sampling(length):
    def step(counts, payouts):
        arm = D.Beta(counts[0], counts[1]).sample().argmax()
        reward = D.Bernoulli(payouts[arm]).sample()
        return counts + torch.stack([reward, 1 - reward])[:, None] * F.one_hot(arm, 5), reward

    return Model(step, torch.ones(2, 5), torch.rand(length, 5))


@field("Bayesian inference")
def gamma_state_space(length):
    shape = torch.tensor(3.0, requires_grad=True)

    def step(rate, count):
        rate = D.Gamma(shape, shape / (0.5 * rate + 1)).rsample()
        return rate, D.Poisson(rate).log_prob(count)

    return Model(step, torch.ones(4), torch.randint(5, (length, 4)).to(shape.dtype), (shape,))


@field("Bayesian inference")
def metropolis(length):
    centre = weight(3)

    def step(point, _):
        proposal = point + D.Uniform(-1.0, 1.0).sample((8, 3))
        gain = ((point - centre) ** 2 - (proposal - centre) ** 2).sum(-1, keepdim=True)
        point = torch.where(torch.rand(8, 1).log() < gain, proposal, point)
        return point, (point - centre) ** 2

    return Model(step, torch.zeros(8, 3), torch.arange(length), (centre,))


@field("Bayesian inference")
def langevin(length):
    energy = mlp(2, 16, 1, activation=nn.SiLU)

    def step(point, _):
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            (slope,) = torch.autograd.grad(energy(point).sum(), point)
        point = torch.normal(point.detach() - 0.01 * slope, 0.1)
        return point, energy(point)

    return Model(step, torch.zeros(8, 2), torch.arange(length), (energy,))


@field("generative models")
def diffusion_sampler(length):
    denoiser = mlp(5, 32, 4, activation=nn.GELU)

    def step(x, beta):
        noise = denoiser(torch.cat([x, beta.expand(8, 1)], -1))
        x = (x - beta * noise) / (1 - beta).sqrt() + beta.sqrt() * torch.randn_like(x)
        return x, None

    return Model(step, torch.randn(8, 4), torch.linspace(0.02, 0.001, length), (denoiser,))


@field("epidemiology")
def chain_binomial(length):
    contact = torch.tensor(0.4, requires_grad=True)

    def step(state, season):
        susceptible, infected = state
        risk = 1 - torch.exp(-contact * season * infected / 1000)
        cases = D.Binomial(susceptible, risk).sample()
        return (susceptible - cases, 0.8 * infected + cases), risk

    return Model(step, (torch.full((6,), 990.0), torch.full((6,), 10.0)), 1 + torch.rand(length), (contact,))
