"""Every kind of pattern as fields of a `Call`: static patterns, listed blocks and a mask."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._patterns import BlockPattern2d, TopKBlocks
from . import arguments, choice, patches
from .call import FAR, Call
from .indices import BlockIndices
from .means import BlockMeans

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Form: TypeAlias = "BlockPattern2d | Sequence[BlockPattern2d] | TopKBlocks | BlockIndices | Tensor | BlockMask"

_EVERYTHING = BlockPattern2d.full(FAR)._json


class PatternWith(NamedTuple):
    """A pattern, with what only the caches and the Hugging Face adapter have to add."""

    pattern: Form
    # The ascending (start, stop) runs of tokens that the key slots hold, if some were dropped. Token t sits at
    # position `kv_offset + t`, and the queries lie in the last run.
    held: Sequence[tuple[int, int]] = ()
    # [B, Tq]: the position of the first token of each query's document, which may have been dropped.
    document_starts: Tensor | None = None
    means: BlockMeans | None = None
    # Both hide pairs of a query and a key slot, and neither sways the choice of a `TopKBlocks`.
    mask: Tensor | None = None
    mask_mod: patches.MaskMod | None = None


def resolved(call: Call, pattern: "Form | PatternWith") -> Call:
    """`call`, which has no pattern yet, with this one."""
    extras = pattern if isinstance(pattern, PatternWith) else PatternWith(pattern)
    if len(extras.held) or extras.document_starts is not None:
        held = [end for run in extras.held for end in run]
        call = call._replace(held=held, document_starts=extras.document_starts)
    call = _with_form(call, extras.pattern, extras.means)
    if extras.mask is not None:
        assert call.mask is None, "a pattern that is a mask takes no second one"
        call = call._replace(mask=arguments.mask("mask", extras.mask, call.q, call.k))
    if extras.mask_mod is not None:
        call = patches.with_function(call, extras.mask_mod)
    return call


def _with_form(call: Call, pattern: Form, means: BlockMeans | None) -> Call:
    if isinstance(pattern, TopKBlocks):
        call = call._replace(patterns=[pattern._fixed._json], block_size=min(pattern.block_size, FAR))
        return (
            call._replace(indices=choice.choose(call, min(pattern.k, FAR), means=means))
            if pattern.k
            else call
        )
    if isinstance(pattern, BlockIndices):
        return call._replace(
            indices=arguments.indices_for(pattern.indices, pattern.query_block_size, call.q),
            block_size=min(pattern.block_size, FAR),
            query_block_size=min(pattern.query_block_size, FAR),
        )
    if isinstance(pattern, torch.Tensor):
        return call._replace(patterns=[_EVERYTHING], mask=arguments.mask("pattern", pattern, call.q, call.k))
    if patches.is_block_mask(pattern):
        return patches.with_block_mask(call._replace(patterns=[_EVERYTHING]), pattern)
    return call._replace(patterns=[each._json for each in arguments.patterns(pattern, call.q.shape[1])])
