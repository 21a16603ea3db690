"""What torchrun runs for test_train.py: saves this process's gradients of the second step."""

import sys

import torch
from test_train import CONFIGS, TEXT, seeded_model

from blocksparse._cli.corpus import Corpus
from blocksparse._cli.trainer import Trainer, process_group, rank_and_world

with process_group(torch.device("cpu")):
    for name in ("default", "nothing on"):
        model = seeded_model(CONFIGS[name], "native").double()
        trainer = Trainer(model, Corpus(TEXT), steps=2, seed=3)
        trainer.step()
        trainer.backward()
        torch.save(
            [weight.grad for weight in model.parameters()], f"{sys.argv[1]}/{name} {rank_and_world()[0]}.pt"
        )
