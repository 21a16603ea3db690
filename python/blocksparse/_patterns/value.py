"""What patterns and configs share: immutability, equality, pickling and JSON."""

import json
from collections.abc import Mapping, Set
from typing import Any, Generic, NoReturn, Self, TypeVar

import numpy as np
import torch

from .._native import patterns as native
from . import files, pictures
from .arguments import items_of
from .errors import PatternError


class Value:
    """An immutable value, identified by its canonical JSON.

    `_json` is a plain attribute, made once: `torch.compile` can read it and guard on it, where it could not
    call Rust, and Python caches the hash of a string.
    """

    __slots__ = ("__weakref__", "_json")
    _json: str

    def _read(self, text: str) -> None:
        """Fill a new, empty object from JSON."""
        raise NotImplementedError

    def _fill(self, **attributes: object) -> None:
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    @classmethod
    def _parse(cls, text: str) -> Self:
        value = object.__new__(cls)
        value._read(text)
        return value

    def to_json(self) -> str:
        """Compact JSON with sorted lists, which is the same for equal values."""
        return self._json

    @classmethod
    def from_json(cls, text_or_bytes: str | bytes) -> Self:
        """Read JSON text, or its bytes in UTF-8, UTF-16 or UTF-32. Raises `PatternError`."""
        if not isinstance(text_or_bytes, str | bytes | bytearray | memoryview):
            raise TypeError(
                f"text_or_bytes must be str or bytes, not {type(text_or_bytes).__name__}; "
                "use load for a path and from_dict for a dict"
            )
        return cls._parse(files.decode(text_or_bytes))

    def to_dict(self) -> dict[str, Any]:
        """The JSON as fresh dicts and lists."""
        fields: dict[str, Any] = json.loads(self._json)
        return fields

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> Self:
        """Read what `to_dict` gives; tuples, sets, arrays and tensors may stand for lists."""
        try:
            text = json.dumps(d, default=_plain)
        except RecursionError:
            raise PatternError("d is nested deeper than the limit on rules") from None
        except (TypeError, ValueError) as error:
            raise PatternError(f"d is not a pattern: {error}") from None
        try:
            return cls._parse(text)
        except PatternError as error:
            error.line = error.column = None
            raise

    def save(self, path: files.PathLike) -> None:
        """Write indented JSON. If this fails or is interrupted, a file already at `path` stays whole."""
        data = native.indent(self._json).encode()
        files.check_size(len(data))
        with files.replacing(path) as file:
            file.write(data)

    @classmethod
    def load(cls, path: files.PathLike) -> Self:
        """Read a JSON file. Raises `PatternError`, with the file, the field, the line and the column."""
        with files.reading(path) as text:
            return cls._parse(text)

    def __eq__(self, other: object) -> bool:
        return self._json == other._json if isinstance(other, Value) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._json)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot set {name}: a {type(self).__name__} is immutable; make a new one")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"cannot delete {name}: a {type(self).__name__} is immutable")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    # A pickle holds the public class and the JSON, and so lasts as long as the file format does.
    def __getstate__(self) -> str:
        return self._json

    def __setstate__(self, state: str) -> None:
        self._read(state)


Core = TypeVar("Core", native.Pattern1d, native.Pattern2d)


class Pattern(Value, Generic[Core]):
    """A thin wrapper of a pattern in Rust."""

    __slots__ = ("_block_size", "_core", "_is_sparse")
    _block_size: int
    _core: Core
    _is_sparse: bool

    def __init__(self, *args: object, **kwargs: object) -> None:
        name = type(self).__name__
        raise TypeError(f"make a {name} with one of its constructors, such as {name}.dense(block_size)")

    def _hold(self, core: Core) -> None:
        self._fill(
            _core=core, _json=core.to_json(), _block_size=core.block_size(), _is_sparse=core.is_sparse()
        )

    @classmethod
    def _wrap(cls, core: Core) -> Self:
        pattern = object.__new__(cls)
        pattern._hold(core)
        return pattern

    @property
    def block_size(self) -> int:
        """The number of elements along a block's side, at least 1."""
        return self._block_size

    @property
    def is_sparse(self) -> bool:
        """False only for `dense`, whatever a list or a rule happens to cover."""
        return self._is_sparse

    def _combine(self, symbol: str, other: Self) -> Self:
        if not isinstance(other, Pattern) or type(other._core) is not type(self._core):
            return NotImplemented  # type: ignore[no-any-return]
        return self._wrap(self._core.combine(symbol, other._core))

    def __or__(self, other: Self) -> Self:
        return self._combine("|", other)

    def __and__(self, other: Self) -> Self:
        return self._combine("&", other)

    def __sub__(self, other: Self) -> Self:
        return self._combine("-", other)

    def __str__(self) -> str:
        return self._core.describe(None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._core.describe(8)})"

    def _repr_svg_(self) -> str:
        return pictures.as_svg([("", self._core)])


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set | range):
        return items_of("a list", value)
    # A string is refused by the reader with the field's path, and ignored under an unknown key.
    return f"<{type(value).__name__}>"
