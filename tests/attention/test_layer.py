import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from attention.reference import assert_near
from blocksparse import BlockPattern2d as Pattern
from blocksparse import TopKBlocks
from blocksparse.nn import BlockSparseAttention

PATTERN = Pattern.window(4, 1) | Pattern.columns(4, [0])
SAVED = Path(__file__).parents[1] / "saved" / "attention"


def make(pattern=PATTERN, **options):
    torch.manual_seed(0)
    options = {"causal": True, "backend": "native", "dtype": torch.float64} | options
    return BlockSparseAttention(16, 4, pattern, **options), torch.randn(3, 23, 16, dtype=options["dtype"])


def in_pieces(layer, x, sizes=(7, 1, 1, 5, 0, *[1] * 9), cache=None, offset=None, **per_token):
    cache, outputs, start = cache or layer.new_cache(), [], 0
    for size in sizes:
        options = {name: value[:, start : start + size] for name, value in per_token.items()}
        outputs.append(
            layer(x[:, start : start + size], cache=cache, offset=None if start else offset, **options)
        )
        start += size
    return torch.cat(outputs, 1)


def test_it_equals_torchs_layer_under_the_mask():
    layer, x = make()
    theirs = nn.MultiheadAttention(16, 4, batch_first=True, dtype=torch.float64)
    theirs.out_proj = layer.out_proj
    for name in ("weight", "bias"):
        joined = torch.cat([getattr(p, name) for p in (layer.q_proj, layer.k_proj, layer.v_proj)])
        getattr(theirs, f"in_proj_{name}").data = joined.detach()
    assert_near(layer(x), theirs(x, x, x, attn_mask=~PATTERN.mask(23)[0, 0].tril())[0], 1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kv_heads": 2, "head_dim": 6, "alibi": [0.5, 0.25, 0.1, 0.0], "window": 6},
        {"causal": "strict", "normalize": "l1", "pattern": [Pattern.random(2, 2, seed) for seed in range(4)]},
        {"pattern": TopKBlocks(2, 2, Pattern.columns(2, [0])), "kv_heads": 2, "rotary": 100.0},
        {"pattern": TopKBlocks(3, 1), "per_document": True, "softcap": 0.5},
    ],
)
def test_generating_with_the_cache_equals_the_whole_pass(backend, options):
    layer, x = make(backend=backend, **options)
    per_token = {"key_mask": torch.rand(3, 23) < 0.8, "document_ids": (torch.rand(3, 23) < 0.1).cumsum(1)}
    for given in ({}, per_token, {"offset": torch.tensor([0, -3, -9])}):
        with torch.no_grad():
            assert_near(in_pieces(layer, x, **given), layer(x, **given), 1e-10)


def test_gradients_flow_through_the_cache():
    layer, x = make()
    x.requires_grad_()
    pieces, whole = (torch.autograd.grad(y.square().sum(), x)[0] for y in (in_pieces(layer, x), layer(x)))
    assert_near(pieces, whole, 1e-10)


def test_a_cache_outlives_the_mode_it_was_filled_in():
    layer, x = make()
    cache, outputs = layer.new_cache(), []
    modes = [torch.inference_mode, torch.inference_mode, torch.no_grad, torch.enable_grad, torch.no_grad]
    for step, mode in enumerate(modes):
        with mode():
            outputs.append(layer(x[:, step : step + 1], cache=cache))
    assert_near(torch.cat(outputs, 1), layer(x[:, :5]), 1e-10)


@torch.no_grad()
def test_a_left_padded_row_gives_what_it_gives_alone():
    layer, x = make()
    assert_near(in_pieces(layer, x, offset=torch.tensor([0, -5, 0]))[1, 5:], layer(x[1:2, 5:])[0], 1e-10)


@torch.no_grad()
def test_a_key_mask_may_come_with_some_calls_only():
    layer, x = make()
    cache, mask = layer.new_cache(), torch.ones(3, 23, dtype=torch.bool)
    mask[0, 17] = False
    layer(x[:, :16], cache=cache)
    layer(x[:, 16:18], cache=cache, key_mask=mask[:, 16:18])
    assert_near(layer(x[:, 18:], cache=cache), layer(x, key_mask=mask)[:, 18:], 1e-10)


@torch.no_grad()
def test_a_cache_can_be_copied_reordered_and_truncated():
    layer, x = make()
    cache, offset, rows = layer.new_cache(), torch.tensor([0, -1, -2]), torch.tensor([2, 2, 0, 1])
    in_pieces(layer, x, (9, 1), cache, offset)
    for twin in (copy.copy(cache), copy.deepcopy(cache)):
        twin.truncate(4)
        assert_near(
            layer(x[:, 12:15], cache=twin), layer(x[:, [0, 1, 2, 3, 12, 13, 14]], offset=offset)[:, 4:], 1e-10
        )
    cache.reorder(rows)
    assert_near(layer(x[rows, 10:], cache=cache), layer(x, offset=offset)[rows, 10:], 1e-10)
    assert cache.length == 23


@torch.no_grad()
def test_rows_may_be_listed_but_not_masked():
    layer, x = make()
    cache = layer.new_cache()
    layer(x[:, :10], cache=cache)
    with pytest.raises(TypeError, match="rows="):
        cache.reorder(torch.tensor([True, False, True]))
    cache.reorder([2, 0])
    assert_near(layer(x[[2, 0], 10:], cache=cache), layer(x)[[2, 0], 10:], 1e-10)


@torch.no_grad()
def test_a_cache_copied_with_its_layer_belongs_to_the_copy():
    layer, x = make(TopKBlocks(2, 1))
    cache = layer.new_cache(evict=True)
    layer(x[:, :10], cache=cache)
    for twin, its_cache in (copy.deepcopy((layer, cache)), pickle.loads(pickle.dumps((layer, cache)))):
        assert_near(twin(x[:, 10:], cache=its_cache), layer(x)[:, 10:], 1e-10)
    with pytest.raises(ValueError, match="not this layer's"):
        twin(x, cache=copy.deepcopy(cache))


@pytest.mark.parametrize("offset", [np.int8(120), torch.tensor([120, 0, -3], dtype=torch.int8)])
def test_positions_may_outgrow_the_type_of_the_offset(offset):
    layer, x = make(rotary=100.0)
    assert_near(in_pieces(layer, x, offset=offset), layer(x, offset=torch.as_tensor(offset).long()), 1e-10)


@torch.no_grad()
def test_a_refused_call_leaves_the_cache_as_it_was():
    layer, x = make()
    cache = layer.new_cache()
    in_pieces(layer, x, (9, 1), cache)
    for match, tokens, options in [
        ("bias has shape", x[:, :2], {"bias": torch.zeros(5, 5)}),
        ("cache holds 3 rows", x[:2, :2], {}),
        ("offset=3", x[:, :2], {"offset": 3}),
        ("document_ids must", x[:, :2], {"document_ids": torch.zeros(3, 2, dtype=torch.long)}),
        (r"\(batch, length, 16\)", x[0], {}),
        (r"got \(3, 23, 5\)", x[..., :5], {}),
    ]:
        with pytest.raises(ValueError, match=match):
            layer(tokens, cache=cache, **options)
    with pytest.raises(ValueError, match="not this layer's"):
        make()[0](x, cache=cache)
    assert_near(layer(x[:, 10:], cache=cache), layer(x)[:, 10:], 1e-10)


@pytest.mark.parametrize(
    "options",
    [
        {"kv_heads": 3},
        {"head_dim": 0},
        {"dropout": 2},
        {"window": 0},
        {"alibi": [1.0]},
        {"normalize": "l2"},
        {"causal": 1},
        {"softcap": -1.0},
        {"rotary": 0.0},
        {"rotary": 100.0, "head_dim": 3},
    ],
)
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        make(**options)


def test_a_layer_that_sees_ahead_has_no_cache():
    with pytest.raises(ValueError, match="causal=False"):
        make(causal=False)[0].new_cache()


def test_dropout_acts_in_training_only():
    layer, x = make(dropout=0.5)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), make()[0](x))


def test_slopes_train_if_they_are_a_parameter():
    layer, x = make(alibi=nn.Parameter(torch.rand(4)))
    layer(x).square().sum().backward()
    assert layer.alibi.grad.abs().min() > 0
    assert "alibi" in layer.state_dict()
    assert "alibi" not in make(alibi=torch.rand(4))[0].state_dict()


def test_it_prints_its_pattern_and_survives_pickling():
    layer, x = make()
    assert repr(PATTERN) in repr(layer)
    assert [key for key in layer.state_dict() if "weight" in key] == [
        f"{n}_proj.weight" for n in ("q", "k", "v", "out")
    ]
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))


def test_a_saved_layer_still_opens():
    saved = torch.load(SAVED / "layer.pt", weights_only=False)
    fresh, _ = make(kv_heads=2)
    fresh.load_state_dict(saved["state_dict"])
    for layer in (saved["layer"], fresh):
        assert_near(layer(saved["x"]), saved["y"], 1e-10)


@pytest.mark.parametrize("name", ["cache.pt", "evicting_cache.pt"])
def test_a_saved_cache_goes_on_with_its_saved_layer(name):
    saved = torch.load(SAVED / name, weights_only=False)
    layer, cache, x = saved["layer"], saved["cache"], saved["x"]
    with pytest.raises(ValueError, match="cache"):
        make()[0](x[:, :1], cache=cache)
    start = cache.length
    assert_near(layer(x[:, start:], cache=cache), saved["y"][:, start:], 1e-10)


def test_rotary_equals_llamas_attention():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(
        hidden_size=16, num_attention_heads=4, num_key_value_heads=2, attn_implementation="sdpa"
    )
    theirs = llama.LlamaAttention(config, 0)
    layer, x = make(Pattern.dense(4), kv_heads=2, bias=False, rotary=10000.0, dtype=torch.float32)
    layer.load_state_dict(
        {key.replace("o_proj", "out_proj"): value for key, value in theirs.state_dict().items()}
    )
    x = 4 * x
    angles = llama.LlamaRotaryEmbedding(config)(x, torch.arange(23)[None])
    expected = theirs(x, position_embeddings=angles, attention_mask=None)[0]
    for offset in (None, 10**6, torch.tensor([0, 5, 77])):
        assert_near(layer(x, offset=offset), expected, 1e-5)


@pytest.mark.parametrize("pattern", [PATTERN, TopKBlocks(2, 1, Pattern.columns(2, [0]))])
def test_a_packed_document_gives_what_it_gives_alone(pattern):
    layer, x = make(pattern, per_document=True, rotary=100.0)
    ids = (torch.arange(23) >= 5).long().expand(3, -1)
    assert_near(layer(x, document_ids=ids)[:, 5:], layer(x[:, 5:]), 1e-10)


def test_softcap_bounds_the_scores():
    layer, x = make(Pattern.full(4), causal=False, softcap=0.3)
    q, k, v = (p(x).unflatten(2, (4, 4)).transpose(1, 2) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
    mixed = (0.3 * torch.tanh(q @ k.mT / 2 / 0.3)).softmax(3) @ v
    assert_near(layer(x), layer.out_proj(mixed.transpose(1, 2).flatten(2)), 1e-10)


@pytest.mark.parametrize(
    "options",
    [{"alibi": [0.5, 0.25, 0.1, 0.0]}, {"pattern": TopKBlocks(2, 2), "rotary": 100.0, "softcap": 2.0}],
)
def test_it_compiles_whole_with_and_without_a_cache(options):
    layer, x = make(kv_heads=2, **options)
    expected = layer(x)
    assert_near(torch.export.export(layer, (x,)).module()(x), expected, 1e-10)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_near(compiled(x), expected, 1e-10)
    with torch.no_grad():
        assert_near(in_pieces(compiled, x, (9, *[1] * 14), layer.new_cache()), expected, 1e-10)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_does_not_add_tokens_to_a_cache_twice(use_reentrant):
    layer, x = make()
    cache, rest = layer.new_cache(), x[:, 9:].requires_grad_()
    with torch.no_grad():
        layer(x[:, :9], cache=cache)

    def gradient(find_cache):
        rest.grad = None
        run = checkpoint(lambda x: layer(x, cache=find_cache()), rest, use_reentrant=use_reentrant)
        run.square().sum().backward()
        return rest.grad

    (expected,) = torch.autograd.grad(layer(torch.cat([x[:, :9], rest], 1))[:, 9:].square().sum(), rest)
    assert_near(gradient(lambda: copy.copy(cache)), expected, 1e-10)
    assert_near(gradient(lambda: cache.truncate(9) or cache), expected, 1e-10)
    assert cache.length == 23
    cache.truncate(9)
    with pytest.raises(RuntimeError, match="cache twice"):
        gradient(lambda: cache)
    assert cache.length == 23
