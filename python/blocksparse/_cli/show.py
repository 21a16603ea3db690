"""Check a JSON file that holds a config or a pattern, or the config of a run, and draw its blocks."""

import argparse
import contextlib
import os
import re
import shutil
import sys
from dataclasses import dataclass

from .._patterns import BlockPattern1d, BlockPattern2d, BlockSparseConfig, PatternError, files, pictures
from .runs import CONFIG
from .usage import UsageError, whole_number

_ITEMS_IN_SUMMARY = 32


@dataclass(frozen=True)
class Panel:
    """A pattern and how much of it is shown."""

    name: str
    pattern: BlockPattern1d | BlockPattern2d
    blocks: int
    caption: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a config, a 1-D or 2-D pattern, or the folder of a run")
    parser.add_argument(
        "--length",
        type=whole_number(1),
        metavar="N",
        help="tokens to show, or elements of a 1-D pattern (default: all that a list holds, or 32 blocks)",
    )
    parser.add_argument("--png", metavar="OUT", help="also write the picture to this file (needs matplotlib)")


def run(arguments: argparse.Namespace) -> None:
    value = _load(os.path.join(arguments.file, CONFIG) if os.path.isdir(arguments.file) else arguments.file)
    if isinstance(value, BlockSparseConfig):
        panels = [_panel("latent", value.latent, None), _panel("time", value.time, arguments.length)]
        lines = [f"  {panel.name}: {panel.pattern._core.describe(_ITEMS_IN_SUMMARY)}\n" for panel in panels]
        summary = f"BlockSparseConfig {{\n{''.join(lines)}}}"
    else:
        panels = [_panel(type(value).__name__, value, arguments.length)]
        summary = value._core.describe(_ITEMS_IN_SUMMARY)

    # Nothing is printed until nothing can fail.
    try:
        sections = [summary, *map(_as_text, panels)]
        if arguments.png is not None:
            _write_png(panels, arguments.png)
            sections.append(f"wrote {arguments.png}")
    except (MemoryError, PatternError) as error:
        cause = "there is not enough memory" if isinstance(error, MemoryError) else error
        raise UsageError(
            f"cannot draw {panels[-1].blocks} blocks: {cause}; pass a smaller --length"
        ) from None
    print("\n\n".join(sections))


def _load(path: str) -> BlockSparseConfig | BlockPattern2d | BlockPattern1d:
    with files.reading(path) as text:
        for kind in (BlockSparseConfig, BlockPattern2d, BlockPattern1d):
            with contextlib.suppress(PatternError):
                return kind.from_json(text)
        # The file is none of the three. Its keys tell whose complaint will help.
        if re.search(r'"(latent|time)"', text, re.IGNORECASE):
            return BlockSparseConfig.from_json(text)
        if re.search(r'"active.?block', text, re.IGNORECASE):
            return BlockPattern1d.from_json(text)
        return BlockPattern2d.from_json(text)


def _panel(name: str, pattern: BlockPattern1d | BlockPattern2d, length: int | None) -> Panel:
    size = pattern.block_size
    blocks = pictures.default_blocks(pattern._core) if length is None else -(-length // size)
    length = length or blocks * size
    if isinstance(pattern, BlockPattern1d):
        active = sum(end - start for start, end in pattern._core.block_runs(blocks).tolist())
        share, counts = active / blocks, f"{active} of {blocks} blocks, {length} elements"
    else:
        try:
            active = pattern._core.count(blocks)
        except PatternError as error:
            raise UsageError(f"--length {length} is {blocks} blocks: {error}") from None
        share, counts = active / blocks**2, f"{active} of {blocks} x {blocks} tiles, {length} tokens"
    percent = f"{share:.1%}" if share == 0 or share >= 0.001 else f"{100 * share:.2g}%"
    return Panel(name, pattern, blocks, f"{name}: density {percent} ({counts})")


def _as_text(panel: Panel) -> str:
    cells = min(max(shutil.get_terminal_size().columns // 2, 8), 64)
    picture = pictures.draw(panel.pattern._core, panel.blocks, cells)
    notes = ["queries run down, keys across"] if isinstance(panel.pattern, BlockPattern2d) else []
    if picture.step > 1:
        notes.append(f"a cell is {picture.step} blocks wide, shaded by the share that is on")
    ascii_only = not (sys.stdout.encoding or "utf-8").lower().startswith("utf")
    return "\n".join(filter(None, [panel.caption, "; ".join(notes), pictures.as_text(picture, ascii_only)]))


def _write_png(panels: list[Panel], path: str) -> None:
    try:
        from . import png
    except ImportError as error:
        raise UsageError(
            f"--png needs matplotlib; install the extra blocksparse-torch[plot] ({error})"
        ) from None
    try:
        png.write(path, [(panel.caption, panel.pattern, panel.blocks) for panel in panels])
    except OSError as error:
        raise UsageError(f"--png {path}: cannot write the file: {error.strerror}") from None
