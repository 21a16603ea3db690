"""Chosen blocks, listed blocks and masks: what the random mixes do not reach."""

import copy
import functools
import io
import itertools

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import blocksparse as bs
from attention.reference import (
    assert_matches_reference,
    assert_near,
    random_inputs,
    reference,
    results_and_gradients,
)
from attention.test_ecosystem import Calls, assert_all_near, every_option
from blocksparse import BlockIndices, TopKBlocks
from blocksparse import BlockPattern2d as Pattern
from blocksparse._attention import BlockMeans, PatternWith

TOP = TopKBlocks(4, 2, Pattern.columns(4, [0]))
MANY = TopKBlocks(2, 100)


def blocks_of(selected, query):
    return sorted(set(selected.indices[0, 0, query].tolist()) - {-1})


@pytest.mark.parametrize("k", [2, 40])
def test_ties_go_to_the_lower_block(k, backend):
    ones = torch.ones(1, 1, 200, 8)
    selected = TopKBlocks(4, k, Pattern.columns(4, [1])).select(ones, ones, causal=True, backend=backend)
    assert blocks_of(selected, 199) == [*range(k + 1), 49]
    assert (selected.block_size, selected.query_block_size) == (4, 1)


def test_the_mean_leaves_out_padding_masked_keys_and_other_documents(backend):
    k = torch.tensor([9.0, -1, 1, 1, 9, -1, -1, -1, 0, 0]).view(1, 1, -1, 1)
    select = functools.partial(TopKBlocks(2, 1).select, torch.ones_like(k), causal=True, backend=backend)
    is_large = k.view(1, -1) == 9
    assert blocks_of(select(k), 9) == [0, 4]
    assert blocks_of(select(k, key_mask=~is_large), 9) == [1, 4]
    assert blocks_of(select(k, document_ids=is_large.long()), 9) == [1, 4]
    assert blocks_of(select(k, q_offset=-1, kv_offset=-1), 9) == [1, 4]


def test_a_nan_key_is_chosen_so_that_it_shows(backend):
    q, k, v = random_inputs(1, 1)
    k[0, 0, 9] = torch.nan
    assert bs.attention(q, k, v, TOP, causal=True, backend=backend)[0, 0, 12:].isnan().all()


@pytest.mark.parametrize("per_document", [False, True])
@pytest.mark.parametrize("window", [None, 30])
def test_chosen_blocks_are_the_same_whole_in_pieces_and_token_by_token(per_document, window, backend):
    q, k, v = random_inputs(2, 4, 90)
    shown, ids, offset = torch.rand(2, 90) < 0.9, (torch.rand(2, 90) < 0.03).cumsum(1), torch.tensor([0, -3])

    def piece(start, stop, pattern):
        inputs = q[:, :, start:stop], k[:, :2, :stop], v[:, :2, :stop], pattern
        rules = {"key_mask": shown[:, :stop], "document_ids": ids[:, :stop], "per_document": per_document}
        return bs.attention(
            *inputs,
            causal=True,
            window=window,
            q_offset=offset + start,
            kv_offset=offset,
            backend=backend,
            **rules,
        )

    whole = piece(0, 90, TOP)
    for cuts, means in itertools.product(([0, 13, 14, 50, 90], range(91)), (None, BlockMeans())):
        pieces = [piece(*ends, PatternWith(TOP, means=means)) for ends in itertools.pairwise(cuts)]
        assert_near(torch.cat(pieces, 2), whole, 1e-5)


def test_kept_means_spare_the_blocks_that_are_not_chosen(backend):
    (q, k, v), means = random_inputs(2, 1, 42), BlockMeans()

    def last(k, v, means, rows=slice(None)):
        inputs = q[rows, :, -1:], k[rows], v[rows], PatternWith(TOP, means=means)
        return bs.attention(*inputs, causal=True, q_offset=41, backend=backend)

    expected = last(k, v, means)
    chosen = TOP.select(q, k, causal=True).indices[:, :, -1, :, None]
    is_unseen = (chosen != torch.arange(42) // 4).all(2)[..., None]
    poisoned = [x.masked_fill(is_unseen, torch.nan) for x in (k, v)]
    twin, rows = copy.copy(means), torch.tensor([1, 1, 0])
    twin.reorder(rows)
    assert torch.equal(last(*poisoned, means), expected)
    assert_near(last(*poisoned, twin, rows), expected[rows], 1e-6)
    means.truncate(0)
    assert last(*poisoned, means).isnan().all()


@pytest.mark.parametrize("size", [1, 4, 64])
def test_a_later_token_changes_no_earlier_result_even_by_rounding(size):
    attend = functools.partial(bs.attention, pattern=TopKBlocks(size, 2), causal=True, backend="native")
    inputs = random_inputs(1, 2, 400, 16)
    for cut in (150, 333):
        others = [torch.cat([x[:, :, :cut], 3 * torch.randn_like(x[:, :, cut:])], 2) for x in inputs]
        assert torch.equal(attend(*others)[:, :, :cut], attend(*inputs)[:, :, :cut])


def test_blocks_for_each_query_over_several_bands():
    q, k, v = random_inputs(1, 1, 2300, 4)
    indices = BlockIndices(torch.randint(-1, 9, (1, 1, 2300, 3)), 32, 1)
    k, v = k[:, :, :280], v[:, :, :280]
    assert_matches_reference(q, k, v, indices, causal=False, alibi=torch.tensor([1e-3]), backend="native")


@pytest.mark.parametrize("pattern", [Pattern.window(4, 1) | Pattern.columns(4, [0]), TOP])
def test_a_packed_document_gives_what_it_gives_alone(pattern, backend):
    inputs, lengths = random_inputs(1, 2, 101), [30, 1, 70]
    attend = functools.partial(bs.attention, pattern=pattern, causal=True, backend=backend)
    alone = [attend(*document) for document in zip(*(x.split(lengths, 2) for x in inputs), strict=True)]
    ids = torch.arange(3).repeat_interleave(torch.tensor(lengths))[None]
    assert_near(attend(*inputs, document_ids=ids, per_document=True), torch.cat(alone, 2), 1e-5)


def test_a_bias_of_minus_infinity_hides_even_a_nan_key(backend):
    q, k, v = random_inputs(1, 1, 2)
    k[0, 0, 1] = v[0, 0, 1] = torch.nan
    options = {"causal": False, "bias": torch.tensor([0, -torch.inf]), "backend": backend}
    out, *gradients = results_and_gradients(bs.attention, q, k, v, Pattern.full(4), **options)
    assert_near(out, v[:, :, :1].expand_as(out), 1e-6)
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_block_mask_gives_what_flex_attention_does_and_follows_the_tensors_that_it_reads(backend):
    inputs, ids = random_inputs(2, 2, 70), (torch.arange(70) >= 30).long()
    mask = create_block_mask(
        lambda b, h, i, j: (j <= i + h) & (ids[i] == ids[j]), None, 2, 70, 70, "cpu", 128
    )
    for _ in range(2):
        expected = flex_attention(*inputs, block_mask=mask)
        assert_near(bs.attention(*inputs, mask, causal=False, backend=backend), expected, 1e-5)
        ids[50:] = 2


def test_huge_indices_and_block_sizes_are_no_trouble(backend):
    indices = torch.tensor([2**63 - 1, 0, 2**40]).view(1, 1, 1, 3)
    for size in (3, 2**62):
        assert_matches_reference(
            *random_inputs(), BlockIndices(indices, size, 2**62), causal=True, backend=backend
        )
    huge = bs.attention(*random_inputs(), TopKBlocks(2**64 - 1, 2**64 - 1), causal=True, backend=backend)
    assert_near(huge, reference(*random_inputs(), Pattern.full(64), causal=True), 1e-5)


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys"])
def test_empty_tensors(empty, backend):
    batch, heads, queries, keys = (
        0 if name == empty else 2 for name in ("batch", "heads", "queries", "keys")
    )
    q, k = torch.ones(batch, heads, queries, 4), torch.ones(batch, heads, keys, 4)
    listed = BlockIndices(torch.zeros(1, 1, queries, 1, dtype=torch.int64), 4, 1)
    for pattern in (
        TOP,
        TOP.select(q, k, causal=True, backend=backend),
        listed,
        torch.ones(queries, keys, dtype=torch.bool),
    ):
        results = results_and_gradients(bs.attention, q, k, k, pattern, causal=True, backend=backend)
        assert [x.shape for x in results] == [q.shape, q.shape, k.shape, k.shape]
        assert not any(x.any() for x in results)


def test_keys_of_no_width_all_tie(backend):
    q, k, v = random_inputs()
    assert_matches_reference(
        q[..., :0], k[..., :0], v, TopKBlocks(4, 2), causal=True, scale=1.0, backend=backend
    )


def test_listed_blocks_load_with_weights_only():
    file = io.BytesIO()
    torch.save(BlockIndices(table(1, 1, 2, 1, value=3), 4, 2), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (loaded.indices.flatten().tolist(), loaded.block_size, loaded.query_block_size) == ([3, 3], 4, 2)


def table(*shape, value=0):
    return torch.full(shape, value)


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (
            lambda: BlockIndices(table(1, 1, 10, 2, value=-2), 4),
            {},
            ValueError,
            r"indices\[0, 0, 0, 0\] is -2",
        ),
        (
            lambda: BlockIndices(table(1, 1, 9, 2), 4),
            {},
            ValueError,
            r"\(1, 1, 9, 2\).*\[2 or 1, a divisor of 2, 10,",
        ),
        (lambda: BlockIndices(table(3, 1, 10, 2), 4), {}, ValueError, "indices has shape"),
        (lambda: BlockIndices(table(1, 3, 10, 2), 4), {}, ValueError, "indices has shape"),
        (lambda: BlockIndices(table(10, 2), 4), {}, ValueError, "indices has shape"),
        (lambda: BlockIndices(table(1, 1, 10, 2).float(), 4), {}, TypeError, "indices is a torch.float32"),
        (lambda: BlockIndices(table(1, 1, 10, 2).to("meta"), 4), {}, ValueError, "indices is on meta"),
        (lambda: BlockIndices(table(1, 1, 10, 2), 0), {}, ValueError, "block_size=0"),
        (lambda: BlockIndices(table(1, 1, 10, 2), 4, 1.5), {}, TypeError, "query_block_size is 1.5"),
        (lambda: torch.zeros(40, 40), {}, TypeError, "pattern is a torch.float32.*bias"),
        (lambda: table(40, 41).bool(), {}, ValueError, r"pattern has shape \(40, 41\)"),
        (
            lambda: create_block_mask(lambda b, h, i, j: j <= i, 1, 1, 50, 50, "cpu"),
            {},
            ValueError,
            "BlockMask of shape",
        ),
        (lambda: [TOP, TOP], {}, TypeError, r"pattern\[0\]"),
        (lambda: TOP, {"softcap": 0}, ValueError, "softcap=0"),
        (lambda: TOP, {"softcap": torch.nan}, ValueError, "softcap=nan"),
        (lambda: TOP, {"per_document": True}, ValueError, "needs document_ids"),
    ],
)
def test_bad_arguments_are_named_and_leave_the_generator_alone(make, options, error, message, backend):
    inputs, state = random_inputs(), torch.get_rng_state()
    for dropout_p in (0.0, 0.5):
        with pytest.raises(error, match=message):
            bs.attention(*inputs, make(), causal=True, dropout_p=dropout_p, backend=backend, **options)
    assert torch.equal(torch.get_rng_state(), state)


def in_each_form(q, k, v, indices, mask, **options):
    selected = TOP.select(q, k, causal=True, backend=options.get("backend", "auto"))
    forms = TOP, BlockIndices(indices, 4, 1), mask, selected
    return torch.stack([bs.attention(q, k, v, form, **options | {"return_lse": False}) for form in forms])


def tables(length=40):
    return torch.randint(-1, 10, (2, 1, length, 3)), torch.rand(2, 1, length, length) < 0.5


def all_options():
    return every_option() | {"softcap": 2.0, "per_document": True}


@pytest.mark.parametrize(("backend", "compiler"), [("native", "inductor"), ("torch", "aot_eager")])
def test_each_form_compiles_as_one_graph(backend, compiler):
    torch.compiler.reset()
    indices, mask = tables()
    got, expected = (
        results_and_gradients(f, *random_inputs(), indices, mask=mask, backend=backend, **all_options())
        for f in (torch.compile(in_each_form, fullgraph=True, backend=compiler), in_each_form)
    )
    assert_all_near(got, expected)


def test_a_block_mask_works_between_compiled_graphs():
    torch.compiler.reset()
    mask = create_block_mask(lambda b, h, i, j: (i - j).abs() < 9, None, None, 40, 40, "cpu", 16)
    compiled = torch.compile(bs.attention, backend="aot_eager")
    assert_all_near(
        *(results_and_gradients(f, *random_inputs(), mask, causal=True) for f in (compiled, reference))
    )


class EachForm(torch.nn.Module):
    def forward(self, q, k, v, listed, mask):
        forms = TOP, MANY, listed, mask
        return [bs.attention(q, k, v, form, causal=True, softcap=5.0) for form in forms]


def arguments_of_each_form(length):
    indices, mask = tables(length)
    return *random_inputs(length=length), BlockIndices(indices, 4, 1), mask


@pytest.mark.parametrize("strict", [False, True])
def test_each_form_is_exported_for_any_length(strict):
    length, file = torch.export.Dim("length", min=8), io.BytesIO()
    shapes = [*[{2: length}] * 3, [{2: length}], {2: length, 3: length}]
    program = torch.export.export(
        EachForm(), arguments_of_each_form(40), dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(program, file)
    inputs = arguments_of_each_form(57)
    assert_all_near(torch.export.load(file).module()(*inputs), EachForm()(*inputs), 0)


def test_the_operators_pass_opcheck(backend):
    with Calls() as seen:
        results_and_gradients(bs.attention, *random_inputs(), TOP, backend=backend, **all_options())
    (choose, choosing), (forward, arguments), (backward, saved) = seen.calls
    torch.library.opcheck(choose, choosing)
    torch.library.opcheck(forward, arguments)
    torch.library.opcheck(backward, [x.detach() if torch.is_tensor(x) else x for x in saved])


def test_autocast_rounds_the_inputs_before_choosing(backend):
    inputs, others = random_inputs(), tables()
    with torch.autocast("cpu", torch.bfloat16):
        got = in_each_form(*inputs, *others, causal=True, backend=backend)
    assert torch.equal(
        got, in_each_form(*(x.bfloat16() for x in inputs), *others, causal=True, backend=backend)
    )


def test_gradients_for_each_sample_under_vmap():
    def loss(q, k, v, indices, mask, key_mask):
        return (
            in_each_form(q, k, v, indices, mask, causal=True, key_mask=key_mask, backend="torch")
            .square()
            .sum()
        )

    samples = [
        (*(torch.randn(2, 2, 40, 8) for _ in "qkv"), *tables(), torch.rand(2, 40) < 0.8) for _ in range(2)
    ]
    got = torch.func.vmap(torch.func.grad(loss))(*map(torch.stack, zip(*samples, strict=True)))
    expected = [torch.autograd.grad(loss(q.requires_grad_(), *rest), q)[0] for q, *rest in samples]
    assert_near(got, torch.stack(expected), 1e-5)


@pytest.mark.filterwarnings("ignore::blocksparse.FallbackWarning")
def test_second_derivatives_agree_with_finite_differences():
    others, options = tables(14), {"causal": True, "softcap": 1.0, "per_document": True}
    options["document_ids"] = (torch.arange(14) > 2).long().expand(2, -1)
    inputs = random_inputs(length=14, width=2, dtype=torch.float64, requires_grad=True)

    def attend(*inputs):
        return in_each_form(*inputs, *others, **options)

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)
