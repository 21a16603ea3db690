"""Patterns as values: printed, compared, copied, stored and held by models."""

import copy
import io
import pickle
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from blocksparse import BlockPattern1d as L
from blocksparse import BlockPattern2d as P
from blocksparse import BlockSparseConfig, PatternError

SAVED = Path(__file__).parents[1] / "saved" / "patterns"

LISTS = BlockSparseConfig(L.from_blocks(4, [2, 0]), P.from_pairs(8, [(1, 0), (0, 0)]))
EVERY_RULE = (
    P.window(16, 2, 1)
    | P.columns(16, [0])
    | P.rows(16, [5])
    | P.random(16, 2, 7)
    | P.from_pairs(16, [(0, 7)])
) & (P.full(16) - (P.strided(16, 3, 1) & P.dense(16) & ~P.segments(16, 4)))
VALUES = [L.dense(4), LISTS.latent, P.dense(8), LISTS.time, EVERY_RULE, LISTS, BlockSparseConfig.dense(4, 8)]


def test_str_follows_burn():
    assert [str(value) for value in VALUES[:4]] == [
        "block_size=4 dense",
        "block_size=4 active_blocks=[0, 2]",
        "block_size=8 dense_lower_triangular",
        "block_size=8 active_pairs=[(0, 0), (1, 0)]",
    ]
    assert str(LISTS) == f"BlockSparseConfig {{\n  latent: {LISTS.latent}\n  time: {LISTS.time}\n}}"
    assert (
        str(~(P.full(2) - P.dense(2)) | P.rows(2, [1])) == "block_size=2 rule=~(full() - dense()) | rows([1])"
    )


def test_repr_abbreviates_and_str_does_not():
    pattern = L.from_blocks(1, range(1000))
    assert (
        repr(pattern) == "BlockPattern1d(block_size=1 active_blocks=[0, 1, 2, 3, 4, 5, 6, 7, ... 992 more])"
    )
    assert str(pattern).endswith("998, 999]")
    assert len(repr(LISTS.replace(time=P.dense(1).materialize(100)))) < 300


def test_equality_is_structural():
    assert len({*VALUES, *(type(value).from_json(value.to_json()) for value in VALUES)}) == len(VALUES)
    assert P.dense(1) != P.dense(1).materialize(4)
    assert P.dense(1) != L.dense(1)
    assert P.dense(1) != P.dense(1).to_json()


def test_replace_makes_a_new_config():
    assert LISTS.replace(time=EVERY_RULE) == BlockSparseConfig(latent=LISTS.latent, time=EVERY_RULE)
    assert LISTS.replace(latent=L.dense(1)).time is LISTS.time
    assert LISTS.replace() == LISTS


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_immutable_and_picklable(value):
    for name in ("block_size", "latent", "anything"):
        with pytest.raises(AttributeError, match="immutable"):
            setattr(value, name, 1)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert pickle.loads(pickle.dumps(value, protocol)) == value
    file = io.BytesIO()
    torch.save(value, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == value


def test_errors_cross_processes(tmp_path):
    (tmp_path / "bad.json").write_text('{"block_size": -1}')
    for name in ("bad.json", "missing.json"):
        with pytest.raises(PatternError) as raised:
            P.load(tmp_path / name)
        assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_a_model_holds_a_pattern_without_state():
    model = torch.nn.Linear(2, 2)
    model.config = LISTS
    twin = copy.deepcopy(model).double().eval()
    twin.load_state_dict(model.state_dict())
    assert twin.config == LISTS and list(twin.state_dict()) == ["weight", "bias"]


def test_notebook_picture_has_a_square_for_each_tile():
    def squares(value):
        rects = ElementTree.fromstring(value._repr_svg_()).iter("{http://www.w3.org/2000/svg}rect")
        return [(int(rect.get("y")), int(rect.get("x"))) for rect in rects if rect.get("opacity")]

    assert squares(LISTS) == [(0, 0), (0, 2), (0, 0), (1, 0)]
    assert squares(EVERY_RULE) == [tuple(tile) for tile in EVERY_RULE.grid(32).nonzero().tolist()]
    assert squares(P.from_pairs(1, [(0, 0), (2**64 - 1, 0)])) == [(0, 0)]


def test_files_saved_by_the_first_release_open():
    assert BlockSparseConfig.load(SAVED / "lists.json") == LISTS
    assert pickle.loads((SAVED / "values.pickle").read_bytes()) == VALUES
    rule = P.load(SAVED / "every_rule.json")
    assert rule == EVERY_RULE
    assert rule.materialize(12) == P.load(SAVED / "every_rule_materialized.json")
