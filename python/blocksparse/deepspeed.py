"""Reads the `sparse_attention` section of a DeepSpeed config as patterns."""

import functools
import hashlib
import itertools
import json
import operator
import os
import reprlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ._patterns import BlockPattern2d, PatternError, files
from ._patterns.arguments import check_count, whole

__all__ = ["load"]

_DEFAULTS: dict[str, Any] = {
    "mode": "fixed",
    "block": 16,
    "different_layout_per_head": False,
    "attention": "bidirectional",
    "horizontal_global_attention": False,
    "num_local_blocks": 4,
    "num_global_blocks": 1,
    "num_different_global_patterns": 1,
    "num_random_blocks": 0,
    "num_sliding_window_blocks": 3,
    "local_window_blocks": [4],
    "global_block_indices": [0],
    "global_block_end_indices": None,
}


def load(
    config: files.PathLike | Mapping[str, Any], *, heads: int, seq_len: int, seed: int = 0
) -> list[BlockPattern2d]:
    """One pattern for each head, with the layout that DeepSpeed gave for `seq_len` tokens.

    `config` is a path or a dict: a whole DeepSpeed config, or its `sparse_attention` section. DeepSpeed built
    its layout at the model's maximum length and cropped it, so pass that maximum as `seq_len`.
    "unidirectional" holds between blocks only: pass `causal=True` to `attention` as well. `seed` fixes the
    random blocks, which cannot be the ones that a model was trained with.
    """
    heads, seq_len, seed = whole("heads", heads), whole("seq_len", seq_len), whole("seed", seed)
    for name, value in (("heads", heads), ("seq_len", seq_len)):
        if value == 0:
            raise ValueError(f"{name}=0 is not allowed; use 1 or more")
    check_count("heads", heads)
    if isinstance(config, Mapping):
        section = _Section(config, seq_len, seed)
        patterns = section.patterns(heads)
    elif isinstance(config, str | os.PathLike):
        with files.reading(config) as text:
            section = _Section(_parse(text), seq_len, seed)
            patterns = section.patterns(heads)
    else:
        raise TypeError(f"config={reprlib.repr(config)} must be a path or a dict")
    for caveat in section.caveats():
        warnings.warn(caveat, stacklevel=2)
    return patterns


def _parse(text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f'duplicate key "{key}"; give it once')
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        message = f"{error.msg} (the file must be plain JSON, without comments or trailing commas)"
        raise PatternError(message, line=error.lineno, column=error.colno) from None
    except (RecursionError, ValueError) as error:
        raise PatternError(str(error)) from None


class _Section:
    """The `sparse_attention` section at one length. Keys are checked as the mode asks for them."""

    def __init__(self, config: Any, seq_len: int, seed: int) -> None:
        self.path = ""
        if isinstance(config, Mapping) and "sparse_attention" in config:
            config, self.path = config["sparse_attention"], "sparse_attention"
        if not isinstance(config, Mapping):
            raise PatternError(f"expected an object, not {reprlib.repr(config)}", field=self.path)
        if config and not self.path and not _DEFAULTS.keys() & config.keys():
            raise PatternError(
                f'the config has no "sparse_attention" section, and none of its keys belongs in one: '
                f"{reprlib.repr(list(config))}; a model trained without that section has dense attention"
            )
        self.values = {**_DEFAULTS, **config}
        self.seed = seed
        self.mode = self.choice("mode", _MODES)
        self.block = self.number("block", least=1)
        if seq_len % self.block:
            raise PatternError(
                f"seq_len={seq_len} is not a multiple of block={self.block}, as DeepSpeed requires; "
                "pass the maximum length that the model was built for"
            )
        self.blocks = seq_len // self.block
        check_count("seq_len", self.blocks)

    def patterns(self, heads: int) -> list[BlockPattern2d]:
        if self.flag("different_layout_per_head"):
            return [_MODES[self.mode](self, head) for head in range(heads)]
        return [_MODES[self.mode](self, 0)] * heads

    def caveats(self) -> Iterable[str]:
        for key in self.values:
            if key not in _DEFAULTS and (meant := str(key).strip().lower()) in _DEFAULTS:
                yield f'The key "{key}" is ignored, as it was by DeepSpeed. Did you mean "{meant}"?'
        if self.mode in ("variable", "bigbird") and self.number("num_random_blocks"):
            yield (
                "DeepSpeed drew its random blocks from an unseeded generator, so these are not the ones "
                "that a model was trained with. For those, use the checkpoint's master_layout buffer: "
                "BlockPattern2d.from_grid(block, master_layout[h].bool())."
            )
        if self.mode in ("bigbird", "bslongformer") and self.unidirectional:
            yield (
                f'attention="unidirectional" is honoured, but DeepSpeed\'s JSON reader ignored it in '
                f"{self.mode} mode. Remove the key if the model was trained from this file."
            )

    def error(self, key: str, problem: str) -> PatternError:
        field = f"{self.path}.{key}".lstrip(".")
        return PatternError(f"{reprlib.repr(self.values[key])} {problem}", field=field)

    def choice(self, key: str, choices: Iterable[str]) -> str:
        value = self.values[key]
        if not isinstance(value, str) or value not in choices:
            raise self.error(key, f"is unknown; use one of {', '.join(choices)}")
        return value

    def flag(self, key: str) -> bool:
        if self.values[key] not in (True, False):
            raise self.error(key, "must be true or false")
        return bool(self.values[key])

    def number(self, key: str, least: int = 0) -> int:
        if not _is_whole(self.values[key], least):
            raise self.error(key, f"must be a whole number, {least} or more")
        return int(self.values[key])

    def numbers(self, key: str, least: int = 0) -> list[int]:
        values = self.values[key]
        if not isinstance(values, list | tuple) or not all(_is_whole(value, least) for value in values):
            raise self.error(key, f"must be a list of whole numbers, {least} or more")
        return [int(value) for value in values]

    @property
    def unidirectional(self) -> bool:
        return self.choice("attention", ("bidirectional", "unidirectional")) == "unidirectional"

    def directed(self, pattern: BlockPattern2d) -> BlockPattern2d:
        return pattern & BlockPattern2d.dense(self.block) if self.unidirectional else pattern


def _is_whole(value: Any, least: int) -> bool:
    try:
        return whole("", int(value) if isinstance(value, float) and value.is_integer() else value) >= least
    except (TypeError, ValueError):
        return False


def _dense(section: _Section, head: int) -> BlockPattern2d:
    return BlockPattern2d.full(section.block)


def _fixed(section: _Section, head: int) -> BlockPattern2d:
    window, group = section.number("num_local_blocks", least=1), section.number("num_global_blocks", least=1)
    variants = section.number("num_different_global_patterns", least=1)
    if window % group:
        raise section.error("num_global_blocks", f"must divide num_local_blocks={window}")
    if variants > window // group:
        most = f"num_local_blocks / num_global_blocks = {window // group}"
        raise section.error("num_different_global_patterns", f"must be at most {most}")
    if variants > 1 and not section.flag("different_layout_per_head"):
        raise section.error("num_different_global_patterns", "needs different_layout_per_head to be true")

    # Only in a short last window can the group pass the end, and there it moves back.
    first = window - (1 + head % variants) * group
    starts = (
        max(min(start + first, section.blocks - group), 0) for start in range(0, section.blocks, window)
    )
    groups = [range(start, min(start + group, section.blocks)) for start in starts]
    return section.directed(BlockPattern2d.segments(section.block, window)) | _seen_globally(section, groups)


def _variable(section: _Section, head: int) -> BlockPattern2d:
    sizes = section.numbers("local_window_blocks", least=1)
    if not sizes:
        raise section.error("local_window_blocks", "must list at least one size")
    ends = itertools.accumulate(itertools.chain(sizes, itertools.repeat(sizes[-1])), initial=0)
    edges = [*itertools.takewhile(lambda end: end < section.blocks, ends), section.blocks]
    windows = [range(start, end) for start, end in itertools.pairwise(edges)]
    local = section.directed(_squares(section, windows))
    return _union(local, _seen_globally(section, _listed_groups(section)), *_random(section, head, False))


def _bigbird(section: _Section, head: int) -> BlockPattern2d:
    first = range(min(section.number("num_global_blocks"), section.blocks))
    return section.directed(
        _union(_band_and_cross(section, first), *_random(section, head, section.unidirectional))
    )


def _bslongformer(section: _Section, head: int) -> BlockPattern2d:
    return section.directed(_band_and_cross(section, [*itertools.chain(*_listed_groups(section))]))


_MODES: dict[str, Callable[[_Section, int], BlockPattern2d]] = {
    "dense": _dense,
    "fixed": _fixed,
    "variable": _variable,
    "bigbird": _bigbird,
    "bslongformer": _bslongformer,
}


def _listed_groups(section: _Section) -> list[range]:
    starts = section.numbers("global_block_indices")
    ends = [start + 1 for start in starts]
    if section.values["global_block_end_indices"] is not None:
        ends = section.numbers("global_block_end_indices")
        if len(ends) != len(starts) or any(map(operator.ge, starts, ends)):
            raise section.error("global_block_end_indices", f"must give a later end to each of {starts}")
    return [range(start, min(end, section.blocks)) for start, end in zip(starts, ends, strict=True)]


def _seen_globally(section: _Section, groups: list[range]) -> BlockPattern2d:
    """Groups of columns that every row sees or, if unidirectional, every row from the group's start on."""
    members = [block for group in groups for block in group]
    columns = section.directed(BlockPattern2d.columns(section.block, members))
    if section.flag("horizontal_global_attention"):
        if section.unidirectional:
            raise section.error("horizontal_global_attention", 'needs attention to be "bidirectional"')
        return columns | BlockPattern2d.rows(section.block, members)
    wide = [group for group in groups if len(group) > 1]
    return columns | _squares(section, wide) if section.unidirectional and wide else columns


def _squares(section: _Section, spans: list[range]) -> BlockPattern2d:
    check_count("the layout", sum(len(span) ** 2 for span in spans))
    return BlockPattern2d.from_pairs(section.block, ((r, c) for span in spans for r in span for c in span))


def _band_and_cross(section: _Section, indices: range | list[int]) -> BlockPattern2d:
    block, half = section.block, section.number("num_sliding_window_blocks") // 2
    band = BlockPattern2d.window(block, half, half)
    return band | BlockPattern2d.rows(block, indices) | BlockPattern2d.columns(block, indices)


def _random(section: _Section, head: int, up_to_diagonal: bool) -> list[BlockPattern2d]:
    """The random blocks, if any. The `random` rule draws them, since its generator never changes."""
    per_row = section.number("num_random_blocks")
    check_count("the layout", section.blocks * min(per_row, section.blocks))

    def draw(row: int) -> list[int]:
        seed = int.from_bytes(hashlib.sha256(f"{section.seed} {head} {row}".encode()).digest()[:8])
        last = row if up_to_diagonal else section.blocks - 1
        return BlockPattern2d.random(1, per_row, seed).iter_cols(last, section.blocks)

    pairs = ((row, col) for row in range(section.blocks) for col in draw(row))
    return [BlockPattern2d.from_pairs(section.block, pairs)] if per_row else []


def _union(*patterns: BlockPattern2d) -> BlockPattern2d:
    return functools.reduce(operator.or_, patterns)
