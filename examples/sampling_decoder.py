"""A character model on `Loop`: trained on a few words, it samples until each row has written its end token."""

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn import functional as F

from blocksparse import Loop

WORDS = ["block", "sparse", "scan", "carry", "step", "tile"]
# The first letter starts and ends a word.
LETTERS = "." + "".join(sorted(set("".join(WORDS))))
WIDTH = 32


def speller(embedding: nn.Module, cell: nn.Module, head: nn.Module, samples: bool) -> Loop:
    """The same three modules read given letters, or their own samples."""
    loop, start = Loop(), torch.zeros(len(WORDS), dtype=torch.int64)
    letter = loop.prev("letter", initial=start) if samples else loop.input("given")
    state = loop.prev("h", initial=torch.zeros(len(WORDS), WIDTH))
    logits = loop.layer("logits", head, loop.layer("h", cell, loop.layer("vector", embedding, letter), state))
    if samples:
        loop.layer("letter", lambda logits: Categorical(logits=logits).sample(), logits)
        loop.end(loop.layer("done", lambda letter: letter == 0, "letter"), include_eos=False)
    return loop


def encoded() -> tuple[Tensor, Tensor]:
    """`[T, B]` letters between two end tokens, and how many of each row are to be predicted."""
    rows = [torch.tensor([LETTERS.index(letter) for letter in f".{word}."]) for word in WORDS]
    return nn.utils.rnn.pad_sequence(rows), torch.tensor([len(word) + 1 for word in WORDS])


def main(steps: int = 300) -> list[str]:
    torch.manual_seed(0)
    parts = nn.Embedding(len(LETTERS), WIDTH), nn.GRUCell(WIDTH, WIDTH), nn.Linear(WIDTH, len(LETTERS))
    reader, writer = speller(*parts, samples=False), speller(*parts, samples=True)
    optimizer, (letters, lengths) = torch.optim.Adam(reader.parameters(), 1e-2), encoded()
    counts = torch.arange(len(letters) - 1)[:, None] < lengths
    for _ in range(steps):
        logits = reader({"given": letters[:-1]}, stack="logits", lengths=lengths).stacked["logits"]
        optimizer.zero_grad()
        F.cross_entropy(logits[counts], letters[1:][counts]).backward()
        optimizer.step()
    with torch.no_grad():
        print(writer.explain(stack="letter", max_seq_len=20).why)
        out = writer(stack="letter", max_seq_len=20)
    rows = zip(out.stacked["letter"].T, out.lengths, strict=True)
    words = ["".join(LETTERS[index] for index in row[:length]) for row, length in rows]
    print(*words)
    return words


if __name__ == "__main__":
    main()
