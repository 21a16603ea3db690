from itertools import pairwise
from typing import Any, NamedTuple

import torch

# By name: the field and the maker.
MAKERS = {}


class Model(NamedTuple):
    step: Any
    init: Any
    xs: Any
    # Modules and tensors: what is trained, and what the step may change.
    parts: tuple = ()

    def weights(self):
        groups = [part.parameters() if isinstance(part, torch.nn.Module) else [part] for part in self.parts]
        return [weight for group in groups for weight in group if weight.requires_grad]

    def state(self):
        """Every tensor that the parts hold."""
        modules = [
            each for part in self.parts if isinstance(part, torch.nn.Module) for each in part.modules()
        ]
        held = [value for each in modules for value in (*vars(each).values(), *each.buffers(recurse=False))]
        return [each for each in (*held, *self.parts) if isinstance(each, torch.Tensor)]


def field(name):
    def register(make):
        MAKERS[make.__name__] = name, make
        return make

    return register


def weight(*shape, scale=1.0):
    return (scale * torch.randn(shape)).requires_grad_()


def mlp(*sizes, activation=torch.nn.Tanh):
    layers = [torch.nn.Linear(*sizes[:2])]
    for pair in pairwise(sizes[1:]):
        layers += [activation(), torch.nn.Linear(*pair)]
    return torch.nn.Sequential(*layers)
