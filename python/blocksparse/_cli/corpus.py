"""The text that `train` learns from, and the windows that it cuts from it."""

import codecs
from pathlib import Path

import torch
from torch import Tensor

from .usage import UsageError

LEAST_BYTES = 256
CONTEXT = 1024
_MOST_HELD_OUT_WINDOWS = 32


def read_text(path: str | None) -> bytes:
    """The bytes of a file, with UTF-16 turned into UTF-8, or else Python's own reference manual."""
    if path is None:
        return _python_manual()
    try:
        text = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"--text {path}: cannot read the file: {error.strerror}") from None
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", errors="replace").encode()
    text = text.removeprefix(codecs.BOM_UTF8)
    if len(text) < LEAST_BYTES:
        problem = f"too short, with {len(text)} bytes" if text else "empty"
        raise UsageError(f"--text {path}: the file is {problem}; training needs at least {LEAST_BYTES} bytes")
    return text


def _python_manual() -> bytes:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UsageError("this Python has no pydoc_data.topics to train on; pass --text FILE") from None
    # Topics quote each other whole, which would put training text among the held-out text.
    paragraphs = dict.fromkeys(part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(paragraphs).encode()


class Corpus:
    """A text whose last tenth is held out. A window is the context and one more byte, the last target."""

    def __init__(self, text: bytes) -> None:
        data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        split = len(data) - len(data) // 10
        self.training, self.held_out = data[:split], data[split:]
        self.context = min(CONTEXT, split // 4)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """`count` training windows from random places."""
        windows = self.training.unfold(0, self.context + 1, 1)
        return windows[torch.randint(len(windows), (count,), generator=generator)].long()

    def held_out_windows(self) -> Tensor:
        """Always the same windows, spread over the held-out text."""
        context = min(self.context, len(self.held_out) - 1)
        windows = self.held_out.unfold(0, context + 1, context)
        return windows[:: -(-len(windows) // _MOST_HELD_OUT_WINDOWS)].long()
