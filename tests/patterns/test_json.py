import json
import os
import random
import stat
import threading

import numpy as np
import pytest
import torch
from hypothesis import given

from blocksparse import BlockPattern1d as L
from blocksparse import BlockPattern2d as P
from blocksparse import BlockSparseConfig, PatternError
from pattern_models import patterns, seeded

BURN = (
    '{"latent":{"block_size":4,"active_blocks":[0,2]},"time":{"block_size":8,"active_pairs":[[0,0],[1,0]]}}'
)
CONFIG = BlockSparseConfig(L.from_blocks(4, [2, 0, 2]), P.from_pairs(8, [(1, 0), (0, 0)]))


def test_text_is_what_burn_writes():
    assert CONFIG.to_json() == BURN
    assert L.dense(4).to_json() == '{"block_size":4,"active_blocks":null}'
    assert P.dense(4).to_json() == '{"block_size":4,"active_pairs":null}'
    assert (P.window(64, 7) | P.columns(64, [0])).to_json() == (
        '{"block_size":64,"active_pairs":{"union":[{"window":{"before":7,"after":0}},{"columns":[0]}]}}'
    )


@seeded
@given(patterns)
def test_round_trips(pattern):
    assert P.from_json(pattern.to_json()) == P.from_dict(pattern.to_dict()) == pattern
    assert P.from_json(json.dumps(pattern.to_dict(), indent=1, sort_keys=True)) == pattern


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_files_as_people_save_them(tmp_path, encoding, mark):
    text = mark + (
        '{\r\n\t"time": {"active_pairs": [[1, 0], [0.0, 0], [1, 0]], "block_size": 8.0, "note": "café"},\r\n'
        '\t"latent": {"active_blocks": [2, -0], "block_size": 4e0}, "extra": [{"time": 1}]\r\n}\r\n'
    )
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert BlockSparseConfig.load(tmp_path / "config.json") == BlockSparseConfig.from_json(text) == CONFIG


def test_what_may_be_left_out():
    assert L.from_json('{"block_size":4}') == L.dense(4)
    assert P.from_json(b'{"block_size":4,"active_pairs":{"window":{"before":2},"note":1}}') == P.window(4, 2)
    assert P.from_json('{"block_size":4,"active_pairs":{"strided":{"stride":2}}}') == P.strided(4, 2)
    assert L.from_json('{"block_size":4,"active_blocks":[]}') == L.from_blocks(4, [])


def rule(text):
    return P, f'{{"block_size":4,"active_pairs":{text}}}'


REJECTED = {
    "misspelt key": (L, '{"block_size":4,"active_block":[0]}', 'unknown key "active_block"'),
    "2-D read as 1-D": (L, P.dense(4).to_json(), 'unknown key "active_pairs"'),
    "1-D read as 2-D": (P, L.dense(4).to_json(), 'unknown key "active_blocks"'),
    "config read as a pattern": (P, BURN, 'unknown keys "latent", "time"'),
    "other letter case": (L, '{"block_size":4,"Active_Blocks":[0]}', "Active_Blocks"),
    "no block size": (L, '{"active_blocks":[0]}', 'missing key "block_size"'),
    "no time": (BlockSparseConfig, '{"latent":{"block_size":4}}', 'missing key "time"'),
    "repeated key": (L, '{"block_size":4,"active_blocks":null,"active_blocks":[1]}', "duplicate key"),
    "repeated unknown key": (L, '{"a":1,"a":1,"block_size":4,"active_blocks":[]}', 'duplicate key "a"'),
    "list for an object": (L, "[4,[0]]", "expected an object"),
    "negative": (L, '{"block_size":-4}', "block_size: invalid value: integer `-4`"),
    "fraction": (L, '{"block_size":4.5}', "4.5"),
    "inexact float": (L, '{"block_size":9007199254740993.0}', "too large"),
    "past 64 bits": (L, '{"block_size":18446744073709551616}', "too large"),
    "quoted number": (L, '{"block_size":"4"}', "without quotes"),
    "boolean": (L, '{"block_size":4,"active_blocks":[true]}', r"active_blocks\[0\]: .*boolean"),
    "rule in 1-D": (L, '{"block_size":4,"active_blocks":{"full":{}}}', "list of block indices"),
    "trailing comma": (L, '{"block_size":4,}', "trailing comma"),
    "comment": (L, '{"block_size":4 // four\n}', "no comments"),
    "Markdown fence": (L, '```json\n{"block_size":4}\n```', "Markdown fence"),
    "infinity": (L, '{"block_size":Infinity}', "no Infinity"),
    "single quotes": (L, "{'block_size':4}", "double quotes"),
    "Python's None": (L, '{"block_size":4,"active_blocks":None}', "written null"),
    "non-breaking space": (L, '{"block_size":\xa04}', "non-breaking"),
    "empty": (L, " \n", "empty"),
    "cut short": (L, '{"block_size":4', "cut short"),
    "two values": (L, '{"block_size":4}{}', "trailing characters"),
    "Latin-1": (L, b'{\n"caf\xe9":1}', "line 2, column 5: .*not valid UTF-8"),
    "lone surrogate": (L, '{"\ud800":1}', "not valid UTF-8"),
    "short pair": (*rule("[[0]]"), r"active_pairs\[0\]: .*pair"),
    "long pair": (*rule("[[0,1,2]]"), "more than two"),
    "flat pairs": (*rule("[0,1]"), "pair"),
    "no rule": (*rule("{}"), "missing a rule"),
    "unknown rule": (*rule('{"windw":{}}'), 'unknown key "windw".* window'),
    "two rules": (*rule('{"full":{},"rows":[1]}'), "two rules"),
    "misspelt argument": (*rule('{"window":{"before":1,"afer":2}}'), 'unknown key "afer"'),
    "missing argument": (*rule('{"random":{"per_row":1}}'), 'missing key "seed"'),
    "zero stride": (*rule('{"strided":{"stride":0}}'), "stride=0"),
    "offset past stride": (*rule('{"strided":{"stride":2,"offset":2}}'), "offset=2"),
    "zero size": (*rule('{"segments":{"size":0}}'), "size=0"),
    "no operands": (*rule('{"intersection":[]}'), "at least one operand"),
    "three operands": (*rule('{"difference":[null,null,null]}'), "two operands"),
}


@pytest.mark.parametrize("name", REJECTED)
def test_rejected(name):
    kind, text, message = REJECTED[name]
    with pytest.raises(PatternError, match=message):
        kind.from_json(text)


def test_errors_give_file_field_line_and_column(tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes(
        '{"latent": {"block_size": 4},\n"é": 0, "time": {"active_pairs": {"union": [[[0, -1]]]}}}'.encode()
    )
    with pytest.raises(PatternError) as raised:
        BlockSparseConfig.load(path)
    assert str(raised.value).startswith(f"{path}: line 2, column 51: time.active_pairs.union[0][0][1]: ")
    assert (raised.value.file, raised.value.line, raised.value.column) == (str(path), 2, 51)


def test_a_message_does_not_quote_a_huge_value():
    with pytest.raises(PatternError) as raised:
        L.from_dict({"block_size": "x" * 100_000})
    assert len(str(raised.value)) < 400


def test_unreadable_files_are_both_kinds_of_error(tmp_path):
    for path, kind in ((tmp_path / "none.json", FileNotFoundError), (tmp_path, OSError)):
        with pytest.raises(kind) as raised:
            L.load(path)
        assert isinstance(raised.value, PatternError) and str(path) in str(raised.value)


def test_from_dict_takes_python_and_array_values():
    latent = {"block_size": np.int64(4), "active_blocks": {0, 2}, "note": object()}
    time = {"block_size": 8, "active_pairs": [(0, 0), torch.tensor([1, 0])]}
    assert BlockSparseConfig.from_dict({"latent": latent, "time": time}) == CONFIG
    cyclic = {"block_size": 1}
    cyclic["active_pairs"] = cyclic
    for bad in ({"block_size": True}, {"block_size": float("nan")}, {"block_size": object()}, cyclic, BURN):
        with pytest.raises(PatternError) as raised:
            P.from_dict(bad)
        assert raised.value.line is None


def test_damaged_text_is_refused_or_read_as_python_reads_it():
    clean = (
        (P.window(2, 1) | P.from_pairs(2, [(10, 3)])) - ~P.strided(2, 3, 1) & P.rows(2, [4, 11])
    ).to_json()
    generator, accepted = random.Random(0), 0
    for _ in range(5000):
        at = generator.randrange(len(clean))
        text = (
            clean[:at] + generator.choice(["", *'019 ,:"[]{}-.e\\né']) + clean[at + generator.randrange(3) :]
        )
        try:
            pattern = P.from_json(text)
        except PatternError:
            continue
        accepted += 1
        assert pattern == P.from_dict(json.loads(text))
    assert 100 < accepted < 2500


def test_save_keeps_a_pair_on_one_line(tmp_path):
    CONFIG.save(tmp_path / "config.json")
    text = (tmp_path / "config.json").read_text()
    assert '    "active_pairs": [\n      [0, 0],\n      [1, 0]\n    ]\n' in text
    assert json.loads(text) == CONFIG.to_dict()


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_interrupted_save_leaves_the_old_file_whole(tmp_path, monkeypatch, step, error):
    def fail(*args):
        raise error

    path = tmp_path / "config.json"
    CONFIG.save(path)
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(error):
        BlockSparseConfig.dense(1, 1).save(path)
    assert BlockSparseConfig.load(path) == CONFIG
    assert list(tmp_path.iterdir()) == [path]


def test_save_names_the_path_it_was_given(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json'"):
        CONFIG.save(tmp_path / "nowhere" / "config.json")


@pytest.mark.skipif(os.name != "posix", reason="needs links, modes and pipes")
def test_save_respects_links_modes_and_pipes(tmp_path):
    real, link, pipe = tmp_path / "real", tmp_path / "link", tmp_path / "pipe"
    real.touch(0o600)
    link.symlink_to(real)
    CONFIG.save(link)
    assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o600
    assert BlockSparseConfig.load(real) == CONFIG

    os.mkfifo(pipe)
    threading.Thread(target=CONFIG.save, args=[pipe], daemon=True).start()
    assert BlockSparseConfig.load(pipe) == CONFIG and pipe.is_fifo()
