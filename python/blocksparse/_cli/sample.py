"""Write text from a run that `train --out` saved."""

import argparse
import os
from pathlib import Path

import torch

from . import runs
from .usage import UsageError, whole_number

LENGTH = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", type=Path, help="the folder of the run")
    add("--prompt", metavar="TEXT", default="", help="the text to continue (default: the start of a line)")
    add(
        "--length", metavar="N", type=whole_number(0), default=LENGTH, help="new bytes (default: %(default)s)"
    )
    add("--seed", metavar="S", type=whole_number(0), default=0, help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    model = runs.load_model(arguments.folder)
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise UsageError(f"{arguments.folder / runs.WEIGHTS}: some weights are not finite; train again")
    torch.manual_seed(arguments.seed)
    prompt = os.fsencode(arguments.prompt)
    print(printable(prompt + model.sample(prompt or b"\n", arguments.length)))


def printable(text: bytes) -> str:
    """A model that has learnt little emits control codes, which a terminal would obey."""
    symbols = text.decode(errors="replace")
    return "".join(symbol if symbol.isprintable() or symbol in "\n\t" else "?" for symbol in symbols)
