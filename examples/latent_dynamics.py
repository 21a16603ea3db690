"""A deep Markov model of a noisy oscillator, trained through `torch.distributions` inside `scan`.

The step samples, checks its arguments and takes a KL divergence, all as it would in a Python loop.
"""

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

from blocksparse import scan

LATENT, NOISE = 4, 0.1


def oscillations(rows: int, length: int = 60) -> Tensor:
    """`[length, rows, 1]`, each row with a phase of its own."""
    angles = 0.3 * torch.arange(length)[:, None, None] + 6.3 * torch.rand(rows, 1)
    return angles.sin() + NOISE * torch.randn(length, rows, 1)


def gaussian(output: Tensor) -> Normal:
    mean, spread = output.chunk(2, -1)
    return Normal(mean, F.softplus(spread) + 1e-2)


class DeepMarkovModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.prior = nn.Sequential(nn.Linear(LATENT, 32), nn.Tanh(), nn.Linear(32, 2 * LATENT))
        self.posterior = nn.Sequential(nn.Linear(LATENT + 1, 32), nn.Tanh(), nn.Linear(32, 2 * LATENT))
        self.emission = nn.Linear(LATENT, 1)

    def step(self, state: Tensor, observation: Tensor) -> tuple[Tensor, Tensor]:
        prior = gaussian(self.prior(state))
        posterior = gaussian(self.posterior(torch.cat([state, observation], -1)))
        state = posterior.rsample()
        fit = Normal(self.emission(state), NOISE).log_prob(observation)
        return state, fit.sum(-1) - kl_divergence(posterior, prior).sum(-1)

    def forward(self, observations: Tensor) -> Tensor:
        """The evidence lower bound, for each observation."""
        return scan(self.step, observations.new_zeros(observations.shape[1], LATENT), observations)[1]


def main(steps: int = 400) -> list[float]:
    torch.manual_seed(0)
    model, bounds = DeepMarkovModel(), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(steps):
        bound = model(oscillations(32)).mean()
        optimizer.zero_grad()
        (-bound).backward()
        optimizer.step()
        bounds.append(bound.item())
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step:3}  lower bound {bounds[-1]:7.2f}")
    return bounds


if __name__ == "__main__":
    main()
