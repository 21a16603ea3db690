"""How a command refuses its input."""

import argparse
import os
from collections.abc import Callable

import torch


class UsageError(Exception):
    """The user can mend this: it is printed as one message, with exit status 2."""


class CheckFailed(Exception):
    """It is printed as one message, with exit status 1."""


def first_sentence(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0]


def usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).item()
    # Each kind of device that a build lacks fails in its own way.
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = first_sentence(error)
        raise UsageError(f"--device {name}: {cause}; use cpu or a device that this machine has") from None
    return device


def whole_number(least: int) -> Callable[[str], int]:
    """An argparse type for numbers from `least` up to what an int64 holds."""

    def parse(text: str) -> int:
        try:
            if least <= int(text) < 2**63:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number from {least} to 2**63 - 1")

    return parse
