"""The error that patterns raise."""

from typing import Self


class PatternError(ValueError):
    """A pattern cannot be read or made.

    `file`, `field` (such as `time.active_pairs[3]`), `line` and `column` say where, or are None.
    """

    __module__ = "blocksparse"

    def __init__(
        self,
        message: str,
        file: str | None = None,
        field: str | None = None,
        line: int | None = None,
        column: int | None = None,
    ) -> None:
        super().__init__(message)
        self.file, self.field, self.line, self.column = file, field or None, line, column

    def __str__(self) -> str:
        position = None if self.line is None else f"line {self.line}, column {self.column}"
        return ": ".join(part for part in (self.file, position, self.field, self.args[0]) if part)

    def _in_file(self, file: str) -> Self:
        self.file = file
        return self


class UnreadableFileError(PatternError, OSError):
    """Caught by the handlers of a bad pattern and by those of a bad file."""


class MissingFileError(UnreadableFileError, FileNotFoundError):
    """There is no such file."""
