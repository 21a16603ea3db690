"""What can go wrong in a scan."""

import linecache
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

# A file and a line in it.
Line = tuple[str, int]


class ScanError(RuntimeError):
    """The arguments of `scan`, or what its step returned, break the contract."""

    __module__ = "blocksparse"


class Declined(Exception):
    """An engine cannot run this step; the message says why. It never reaches the user.

    `position` is the call of the trace that is to blame, if one is.
    """

    def __init__(self, cause: str, position: int | None = None) -> None:
        super().__init__(cause)
        self.position = position

    def located(self, lines: Mapping[int, Line]) -> "Declined":
        """The same refusal, with the line of the user's code in its message."""
        if self.position is not None and self.position in lines:
            self.args = (f"{self} ({describe_line(lines[self.position])})",)
        self.position = None
        return self


class Fault(Declined):
    """The data made a check or an operation fail as the engine ran. The plain loop will show what that means."""


class Astray(Declined):
    """A step did otherwise for being recorded, so the plain loop starts again if the steps can be taken back."""


class Defect(Declined):
    """A bug of ours. Users get the plain loop; with BLOCKSPARSE_STRICT set, as in the tests, it is an error."""


@contextmanager
def bugs_as_defects() -> Iterator[None]:
    try:
        yield
    except (Declined, MemoryError):
        raise
    except Exception as error:
        raise Defect(f"internal error ({error!r})") from error


def describe_line(line: Line) -> str:
    source = linecache.getline(*line).strip()
    return f"{line[0]}:{line[1]}" + (f": `{source}`" if source else "")
