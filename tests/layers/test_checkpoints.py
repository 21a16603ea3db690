import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from blocksparse import BlockPattern2d, BufferDict, BufferList, Mask
from blocksparse.nn import BlockSparseLinear
from layers.support import assert_equals_dense, random_layer

SAVED = Path(__file__).parents[1] / "saved" / "layers"


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("density", [0, 0.2, 1])
def test_loading_adopts_the_saved_layout(density, assign):
    saved, layer, x = random_layer(19, 14, 4, density, seed=1), random_layer(19, 14, 4), torch.randn(3, 19)
    weight, old_loss = layer.weight, layer(x).sum()
    old_loss.backward()
    layer.load_state_dict(saved.state_dict(), assign=assign)
    assert (layer.weight is weight) != assign and layer.pattern == saved.pattern
    for model in (layer, saved):
        model(x).square().sum().backward()
    assert_close((layer(x), layer.weight.grad), (saved(x), saved.weight.grad))


def test_a_rule_is_kept_while_the_layout_is_its_own():
    rule = BlockPattern2d.window(4, 1)
    layer = BlockSparseLinear(12, 12, rule)
    layer.load_state_dict(copy.deepcopy(layer).state_dict())
    assert pickle.loads(pickle.dumps(layer)).pattern == rule
    layer(torch.ones(12))
    layer.layout[0, 1] = 2
    assert layer.pattern.is_active(0, 2)
    assert_equals_dense(layer, torch.randn(12))


def test_a_layer_made_on_meta_gets_its_layout_when_it_gets_memory():
    real = random_layer(19, 14, 4)
    with torch.device("meta"):
        emptied, assigned = (BlockSparseLinear(19, 14, real.pattern) for _ in range(2))
    assigned.load_state_dict(real.state_dict(), assign=True)
    emptied.to_empty(device="cpu").reset_parameters()
    for layer in (emptied, assigned, copy.deepcopy(real).type(torch.float64).float()):
        assert_close(layer.layout, real.layout)
        assert_equals_dense(layer, torch.randn(2, 19))


def with_tile(tile):
    return lambda layout: torch.cat([layout[:-1], torch.tensor([tile])])


DAMAGE = [
    *(("layout", with_tile(tile)) for tile in [(4, 0), (3, 5), (3, -1), (-1, 0), (3, 2**32 + 4), (2**62, 0)]),
    ("layout", lambda layout: layout.flip(0)),
    ("layout", lambda layout: layout[[0, *range(len(layout) - 1)]]),
    ("layout", lambda layout: layout[1:]),
    ("layout", lambda layout: layout.flatten()),
    ("layout", lambda layout: layout.T),
    ("layout", lambda layout: layout[0, 0]),
    ("layout", torch.Tensor.float),
    ("layout", torch.Tensor.bool),
    ("weight", lambda weight: weight[1:]),
    ("weight", lambda weight: weight[:, :3]),
    ("weight", lambda weight: weight[:, :2, :2]),
    ("weight", lambda weight: weight.flatten(1)),
    ("bias", lambda bias: bias[1:]),
]
ONLY_IN_FILES = [
    ("layout", torch.Tensor.tolist),
    ("layout", torch.Tensor.to_sparse),
    ("weight", lambda weight: weight.to("meta")),
    ("weight", None),
]


@pytest.mark.parametrize(("key", "damage"), DAMAGE + ONLY_IN_FILES)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(key, damage):
    layer, saved = random_layer(19, 14, 4), random_layer(19, 14, 4, 0.8, seed=1).state_dict()
    before = copy.deepcopy(layer.state_dict())
    if damage is None:
        del saved[key]
    else:
        saved[key] = damage(saved[key])
    with pytest.raises(RuntimeError, match=f"left unchanged: .*{key}"):
        layer.load_state_dict(saved, strict=False)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("key", "damage"), DAMAGE)
def test_damage_that_bypasses_loading_is_refused_at_the_call(key, damage):
    layer = random_layer(19, 14, 4, backend="native")
    damaged = {key: damage(getattr(layer, key).detach())}
    with pytest.raises(ValueError, match=key):
        torch.func.functional_call(layer, damaged, torch.ones(2, 19))


def test_a_checkpoint_of_a_narrower_layer_is_refused():
    with pytest.raises(RuntimeError, match=r"saved layer had \[18, 14\]"):
        random_layer(19, 14, 4).load_state_dict(random_layer(18, 14, 4).state_dict())


def test_saved_state_dicts_open():
    saved = torch.load(SAVED / "state_dicts.pt", weights_only=True)
    layer = BlockSparseLinear(5, 3, BlockPattern2d.full(2))
    layer.load_state_dict(saved["linear"])
    assert layer.to_dense().weight.tolist() == [[0, 1, 0, 0, 4], [2, 3, 0, 0, 6], [0, 0, 8, 9, 0]]
    listed, keyed = BufferList([torch.zeros(1), torch.zeros(2)]), BufferDict({"mean": torch.zeros(1)})
    listed.load_state_dict(saved["list"])
    keyed.load_state_dict(saved["dict"])
    assert (listed[1].tolist(), keyed["mean"].tolist()) == ([2, 3], [4])


def test_saved_pickles_open():
    saved = torch.load(SAVED / "objects.pt", weights_only=False)
    assert_close(saved["layers"](saved["x"]), saved["y"])
    assert_close(saved["loop"]({"x": saved["x"][None]}, stack="h", backend="torch"), saved["loop_output"])
    assert (saved["list"][1].tolist(), saved["dict"]["mean"].tolist()) == ([2, 3], [4])
    assert isinstance(saved["mask"], Mask)
    assert saved["mask"](torch.nn.Linear(1, 1)) == {"weight": "on", "bias": "off"}
