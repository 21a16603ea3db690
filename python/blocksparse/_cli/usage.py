"""How a command refuses its input."""

import argparse
from collections.abc import Callable


class UsageError(Exception):
    """The user can mend this: it is printed as one message, with exit status 2."""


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
