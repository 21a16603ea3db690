"""Draws patterns as text and as SVG."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._native import patterns as native

COLOUR = "#1f5fa8"
BACKGROUND = "#eef1f5"

# A rule or `dense` has no size of its own, and one huge index must not make a picture endless.
_USUAL_BLOCKS = 32
_MOST_DEFAULT_BLOCKS = 4096


@dataclass(frozen=True)
class Picture:
    shares: NDArray[np.float64]
    """`[rows, cols]`: the share of each cell's blocks that are on. A 1-D pattern has one row."""
    blocks: int
    """The number of blocks across."""
    step: int
    """The number of blocks across one cell; the last cell may have fewer."""


def default_blocks(pattern: native.Pattern1d | native.Pattern2d) -> int:
    """Enough blocks to show all that a pattern lists."""
    largest = pattern.largest_index()
    listed = 0 if largest is None else min(largest + 1, _MOST_DEFAULT_BLOCKS)
    return listed if listed and pattern.is_list() else max(listed, _USUAL_BLOCKS)


def draw(pattern: native.Pattern1d | native.Pattern2d, blocks: int, most_cells: int) -> Picture:
    """The first `blocks` blocks, in at most `most_cells` cells across."""
    step = -(-blocks // most_cells)
    edges = [*range(0, blocks, step), blocks]
    widths = np.diff(edges)
    if isinstance(pattern, native.Pattern1d):
        return Picture((_covered(pattern.block_runs(blocks), edges) / widths)[None], blocks, step)
    bands = [_covered(pattern.layout(top, min(top + step, blocks), blocks)[1], edges) for top in edges[:-1]]
    return Picture(np.array(bands) / widths / widths[:, None], blocks, step)


def _covered(runs: NDArray[np.uint64], edges: list[int]) -> NDArray[np.int64]:
    """How much of the runs, which may overlap, lies between each two edges."""
    at = np.array(edges, np.int64)

    def distance_past(points: NDArray[np.int64]) -> NDArray[np.int64]:
        points = np.sort(points)
        passed = np.searchsorted(points, at)
        return passed * at - np.concatenate([[0], points.cumsum()])[passed]  # type: ignore[no-any-return]

    starts, ends = runs.view(np.int64).T
    return np.diff(distance_past(starts) - distance_past(ends))


def as_text(picture: Picture, ascii_only: bool) -> str:
    """Two characters make a square cell. Only an empty cell looks empty, and only a full one full."""
    glyphs = (". ", "--", "++", "**", "##") if ascii_only else ("· ", "░░", "▒▒", "▓▓", "██")
    levels = np.where(picture.shares == 1, 4, np.ceil(3 * picture.shares).astype(int))
    return "\n".join("".join(glyphs[level] for level in row).rstrip() for row in levels)


def opacity(picture: Picture) -> NDArray[np.float64]:
    """The shares, lifted so that a single block in a large cell still shows."""
    return np.where(picture.shares > 0, 0.25 + 0.75 * picture.shares, 0.0)


def as_svg(panels: Sequence[tuple[str, native.Pattern1d | native.Pattern2d]]) -> str:
    """Patterns one above the other, each under its caption."""
    side, line, letter = 256, 20, 7.3
    parts, top, width = [], 0.0, side
    for label, pattern in panels:
        picture = draw(pattern, default_blocks(pattern), most_cells=64)
        text = label + pattern.describe(4)
        text = text if len(text) <= 100 else text[:97] + "..."
        caption = f"{text} (first {picture.blocks} blocks)"
        width = max(width, round(letter * len(caption)))
        rows, cols = picture.shares.shape
        height = side if isinstance(pattern, native.Pattern2d) else 16
        parts.append(f'<text x="8" y="{top + line}">{html.escape(caption)}</text>')
        parts.append(
            f'<g transform="translate(8 {top + line + 8}) scale({side / cols:g} {height / rows:g})">'
        )
        parts.append(f'<rect width="{cols}" height="{rows}" fill="{BACKGROUND}"/><g fill="{COLOUR}">')
        parts += [
            f'<rect x="{col}" y="{row}" width=".92" height=".92" opacity="{share:.2g}"/>'
            for (row, col), share in np.ndenumerate(opacity(picture))
            if share
        ]
        parts.append("</g></g>")
        top += line + 8 + height
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width + 16}" height="{top + 8}" '
        'font-family="monospace" font-size="12"><rect width="100%" height="100%" fill="white"/>'
        f"{''.join(parts)}</svg>"
    )
