"""The folder that holds a training run: reading it, and writing it so that no earlier run is lost."""

import contextlib
import hashlib
import io
import itertools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._patterns import BlockSparseConfig
from ..demo import ByteModel
from .usage import UsageError, first_sentence

CONFIG, WEIGHTS, PROGRESS = "config.json", "weights.pt", "training.pt"
_VERSION = 1


@dataclass(frozen=True)
class Progress:
    """What `--resume` needs beside the weights. The fields are the keys of the file."""

    steps: int
    seed: int
    text: str | None  # An absolute path, or None for the default text.
    text_digest: str
    processes: int
    trainer: dict[str, Any]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def load_model(folder: Path, backend: str = "auto") -> ByteModel:
    if not (folder / WEIGHTS).is_file():
        raise UsageError(f"{folder}: there is no {WEIGHTS} there; give a folder that `train --out` wrote")
    model = ByteModel(BlockSparseConfig.load(folder / CONFIG), backend=backend)
    with reading(folder / WEIGHTS):
        model.load_state_dict(_load(folder / WEIGHTS))
    return model


def load_progress(folder: Path) -> Progress | None:
    """None for a folder that holds weights alone, as version 0.1 wrote them."""
    if not (folder / PROGRESS).exists():
        return None
    with reading(folder / PROGRESS):
        saved = _load(folder / PROGRESS)
        if (version := saved.pop("version")) != _VERSION:
            raise UsageError(f"{folder / PROGRESS}: its version, {version}, needs a newer blocksparse")
        if saved.pop("weights_digest") != digest((folder / WEIGHTS).read_bytes()):
            raise UsageError(
                f"{folder / PROGRESS} belongs to other weights than {WEIGHTS}; remove it to go on from "
                "those weights with a new optimizer"
            )
        return Progress(**saved)


def _load(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a damaged file makes torch raise into one message."""
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        raise UsageError(
            f"{path}: the file is damaged, or `train` did not write it ({first_sentence(error)})"
        ) from None


def prepare(folder: Path) -> None:
    """Find out now, not after the training, whether the folder can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"--out {folder}: cannot write to a folder there: {error.strerror}") from None


def save(folder: Path, model: ByteModel, progress: Progress, *, keep_earlier: bool) -> Path | None:
    """Writes the run, or else changes nothing. Returns where the earlier run now is, if it was kept."""
    weights = _serialised({name: tensor.cpu() for name, tensor in model.state_dict().items()})
    state = _serialised({"version": _VERSION, "weights_digest": digest(weights), **vars(progress)})
    try:
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as name:
            drafts = Path(name)
            model.config.save(drafts / CONFIG)
            _write(drafts / WEIGHTS, weights)
            _write(drafts / PROGRESS, state)
            return _swap_in(drafts, folder, keep_earlier)
    except OSError as error:
        raise UsageError(f"--out {folder}: cannot write the files: {error.strerror}") from None


def _serialised(value: object) -> bytes:
    # Writing to a file, torch.save would report a full disk as an obscure RuntimeError.
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _write(path: Path, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _swap_in(drafts: Path, folder: Path, keep_earlier: bool) -> Path | None:
    """Only the run's own files move, since the folder may hold others of the user's."""
    names = (CONFIG, WEIGHTS, PROGRESS)
    earlier = [name for name in names if os.path.lexists(folder / name)]
    places = (folder / f"earlier-{number}" for number in itertools.count(1))
    aside = next(place for place in places if not os.path.lexists(place))
    with contextlib.ExitStack() as undo:
        if earlier:
            aside.mkdir()
            undo.callback(aside.rmdir)
        moves = [(folder / name, aside / name) for name in earlier]
        for source, target in moves + [(drafts / name, folder / name) for name in names]:
            os.replace(source, target)
            undo.callback(os.replace, target, source)
        undo.pop_all()
    if earlier and not keep_earlier:
        os.replace(aside, drafts / "replaced")  # It is removed with the drafts.
    return aside if earlier and keep_earlier else None
