"""Steps of other people's packages, called as they are."""

import torch
from torch import nn

from .model import Model, field, mlp


def spiking(length, make_neuron, read=lambda spikes: spikes):
    layer, neuron = nn.Linear(12, 16), make_neuron()

    def step(count, x):
        spikes = read(neuron(3 * layer(x)))
        return count + spikes, spikes

    return Model(step, 0, torch.rand(length, 4, 12), (layer, neuron))


@field("neuroscience")
def snntorch_leaky(length):
    import snntorch

    layer, neuron = nn.Linear(12, 16), snntorch.Leaky(0.9, learn_beta=True)

    def step(potential, x):
        spikes, potential = neuron(3 * layer(x), potential)
        return potential, spikes

    return Model(step, neuron.init_leaky(), torch.rand(length, 4, 12), (layer, neuron))


@field("neuroscience")
def snntorch_init_hidden(length):
    import snntorch

    net = nn.Sequential(
        nn.Linear(32, 64),
        snntorch.Leaky(0.9, init_hidden=True),
        nn.Linear(64, 10),
        snntorch.Leaky(0.9, init_hidden=True, output=True),
    )
    return Model(lambda _, x: (None, net(x)), None, 3 * torch.rand(length, 16, 32), (net,))


@field("neuroscience")
def snntorch_synaptic(length):
    import snntorch

    surrogate = snntorch.surrogate.fast_sigmoid()
    return spiking(length, lambda: snntorch.Synaptic(0.8, 0.9, spike_grad=surrogate, init_hidden=True))


@field("neuroscience")
def snntorch_recurrent(length):
    import snntorch

    return spiking(length, lambda: snntorch.RLeaky(0.9, linear_features=16, init_hidden=True))


@field("neuroscience")
def snntorch_alpha(length):
    import snntorch

    return spiking(length, lambda: snntorch.Alpha(0.9, 0.8), lambda outputs: outputs[0])


@field("neuroscience")
def snntorch_lstm(length):
    import snntorch

    return spiking(length, lambda: snntorch.SLSTM(16, 16, threshold=0.1, init_hidden=True))


def liquid(length, cell, *more):
    def step(h, x):
        y, h = cell(x, h, *more)
        return h, y

    return Model(step, torch.zeros(3, 8), torch.randn(length, 3, 5), (cell,))


@field("robotics")
def ncps_ltc(length):
    from ncps.torch import LTCCell
    from ncps.wirings import AutoNCP

    return liquid(length, LTCCell(AutoNCP(8, 2), 5, ode_unfolds=3).to(torch.get_default_dtype()))


@field("robotics")
def ncps_cfc(length):
    from ncps.torch import CfCCell

    return liquid(length, CfCCell(5, 8, backbone_units=16, backbone_dropout=0.1), 1.0)


@field("robotics")
def ncps_wired_cfc(length):
    from ncps.torch import WiredCfCCell
    from ncps.wirings import AutoNCP

    return liquid(length, WiredCfCCell(5, AutoNCP(8, 2)), 1.0)


@field("language")
def crf_likelihood(length):
    """The package has no step of its own, so each step scores a sentence, with the checks that it makes of its mask."""
    from torchcrf import CRF

    crf, emit = CRF(5), nn.Linear(5, 5)

    def step(context, sentence):
        words, tags, mask = sentence
        likelihood = crf(emit(words + context), tags, mask, reduction="none")
        return torch.tanh(context + 0.1 * likelihood[:, None]), likelihood

    mask = torch.arange(4)[:, None] < torch.randint(1, 5, (length, 1, 3))
    return Model(
        step,
        torch.zeros(3, 5),
        (torch.randn(length, 4, 3, 5), torch.randint(5, (length, 4, 3)), mask),
        (crf, emit),
    )


def neural_ode():
    net = mlp(4, 32, 4)
    return net, lambda time, y, **_: net(y) * time.cos()


@field("differential equations")
def torchdiffeq_rk4(length):
    from torchdiffeq._impl.rk_common import rk4_alt_step_func

    (net, slope), dt = neural_ode(), torch.tensor(0.05)

    def step(y, time):
        y = y + rk4_alt_step_func(slope, time, dt, time + dt, y)
        return y, y

    return Model(step, torch.randn(16, 4), torch.arange(length) * dt, (net,))


@field("differential equations")
def torchdiffeq_dopri5(length):
    from torchdiffeq._impl.dopri5 import Dopri5Solver
    from torchdiffeq._impl.rk_common import _runge_kutta_step

    (net, slope), dt, start = neural_ode(), torch.tensor(0.05), torch.randn(16, 4)
    tableau = Dopri5Solver(slope, start, 1e-3, 1e-3, norm=torch.norm).tableau

    def step(state, time):
        y, f, error, _ = _runge_kutta_step(slope, *state, time, dt, time + dt, tableau)
        return (y, f), y + error

    return Model(step, (start, torch.zeros(16, 4)), torch.arange(length) * dt, (net,))


@field("differential equations")
def torchdiffeq_odeint(length):
    from torchdiffeq import odeint

    (net, slope), cell, span = neural_ode(), nn.GRUCell(2, 4), torch.tensor([0.0, 0.3])

    def step(h, x):
        h = cell(x, odeint(slope, h, span, method="midpoint")[-1])
        return h, h

    return Model(step, torch.zeros(3, 4), torch.randn(length, 3, 2), (net, cell))


@field("language")
def transformers_rwkv(length):
    from transformers.models.rwkv.modeling_rwkv import rwkv_linear_attention_cpu

    decay, bonus = (torch.randn(8).float().requires_grad_() for _ in range(2))

    def step(state, x):
        y, state = rwkv_linear_attention_cpu(decay, bonus, *x, state=state, return_state=True)
        return state, y

    return Model(step, None, tuple(torch.randn(2, length, 3, 1, 8).float()), (decay, bonus))


@field("language")
def transformers_xlstm(length):
    from transformers.models.xlstm.modeling_xlstm import mlstm_recurrent_step_native

    project = nn.Linear(6, 14).float()

    def step(state, x):
        y, state = mlstm_recurrent_step_native(*project(x).split([4, 4, 4, 1, 1], -1), *state)
        return state, y

    init = tuple(torch.zeros(2, 3, *shape).float() for shape in [(4, 4), (4,), (1,)])
    return Model(step, init, torch.randn(length, 2, 3, 6).float(), (project,))


@field("language")
def transformers_looped_block(length):
    from transformers import GPT2Config
    from transformers.models.gpt2.modeling_gpt2 import GPT2Block

    config = GPT2Config(n_embd=16, n_head=2, n_positions=8, attn_implementation="eager")
    block = GPT2Block(config, layer_idx=0)

    def step(h, x):
        result = block(h + x)
        h = 0.5 * (result[0] if isinstance(result, tuple) else result)
        return h, h[:, -1]

    return Model(step, torch.zeros(2, 5, 16), torch.randn(length, 2, 5, 16), (block,))
