"""Train a small byte-level language model from a JSON config, and compare its speed with plain torch."""

import argparse
import copy
import io
import math
import os
import statistics
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import torch

from .._backend import BACKENDS
from .._patterns import BlockSparseConfig, files
from ..demo import _HIDDEN, ByteModel
from .baseline import plain_copy
from .corpus import Corpus, read_text
from .trainer import BATCH, Trainer, held_out_loss, process_group, rank_and_world
from .usage import UsageError, whole_number

DEFAULT_CONFIG = Path(__file__).with_name("default_config.json")

_STEPS = 600
_PROMPT_BYTES = 32
_SAMPLE_BYTES = 200
_TIMED_STEPS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config",
        metavar="FILE",
        default=DEFAULT_CONFIG,
        help="a BlockSparseConfig (default: a packaged one)",
    )
    add("--text", metavar="FILE", help="the text to learn (default: Python's reference manual)")
    add("--steps", metavar="N", type=whole_number(1), default=_STEPS, help="default: %(default)s")
    add("--backend", choices=BACKENDS, default="auto", help="default: %(default)s")
    add("--device", metavar="D", default="cpu", help="a torch device (default: %(default)s)")
    add("--seed", metavar="S", type=whole_number(0), default=0, help="default: %(default)s")
    add("--out", metavar="DIR", type=Path, help="write weights.pt and config.json to this folder")


def run(arguments: argparse.Namespace) -> None:
    config = BlockSparseConfig.load(arguments.config)
    corpus = Corpus(read_text(arguments.text))
    device = _device(arguments.device, arguments.backend)
    if arguments.out is not None:
        _prepare(arguments.out)

    torch.manual_seed(arguments.seed)
    model = ByteModel(config, backend=arguments.backend).to(device)
    with process_group(device):
        trainer = Trainer(model, corpus, steps=arguments.steps, seed=arguments.seed)
        rank, world = rank_and_world()
        if rank > 0:
            for _ in range(arguments.steps):
                trainer.step()
            return
        print(_describe(model, corpus, world), flush=True)
        before = held_out_loss(model, corpus)
        _train_with_progress(trainer, arguments.steps)

    if arguments.out is not None:
        _save(model, arguments.out)
        print(f"wrote {arguments.out / 'weights.pt'} and {arguments.out / 'config.json'}")
    after = held_out_loss(model, corpus)
    print(f"\nheld-out loss: {before:.3f} before, {after:.3f} after (nats a byte)")
    print(f"\nsample:\n{textwrap.indent(_sample(model, corpus), '    ')}", flush=True)
    ours, plain = _tokens_a_second(model, corpus, min(arguments.steps, _TIMED_STEPS))
    print(f"\ntraining speed{' of one process' if world > 1 else ''}:")
    print(f"    blocksparse                   {ours:9,.0f} tokens/s ({ours / plain:.1f}x)")
    print(f"    dense masks and a Python loop {plain:9,.0f} tokens/s")


def _device(name: str, backend: str) -> torch.device:
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).item()
    # Each kind of device that a build lacks fails in its own way.
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0].split(". ")[0]
        raise UsageError(f"--device {name}: {cause}; use cpu or a device that this machine has") from None
    if backend == "native" and device.type != "cpu":
        raise UsageError(f"--backend native runs on the CPU alone, not on {device}; use --backend auto")
    return device


def _prepare(folder: Path) -> None:
    """Find out now, not after the training, whether the folder can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"--out {folder}: cannot write to a folder there: {error.strerror}") from None


def _save(model: ByteModel, folder: Path) -> None:
    # Writing to a file, torch.save would report a full disk as an obscure RuntimeError.
    weights = io.BytesIO()
    torch.save({name: tensor.cpu() for name, tensor in model.state_dict().items()}, weights)
    try:
        # Both files are written before either takes the place of an old one.
        with files.replacing(folder / "weights.pt") as file:
            file.write(weights.getbuffer())
            file.flush()
            os.fsync(file.fileno())
            model.config.save(folder / "config.json")
    except OSError as error:
        raise UsageError(f"--out {folder}: cannot write the files: {error.strerror}") from None


def _describe(model: ByteModel, corpus: Corpus, world: int) -> str:
    latent, time_pattern, context = model.config.latent, model.config.time, corpus.context
    hidden = f"{len(latent.indices(_HIDDEN))} of {_HIDDEN} hidden units"
    if (latent._core.largest_index() or 0) * latent.block_size >= _HIDDEN:
        hidden += " (the config's later blocks lie past the end, and are ignored)"
    seen = int(time_pattern.mask(context).tril().sum()) / math.comb(context + 1, 2)
    processes = f" in each of {world} processes" if world > 1 else ""
    return (
        f"text:   {len(corpus.training):,} bytes to train on, {len(corpus.held_out):,} held out\n"
        f"model:  {sum(weight.numel() for weight in model.parameters()):,} parameters, "
        f"{BATCH} x {context} bytes a step{processes}\n"
        f"latent: {latent._core.describe(8)}: {hidden}\n"
        f"time:   {time_pattern._core.describe(8)}: {seen:.0%} of the causal pairs"
    )


def _train_with_progress(trainer: Trainer, steps: int) -> None:
    from tqdm import tqdm  # type: ignore[import-untyped]

    # A log file keeps every redraw.
    interval = 0.2 if sys.stderr.isatty() else 5
    with tqdm(total=steps, desc="training", unit="step", mininterval=interval, file=sys.stderr) as progress:
        for _ in range(steps):
            progress.set_postfix_str(f"loss {trainer.step():.3f}", refresh=False)
            progress.update()


def _sample(model: ByteModel, corpus: Corpus) -> str:
    prompt = bytes(corpus.held_out[:_PROMPT_BYTES].tolist())
    text = (prompt + model.sample(prompt, _SAMPLE_BYTES)).decode(errors="replace")
    # A model that has learnt little emits control codes, which a terminal would obey.
    return "".join(symbol if symbol.isprintable() or symbol == "\n" else "?" for symbol in text)


def _tokens_a_second(model: ByteModel, corpus: Corpus, steps: int) -> list[float]:
    """Of copies of the model and of its plain form, which take turns so that a busy machine slows both."""
    models = (copy.deepcopy(model), plain_copy(model, corpus.context))
    seconds: dict[Trainer, list[float]] = {Trainer(one, corpus, steps=_STEPS, seed=0): [] for one in models}
    for _ in range(1 + steps):
        for trainer, taken in seconds.items():
            start = time.perf_counter()
            trainer.step().item()  # Reading the loss waits for the device.
            taken.append(time.perf_counter() - start)
    return [BATCH * corpus.context / statistics.median(taken[1:]) for taken in seconds.values()]
