"""Check a JSON file that holds a config or a pattern, and draw its blocks."""

import argparse
import contextlib
import re
import shutil
import sys
from dataclasses import dataclass

from .._patterns import BlockPattern1d, BlockPattern2d, BlockSparseConfig, PatternError, files, pictures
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
    parser.add_argument("file", metavar="FILE", help="a config, a 1-D pattern or a 2-D pattern")
    parser.add_argument(
        "--length",
        type=whole_number(1),
        metavar="N",
        help="tokens to show, or elements of a 1-D pattern (default: all that a list holds, or 32 blocks)",
    )
    parser.add_argument("--png", metavar="OUT", help="also write the picture to this file (needs matplotlib)")


def run(arguments: argparse.Namespace) -> None:
    value = _load(arguments.file)
    if isinstance(value, BlockSparseConfig):
        panels = [_panel("latent", value.latent, None), _panel("time", value.time, arguments.length)]
        lines = [f"  {panel.name}: {panel.pattern._core.describe(_ITEMS_IN_SUMMARY)}\n" for panel in panels]
        summary = f"BlockSparseConfig {{\n{''.join(lines)}}}"
    else:
        panels = [_panel(type(value).__name__, value, arguments.length)]
        summary = value._core.describe(_ITEMS_IN_SUMMARY)

    # Nothing is printed until nothing can fail.
    sections = [summary, *map(_as_text, panels)]
    if arguments.png is not None:
        _write_png(panels, arguments.png)
        sections.append(f"wrote {arguments.png}")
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
        from matplotlib.colors import LinearSegmentedColormap
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise UsageError(
            '--png needs matplotlib, from the plot extra: pip install "blocksparse-torch[plot]"'
        ) from None

    heights = [5.6 if isinstance(panel.pattern, BlockPattern2d) else 0.35 for panel in panels]
    figure = Figure(figsize=(6.4, sum(heights) + 0.85 * len(panels)), dpi=150, layout="constrained")
    colours = LinearSegmentedColormap.from_list("blocks", [pictures.BACKGROUND, pictures.COLOUR])
    grid = figure.add_gridspec(len(panels), height_ratios=heights)
    for row, panel in enumerate(panels):
        axes = figure.add_subplot(grid[row])
        picture = pictures.draw(panel.pattern._core, panel.blocks, most_cells=512)
        # Block i is centred on i. The last cell may reach past the end, and is cut by the limits.
        end, reach = panel.blocks - 0.5, picture.shares.shape[1] * picture.step - 0.5
        borders = [block + 0.5 for block in range(panel.blocks - 1)] if panel.blocks <= 64 else []
        square = isinstance(panel.pattern, BlockPattern2d)
        extent = (-0.5, reach, reach if square else 0.5, -0.5)
        image = pictures.opacity(picture)
        axes.imshow(image, colours, vmin=0, vmax=1, extent=extent, aspect="auto", interpolation="nearest")
        axes.set(xlim=(-0.5, end), xlabel="key block" if square else "block")
        axes.set_title(panel.caption, fontsize=10)
        axes.spines[:].set_visible(False)  # A frame would hide a thin first row or column.
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        for border in borders:
            axes.axvline(border, color="white", linewidth=0.6)
            if square:
                axes.axhline(border, color="white", linewidth=0.6)
        if square:
            axes.set(ylim=(end, -0.5), ylabel="query block", box_aspect=1)
            axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        else:
            axes.set_yticks([])
    try:
        with files.replacing(path) as file:
            figure.savefig(file, format="png")
    except OSError as error:
        raise UsageError(f"--png {path}: cannot write the file: {error.strerror}") from None
