"""Train a small byte-level language model from a JSON config, and compare its speed with plain torch."""

import argparse
import contextlib
import copy
import dataclasses
import math
import os
import statistics
import sys
import textwrap
import time
from collections.abc import Callable
from pathlib import Path

import torch

from .._backend import BACKENDS
from .._patterns import BlockSparseConfig, TopKBlocks
from ..demo import _HIDDEN, ByteModel
from . import runs, sample
from .baseline import plain_copy
from .corpus import Corpus, read_text
from .show import describe
from .trainer import BATCH, Trainer, deferred_interrupt, held_out_loss, process_group, rank_and_world
from .usage import UsageError, usable_device, whole_number

DEFAULT_CONFIG = Path(__file__).with_name("default_config.json")

_STEPS = 600
_PROMPT_BYTES = 32
_SAMPLE_BYTES = 200
_TIMED_STEPS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="a BlockSparseConfig (default: a packaged one)")
    add("--text", metavar="FILE", help="the text to learn (default: Python's reference manual)")
    add("--steps", metavar="N", type=whole_number(1), help=f"steps in all (default: {_STEPS})")
    add("--backend", choices=BACKENDS, default="auto", help="default: %(default)s")
    add("--device", metavar="D", default="cpu", help="a torch device (default: %(default)s)")
    add("--seed", metavar="S", type=whole_number(0), help="default: 0")
    add("--out", metavar="DIR", type=Path, help="save the run in this folder, at its end or at Ctrl-C")
    add("--resume", action="store_true", help="go on with the run in --out, with its text, steps and seed")


def run(arguments: argparse.Namespace) -> None:
    folder: Path | None = arguments.out
    if arguments.resume and folder is None:
        raise UsageError("--resume needs --out DIR, the folder of the run to go on with")
    saved = runs.load_progress(folder) if folder and arguments.resume else None
    _fill_defaults(arguments, saved)
    torch.manual_seed(arguments.seed)
    model = _model(arguments)
    text = read_text(arguments.text)
    corpus, device = Corpus(text), usable_device(arguments.device)
    if arguments.backend == "native" and device.type != "cpu":
        raise UsageError(f"--backend native runs on the CPU alone, not on {device}; use --backend auto")
    if folder:
        runs.prepare(folder)

    holding = deferred_interrupt(device) if folder else contextlib.nullcontext(lambda: False)
    with process_group(device), holding as is_interrupted:
        trainer = Trainer(model.to(device), corpus, steps=arguments.steps, seed=arguments.seed)
        rank, world = rank_and_world()
        if folder and saved:
            _restore(trainer, saved, folder)
        if rank > 0:
            while trainer.done < trainer.steps and not is_interrupted():
                trainer.step()
            return
        source = None if arguments.text is None else os.path.abspath(arguments.text)
        progress = runs.Progress(trainer.steps, arguments.seed, source, runs.digest(text), world, {})
        print(_describe(model, corpus, world), flush=True)
        if arguments.resume:
            print(_describe_resumption(trainer, saved, progress), flush=True)
        before = held_out_loss(model, corpus)
        _train_with_progress(trainer, is_interrupted)
        if folder:
            progress = dataclasses.replace(progress, trainer=trainer.state_dict())
            aside = runs.save(folder, model, progress, keep_earlier=saved is None)
            if aside:
                print(f"moved the earlier run to {aside}")
            print(f"wrote {folder / runs.WEIGHTS}, {folder / runs.CONFIG} and {folder / runs.PROGRESS}")

    if trainer.done < trainer.steps:
        hint = f"step {trainer.done} of {trainer.steps} is saved; add --resume to go on"
        raise KeyboardInterrupt(hint) if folder else BrokenPipeError
    after = held_out_loss(model, corpus)
    print(f"\nheld-out loss: {before:.3f} before, {after:.3f} after (nats a byte)")
    print(f"\nsample:\n{textwrap.indent(_sample(model, corpus), '    ')}", flush=True)
    ours, plain = _tokens_a_second(model, corpus, min(arguments.steps, _TIMED_STEPS))
    print(f"\ntraining speed{' of one process' if world > 1 else ''}:")
    print(f"    blocksparse                   {ours:9,.0f} tokens/s ({ours / plain:.1f}x)")
    print(f"    dense masks and a Python loop {plain:9,.0f} tokens/s")


def _fill_defaults(arguments: argparse.Namespace, saved: runs.Progress | None) -> None:
    if saved and arguments.seed not in (None, saved.seed):
        raise UsageError(
            f"--seed {arguments.seed}: the run to resume has seed {saved.seed}; leave the option out"
        )
    for name, default in {"steps": _STEPS, "seed": 0, "text": None}.items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, getattr(saved, name) if saved else default)


def _model(arguments: argparse.Namespace) -> ByteModel:
    if not arguments.resume:
        config = BlockSparseConfig.load(DEFAULT_CONFIG if arguments.config is None else arguments.config)
        return ByteModel(config, backend=arguments.backend)
    model = runs.load_model(arguments.out, arguments.backend)
    if arguments.config is not None and BlockSparseConfig.load(arguments.config) != model.config:
        raise UsageError(
            f"--config {arguments.config} differs from {arguments.out / runs.CONFIG}; leave the option out, "
            "or start a new run without --resume"
        )
    return model


def _restore(trainer: Trainer, saved: runs.Progress, folder: Path) -> None:
    with runs.reading(folder / runs.PROGRESS):
        trainer.load_state_dict(saved.trainer)
    if trainer.done > trainer.steps:
        raise UsageError(
            f"--steps {trainer.steps}: the run in {folder} has done {trainer.done} already; "
            "give the number of steps in all"
        )


def _describe_resumption(trainer: Trainer, saved: runs.Progress | None, now: runs.Progress) -> str:
    if saved is None:
        return f"resume: from the weights alone, at step 0 with a new optimizer, since there is no {runs.PROGRESS}"
    changes = {
        "text": saved.text_digest != now.text_digest,
        "number of processes": saved.processes != now.processes,
        "learning-rate schedule": saved.steps != now.steps,
    }
    changed = "".join(f", with another {name}" for name, differs in changes.items() if differs)
    return f"resume: from step {trainer.done} of {trainer.steps}{changed}"


def _describe(model: ByteModel, corpus: Corpus, world: int) -> str:
    latent, time_pattern, context = model.config.latent, model.config.time, corpus.context
    hidden = f"{len(latent.indices(_HIDDEN))} of {_HIDDEN} hidden units"
    if (latent._core.largest_index() or 0) * latent.block_size >= _HIDDEN:
        hidden += " (the config's later blocks lie past the end, and are ignored)"
    fixed, chosen = (
        (time_pattern._fixed, " and the chosen ones")
        if isinstance(time_pattern, TopKBlocks)
        else (time_pattern, "")
    )
    seen = int(fixed.mask(context).tril().sum()) / math.comb(context + 1, 2)
    processes = f" in each of {world} processes" if world > 1 else ""
    return (
        f"text:   {len(corpus.training):,} bytes to train on, {len(corpus.held_out):,} held out\n"
        f"model:  {sum(weight.numel() for weight in model.parameters()):,} parameters, "
        f"{BATCH} x {context} bytes a step{processes}\n"
        f"latent: {describe(latent, 8)}: {hidden}\n"
        f"time:   {describe(time_pattern, 8)}: {seen:.0%} of the causal pairs{chosen}"
    )


def _train_with_progress(trainer: Trainer, is_interrupted: Callable[[], bool]) -> None:
    from tqdm import tqdm  # type: ignore[import-untyped]

    # A log file keeps every redraw.
    interval = 0.2 if sys.stderr.isatty() else 5
    bar = tqdm(total=trainer.steps, initial=trainer.done, desc="training", unit="step", mininterval=interval)
    # Ctrl-C also ends a `tee` that reads the bar, and the run must still be saved.
    with contextlib.suppress(BrokenPipeError), bar:
        while trainer.done < trainer.steps and not is_interrupted():
            bar.set_postfix_str(f"loss {trainer.step():.3f}", refresh=False)
            bar.update()


def _sample(model: ByteModel, corpus: Corpus) -> str:
    prompt = bytes(corpus.held_out[:_PROMPT_BYTES].tolist())
    return sample.printable(prompt + model.sample(prompt, _SAMPLE_BYTES))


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
