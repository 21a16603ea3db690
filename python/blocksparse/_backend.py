"""The `backend` argument that every compute function takes, and what happens when Rust cannot run a call."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

import torch

BACKENDS = ("auto", "native", "torch")

_LIBRARY_FOLDERS = tuple(str(Path(file).parent / "_")[:-1] for file in (__file__, torch.__file__))


class UnsupportedError(RuntimeError):
    """`backend="native"` was asked for a call that the Rust core cannot run."""

    __module__ = "blocksparse"


class FallbackWarning(UserWarning):
    """`backend="auto"` ran a CPU call in plain torch; the message says what stopped the Rust core."""

    __module__ = "blocksparse"


def check_backend(backend: str, choices: Sequence[str] = BACKENDS) -> None:
    if backend not in choices:
        raise ValueError(f"backend={backend!r} is unknown; use one of {', '.join(map(repr, choices))}")


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside this package and torch, and its `stacklevel` as seen from the caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame, level = frame.f_back, level + 1
    return frame, level


def fall_back(function: str, cause: str, backend: str) -> None:
    """Raise if a back end was asked for by name; otherwise warn, which Python shows once per cause and calling line."""
    if manner := {"native": "natively", "parallel": "in parallel"}.get(backend):
        raise UnsupportedError(f'{function} cannot run {manner}: {cause}. Use backend="auto" or "torch".')
    warnings.warn(
        f'{function} runs in plain torch: {cause}. Pass backend="torch" to silence this.',
        FallbackWarning,
        stacklevel=user_frame()[1],
    )
