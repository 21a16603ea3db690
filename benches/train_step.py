"""The training step of `blocksparse train`, beside the same model on dense masks and a Python loop."""

import torch

from blocksparse import BlockSparseConfig
from blocksparse._cli.baseline import plain_copy
from blocksparse._cli.corpus import Corpus, read_text
from blocksparse._cli.train import DEFAULT_CONFIG
from blocksparse._cli.trainer import Trainer
from blocksparse.demo import ByteModel
from harness import check_agreement, race, report


def main():
    torch.manual_seed(0)
    corpus = Corpus(read_text(None))
    model = ByteModel(BlockSparseConfig.load(DEFAULT_CONFIG), backend="native")
    models = {"ours": model, "dense and loop": plain_copy(model, corpus.context)}
    trainers = {name: Trainer(one, corpus, steps=1000, seed=0) for name, one in models.items()}
    results = [
        [trainers[name].backward(), *(w.grad for w in one.parameters())] for name, one in models.items()
    ]
    check_agreement("training step", *results)
    report("training step", race({name: one.step for name, one in trainers.items()}, seconds=3), target=2)


if __name__ == "__main__":
    main()
