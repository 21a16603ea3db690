"""The `blocksparse` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from .._backend import UnsupportedError
from .._patterns import PatternError
from . import show, train
from .usage import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parser = argparse.ArgumentParser(prog="blocksparse", description="Block-sparse models for PyTorch.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, command in (("train", train), ("show", show)):
        options = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        options.set_defaults(run=command.run)
        command.add_arguments(options)
    arguments = parser.parse_args(argv)

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A sample or a file name may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except (UsageError, PatternError, UnsupportedError) as error:
        print(f"blocksparse {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"blocksparse {arguments.command}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
