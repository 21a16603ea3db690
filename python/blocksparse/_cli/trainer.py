"""The training step, in one process or in the several that `torchrun` starts."""

import contextlib
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .corpus import Corpus

BATCH = 2
"""Windows in each step, for each process."""

_PEAK_RATE = 6e-3


@contextlib.contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Joins the other processes, if a launcher started some."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield
    finally:
        dist.destroy_process_group()


def rank_and_world() -> tuple[int, int]:
    """This process's number, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if _joined() else (0, 1)


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


@contextlib.contextmanager
def deferred_interrupt(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Holds Ctrl-C back. The function tells whether any process has had one, so all must call it together."""
    caught: list[int] = []

    def is_interrupted() -> bool:
        if not _joined():
            return bool(caught)
        count = torch.tensor(len(caught), device=device)
        dist.all_reduce(count)
        return bool(count)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
            stack.callback(signal.signal, signal.SIGINT, earlier)
        yield is_interrupted


def next_byte_loss(model: nn.Module, windows: Tensor) -> Tensor:
    """The mean cross-entropy, in nats a byte."""
    windows = windows.to(next(model.parameters()).device)
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def held_out_loss(model: nn.Module, corpus: Corpus) -> float:
    windows = corpus.held_out_windows()
    return sum(len(part) * float(next_byte_loss(model, part)) for part in windows.split(4)) / len(windows)


class Trainer:
    """Trains `model` for `steps` steps. All processes draw one joined batch, and each takes its share."""

    def __init__(
        self, model: nn.Module, corpus: Corpus, *, steps: int, seed: int, batch: int = BATCH
    ) -> None:
        self.model = nn.parallel.DistributedDataParallel(model) if _joined() else model
        self.corpus, self.batch = corpus, batch
        self.generator = torch.Generator().manual_seed(seed)
        fused = next(model.parameters()).device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.AdamW(model.parameters(), _PEAK_RATE, betas=(0.9, 0.98), fused=fused)
        self.steps, self.done = steps, 0

    def state_dict(self) -> dict[str, Any]:
        moments = self.optimizer.state_dict()["state"]
        return {
            "done": self.done,
            "generator": self.generator.get_state(),
            "optimizer": {key: {name: x.cpu() for name, x in each.items()} for key, each in moments.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The settings stay this optimizer's own, since they depend on the device and on torch's version.
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state["optimizer"]})
        self.generator.set_state(state["generator"])
        self.done = int(state["done"])

    def backward(self) -> Tensor:
        """Leave the gradients of the next batch in the parameters, and return this process's loss."""
        rank, world = rank_and_world()
        windows = self.corpus.draw(world * self.batch, self.generator).chunk(world)[rank]
        self.optimizer.zero_grad()
        loss = next_byte_loss(self.model, windows)
        loss.backward()
        return loss.detach()

    def step(self) -> Tensor:
        loss = self.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = _PEAK_RATE * _rate(self.done, self.steps)
        self.optimizer.step()
        self.done += 1
        return loss


def _rate(step: int, steps: int) -> float:
    """The share of the peak rate: a linear rise over a twentieth of the steps, under half a cosine."""
    return min(1.0, (step + 1) / (steps / 20)) * (0.55 + 0.45 * math.cos(math.pi * min(step / steps, 1.0)))
