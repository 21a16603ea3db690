"""Check a JSON file that holds a config or a pattern, or the config of a run, and draw its blocks."""

import argparse
import contextlib
import os
import re
import shutil
import sys
from dataclasses import dataclass

from .._patterns import BlockPattern1d, BlockPattern2d, BlockSparseConfig, PatternError, files, pictures
from .._patterns.top_k import TopKBlocks, read_time
from .runs import CONFIG
from .usage import UsageError, whole_number

_ITEMS_IN_SUMMARY = 32

_Pattern = BlockPattern1d | BlockPattern2d | TopKBlocks


@dataclass(frozen=True)
class Panel:
    """A pattern and how much of it is shown."""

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
        latent, time = (describe(each, _ITEMS_IN_SUMMARY) for each in (value.latent, value.time))
        summary = f"BlockSparseConfig {{\n  latent: {latent}\n  time: {time}\n}}"
    else:
        panels = [_panel(type(value).__name__, value, arguments.length)]
        summary = describe(value, _ITEMS_IN_SUMMARY)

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


def describe(pattern: _Pattern, most_items: int) -> str:
    if not isinstance(pattern, TopKBlocks):
        return pattern._core.describe(most_items)
    always = "" if pattern.always is None else f" always=({describe(pattern.always, most_items)})"
    return f"block_size={pattern.block_size} top_k={pattern.k}{always}"


def _load(path: str) -> BlockSparseConfig | _Pattern:
    with files.reading(path) as text:
        for read in (BlockSparseConfig.from_json, read_time, BlockPattern1d.from_json):
            with contextlib.suppress(PatternError):
                return read(text)
        # The file is none of them. Its keys tell whose complaint will help.
        if re.search(r'"(latent|time)"', text, re.IGNORECASE):
            return BlockSparseConfig.from_json(text)
        if re.search(r'"active.?block', text, re.IGNORECASE):
            return BlockPattern1d.from_json(text)
        return read_time(text)


def _panel(name: str, pattern: _Pattern, length: int | None) -> Panel:
    if isinstance(pattern, TopKBlocks):
        return _panel(f"{name}, without each query's {pattern.k} chosen blocks", pattern._fixed, length)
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
    return Panel(pattern, blocks, f"{name}: density {percent} ({counts})")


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
