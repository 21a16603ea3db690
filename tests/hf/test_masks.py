"""Masks that are not the usual closures: tensors, overlays, and those that a model computes with."""

import copy
import inspect
import warnings

import pytest
import torch

import blocksparse as bs
from attention.reference import assert_near
from blocksparse import BlockPattern2d as Pattern
from hf.support import PROMPTS, SMALL, TOP, WINDOW, additive, eager, generated_logits, ours, transformers

masking = transformers.masking_utils
IDS = torch.arange(2, 26)[None]
CAUSAL = torch.ones(1, 1, 24, 24, dtype=torch.bool).tril()


def causal_mask(model, padding=None, **overlay):
    batch, length = IDS.shape if padding is None else padding.shape
    takes_positions = list(inspect.signature(masking.create_causal_mask).parameters)[3] == "cache_position"
    positions = [torch.arange(length)] if takes_positions else []
    return masking.create_causal_mask(
        model.config, torch.zeros(batch, length, 32), padding, *positions, None, **overlay
    )


def test_the_usual_masks_are_never_made(monkeypatch):
    monkeypatch.setattr(masking, "eager_mask", lambda **_: pytest.fail("a length x length mask was made"))
    for kind in ("llama", "gemma2", "llama4_text"):
        model = ours(eager(kind), WINDOW)
        generated_logits(model, PROMPTS, cache_implementation="static")
        model.train().gradient_checkpointing_enable({"use_reentrant": True})
        model(**PROMPTS, labels=PROMPTS["input_ids"], use_cache=False).loss.backward()


def test_a_model_that_computes_with_its_mask_gets_eagers():
    model, padding = eager(), PROMPTS["attention_mask"]
    expected = causal_mask(model, padding)
    for use in (
        lambda m: m + 1,
        lambda m: m[:, :, 1:],
        lambda m: torch.cat([m, m]),
        lambda m: m.to(torch.float64),
    ):
        assert torch.equal(use(causal_mask(ours(model, WINDOW), padding)), use(expected))


def test_a_mask_changed_in_place_is_honoured():
    model = eager()
    changed = ours(model, Pattern.full(2))
    masks = [causal_mask(changed), causal_mask(model)]
    for mask in masks:
        mask[:, :, :6, :6] = 0
    assert_near(
        changed(IDS, attention_mask=masks[0]).logits, model(IDS, attention_mask=masks[1]).logits, 1e-5
    )


@pytest.mark.parametrize("heads", [1, 4])
def test_a_4d_mask_applies_on_top_of_the_pattern(heads, backend):
    model, pattern = eager(), Pattern.window(2, 3, 2)
    visible = (torch.rand(1, heads, 24, 24) < 0.6) | torch.eye(24, dtype=torch.bool)
    bias = torch.randn(visible.shape, requires_grad=True)
    changed, both = ours(model, pattern, backend), additive(visible & pattern.mask(24))
    for mask in (visible, additive(visible)):
        assert_near(changed(IDS, attention_mask=mask).logits, model(IDS, attention_mask=both).logits, 1e-5)
    results = changed(IDS, attention_mask=additive(visible) + bias), model(IDS, attention_mask=both + bias)
    assert_near(*(torch.autograd.grad(each.logits.square().sum(), bias)[0] for each in results), 1e-4)


@pytest.mark.parametrize("pattern", [WINDOW, TOP])
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min, -1e9, -1e4])
def test_sequences_packed_by_a_4d_mask_give_what_they_give_alone(pattern, hidden):
    model, is_second = ours(eager(), pattern), torch.arange(24) >= 5
    mask = torch.where(CAUSAL & (is_second[:, None] == is_second), 0, hidden)
    assert_near(model(IDS, attention_mask=mask).logits[:, 5:], model(IDS[:, 5:]).logits, 1e-4)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("pattern", [WINDOW, TOP])
@pytest.mark.parametrize("cuts", [(2, 16), (5, 6, 13), (7, 8), (1, 3, 23)])
@torch.no_grad()
def test_a_sequence_may_start_within_a_piece_that_follows_a_cache(pattern, cuts):
    model, token = ours(eager(), pattern), torch.arange(24)
    # The first row packs three sequences, and the second has padding.
    starts = torch.stack([(token >= 5) * 5 + (token >= 13) * 8, torch.full((24,), 5)])
    mask, positions = CAUSAL & (token >= starts[:, None, :, None]), (token - starts).clamp(min=0)
    for cache in (transformers.DynamicCache(), bs.hf.new_cache(model)):
        pieces = [
            model(
                IDS[:, new].expand(2, -1),
                attention_mask=mask[:, :, new, : new.stop],
                position_ids=positions[:, new],
                past_key_values=cache,
            ).logits
            for new in map(slice, (0, *cuts), (*cuts, 24))
        ]
        for row, alone in ((0, slice(5)), (0, slice(5, 13)), (0, slice(13, 24)), (1, slice(5, 24))):
            assert_near(torch.cat(pieces, 1)[row, alone], model(IDS[:, alone]).logits[0], 1e-4)


@pytest.mark.parametrize("pattern", [WINDOW, TOP])
@pytest.mark.parametrize("unused", [0, 6])
def test_a_4d_mask_with_a_cache_finds_the_padding_and_the_queries(pattern, unused):
    model = ours(eager(), pattern)
    mask = additive(torch.nn.functional.pad(CAUSAL & (torch.arange(24) >= 3), (0, unused)))
    cache = transformers.StaticCache(model.config, 30) if unused else transformers.DynamicCache()
    with torch.no_grad():
        first, positions = mask[:, :, :20, : 30 if unused else 20], torch.arange(-3, 21).clamp(min=0)[None]
        model(IDS[:, :20], attention_mask=first, position_ids=positions[:, :20], past_key_values=cache)
        with pytest.warns(UserWarning, match="if they are padding"):
            model(IDS[:, 20:], attention_mask=mask[:, :, 20:], past_key_values=copy.deepcopy(cache))
        got = model(
            IDS[:, 20:], attention_mask=mask[:, :, 20:], position_ids=positions[:, 20:], past_key_values=cache
        ).logits
    assert_near(got, model(IDS[:, 3:]).logits[:, 17:], 1e-4)


@pytest.mark.parametrize(
    "overlay",
    [
        {"or_mask_function": lambda b, h, p, j: j < 7},
        {"and_mask_function": lambda b, h, p, j: (p - j) % 3 != 1},
        {
            "or_mask_function": lambda b, h, p, j: torch.arange(24)[j] == p + 1,
            "and_mask_function": lambda b, h, p, j: j != 4,
        },
    ],
)
def test_an_overlay_applies_on_top_of_the_pattern(overlay, backend):
    model, pattern = eager(), Pattern.window(2, 3, 1)
    changed = ours(model, pattern, backend)
    mine, theirs = causal_mask(changed, **overlay), causal_mask(model, **overlay)
    expected = model(IDS, attention_mask=additive((theirs == 0) & pattern.mask(24))).logits
    assert_near(changed(IDS, attention_mask=mine).logits, expected, 1e-5)
    assert mine.made is None


def test_under_an_overlay_the_future_does_not_sway_the_choice():
    model = ours(eager(), TOP)
    mask = causal_mask(model, or_mask_function=lambda b, h, p, j: j == 0)
    assert_near(model(IDS, attention_mask=mask).logits, model(IDS).logits, 1e-5)


@pytest.mark.parametrize("query", [0, 5, 22])
def test_a_lower_triangle_warns_if_an_overlay_lets_one_query_look_ahead(query):
    model = ours(eager(), Pattern.dense(2))
    with warnings.catch_warnings(action="error", category=UserWarning):
        model(IDS, attention_mask=causal_mask(model, or_mask_function=lambda b, h, p, j: j == 0))
    mask = causal_mask(model, or_mask_function=lambda b, h, p, j: (p == query) & (j == query + 1))
    with pytest.warns(UserWarning, match="no tile above the diagonal"):
        model(IDS, attention_mask=mask)


@pytest.mark.parametrize("change", ["meaning", "variable", "name"])
def test_a_release_that_changes_a_closure_is_still_followed(change, monkeypatch):
    source = {
        "meaning": "def sliding_window_overlay(sliding_window): return lambda b, h, p, j: j >= p - sliding_window",
        "variable": "def sliding_window_overlay(size): return lambda b, h, p, j: j >= p - size",
        "name": "def renamed(size): return lambda b, h, p, j: j >= p - size",
    }
    exec(source[change], {"__name__": masking.__name__}, made := {})
    monkeypatch.setattr(masking, "sliding_window_overlay", *made.values())
    model = eager("mistral")
    assert_near(ours(model, Pattern.dense(2))(IDS).logits, model(IDS).logits, 1e-5)


def test_an_option_that_a_release_adds_is_refused(monkeypatch):
    model = ours(eager("qwen3"), WINDOW)
    from blocksparse.hf._attend import _own_options

    _own_options.cache_clear()
    monkeypatch.setattr(
        "transformers.models.qwen3.modeling_qwen3.eager_attention_forward",
        lambda m, q, k, v, mask, gain=None: None,
    )
    with pytest.raises(bs.UnsupportedError, match="gain=2"):
        model(IDS, gain=2)
    _own_options.cache_clear()


def test_gemma3_lets_an_images_tokens_see_each_other():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    options = {
        "text_config": SMALL | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": vision | {"image_size": 16, "patch_size": 4},
        "mm_tokens_per_image": 4,
        "image_token_index": 49,
    }
    model = eager("gemma3", "AutoModelForImageTextToText", options)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    ids = torch.tensor([[5, 49, 49, 49, 49, 7, 9, 8]])
    inputs = {
        "input_ids": ids,
        "token_type_ids": (ids == 49).long(),
        "pixel_values": torch.randn(1, 3, 16, 16),
    }
    for pattern in (Pattern.full(2), bs.TopKBlocks(2, 99)):
        changed = ours(model, pattern)
        assert_near(changed(**inputs).logits, model(**inputs).logits, 1e-5)
        cache = bs.hf.new_cache(changed)
        assert_near(
            generated_logits(changed, inputs, past_key_values=cache), generated_logits(model, inputs), 1e-4
        )
    with pytest.warns(UserWarning, match="no tile above the diagonal"):
        ours(model, Pattern.dense(2))(**inputs)


AHEAD = torch.arange(40)[:, None] - torch.arange(40)


@torch.no_grad()
@pytest.mark.filterwarnings("error::UserWarning")
def test_top_k_chooses_within_the_models_window_when_that_comes_as_a_tensor():
    model, ids = ours(eager("mistral", sliding_window=12), TOP), torch.randint(2, 50, (1, 40))
    mask = ((AHEAD >= 0) & (AHEAD < 12))[None, None]
    assert_near(
        model(ids, attention_mask=mask, use_cache=False).logits, model(ids, use_cache=False).logits, 1e-4
    )


@pytest.mark.parametrize("mask", [(AHEAD >= 0) & (AHEAD < 12), AHEAD >= -8])
def test_top_k_warns_of_a_mask_that_its_choice_does_not_heed(mask):
    with pytest.warns(UserWarning, match="TopKBlocks chooses among"):
        ours(eager(), TOP)(torch.randint(2, 50, (1, 40)), attention_mask=mask[None, None])


@torch.no_grad()
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("pattern", [bs.TopKBlocks(4, 2), WINDOW])
@pytest.mark.parametrize("ends", [[23, 40], [20, *range(21, 41)]])
def test_a_window_and_right_padding_as_a_tensor_with_a_cache(pattern, ends):
    model, ids = ours(eager("mistral", sliding_window=14), pattern), torch.randint(2, 50, (1, 40))
    is_real, cache = torch.arange(40)[None] < 35, bs.hf.new_cache(model)
    mask, positions = ((AHEAD >= 0) & (AHEAD < 14) & is_real)[None, None], is_real.cumsum(1) - 1
    pieces = [
        model(
            ids[:, start:end],
            attention_mask=mask[:, :, start:end, :end],
            position_ids=positions[:, start:end],
            past_key_values=cache,
        ).logits
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    assert_near(torch.cat(pieces, 1)[:, :35], model(ids[:, :35], use_cache=False).logits, 1e-4)


@torch.no_grad()
@pytest.mark.filterwarnings("error::UserWarning")
def test_top_k_does_not_warn_of_padding_that_sees_itself():
    model, ids = ours(eager(), TOP), torch.randint(2, 50, (1, 40))
    mask = (((AHEAD >= 0) & (torch.arange(40) < 35)) | (AHEAD == 0))[None, None]
    assert_near(model(ids, attention_mask=mask).logits[:, :35], model(ids[:, :35]).logits, 1e-4)
