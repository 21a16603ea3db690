"""Reads JSON text as people save it, and writes files that are never left half written."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import MissingFileError, PatternError, UnreadableFileError

PathLike = str | os.PathLike[str]

# The most bytes, and the advice for a larger file.
Limit = tuple[int, str]

MAX_FILE_BYTES = 256 << 20


def check_size(size: int, limit: Limit | None = None) -> None:
    most, way_out = limit or (MAX_FILE_BYTES, "use a rule or larger blocks")
    if size > most:
        raise PatternError(f"the JSON is larger than the limit of {most >> 20} MiB; {way_out}")


def decode(data: str | bytes | bytearray | memoryview) -> str:
    """The text of UTF-8, UTF-16 or UTF-32 data, without its byte-order mark."""
    check_size(len(data))
    try:
        if isinstance(data, str):
            if not data.isascii():
                data.encode()  # Rust takes no lone surrogates.
            return data.removeprefix("\ufeff")
        data = bytes(data)
        return data.decode(json.detect_encoding(data)).removeprefix("\ufeff")
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        before = error.object[: error.start]
        lines = (before if isinstance(before, str) else before.decode(error.encoding, "replace")).split("\n")
        message = f"the text is not valid {error.encoding.upper()}; save it as UTF-8"
        raise PatternError(message, line=len(lines), column=len(lines[-1]) + 1) from None


@contextlib.contextmanager
def reading(path: PathLike, limit: Limit | None = None) -> Iterator[str]:
    """The text of a file. A `PatternError` from inside the block gets the file's name."""
    name = os.fsdecode(path)
    try:
        yield decode(_read(name, limit))
    except PatternError as error:
        raise error._in_file(name) from None


def _read(name: str, limit: Limit | None) -> bytearray:
    data = bytearray()
    try:
        with open(name, "rb") as file:
            check_size(os.fstat(file.fileno()).st_size, limit)
            # A pipe has no size to check beforehand.
            while chunk := file.read(1 << 20):
                data += chunk
                check_size(len(data), limit)
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else UnreadableFileError
        unreadable = kind(f"cannot read the file: {error.strerror}")
        unreadable.errno, unreadable.strerror, unreadable.filename = error.errno, error.strerror, name
        raise unreadable from None
    return data


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well, and is removed otherwise."""
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device must not be renamed over, and a folder gets the usual error.
        with open(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:32]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.filename == str(draft):
            error.filename = os.fspath(path)
        raise
