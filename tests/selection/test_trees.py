from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn

from blocksparse import Mask, combine, m, param_groups, partition

Pair = namedtuple("Pair", "left right")
NO_DECAY = m(nn.LayerNorm) | m.named("*.bias") | nn.Embedding


def tied_model():
    layers = OrderedDict(
        embed=nn.Embedding(5, 3), mix=nn.Linear(3, 3), norm=nn.LayerNorm(3), head=nn.Linear(3, 5, bias=False)
    )
    layers["head"].weight = layers["embed"].weight
    return nn.Sequential(layers)


def names(model, selector):
    return list(partition(model, selector)[0])


def test_a_mask_keeps_the_shape_and_the_objects():
    t = torch.ones(1)
    masked = Mask(torch.Tensor)({"a": Pair(t, 1), "b": [None, "text", ()]})
    assert masked == {"a": Pair(t, None), "b": [None, None, ()]}
    assert masked["a"].left is t
    assert Mask(int, map_to=("no", "yes"))([1, 1, 2.0, None]) == ["yes", "yes", "no", None]
    assert Mask(int)(3) == 3 and Mask(None)(None) is None
    with pytest.raises(ValueError, match="map_to"):
        Mask(int, map_to=(1, 2, 3))


def test_a_tensor_is_selected_at_its_first_position_only():
    t = torch.ones(1)
    mask = Mask(None, map_to=(0, 1))
    assert mask([t, [t]]) == [1, [0]]
    assert mask([t, [t]], is_pytree=True) == [1, [1]]
    assert partition([t, t], None) == ([t, None], [None, t])
    assert Mask(m.named("b"), map_to=(0, 1))({"a": t, "b": t}) == {"a": 1, "b": 0}


def test_a_module_lists_parameters_then_buffers():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2, bias=False))
    masked = Mask(nn.Parameter)({"net": model})["net"]
    assert list(masked) == [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    assert masked["1.weight"] is model[1].weight and masked["0.running_mean"] is None


def test_a_tied_tensor_answers_to_all_its_names_and_owners_under_the_first():
    model = tied_model()
    assert "head.weight" not in Mask(None)(model)
    assert names(model, m.named("head.*")) == names(model, m(nn.Embedding) & nn.Linear) == ["embed.weight"]
    assert names(model, ~m(nn.Linear)) == ["norm.weight", "norm.bias"]


def test_a_module_used_twice_has_both_names():
    layer = nn.Linear(2, 2)
    assert names(nn.Sequential(layer, layer), m.named("1.weight")) == ["0.weight"]


def test_a_module_class_matches_only_what_it_directly_owns():
    assert names(tied_model(), nn.Sequential) == []
    assert Mask(nn.Linear | int)([1, torch.ones(1)]) == [1, None]


def test_globs():
    assert names(nn.Linear(1, 1), m.named("*.bias")) == ["bias"]
    assert names(tied_model(), m.named("*.norm.*", "mix.b*")) == ["mix.bias", "norm.weight", "norm.bias"]
    assert names(tied_model(), m.named("bias", "*.Bias")) == []
    tree = {"a": Pair(1, [2, 3]), "qkv_bias": 4}
    assert Mask(m.named("a.right.1", "*.bias"))(tree) == {"a": Pair(None, [None, 3]), "qkv_bias": None}


def test_gradients_of_a_subset_through_functional_call():
    model, tokens = tied_model(), torch.tensor([0, 3])
    selected, rest = partition(model, nn.Embedding)
    assert combine(selected, rest).keys() == dict(model.named_parameters()).keys()

    def loss(subset):
        return torch.func.functional_call(model, combine(subset, rest), tokens).square().sum()

    model(tokens).square().sum().backward()
    torch.testing.assert_close(torch.func.grad(loss)(selected), {"embed.weight": model.embed.weight.grad})


def test_combine_takes_the_first_leaf_and_refuses_other_shapes():
    assert combine([1, None, None], [2, 3, None], [None, None, [4]]) == [1, 3, [4]]
    with pytest.raises(ValueError, match="'a' holds list of 1 and list of 2"):
        combine({"a": [1]}, {"a": [1, 2]})
    with pytest.raises(ValueError, match="the root holds int and dict"):
        combine(1, {"a": 1})


def test_weight_decay_groups_with_tied_weights():
    model = tied_model()
    plain, decayed = param_groups(model, (NO_DECAY, {"weight_decay": 0.0}))
    assert list(map(id, decayed["params"])) == [id(model.mix.weight)] and list(decayed) == ["params"]
    assert len(plain["params"]) == len(set(plain["params"])) == 4
    optimizer = torch.optim.SGD([plain, decayed], weight_decay=0.1)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.0, 0.1]


def test_the_first_rule_wins_and_one_that_wins_nothing_warns():
    model = tied_model()
    model.norm.requires_grad_(False)
    model.register_buffer("extra", torch.ones(1, requires_grad=True))
    with pytest.warns(UserWarning, match=r"rule 1, m\(Embedding\), wins no parameter"):
        groups = param_groups([model], (nn.Linear, {"lr": 1}), (nn.Embedding, {"lr": 2}))
    assert [(len(group["params"]), group["lr"]) for group in groups] == [(3, 1)]


def test_bad_rules_are_named():
    model = tied_model()
    with pytest.raises(TypeError, match="rule 0 must be a pair"):
        param_groups(model, m(), {"lr": 1})
    with pytest.raises(ValueError, match='rule 0 hold "params"'):
        param_groups(model, (None, {"params": []}))
    with pytest.raises(TypeError, match="pass the model itself"):
        param_groups(model.parameters())
