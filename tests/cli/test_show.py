import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from blocksparse import BlockPattern1d as L
from blocksparse import BlockPattern2d as P
from blocksparse import BlockSparseConfig, TopKBlocks
from blocksparse._cli import main
from blocksparse._patterns import pictures

CONFIG = BlockSparseConfig(L.from_blocks(4, [0, 2]), P.window(8, 1) | P.columns(8, [0]))


@pytest.fixture
def show(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(value, *options):
        (tmp_path / "in.json").write_text(value if isinstance(value, str) else value.to_json())
        return main(["show", "in.json", *options]), *capsys.readouterr()

    return run


def test_config(show):
    status, out, err = show(CONFIG, "--length", "30")
    assert (status, err) == (0, "")
    assert out.startswith(str(CONFIG))
    assert "latent: density 66.7% (2 of 3 blocks, 12 elements)\n██· ██\n" in out
    assert "time: density 56.2% (9 of 4 x 4 tiles, 30 tokens)" in out
    assert out.endswith("██· · ·\n████· ·\n██████·\n██· ████\n")


def test_chosen_blocks_are_named_and_the_fixed_ones_drawn(show):
    top = TopKBlocks(8, 5, P.columns(8, [0]))
    for value in (top, CONFIG.replace(time=top)):
        status, out, _ = show(value, "--length", "24")
        assert status == 0 and out.startswith(str(value)) and "query's 5 chosen blocks" in out
        assert out.endswith("██· ·\n████·\n██· ██\n")
    assert "(9 of 9 x 9 tiles" in show(P.neighborhood(1, (3, 3), (1, 1)), "--length", "9")[1]


def test_either_pattern_alone(show):
    assert "(1 of 2 blocks, 8 elements)" in show(CONFIG.latent, "--length", "8")[1]
    assert "(1 of 6 x 6 tiles, 12 tokens)" in show(P.from_pairs(2, [(1, 5)]))[1]
    assert "(0 of 32 x 32 tiles" in show(P.from_pairs(2, []))[1]


@pytest.mark.parametrize(
    ("value", "options"),
    [
        (P.window(1, 3), ["--length", "1000000"]),
        (P.from_pairs(2**64 - 1, [(0, 2**64 - 1)]), []),
        (P.dense(1).materialize(300), []),
        (L.from_blocks(1, [5, 2**62]), ["--length", str(2**63 - 1)]),
    ],
    ids=["long", "huge index", "long list", "huge 1-D"],
)
def test_large_patterns_fit_the_terminal(show, value, options):
    status, out, _ = show(value, *options)
    assert status == 0 and len(out) < 4500 and "shaded" in out


def test_a_cell_holds_the_share_of_its_tiles():
    pattern = P.random(1, 3, seed=0) | P.rows(1, [4])
    grid, cells = pattern.grid(11).double(), [slice(start, start + 3) for start in range(0, 11, 3)]
    expected = [[grid[rows, cols].mean() for cols in cells] for rows in cells]
    np.testing.assert_allclose(pictures.draw(pattern._core, 11, most_cells=4).shares, expected)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", [], "in.json: line 1, column 1: the text is empty"),
        (
            '{"block_size":4,"active_block":[0]}',
            [],
            'unknown key "active_block", and missing key "active_blocks"',
        ),
        ('{"block_size":4,"active_blocks":[-1]}', [], "active_blocks[0]"),
        ('{"block_size":4,"active_pairs":[1]}', [], "active_pairs[0]"),
        ('{"latent":{"block_size":4}}', [], 'missing key "time"'),
        (CONFIG, ["--length", str(10**15)], "--length"),
        (CONFIG, ["--png", "nowhere/out.png"], "--png nowhere/out.png"),
    ],
)
def test_bad_input_gives_one_message_and_status_2(show, text, options, message):
    status, out, err = show(text, *options)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_png_shows_the_tiles(show):
    image = pytest.importorskip("matplotlib.image")

    def blue(value):
        assert show(value, "--length", "8", "--png", "out.png")[0] == 0
        red, _, blue, _ = np.moveaxis(image.imread("out.png"), -1, 0)
        return (blue - red > 0.4).sum()

    assert blue(P.dense(2)) / blue(P.full(2)) == pytest.approx(10 / 16, abs=0.01)
    assert blue(CONFIG) > blue(CONFIG.replace(latent=L.from_blocks(4, [])))


def test_png_without_matplotlib_names_the_extra(show, monkeypatch):
    monkeypatch.delitem(sys.modules, "blocksparse._cli.png", raising=False)
    monkeypatch.delattr("blocksparse._cli.png", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.colors", None)
    status, _, err = show(CONFIG, "--png", "out.png")
    assert status == 2 and "blocksparse-torch[plot]" in err


def test_as_a_module_on_an_ascii_terminal(tmp_path, monkeypatch):
    P.dense(1).save(tmp_path / "dense.json")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "blocksparse", "show", tmp_path / "dense.json", "--length", "2"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.endswith("##.\n####\n")


@pytest.mark.parametrize(
    ("place", "error"),
    [("draw", MemoryError()), ("default_blocks", RuntimeError("DefaultCPUAllocator: can't allocate memory"))],
)
def test_a_lack_of_memory_gives_one_message_and_status_2(show, monkeypatch, place, error):
    monkeypatch.setattr(pictures, place, mock.Mock(side_effect=error))
    status, out, err = show(P.strided(1, 2))
    assert (status, out, err.count("\n")) == (2, "", 1) and "not enough memory" in err
