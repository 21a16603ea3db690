import itertools
import json
import warnings
from pathlib import Path

import pytest
import torch

from blocksparse import PatternError, deepspeed

# Configs with the layouts that DeepSpeed's own classes gave for them in February 2025.
CASES = json.loads(Path(__file__).with_name("deepspeed_layouts.json").read_text())


def drawn(pattern, blocks):
    return ["".join("01"[on] for on in row) for row in pattern.grid(blocks).tolist()]


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_layouts_are_deepspeeds(case):
    config = case["config"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patterns = deepspeed.load(config, heads=case["heads"], seq_len=case["seq_len"])
    assert [drawn(pattern, len(case["layout"][0])) for pattern in patterns] == case["layout"]
    assert {pattern.block_size for pattern in patterns} == {config.get("block", 16)}
    was_ignored = config.get("mode") == "bslongformer" and "attention" in config
    assert ["JSON reader ignored" in str(warning.message) for warning in caught] == [True] * was_ignored


@pytest.mark.parametrize("attention", ["bidirectional", "unidirectional"])
@pytest.mark.parametrize(("window", "group"), [(1, 1), (3, 1), (4, 2), (6, 3), (4, 4)])
def test_fixed_layouts_at_every_length_and_head(attention, window, group):
    heads, one_way = window // group, attention == "unidirectional"
    config = {"block": 1, "attention": attention, "num_local_blocks": window, "num_global_blocks": group}
    config |= {"different_layout_per_head": True, "num_different_global_patterns": heads}
    for blocks, head in itertools.product(range(1, 15), range(heads)):
        expected = torch.zeros(blocks, blocks, dtype=torch.bool)
        for start in range(0, blocks, window):
            expected[start : start + window, start : start + window] = True
        expected = expected.tril() if one_way else expected
        for start in range(0, blocks, window):
            first = min(start + window - (1 + head) * group, blocks - group)
            expected[first if one_way else 0 :, first : first + group] = True
        assert torch.equal(deepspeed.load(config, heads=heads, seq_len=blocks)[head].grid(blocks), expected)


@pytest.mark.parametrize(
    ("config", "rows"),
    [
        ({"mode": "local"}, "1000 1100 0110 0011"),
        ({"mode": "local", "attention": "bidirectional"}, "1100 1110 0111 0011"),
        ({"mode": "local", "num_sliding_window_blocks": 4}, "1000 1100 1110 0111"),
        ({"mode": "local", "num_sliding_window_blocks": 1}, "1000 0100 0010 0001"),
        ({"mode": "bslongformer", "global_block_indices": [0, -1]}, "11111 11101 11111 10111 11111"),
        (
            {"mode": "variable", "local_window_blocks": [1], "global_block_indices": [-3]}
            | {"global_block_end_indices": [-1], "attention": "unidirectional"},
            "1000 0110 0110 0111",
        ),
        ({"attention": "unidirectional", "num_local_blocks": 6, "num_global_blocks": 3}, "10 11"),
    ],
)
def test_local_windows_and_blocks_counted_from_the_end(config, rows):
    blocks = len(rows.split())
    assert drawn(deepspeed.load(config, heads=1, seq_len=16 * blocks)[0], blocks) == rows.split()


def test_a_neox_config_is_told_what_to_pass():
    config = {
        "attention_config": [[["local", "global"], "all"]],
        "sparsity_config": {"block": 16, "num_local_blocks": 32},
    }
    section = {"mode": "local", "block": 16, "num_sliding_window_blocks": 32}
    with pytest.raises(PatternError, match="GPT-NeoX") as refusal:
        deepspeed.load(config, heads=1, seq_len=2048)
    assert json.dumps(section) in str(refusal.value)
    assert deepspeed.load(section, heads=1, seq_len=2048)[0].iter_cols(32, 128) == list(range(16, 33))
    with pytest.warns(UserWarning, match='Did you mean "num_sliding_window_blocks"'):
        deepspeed.load({"mode": "local", "num_local_blocks": 32}, heads=1, seq_len=2048)


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "ds.json", "wb") as file:
        file.truncate(200_000_000)
    with pytest.raises(PatternError, match="limit of 4 MiB"):
        deepspeed.load(tmp_path / "ds.json", heads=1, seq_len=16)


def test_overlapping_groups_and_equal_heads_are_listed_once():
    config = {"mode": "bslongformer", "block": 1, "different_layout_per_head": True}
    config |= {"global_block_indices": [1] * 10_000, "global_block_end_indices": [50_000] * 10_000}
    patterns = deepspeed.load(config, heads=10_000, seq_len=60_000)
    assert patterns[-1].iter_cols(59_999, 60_000) == [*range(1, 50_000), 59_998, 59_999]


def test_a_file_a_whole_config_and_a_section_agree(tmp_path):
    section = {"mode": "bslongformer", "block": 8.0, "unknown": 1, "num_local_blocks": "unused"}
    whole = {"train_batch_size": 8, "sparse_attention": section}
    (tmp_path / "ds.json").write_text(json.dumps(whole), encoding="utf-16")
    loaded = [
        deepspeed.load(config, heads=3, seq_len=64) for config in (section, whole, tmp_path / "ds.json")
    ]
    assert loaded[0] == loaded[1] == loaded[2] == [loaded[0][0]] * 3


@pytest.mark.parametrize("mode", ["variable", "bigbird"])
def test_random_blocks_warn_and_follow_the_seed(mode):
    def load(seed=0, **options):
        with pytest.warns(UserWarning, match="master_layout"):
            config = {"mode": mode, "num_random_blocks": 3, **options}
            return [p.grid(40) for p in deepspeed.load(config, heads=2, seq_len=640, seed=seed)]

    plain = deepspeed.load({"mode": mode}, heads=1, seq_len=640)[0].grid(40)
    first, second = load()
    assert torch.equal(first, second) and torch.equal(first, load()[0]) and (first >= plain).all()
    added = first & ~plain
    assert added.sum(1).max() == 3 and added.triu(1).any() and added.tril(-1).any()
    assert not torch.equal(first, load(seed=1)[0])
    assert not torch.equal(*load(different_layout_per_head=True))


def test_unidirectional_bigbird_draws_from_the_past():
    config = {"mode": "bigbird", "attention": "unidirectional", "num_random_blocks": 6}
    with pytest.warns(UserWarning):
        grid = deepspeed.load(config, heads=1, seq_len=320)[0].grid(20)
    assert not grid.triu(1).any() and (grid.sum(1) >= torch.arange(1, 21).clamp(max=6)).all()


def test_a_key_in_other_letter_case_is_ignored_aloud():
    with pytest.warns(UserWarning, match='Did you mean "block"'):
        assert deepspeed.load({"mode": "dense", "Block": 8}, heads=1, seq_len=16)[0].block_size == 16


def test_long_layouts_stay_small():
    (pattern,) = deepspeed.load({"attention": "unidirectional"}, heads=1, seq_len=2**18)
    assert len(pattern.to_json()) < 50_000 and pattern.iter_cols(9, 2**14) == [3, 7, 8, 9]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"train_batch_size": 8}, 'no "sparse_attention" section'),
        ({"sparse_attention": None}, "sparse_attention: expected an object"),
        ({"sparse_attention": {"mode": "sliding"}}, "sparse_attention.mode: 'sliding' is unknown"),
        ({"attention": "causal"}, "attention: 'causal'"),
        ({"block": 0}, "block: 0"),
        ({"block": "auto"}, "block: 'auto'"),
        ({"block": 48}, "seq_len=128 is not a multiple"),
        ({"different_layout_per_head": "false"}, "true or false"),
        ({"num_global_blocks": 3}, "must divide"),
        ({"num_different_global_patterns": 5, "different_layout_per_head": True}, "at most"),
        ({"num_different_global_patterns": 2}, "needs different_layout_per_head"),
        ({"horizontal_global_attention": True, "attention": "unidirectional"}, "bidirectional"),
        ({"mode": "variable", "local_window_blocks": []}, "at least one size"),
        ({"mode": "variable", "global_block_indices": [-9]}, "global_block_indices.*-8 or more"),
        ({"mode": "variable", "global_block_indices": [True]}, "global_block_indices"),
        ({"deepspeed": {"sparse_attention": {}}}, r'pass config\["deepspeed"\]'),
        ({"sparse-attention": {}}, 'did you mean "sparse_attention"'),
        (
            {"attention-config": [[["sparse_fixed"], 12]]},
            'NeoX.*"mode": "fixed", "attention": "unidirectional"',
        ),
        ({"attention_config": [[["global"], 12]], "sparsity_config": {}}, "NeoX.*dense causal"),
        ({"mode": "variable", "global_block_end_indices": [0]}, "later end"),
        ({"mode": "bslongformer", "global_block_end_indices": [1, 2]}, "later end"),
    ],
)
def test_bad_configs(config, message):
    with pytest.raises(PatternError, match=message):
        deepspeed.load(config, heads=2, seq_len=128)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"block": 16 // x\n}', "line 2, column 13"),
        ('{"block":8,"block":16}', "duplicate"),
        ("[]", "object"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(PatternError, match=rf"ds\.json: .*{message}"):
        deepspeed.load(tmp_path / "ds.json", heads=1, seq_len=16)


def test_bad_arguments():
    with pytest.raises(ValueError, match="heads=0"):
        deepspeed.load({}, heads=0, seq_len=16)
    with pytest.raises(TypeError, match="config=3"):
        deepspeed.load(3, heads=1, seq_len=16)
