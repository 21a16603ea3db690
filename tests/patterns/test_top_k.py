"""`TopKBlocks` as a value. What it chooses is tested with attention."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

from blocksparse import BlockPattern1d, BlockSparseConfig, PatternError, TopKBlocks
from blocksparse import BlockPattern2d as P

SAVED = Path(__file__).parents[1] / "saved/patterns"
TOP = TopKBlocks(64, 5, P.window(64, 1) | P.columns(64, [0]))
TEXT = (
    '{"block_size":64,"active_pairs":{"top_k":{"k":5,"always":'
    '{"union":[{"window":{"before":1,"after":0}},{"columns":[0]}]}}}}'
)


def test_its_json_is_the_documented_one():
    assert TOP.to_json() == TEXT
    assert TopKBlocks(8, 0).to_json() == '{"block_size":8,"active_pairs":{"top_k":{"k":0}}}'
    read = TopKBlocks.from_json(TEXT)
    assert (read.block_size, read.k, read.always) == (64, 5, TOP.always)


@pytest.mark.parametrize("top", [TOP, TopKBlocks(0, 3), TopKBlocks(4, 1, P.dense(4))])
def test_every_way_of_storing_it_gives_it_back(top, tmp_path):
    config = BlockSparseConfig(BlockPattern1d.dense(4), top)
    for value in (top, config):
        value.save(tmp_path / "value.json")
        torch.save(value, file := io.BytesIO())
        copies = [
            type(value).load(tmp_path / "value.json"),
            type(value).from_dict(value.to_dict()),
            pickle.loads(pickle.dumps(value)),
            torch.load(io.BytesIO(file.getvalue()), weights_only=True),
            copy.deepcopy(value),
        ]
        assert set(copies) == {value}
        assert "<svg" in value._repr_svg_()
    assert BlockSparseConfig.from_json(config.to_json()).time.always == top.always


def test_saved_samples_open():
    assert BlockSparseConfig.load(SAVED / "top_k.json").time == TOP
    assert P.load(SAVED / "neighborhood.json") == P.neighborhood(1, (56, 56), (7, 7))


def test_it_is_immutable_and_checks_its_arguments():
    with pytest.raises(AttributeError, match="immutable"):
        TOP.k = 3
    with pytest.raises(ValueError, match="k=-1"):
        TopKBlocks(4, -1)
    with pytest.raises(TypeError, match=r"always=.* must be a BlockPattern2d"):
        TopKBlocks(4, 1, TOP)
    with pytest.raises(PatternError, match="block_size=4 and block_size=8"):
        TopKBlocks(4, 1, P.full(8))
    with pytest.raises(TypeError):
        P.full(64) | TOP


@pytest.mark.parametrize(
    ("kind", "tiles", "message"),
    [
        (TopKBlocks, '{"union":[{"top_k":{"k":1}}]}', "only at the top"),
        (TopKBlocks, '{"top_k":{"k":1,"always":{"top_k":{"k":1}}}}', "only at the top"),
        (TopKBlocks, '{"top_k":{"k":1},"full":{}}', "two rules"),
        (TopKBlocks, '{"top_k":{"k":1,"allways":[]}}', 'unknown key "allways"'),
        (TopKBlocks, '{"top_k":{}}', 'missing key "k"'),
        (TopKBlocks, "null", "read it with BlockPattern2d"),
        (P, '{"top_k":{"k":1}}', "read it with TopKBlocks"),
    ],
)
def test_bad_json_is_refused_with_its_cause(kind, tiles, message):
    with pytest.raises(PatternError, match=message):
        kind.from_json(f'{{"block_size":4,"active_pairs":{tiles}}}')
