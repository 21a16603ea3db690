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
_FILE_LIMIT = (4 << 20, "a DeepSpeed config takes a few kilobytes, so check that this is the right file")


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
        with files.reading(config, _FILE_LIMIT) as text:
            section = _Section(_parse(text), seq_len, seed)
            patterns = section.patterns(heads)
    else:
        raise TypeError(f"config={reprlib.repr(config)} must be a path or a dict")
    for caveat in section.caveats():
        warnings.warn(caveat, stacklevel=2)
    return patterns


def _parse(text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise ValueError(f'duplicate key "{key}"; give it once')
        return found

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
        if not self.path:
            _refuse_other_formats(config)
        if config and not self.path and not _DEFAULTS.keys() & config.keys():
            raise PatternError(
                f'the config has no "sparse_attention" section, and none of its keys belongs in one: '
                f"{reprlib.repr(list(config))}; a model trained without that section has dense attention"
            )
        self.given, self.values = config.keys(), {**_DEFAULTS, **config}
        self.seed = seed
        self.mode = self.choice("mode", _MODES)
        if self.mode == "local":
            self.values["attention"] = config.get("attention", "unidirectional")
        self.block = self.number("block", least=1)
        if seq_len % self.block:
            raise PatternError(
                f"seq_len={seq_len} is not a multiple of block={self.block}, as DeepSpeed requires; "
                "pass the maximum length that the model was built for"
            )
        self.blocks = seq_len // self.block
        check_count("seq_len", self.blocks)

    def patterns(self, heads: int) -> list[BlockPattern2d]:
        distinct = 1
        if self.flag("different_layout_per_head"):
            if self.is_random:
                distinct = heads
                per_row = min(self.number("num_random_blocks"), self.blocks)
                check_count("the layout", heads * self.blocks * per_row)
            elif self.mode == "fixed":
                distinct = min(heads, self.number("num_different_global_patterns", least=1))
        layouts = [_MODES[self.mode](self, head) for head in range(distinct)]
        return list(itertools.islice(itertools.cycle(layouts), heads))

    def caveats(self) -> Iterable[str]:
        for key in self.values:
            if key not in _DEFAULTS and (meant := str(key).strip().lower()) in _DEFAULTS:
                yield f'The key "{key}" is ignored, as it was by DeepSpeed. Did you mean "{meant}"?'
        if self.mode == "local" and "num_local_blocks" in self.given:
            yield 'In local mode "num_local_blocks" is ignored. Did you mean "num_sliding_window_blocks"?'
        if self.is_random:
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

    def indices(self, key: str) -> list[int]:
        """Blocks, where a negative one counts from the end."""
        return self.numbers(key, least=-self.blocks)

    @property
    def is_random(self) -> bool:
        return self.mode in ("variable", "bigbird") and self.number("num_random_blocks") > 0

    @property
    def unidirectional(self) -> bool:
        return self.choice("attention", ("bidirectional", "unidirectional")) == "unidirectional"

    def directed(self, pattern: BlockPattern2d) -> BlockPattern2d:
        return pattern & BlockPattern2d.dense(self.block) if self.unidirectional else pattern


def _is_whole(value: Any, least: int) -> bool:
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else value
        if number < 0:
            return -whole("", -number) >= least
        return whole("", number) >= least
    except (TypeError, ValueError, RuntimeError):
        return False


def _refuse_other_formats(config: Mapping[Any, Any]) -> None:
    """These keep their sparsity under other keys, and would otherwise pass for dense models."""
    keys = {str(key).replace("-", "_"): value for key, value in config.items()}
    if "attention_config" in keys or "sparsity_config" in keys:
        raise PatternError(_neox_advice(keys.get("attention_config"), keys.get("sparsity_config")))
    for key, value in config.items():
        if isinstance(value, Mapping) and "sparse_attention" in value:
            raise PatternError(f'the DeepSpeed config is inside "{key}"; pass config["{key}"]')
        if str(key).strip().lower().replace("-", "_") == "sparse_attention":
            raise PatternError(f'DeepSpeed ignored the key "{key}"; did you mean "sparse_attention"?')


def _neox_advice(layers: Any, settings: Any) -> str:
    """GPT-NeoX names a kind of attention for each layer, and makes a DeepSpeed section of `settings` for each."""
    settings = dict(settings) if isinstance(settings, Mapping) else {}
    window = settings.get("num_local_blocks", settings.get("num_sliding_window_blocks", 4))
    one_way = {"attention": "unidirectional", "horizontal_global_attention": False}
    sections = {
        "local": {"mode": "local", "block": settings.get("block", 16), "num_sliding_window_blocks": window},
        "sparse_fixed": {"mode": "fixed", **settings, **one_way},
        "sparse_variable": {"mode": "variable", **settings, **one_way},
        "bigbird": {"mode": "bigbird", "num_random_blocks": 1, **settings, "attention": "unidirectional"},
        "bslongformer": {"mode": "bslongformer", **settings, "attention": "unidirectional"},
    }
    named = repr(layers)
    advice = [
        f'for its "{kind}" layers pass {json.dumps(section, default=repr)}'
        for kind, section in sections.items()
        if repr(kind) in named
    ]
    dense = '"global" and "flash" layers have dense causal attention, which is BlockPattern2d.dense'
    return "; ".join(
        ['this is a GPT-NeoX config, whose "attention_config" gives each layer a kind', *advice, dense]
    )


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
    starts = (min(start + first, section.blocks - group) for start in range(0, section.blocks, window))
    # If it is longer than the sequence its start is negative, which DeepSpeed's slice counts from the end.
    groups = [range(section.blocks)[start : start + group] for start in starts]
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
    return section.directed(_band_and_cross(section, _members(_listed_groups(section))))


def _local(section: _Section, head: int) -> BlockPattern2d:
    half = section.number("num_sliding_window_blocks") // 2
    return BlockPattern2d.window(section.block, half, 0 if section.unidirectional else half)


_MODES: dict[str, Callable[[_Section, int], BlockPattern2d]] = {
    "dense": _dense,
    "fixed": _fixed,
    "variable": _variable,
    "bigbird": _bigbird,
    "bslongformer": _bslongformer,
    "local": _local,
}


def _listed_groups(section: _Section) -> list[range]:
    starts, blocks = section.indices("global_block_indices"), range(section.blocks)
    if section.values["global_block_end_indices"] is None:
        return [blocks[start:][:1] for start in starts]
    ends = section.indices("global_block_end_indices")
    if len(ends) != len(starts) or any(map(operator.ge, starts, ends)):
        raise section.error(
            "global_block_end_indices", f"must give a later end to each of {reprlib.repr(starts)}"
        )
    return [blocks[start:end] for start, end in zip(starts, ends, strict=True)]


def _members(groups: list[range]) -> list[int]:
    """Each block once, in time that does not grow with the groups' overlap."""
    members: list[int] = []
    for group in sorted(groups, key=lambda group: group.start):
        members += range(max(group.start, members[-1] + 1 if members else 0), group.stop)
    return members


def _seen_globally(section: _Section, groups: list[range]) -> BlockPattern2d:
    """Groups of columns that every row sees or, if unidirectional, every row from the group's start on."""
    members = _members(groups)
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
