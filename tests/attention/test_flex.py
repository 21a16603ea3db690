"""The route that CUDA calls take, run on CPU tensors."""

import functools
import random
import warnings

import pytest
import torch
from torch.nn.attention import flex_attention

import blocksparse as bs
from attention.reference import assert_near, random_inputs, reference, results_and_gradients, visibility
from blocksparse import BlockPattern2d as Pattern
from blocksparse._attention import flex, pieces

SINK = Pattern.window(64, 1) | Pattern.columns(64, [0])


@pytest.fixture(autouse=True)
def _only_flex(monkeypatch):
    monkeypatch.setattr(flex, "DEVICES", ("cpu",))
    monkeypatch.setattr(flex, "_failed", set())
    torch._dynamo.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without")
        yield


def compile_with(monkeypatch, backend):
    """Inductor has no backward for the CPU, but the other back ends do."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(
        flex, "_compile", functools.cache(functools.partial(torch.compile, fullgraph=True, backend=backend))
    )


def through_the_lists(seen):
    """Attention as the GPU's kernel does it: full tiles unmasked, partial ones masked, the rest unread."""

    def attend(q, k, v, score_mod, mask, scale, enable_gqa, kernel_options):
        (batch, heads, queries, _), keys, side = q.shape, k.shape[2], mask.BLOCK_SIZE[0]
        b, h, i, n = torch.meshgrid(*map(torch.arange, (batch, heads, queries, keys)), indexing="ij")

        def tiles(kind):
            counts, indices = getattr(mask, f"{kind}_num_blocks"), getattr(mask, f"{kind}_indices")
            is_listed = torch.arange(indices.shape[3]) < counts[..., None]
            return (
                torch.zeros_like(is_listed).scatter(3, indices.long(), is_listed).expand(batch, heads, -1, -1)
            )

        assert torch.equal(tiles("kv"), tiles("q").mT) and torch.equal(tiles("full_kv"), tiles("full_q").mT)
        partial, full = (tiles(kind)[b, h, i // side, n // side] for kind in ("kv", "full_kv"))
        assert not (partial & full).any()
        visible = full | partial & mask.mask_mod(b, h, i, n)
        seen.update(partial=tiles("kv"), full=tiles("full_kv"), visible=visible)
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
        scores = score_mod(q @ k.mT * (scale or q.shape[3] ** -0.5), b, h, i, n)
        sees = visible.any(3, keepdim=True)
        return (scores.masked_fill(~visible, -torch.inf).masked_fill(~sees, 0).softmax(3) * sees) @ v

    return attend


@pytest.fixture
def seen(monkeypatch):
    found = {}
    monkeypatch.setattr(flex_attention, "flex_attention", through_the_lists(found))
    monkeypatch.setattr(flex, "_compiled", flex._flexed)
    return found


def random_rules(draw, queries, keys):
    def offset():
        numbers = [draw.choice([0, 0, 1, 64, 100, 1000, -5, -130]) for _ in range(2)]
        return draw.choice([numbers[0], torch.tensor(numbers)])

    rules = {"causal": draw.choice([True, False, "strict"]), "window": draw.choice([None, None, 1, 70, 200])}
    rules |= {"q_offset": offset(), "kv_offset": offset()}
    if draw.random() < 0.4:
        rules["key_mask"] = (torch.rand(2, keys) < draw.choice([0.8, 2])) & (
            torch.arange(keys) >= draw.randrange(150)
        )
    if keys >= queries and draw.random() < 0.6:
        rules["document_ids"] = torch.randperm(keys)[(torch.rand(2, keys) < 0.01).cumsum(1)]
        rules["q_offset"] = rules["kv_offset"] + draw.randint(0, keys - queries)
    if draw.random() < 0.3:
        rules["alibi"] = (torch.rand(4) / 100).tolist()
    if draw.random() < 0.3:
        rules["softcap"] = 1.5
    return rules


@pytest.mark.parametrize("seed", range(60))
def test_random_rules_give_dense_values_and_never_use_an_unseen_key(seed, seen, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(flex, "_LEAST_TILE", draw.choice([64, 128]))
    queries, keys, block = (
        draw.choice([128, 200, 256]),
        draw.choice([128, 300, 384]),
        draw.choice([64, 64, 128, 192]),
    )
    patterns = [
        Pattern.full(block),
        Pattern.window(block, 1, 1),
        Pattern.strided(block, 2),
        Pattern.random(block, 2, 1),
    ]
    height = draw.choice([64, 128])
    indices = torch.randint(-1, 7, (draw.choice([1, 2]), draw.choice([1, 2, 4]), -(-queries // height), 3))
    listed = bs.BlockIndices(indices, block, height)
    pattern, rules = draw.choice([*patterns, patterns, listed, listed]), random_rules(draw, queries, keys)
    q, k, v = torch.randn(2, 4, queries, 16), torch.randn(2, 2, keys, 16), torch.randn(2, 2, keys, 16)
    visible = visibility(q, k, pattern, **rules)[0]
    is_unseen = ~visible.any(2).unflatten(1, (2, 2)).any(2)[..., None]
    poisoned = (x.masked_fill(is_unseen, torch.nan) for x in (k, v))
    ours, dense = (functools.partial(each, **rules) for each in (bs.attention, reference))
    got = results_and_gradients(ours, q, *poisoned, pattern)
    assert torch.equal(seen["visible"], visible)
    for mine, expected in zip(got, results_and_gradients(dense, q, k, v, pattern), strict=True):
        assert_near(mine, expected, 1e-4)


def test_a_document_may_come_in_pieces(seen):
    inputs, ids = random_inputs(1, 1, 384, 16), torch.tensor([7, 2, 7]).repeat_interleave(128)[None]
    options = {"pattern": Pattern.full(64), "causal": False, "document_ids": ids}
    assert_near(bs.attention(*inputs, **options), reference(*inputs, **options), 1e-5)
    assert not seen["partial"].any()


@pytest.mark.parametrize(
    ("rules", "partial", "full"),
    [
        ({}, 4, 6),
        ({"window": 128}, 7, 0),
        ({"key_mask": torch.arange(512)[None] >= 256}, 2, 1),
        ({"document_ids": torch.arange(512)[None] // 256}, 4, 2),
        ({"q_offset": 256}, 2, 13),
    ],
)
def test_hidden_tiles_are_skipped_and_whole_ones_are_not_masked(seen, rules, partial, full):
    bs.attention(*random_inputs(1, 1, 512, 16), Pattern.full(128), causal=True, **rules)
    assert (seen["partial"].sum(), seen["full"].sum()) == (partial, full)


def test_inductor_and_a_callers_graph_give_dense_values(monkeypatch):
    monkeypatch.delattr("blocksparse._attention.route.is_transformed")
    q, k, v = random_inputs(2, 4, 200, 16)
    inputs, ids = (q, k[:, :2], v[:, :2], SINK), (torch.arange(200) // 90).expand(2, -1)
    options = {"causal": True, "alibi": torch.rand(4) / 8, "window": 150, "document_ids": ids}
    assert_near(bs.attention(*inputs, **options), reference(*inputs, **options), 1e-5)
    compiled = torch.compile(bs.attention, fullgraph=True, backend="aot_eager")
    assert_near(compiled(*inputs, **options), reference(*inputs, **options), 1e-5)


def test_the_operators_describe_themselves_and_stay_out_of_cuda_graphs():
    q, operators = torch.zeros(2, 2, 200, 16), torch.ops.blocksparse
    torch.library.opcheck(operators.flex_tables, (SINK.to_json(), 200, 130, False, q.device))
    for key_mask in (None, torch.ones(2, 200, dtype=torch.bool)):
        arguments = q, q, [SINK.to_json()], None, key_mask, None, None, None, 3, 0, 0, 99, 64, 64, 64
        torch.library.opcheck(operators.flex_tiles, arguments, test_utils=("test_schema", "test_faketensor"))
    assert all(
        torch.Tag.cudagraph_unsafe in each.default.tags
        for each in (operators.flex_tables, operators.flex_tiles)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"normalize": "none"},
        {"bias": torch.arange(128.0) / 50},
        {"per_document": True, "document_ids": torch.arange(128)[None] // 50},
        {"pattern": bs.TopKBlocks(64, 1)},
        {"pattern": [SINK, Pattern.window(128, 0)]},
        {"pattern": torch.eye(128, dtype=torch.bool)},
    ],
)
def test_other_options_stay_off_the_route(seen, options):
    q, k, v = random_inputs(1, 2, 128, 16)
    options = {"pattern": SINK, "causal": True} | options
    assert_near(bs.attention(q, k, v, **options), reference(q, k, v, **options), 1e-4)
    assert not seen


def test_the_torch_path_uploads_a_plan_once(monkeypatch):
    monkeypatch.setattr(pieces, "KEEPING_DEVICES", ("cpu",))
    inputs, ours = random_inputs(length=100), functools.partial(bs.attention, backend="torch")
    pattern = Pattern.window(8, 2)
    with torch.inference_mode():
        ours(*inputs, pattern, causal=True)
    assert_near(ours(*inputs, pattern, causal=False), reference(*inputs, pattern, causal=False), 1e-5)
    monkeypatch.delattr(pieces, "upload")
    options = {"causal": True, "key_mask": torch.rand(2, 100) < 0.8}
    got, expected = (results_and_gradients(each, *inputs, pattern, **options) for each in (ours, reference))
    for pair in zip(got, expected, strict=True):
        assert_near(*pair, 1e-5)


def test_a_graph_can_be_retained_after_an_ordinary_step(monkeypatch):
    compile_with(monkeypatch, "aot_eager")
    q, k, v = (x.requires_grad_() for x in random_inputs(1, 1, 128, 16))
    (expected,) = torch.autograd.grad(reference(q, k, v, SINK, causal=True).sum(), q)
    bs.attention(q, k, v, SINK, causal=True).sum().backward()
    loss = bs.attention(q, k, v, SINK, causal=True).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert_near(q.grad, 3 * expected, 1e-5)


def test_a_backward_that_does_not_compile_falls_back_before_the_forward(monkeypatch):
    from torch._dynamo.backends.common import aot_autograd

    compile_with(monkeypatch, aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=lambda *_: 1 / 0))
    inputs = random_inputs(1, 1, 128, 16)
    with pytest.warns(bs.FallbackWarning, match="did not compile"):
        got = results_and_gradients(bs.attention, *inputs, SINK, causal=True)
    assert_near(got[1], results_and_gradients(reference, *inputs, SINK, causal=True)[1], 1e-5)


def test_many_kinds_of_call_keep_the_route_and_a_full_cache_keeps_its_graphs(monkeypatch):
    graphs = []
    compile_with(monkeypatch, lambda graph, _: graphs.append(graph) or graph)

    def attend(batch, length, mode):
        inputs = [x.requires_grad_() for x in random_inputs(batch, 1, length, 16)]
        with mode():
            return bs.attention(*inputs, SINK, causal=True)

    with torch._dynamo.config.patch(recompile_limit=1):
        for batch, length in ((1, 128), (2, 200)):
            attend(batch, length, torch.enable_grad)
    assert len(graphs) == 2
    monkeypatch.setattr(flex, "_MOST_GRAPHS", 2)
    with pytest.warns(bs.FallbackWarning, match="compiled 2 times"):
        attend(1, 128, torch.inference_mode)
    monkeypatch.delattr("blocksparse._attention.route.is_transformed")
    attend(1, 128, torch.enable_grad)
