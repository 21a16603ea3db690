"""The `blocksparse` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .._backend import UnsupportedError
from .._patterns import PatternError
from .._runtime import is_out_of_memory
from . import check, sample, show, train
from .usage import CheckFailed, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parser = argparse.ArgumentParser(prog="blocksparse", description="Block-sparse models for PyTorch.")
    parser.add_argument("--version", action="version", version=f"blocksparse {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, command in (("train", train), ("sample", sample), ("show", show), ("check", check)):
        options = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        options.set_defaults(run=command.run)
        command.add_arguments(options)
    arguments = parser.parse_args(argv)

    def stop(status: int, message: object) -> int:
        print(f"blocksparse {arguments.command}: {message}", file=sys.stderr)
        return status

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A sample or a file name may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except CheckFailed as error:
        return stop(1, error)
    except (UsageError, PatternError, UnsupportedError) as error:
        return stop(2, error)
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            return stop(2, "there is not enough memory")
        raise
    except KeyboardInterrupt as error:
        return stop(130, "; ".join(["interrupted", *error.args]))
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
