import copy
import runpy
import warnings
from pathlib import Path

import pytest
import torch

import blocksparse as bs
from attention.reference import assert_near
from blocksparse import BlockPattern2d as Pattern
from hf.support import PROMPTS, TOP, WINDOW, eager, generated_logits, ours, transformers


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    ("kind", "pattern"),
    [("llama", WINDOW), ("llama", TOP), ("gemma3_text", TOP), ("gpt_oss", WINDOW), ("llama4_text", WINDOW)],
)
def test_generating_with_the_cache_equals_generating_without_one(kind, pattern, beams):
    model, options = ours(eager(kind), pattern), {"max_new_tokens": 36, "num_beams": beams}
    with warnings.catch_warnings(action="error", category=UserWarning):
        got = generated_logits(model, PROMPTS, past_key_values=bs.hf.new_cache(model), **options)
    assert_near(got, generated_logits(model, PROMPTS, use_cache=False, **options), 1e-4)


def test_memory_stops_growing_and_a_cache_can_be_copied_and_continued():
    model = ours(eager(num_hidden_layers=1), WINDOW)
    cache, prompts, sizes = bs.hf.new_cache(model), PROMPTS, []
    assert cache.nbytes == 0
    for _ in range(3):
        cache = copy.deepcopy(cache)
        ids = model.generate(**prompts, past_key_values=cache, max_new_tokens=60, do_sample=False)
        prompts = {
            "input_ids": ids,
            "attention_mask": torch.nn.functional.pad(prompts["attention_mask"], (0, 60), value=1),
        }
        sizes.append(cache.nbytes)
    assert sizes == [sizes[0]] * 3
    assert torch.equal(ids, model.generate(**PROMPTS, max_new_tokens=180, do_sample=False))


@torch.no_grad()
def test_keys_put_in_by_hand_are_evicted_once_a_layer_has_read_them():
    model = ours(eager(num_hidden_layers=1), WINDOW)
    cache = bs.hf.new_cache(model)
    cache.update(*torch.randn(2, 1, 2, 1000, 8), 0)
    filled = cache.nbytes
    for token in torch.arange(2, 4).view(2, 1, 1):
        model(token, past_key_values=cache)
    assert cache.nbytes < filled / 10


@pytest.mark.parametrize("pattern", [WINDOW, TOP])
def test_speculative_decoding_takes_tokens_back(pattern):
    model, ids = ours(eager(), pattern), torch.arange(2, 12).repeat(3)[None]
    # The prompt lookup of early 5.x releases needs an end token. This one is outside the vocabulary.
    options = {"max_new_tokens": 40, "do_sample": False, "eos_token_id": 50}
    got = model.generate(ids, past_key_values=bs.hf.new_cache(model), prompt_lookup_num_tokens=4, **options)
    assert torch.equal(got, model.generate(ids, **options))


def after_evicting():
    model, ids = ours(eager(), WINDOW), torch.arange(2, 42)[None]
    cache = bs.hf.new_cache(model)
    for piece in ids.split(20, 1):
        model(piece, past_key_values=cache)
    return model, ids, cache


@torch.no_grad()
def test_evicted_keys_are_never_missed_in_silence():
    model, ids, cache = after_evicting()
    with pytest.raises(ValueError, match="has evicted"):
        cache.crop(-25)
    assert cache.get_seq_length() == 40
    with pytest.warns(UserWarning, match="dropped keys"):
        bs.hf.use(model, Pattern.dense(2))(ids[:, :1], past_key_values=cache)
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="gone back to sdpa"):
        model(ids[:, :1], past_key_values=cache)


@torch.no_grad()
def test_a_sliding_cache_that_loses_the_sink_warns_once():
    def run(pattern):
        model, layer = ours(eager(), pattern), transformers.cache_utils.DynamicSlidingWindowLayer
        cache = transformers.Cache(layers=[layer(sliding_window=12), layer(sliding_window=12)])
        for token in torch.arange(2, 32).view(30, 1, 1):
            model(token, past_key_values=cache)

    with pytest.warns(UserWarning, match="new_cache") as caught:
        run(Pattern.window(4, 1) | Pattern.columns(4, [0]))
    assert sum(each.category is UserWarning for each in caught) == 1
    with warnings.catch_warnings(action="error", category=UserWarning):
        run(Pattern.window(4, 1))


def test_the_example_fine_tunes_saves_loads_and_generates(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "long_context.py"))
    documents = [[2 + (start + step) % 40 for step in range(9 + start)] for start in range(20)]
    model = ours(eager(initializer_range=0.05), TOP)
    losses = example["fine_tune"](model, documents, steps=20, length=64, rate=1e-2)
    assert losses[-1] < losses[0] - 1
    model.save_pretrained(tmp_path)
    prompt = torch.tensor(documents[-1:])
    tokens, cache = example["generate"](example["load"](tmp_path), prompt, 10)
    assert cache.nbytes > 0
    assert torch.equal(
        tokens, model.generate(prompt, max_new_tokens=10, do_sample=False, use_cache=False)[0, -10:]
    )


@torch.no_grad()
def test_an_evicted_cache_is_refused_by_a_dense_model_and_in_a_copy():
    model, ids, cache = after_evicting()
    twin, dense, (other, its_own) = copy.deepcopy(cache), eager(), copy.deepcopy((model, cache))
    for each in model, dense:
        each.set_attn_implementation("sdpa")
        with pytest.raises(ValueError, match="gone back to sdpa"):
            each(ids[:, :1], past_key_values=twin)
    other(ids[:, :1], past_key_values=its_own)
    bs.hf.use(model, WINDOW)
    with pytest.raises(ValueError, match="went to other attention"):
        dense(ids[:, :1], past_key_values=cache)


def hide_inner_tokens(cache, mask):
    mask[:, 5:28:4] = mask[:, 6:28:4] = 0


def edit_keys(cache, mask):
    # From the end, since padding may have been evicted.
    cache.layers[0].keys[:, :, -26:-6].neg_()


def edit_keys_of_a_copy(cache, mask):
    cache.layers = copy.deepcopy(cache.layers)
    edit_keys(cache, mask)


def edit_keys_and_reorder(cache, mask):
    edit_keys(cache, mask)
    cache.reorder_cache(torch.tensor([1, 0]))


@torch.no_grad()
@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("change", [hide_inner_tokens, edit_keys, edit_keys_of_a_copy, edit_keys_and_reorder])
def test_the_means_of_blocks_follow_changes_between_calls(change, padding):
    model, found = ours(eager(), bs.TopKBlocks(4, 2)), []
    ids = torch.randint(2, 50, (2, 40))
    for cache in bs.hf.new_cache(model), transformers.DynamicCache():
        mask = torch.ones_like(ids)
        mask[:, :padding] = 0
        for start, end in (0, 29), (29, 30):
            model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)
        change(cache, mask)
        found.append(model(ids[:, 30:], attention_mask=mask, past_key_values=cache).logits)
    assert_near(*found, 1e-4)
