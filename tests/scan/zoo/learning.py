"""Recurrent networks with normalisation, reparametrised weights, state in attributes, or operators left to torch."""

import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from .model import Model, field, mlp, weight


@field("speech")
def batch_norm_gru(length):
    inputs, norm, cell = nn.Linear(32, 64), nn.BatchNorm1d(64), nn.GRUCell(64, 64)

    def step(h, x):
        h = cell(norm(inputs(x) + h), h)
        return h, h

    return Model(step, torch.zeros(16, 64), torch.randn(length, 16, 32), (inputs, norm, cell))


def reparametrised_rnn(length, wrap):
    inputs, hidden = nn.Linear(32, 64), wrap(nn.Linear(64, 64))

    def step(h, x):
        h = torch.tanh(inputs(x) + hidden(h))
        return h, h

    return Model(step, torch.zeros(8, 64), torch.randn(length, 8, 32), (inputs, hidden))


@field("generative models")
def spectral_norm_rnn(length):
    return reparametrised_rnn(length, parametrizations.spectral_norm)


@field("generative models")
def spectral_norm_hook_rnn(length):
    return reparametrised_rnn(length, nn.utils.spectral_norm)


@field("language")
def weight_norm_rnn(length):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return reparametrised_rnn(length, nn.utils.weight_norm)


@field("language")
def orthogonal_rnn(length):
    return reparametrised_rnn(length, parametrizations.orthogonal)


@field("language")
def autocast_gru(length):
    cell = nn.GRUCell(32, 64).float()

    def step(h, x):
        with torch.autocast("cpu"):
            h = cell(x, h)
        return h, h

    return Model(step, torch.zeros(8, 64).float(), torch.randn(length, 8, 32).float(), (cell,))


@field("state space models")
def complex_lru(length):
    log_decay, log_angle = weight(64), weight(64)

    def step(h, x):
        h = torch.exp(-log_decay.exp() + 1j * log_angle.exp()) * h + x
        return h, h.real

    xs = torch.complex(*torch.randn(2, length, 8, 64))
    return Model(step, torch.zeros_like(xs[0]), xs, (log_decay, log_angle))


@field("state space models")
def diagonal_s4(length):
    poles, into, out = (torch.complex(*torch.randn(2, 6, 8)).requires_grad_() for _ in range(3))

    def step(h, u):
        rates = torch.complex(-poles.real.exp(), poles.imag)
        h = (1 + 0.05 * rates) / (1 - 0.05 * rates) * h + into * u[..., None]
        return h, 2 * torch.einsum("hn,bhn->bh", out.conj(), h).real

    return Model(step, 0.0, torch.randn(length, 3, 6), (poles, into, out))


@field("language")
def beam_search(length):
    words, beams = 2000, 4
    embedding, cell, head = nn.Embedding(words, 32), nn.GRUCell(32, 32), nn.Linear(32, words)

    def step(state, _):
        h, tokens, scores = state
        h = cell(embedding(tokens), h)
        scores, best = (scores[:, None] + head(h).log_softmax(-1)).flatten().topk(beams)
        return (h[best // words], best % words, scores), (best, scores)

    init = torch.randn(beams, 32), torch.arange(beams), torch.zeros(beams)
    return Model(step, init, torch.arange(length), (embedding, cell, head))


@field("speech")
def lstm_token_by_token(length):
    lstm = nn.LSTM(32, 64, num_layers=2)

    def step(state, x):
        y, state = lstm(x[None], state)
        return state, y[0]

    return Model(step, None, torch.randn(length, 4, 32), (lstm,))


@field("language")
def attention_decoder(length):
    cell, attention, memory = nn.GRUCell(16, 16), nn.MultiheadAttention(16, 2, dropout=0.1), weight(7, 3, 16)

    def step(h, x):
        h = cell(x + attention(h[None], memory, memory)[0][0], h)
        return h, h

    return Model(step, torch.zeros(3, 16), torch.randn(length, 3, 16), (cell, attention, memory))


@field("language")
def mixture_of_experts(length):
    gate, experts = nn.Linear(8, 6), weight(6, 8, 8, scale=0.3)

    def step(h, x):
        scores, chosen = gate(h + x).topk(2)
        h = torch.einsum("bk,bkij,bj->bi", scores.softmax(-1), experts[chosen], h + x).tanh()
        return h, h

    return Model(step, torch.zeros(4, 8), torch.randn(length, 4, 8), (gate, experts))


@field("vision")
def video_predictor(length):
    down, up = nn.Conv2d(3, 4, 3, 2, 1), nn.ConvTranspose2d(4, 2, 4, 2, 1)

    def step(h, frame):
        h = torch.tanh(up(F.relu(down(torch.cat([h, frame], 1)))))
        return h, F.adaptive_avg_pool2d(h, 3)

    return Model(step, torch.zeros(2, 2, 8, 8), torch.randn(length, 2, 1, 8, 8), (down, up))


@field("vision")
def glimpses(length):
    image, cell, look = torch.randn(2, 1, 12, 12), nn.GRUCell(16, 8), nn.Linear(8, 6)

    def step(h, _):
        grid = F.affine_grid(look(h).view(2, 2, 3), [2, 1, 4, 4], align_corners=False)
        h = cell(F.grid_sample(image, grid, align_corners=False).flatten(1), h)
        return h, h

    return Model(step, torch.zeros(2, 8), torch.arange(length), (cell, look))


class Stateful(nn.Module):
    """Keeps its state itself, as streaming audio models do."""

    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.LSTMCell(4, 8), None

    def forward(self, x):
        self.state = self.cell(x, self.state)
        self.energy = self.state[0].square().mean()
        return self.state[0]


@field("audio")
def streaming_lstm(length):
    model = Stateful()
    return Model(lambda total, x: (total + model(x), model.energy), 0.0, torch.randn(length, 2, 4), (model,))


@field("audio")
def preallocated_output(length):
    cell, out = nn.RNNCell(3, 5), torch.zeros(2, length, 5)

    def step(h, inputs):
        h = cell(inputs[0], h)
        out[:, inputs[1]] = h
        return h, None

    return Model(step, torch.zeros(2, 5), (torch.randn(length, 2, 3), torch.arange(length)), (cell, out))


@field("meta-learning")
def fast_weights(length):
    project = mlp(4, 4)

    def step(fast, x):
        with torch.enable_grad():
            fast = fast if fast.requires_grad else fast.requires_grad_()
            loss = F.mse_loss(torch.tanh(project(x) @ fast), x)
            (slope,) = torch.autograd.grad(loss, fast, create_graph=True)
        return fast - 0.5 * slope, loss

    return Model(step, torch.eye(4), torch.randn(length, 3, 4), (project,))


@field("meta-learning")
def lazy_cell(length):
    layer = nn.LazyLinear(5)
    return Model(
        lambda h, x: (layer(torch.cat([h, x])).tanh(),) * 2, torch.zeros(5), torch.randn(length, 3), (layer,)
    )
