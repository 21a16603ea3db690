"""Patterns inside torch.compile and torch.export."""

import pytest
import torch

from blocksparse import BlockPattern1d as L
from blocksparse import BlockPattern2d as P
from blocksparse import BlockSparseConfig

CONFIGS = [
    BlockSparseConfig(L.from_blocks(2, [1]), P.window(2, 1)),
    BlockSparseConfig(L.from_blocks(2, [0]), P.window(2, 0)),
    BlockSparseConfig.dense(3, 4),
]


def reads(x, config):
    time = config.time
    return x * time.block_size + time.is_sparse + len(time._json) + config.latent.block_size


def masks(x, config):
    size = x.shape[0]
    return x * config.time.mask(size) + config.latent.mask(size) + config.time.grid(size, 1)


class Holder(torch.nn.Module):
    def __init__(self, function, config=None):
        super().__init__()
        self.function, self.config = function, config

    def forward(self, x, config=None):
        return self.function(x, config or self.config)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("function", [reads, masks])
def test_compiled_code_has_no_break_and_follows_a_changed_pattern(function):
    holder = Holder(function)
    as_argument, as_attribute = (
        torch.compile(f, fullgraph=True, backend="aot_eager") for f in (function, holder)
    )
    for size, config in zip((6, 6, 7), CONFIGS, strict=True):
        x, holder.config = torch.rand(size, size), config
        assert torch.equal(as_argument(x, config), function(x, config))
        assert torch.equal(as_attribute(x), function(x, config))


@pytest.mark.parametrize("function", [reads, masks])
@pytest.mark.parametrize("strict", [False, True])
def test_export(function, strict):
    x, config = torch.rand(6, 6), CONFIGS[0]
    held = torch.export.export(Holder(function, config), (x,), strict=strict)
    passed = torch.export.export(Holder(function), (x, config), strict=strict)
    assert torch.equal(held.module()(x), function(x, config))
    assert torch.equal(passed.module()(x, config), function(x, config))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_other_methods_break_the_graph_and_stay_right():
    def function(x, config):
        time = config.time | P.columns(2, [2])
        return x[config.latent.indices(6)] * time.density(3) + sum(time.iter_cols(0, 3))

    x = torch.rand(6)
    compiled = torch.compile(function, backend="eager")
    for config in CONFIGS[:2]:
        assert torch.equal(compiled(x, config), function(x, config))


def test_mask_operator_passes_opcheck():
    torch.library.opcheck(torch.ops.blocksparse.pattern_mask.default, (P.dense(2).to_json(), [3, 5], True))
