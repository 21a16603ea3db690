import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from blocksparse import BufferDict, BufferList


def values(container):
    tensors = container.values() if isinstance(container, BufferDict) else container
    return [tensor.tolist() for tensor in tensors]


def as_dict(tensors, **options):
    return BufferDict({f"k{index}": tensor for index, tensor in enumerate(tensors)}, **options)


both = pytest.mark.parametrize("make", [BufferList, as_dict])


def test_twelve_buffers_keep_their_order_through_a_round_trip_and_a_cast():
    saved = BufferList(torch.tensor([float(i)]) for i in range(12)).state_dict()
    assert list(saved) == [f"b{i}" for i in range(12)]
    loaded = BufferList(torch.zeros(1) for _ in range(12))
    loaded.load_state_dict(saved)
    loaded.double()
    assert values(loaded) == [[i] for i in range(12)]
    assert loaded[10].dtype == torch.float64


def test_a_list_holds_its_tensors_uncopied_and_indexes_like_a_list():
    tensors = [torch.zeros(i) for i in range(4)]
    buffers = BufferList(iter(tensors))
    assert len(buffers) == buffers.n_buffers == 4
    for index in (0, 3, -1, -4, np.int64(2), torch.tensor(1)):
        assert buffers[index] is tensors[index]
    for part in (slice(None), slice(1, 3), slice(None, None, -2), slice(7, 9)):
        assert type(buffers[part]) is list
        assert list(map(id, buffers[part])) == list(map(id, tensors[part]))
    assert next(reversed(buffers)) is tensors[-1]


@pytest.mark.parametrize("index", [2, -3])
def test_an_index_out_of_range_is_shown_as_given(index):
    buffers = BufferList([torch.zeros(1)] * 2)
    with pytest.raises(IndexError, match=f"index {index} "):
        buffers[index]
    with pytest.raises(IndexError, match=f"index {index} "):
        buffers[index] = torch.ones(1)


def test_a_list_grows_and_is_assigned_to():
    buffers = BufferList([])
    assert list(buffers) == [] and repr(buffers) == "BufferList()"
    buffers.append(torch.tensor(1)).extend([torch.tensor(2)]).extend(buffers)
    buffers[-1] = torch.tensor(5)
    assert values(buffers) == [1, 2, 1, 5]
    with pytest.raises(TypeError, match="entry 5 must be a tensor"):
        buffers.extend([torch.tensor(6), 7])
    with pytest.raises(TypeError, match="entry 0 must be a tensor"):
        buffers[0] = None
    with pytest.raises(TypeError, match="'b0'"):
        buffers["b0"]
    assert values(buffers) == [1, 2, 1, 5] and len(buffers.state_dict()) == 4


@both
def test_repr_shows_shapes(make):
    shown = repr(make([torch.zeros(2, 3), torch.zeros(4, dtype=torch.int64)]))
    assert "float32 (2, 3)" in shown and "int64 (4,)" in shown


def test_entries_added_later_stay_out_of_the_state_dict_when_not_persistent():
    listed, keyed = (
        BufferList([torch.zeros(1)], persistent=False),
        as_dict([torch.zeros(1)], persistent=False),
    )
    listed.append(torch.ones(1))
    listed[0] = keyed["k0"] = keyed["new"] = torch.ones(1)
    for container in (listed, keyed, keyed.copy()):
        assert not container.state_dict()
        assert [tensor.dtype for tensor in container.double().buffers()][-1] == torch.float64


@both
def test_scaling_is_exact_in_place_and_once_per_tensor(make):
    t = torch.tensor([41.0])
    buffers = make([t, t])
    buffers /= torch.tensor(41.0)
    assert t.item() == 1
    buffers *= np.float32(2)
    assert t.item() == 2


@both
def test_the_operand_is_read_before_anything_changes(make):
    first = torch.tensor(2.0)
    buffers = make([first, torch.tensor(3.0)])
    buffers *= first
    assert values(buffers) == [4, 6]


def test_overlapping_views_are_scaled_once():
    t = torch.ones(3)
    buffers = BufferList([t, t[:2], t.detach()])
    buffers *= 3
    assert t.tolist() == [3, 3, 3]


def test_scaling_passes_gradients_to_the_operand():
    factor = torch.tensor(3.0, requires_grad=True)
    buffers = BufferList([torch.tensor([1.0, 2.0])])
    buffers *= factor
    buffers[0].sum().backward()
    assert factor.grad == 3


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(2)


@both
@pytest.mark.parametrize(
    "obstacle",
    [
        lambda: torch.ones(2, dtype=torch.int64),
        lambda: torch.ones(3),
        lambda: torch.ones(()),
        lambda: torch.ones(1).expand(2),
        lambda: torch.ones(2, requires_grad=True),
        lambda: torch.ones(3, requires_grad=True)[:2],
        lambda: (torch.ones(2, 2, requires_grad=True) * 1).unbind()[0],
        inference_tensor,
    ],
)
def test_a_failed_update_changes_nothing(make, obstacle):
    buffers = make([torch.tensor([4.0, 6.0]), obstacle()])
    before = values(buffers)
    with pytest.raises(RuntimeError):
        buffers /= torch.tensor([2.0, 2.0])
    assert values(buffers) == before


def test_errors_of_scaling_name_the_entry_or_the_operand():
    buffers = BufferList([torch.ones(1), torch.ones(1, dtype=torch.int64)])
    with pytest.raises(RuntimeError, match=r"entry 1 \(int64"):
        buffers /= 2
    with pytest.raises(TypeError, match="number or a tensor, got str"):
        buffers *= "2"


@both
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_are_independent(make, clone):
    original = make([torch.ones(2)])
    twin = clone(original)
    twin *= 2
    assert values(original) == [[1, 1]] and values(twin) == [[2, 2]]


def test_a_dict_behaves_like_a_dict():
    a, b, c = map(torch.tensor, (1, 2, 3))
    buffers = BufferDict([("z", a), ("y", b)])
    assert list(buffers) == list(buffers.keys()) == list(buffers.state_dict()) == ["z", "y"]
    assert buffers["z"] is buffers.z is buffers.get("z") is buffers.setdefault("z", c) is a
    assert "y" in buffers and "x" not in buffers and buffers.get("x") is buffers.pop("x", None) is None
    assert dict(buffers | {"z": c}) == {"z": c, "y": b} and dict({"z": c} | buffers) == {"z": a, "y": b}
    buffers |= {"x": c}
    assert buffers.popitem() == ("x", c) and buffers.pop("z") is a
    assert dict(buffers.items()) == {"y": b}
    buffers.clear()
    assert len(buffers) == len(BufferDict()) == 0
    with pytest.raises(KeyError, match="'y'"):
        buffers["y"]
    with pytest.raises(KeyError, match="'training'"):
        del buffers["training"]


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [(1, torch.ones(1), TypeError), ("k", 1.0, TypeError)]
    + [(key, torch.ones(1), KeyError) for key in ("", "a.b", "keys", "training")],
)
def test_a_bad_entry_leaves_a_dict_unchanged(key, value, error):
    buffers = BufferDict()
    with pytest.raises(error, match=repr(key)):
        buffers.update({"good": torch.ones(1), key: value})
    assert len(buffers) == 0


class Levels(nn.Module):
    unpacks = True

    def __init__(self):
        super().__init__()
        self.listed = BufferList([torch.tensor(1.0), torch.tensor(2.0)])
        self.keyed = BufferDict({"a": torch.tensor(3.0), "b": torch.tensor(4.0)})

    def forward(self, x):
        listed = [*self.listed] if self.unpacks else [each for each in self.listed]  # noqa: C416
        for tensor in (*listed, *self.listed[1:], *self.keyed.values()):
            x = x * 2 + tensor
        return x + self.listed[-1] * self.keyed["a"] * len(self.listed) * ("b" in self.keyed)


def dynamo_unpacks_torchs_own_lists():
    weights = torch.nn.ParameterList([torch.ones(1)])
    try:
        return bool(torch.compile(lambda: sum((*weights, 1)), fullgraph=True, backend="eager")())
    except torch._dynamo.exc.TorchDynamoException:
        return False


def test_both_compile_whole_and_export(monkeypatch):
    if not dynamo_unpacks_torchs_own_lists():
        monkeypatch.setattr(Levels, "unpacks", False)
    model, x = Levels(), torch.ones(2)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), model(x))
    model.listed.append(torch.tensor(9.0))
    model.keyed *= 2
    assert torch.equal(compiled(x), model(x))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
