"""Draws patterns with axes. Only `show --png` imports this, since matplotlib is optional."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .._patterns import BlockPattern1d, BlockPattern2d, files, pictures

_COLOURS = LinearSegmentedColormap.from_list("blocks", [pictures.BACKGROUND, pictures.COLOUR])
_MOST_BLOCKS_WITH_BORDERS = 64


def write(path: str, panels: Sequence[tuple[str, BlockPattern1d | BlockPattern2d, int]]) -> None:
    """Each panel is a caption, a pattern and the number of its blocks to draw."""
    inches = [5.6 if isinstance(pattern, BlockPattern2d) else 0.35 for _, pattern, _ in panels]
    figure = Figure(figsize=(6.4, sum(inches) + 0.85 * len(panels)), dpi=150, layout="constrained")
    grid = figure.add_gridspec(len(panels), height_ratios=inches)
    for row, panel in enumerate(panels):
        _draw(figure.add_subplot(grid[row]), *panel)
    with files.replacing(path) as file:
        figure.savefig(file, format="png")


def _draw(axes: Axes, caption: str, pattern: BlockPattern1d | BlockPattern2d, blocks: int) -> None:
    picture = pictures.draw(pattern._core, blocks, most_cells=512)
    square = isinstance(pattern, BlockPattern2d)
    # Block i is centred on i. The last cell may reach past the end, and is cut by the limits.
    end, reach = blocks - 0.5, picture.shares.shape[1] * picture.step - 0.5
    extent = (-0.5, reach, reach if square else 0.5, -0.5)
    image = pictures.opacity(picture)
    axes.imshow(image, _COLOURS, vmin=0, vmax=1, extent=extent, aspect="auto", interpolation="nearest")

    for border in range(1, blocks) if blocks <= _MOST_BLOCKS_WITH_BORDERS else ():
        axes.axvline(border - 0.5, color="white", linewidth=0.6)
        if square:
            axes.axhline(border - 0.5, color="white", linewidth=0.6)
    axes.set_title(caption, fontsize=10)
    axes.spines[:].set_visible(False)  # A frame would hide a thin first row or column.
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    if square:
        axes.set(xlim=(-0.5, end), ylim=(end, -0.5), xlabel="key block", ylabel="query block", box_aspect=1)
    else:
        axes.set(xlim=(-0.5, end), xlabel="block", yticks=[])
