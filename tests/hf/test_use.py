import copy
import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch

import blocksparse as bs
from attention.reference import assert_near
from blocksparse import BlockPattern2d as Pattern
from hf.support import (
    DECODERS,
    IS_EARLIER,
    PROMPTS,
    REAL,
    TOP,
    WINDOW,
    eager,
    generated_logits,
    llava,
    needs_the_interface,
    ours,
    skip_if_earlier,
    transformers,
)


@pytest.mark.parametrize(("kind", "backend"), [("llama", "torch"), *((kind, "native") for kind in DECODERS)])
def test_dense_equals_eager_with_left_padding_and_every_cache(kind, backend):
    model = eager(kind)
    changed = ours(model, Pattern.dense(2), backend)
    assert_near(changed(**PROMPTS).logits[REAL], model(**PROMPTS).logits[REAL], 1e-5)
    for options in ({"use_cache": False}, {}, {"cache_implementation": "static"}):
        assert_near(
            generated_logits(changed, PROMPTS, **options), generated_logits(model, PROMPTS, **options), 1e-4
        )


@pytest.mark.parametrize(("kind", "pattern"), [("llama", WINDOW), ("gemma3_text", WINDOW), ("llama", TOP)])
def test_a_padded_prompt_gives_what_it_gives_alone(kind, pattern):
    model = ours(eager(kind), pattern)
    prompts = {"input_ids": torch.tensor([[5, 9, 12, 7, 30, 3], [0, 0, 0, 41, 8, 19]])}
    prompts["attention_mask"] = (prompts["input_ids"] != 0).long()
    alone = generated_logits(model, {"input_ids": prompts["input_ids"][1:, 3:]}, use_cache=False)[0]
    for options in ({"use_cache": False}, {}, {"cache_implementation": "static"}):
        assert_near(generated_logits(model, prompts, **options)[1], alone, 1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_pattern_equals_its_mask_in_values_and_gradients_under_checkpointing():
    model, ids = eager().train(), torch.arange(2, 22)[None]
    mask = torch.zeros(1, 1, 20, 20).masked_fill(~WINDOW.mask(20).tril(), -torch.inf)
    changed = ours(model, WINDOW)
    changed.gradient_checkpointing_enable({"use_reentrant": True})
    changed(ids, labels=ids, use_cache=False).loss.backward()
    model(ids, attention_mask=mask, labels=ids).loss.backward()
    for mine, theirs in zip(changed.parameters(), model.parameters(), strict=True):
        assert_near(mine.grad, theirs.grad, 1e-4)


@pytest.mark.parametrize("kind", ["llama", "mistral", "llama4_text"])
def test_packed_sequences_do_not_see_each_other(kind):
    model, ids = eager(kind), torch.arange(2, 16)[None]
    packed = {
        "input_ids": ids,
        "position_ids": torch.cat([torch.arange(5), torch.arange(9)])[None],
        "use_cache": False,
    }
    assert_near(ours(model, Pattern.dense(4))(**packed).logits, model(**packed).logits, 1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("pattern", [WINDOW, TOP])
@pytest.mark.parametrize(
    ("kind", "chunk"), [("llama", None), ("mistral", None), *(("llama4_text", chunk) for chunk in (5, 9, 28))]
)
def test_a_packed_sequence_gives_what_it_gives_alone(kind, chunk, pattern):
    model = ours(eager(kind, **{"attention_chunk_size": chunk} if chunk else {}), pattern)
    ids, positions = torch.arange(2, 30)[None], torch.cat([torch.arange(5), torch.arange(23)])[None]
    packed = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    remaps = hasattr(transformers.masking_utils, "remap_positions_for_packed_sequence")
    if chunk == 9 and IS_EARLIER and not remaps:  # Eager attention differs too.
        with pytest.warns(UserWarning, match="counts attention chunks from the start of a row"):
            model(**packed)
    else:
        assert_near(model(**packed).logits[:, 5:], model(ids[:, 5:]).logits, 1e-4)


@pytest.mark.parametrize("first", [0, 2])
def test_packing_that_transformers_ignores_gets_a_warning(first):
    model, positions = ours(eager(), WINDOW), torch.tensor([[0, 1, 2, 0, 1]]) + first
    with warnings.catch_warnings(action="error", category=UserWarning):
        model(**PROMPTS, position_ids=torch.tensor([[0, 1, 2, 3, 4], [1, 1, 0, 1, 2]]))
    with pytest.warns(UserWarning, match="use_cache=False"):
        model(PROMPTS["input_ids"], position_ids=positions)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_shapes_can_be_had_on_the_meta_device(kind):
    model, ids = eager(kind, pad_token_id=None), PROMPTS["input_ids"].to("meta")
    try:
        copy.deepcopy(model).to("meta")(ids)
    except RuntimeError as error:
        skip_if_earlier("autocast" in str(error), f"{kind} itself fails on the meta device: {error}")
    assert ours(model, WINDOW, "auto").to("meta")(ids).logits.shape == (2, 5, 50)


def test_layers_outside_the_globs_keep_the_models_own_mask():
    model, ids = eager(), torch.arange(2, 22)[None]
    expected = ours(model, lambda index: WINDOW if index else Pattern.full(2))(ids).logits
    wrapped = torch.nn.Sequential(model)
    for layers in ("*.1.self_attn", ["model.layers.1.*"], "0.model.layers.1.self_attn"):
        assert_near(bs.hf.use(wrapped, WINDOW, layers=layers)(ids).logits, expected, 1e-5)


def test_a_vision_tower_gets_the_pattern_only_when_named():
    model, inputs = llava()
    assert_near(ours(model, Pattern.dense(2))(**inputs).logits, model(**inputs).logits, 1e-5)
    named = bs.hf.use(copy.deepcopy(model), Pattern.window(2, 1, 1), layers="*vision_tower*")
    assert not torch.allclose(named(**inputs).logits, model(**inputs).logits, atol=1e-4)


def test_saved_patterns_come_back_under_any_head(tmp_path):
    patterns, ids = [TOP, [Pattern.window(2, head) for head in range(4)], None], torch.arange(2, 22)[None]
    model = bs.hf.use(eager(num_hidden_layers=3), patterns.__getitem__, layers="*.[01].*")
    model.save_pretrained(tmp_path)
    expected = model.model(ids).last_hidden_state
    for auto in (transformers.AutoModelForCausalLM, transformers.AutoModel):
        loaded = auto.from_pretrained(tmp_path)
        assert not torch.allclose(loaded.base_model(ids).last_hidden_state, expected, atol=1e-3)
        assert torch.equal(bs.hf.use(loaded).base_model(ids).last_hidden_state, expected)
    loaded.config.blocksparse["patterns"].pop()
    with pytest.raises(bs.PatternError, match="damaged"):
        bs.hf.use(loaded)


def test_restoring_some_layers_stores_only_those():
    model, ids = bs.hf.use(ours(eager(), WINDOW), layers="*.1.*"), torch.arange(2, 22)[None]
    assert torch.equal(bs.hf.use(copy.deepcopy(model))(ids).logits, model(ids).logits)


def test_a_second_model_in_a_wrapper_is_named():
    with pytest.warns(UserWarning, match="only the first, a LlamaForCausalLM, gets the pattern, not student"):
        bs.hf.use(torch.nn.ModuleDict({"teacher": eager(), "student": eager()}), WINDOW)


def test_a_saved_config_still_gives_its_patterns():
    config = transformers.AutoConfig.from_pretrained(Path(__file__).parents[1] / "saved/hf")
    model = bs.hf.use(transformers.AutoModelForCausalLM.from_config(config))
    patterns = [layer.self_attn._blocksparse[0] for layer in model.model.layers]
    assert patterns == [TOP, tuple(Pattern.window(2, head) for head in range(4)), None]


def test_a_layer_that_cannot_take_the_pattern_is_named():
    needs_the_interface("longt5")
    model = eager("longt5", "AutoModel", {"vocab_size": 50, "d_model": 16, "d_ff": 16, "num_layers": 1})
    with pytest.warns(UserWarning, match="1 of 2 .* LongT5LocalAttention"):
        bs.hf.use(model, Pattern.segments(4, 1))
    with warnings.catch_warnings(action="error"):
        bs.hf.use(model, Pattern.segments(4, 1), layers="decoder.*")


def test_a_lower_triangle_on_an_encoder_warns_once():
    model = ours(eager("bert", "AutoModel"), Pattern.dense(2))
    with pytest.warns(UserWarning, match="no tile above the diagonal") as caught:
        model(**PROMPTS), model(**PROMPTS)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        bs.hf.use(model, Pattern.window(64, 1, 1))(**PROMPTS)


def test_a_compiled_model_equals_the_eager_one():
    model = ours(eager(num_hidden_layers=1), WINDOW)
    torch.compiler.reset()
    with warnings.catch_warnings(action="ignore"):
        got = torch.compile(model, backend="aot_eager")(**PROMPTS).logits
    assert_near(got, model(**PROMPTS).logits, 1e-5)


def test_each_layer_gets_its_own_pattern_and_keeps_it_in_copies():
    patterns = [WINDOW, [Pattern.window(2, head) for head in range(4)]]
    model = eager()
    assert bs.hf.use(model, patterns.__getitem__) is model
    ids = torch.arange(2, 22)[None]
    first, *later = (
        m(ids, output_hidden_states=True).hidden_states
        for m in (ours(eager(), WINDOW), model, pickle.loads(pickle.dumps(model)))
    )
    for states in later:
        assert torch.equal(states[1], first[1])
        assert not torch.allclose(states[2], first[2])
    model.set_attn_implementation("eager")
    assert torch.equal(model(ids).logits, eager()(ids).logits)


def test_an_encoder_equals_eager():
    bert = eager("bert", "AutoModel")
    assert_near(ours(bert, Pattern.full(2))(**PROMPTS)[0][REAL], bert(**PROMPTS)[0][REAL], 1e-5)


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_a_model_with_cross_attention_equals_eager(kind):
    needs_the_interface(kind)
    bart_sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 16)]
    }
    sizes = bart_sizes if kind == "bart" else {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = eager(
        kind, "AutoModelForSeq2SeqLM", {"vocab_size": 50, "d_model": 16, "decoder_start_token_id": 1} | sizes
    )
    inputs = PROMPTS | {"decoder_input_ids": PROMPTS["input_ids"] + 1}
    changed = ours(model, Pattern.full(2))
    assert_near(changed(**inputs).logits, model(**inputs).logits, 1e-5)
    assert_near(generated_logits(changed, PROMPTS), generated_logits(model, PROMPTS), 1e-4)


def test_a_model_that_builds_no_mask_equals_eager():
    model = eager("vit", "AutoModel", image_size=16, patch_size=4)
    image = torch.randn(2, 3, 16, 16)
    assert_near(ours(model, Pattern.full(4))(image)[0], model(image)[0], 1e-5)


def test_what_cannot_be_honoured_is_refused_by_name():
    model = ours(eager(), WINDOW)
    with pytest.raises(bs.UnsupportedError, match="output_attentions"):
        model(**PROMPTS, output_attentions=True)
    with pytest.raises(bs.UnsupportedError, match="asks for indices"):
        model(**PROMPTS, indices=torch.zeros(2, 5, 1, dtype=torch.long))
    with pytest.raises(bs.UnsupportedError, match=r"attention_mask of shape \(2, 1, 5, 7\)"):
        model(PROMPTS["input_ids"], attention_mask=torch.zeros(2, 1, 5, 7))
    with pytest.raises(bs.UnsupportedError, match=r"torch\.export"):
        torch.export.export(model, (), PROMPTS | {"use_cache": False})
    with pytest.raises(bs.UnsupportedError, match="share a config"):
        transformers.LlamaForCausalLM(model.config)(**PROMPTS)


def test_a_refused_use_changes_nothing():
    model = eager()
    with pytest.raises(TypeError, match=r"pattern\(1\) is None"):
        bs.hf.use(model, {0: WINDOW}.get)
    with pytest.raises(ValueError, match=r"layers='\*.mlp' matches no .* 'model.layers.0.self_attn'"):
        bs.hf.use(model, WINDOW, layers=["*.0.*", "*.mlp"])
    with pytest.raises(TypeError, match="layers=3"):
        bs.hf.use(model, WINDOW, layers=3)
    with pytest.raises(ValueError, match="stores none"):
        bs.hf.use(model)
    with pytest.raises(ValueError, match="has no pattern"):
        bs.hf.new_cache(model)
    assert model.config._attn_implementation == "eager"
    assert "blocksparse" not in model.config.to_dict()
    assert not any(hasattr(module, "_blocksparse") for module in model.modules())
    with pytest.raises(TypeError, match="model is a Linear"):
        bs.hf.use(torch.nn.Linear(2, 2), WINDOW)
    with pytest.raises(bs.UnsupportedError, match="MambaForCausalLM"):
        bs.hf.use(eager("mamba"), WINDOW)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="the `hf` extra"):
        bs.hf.use(None, WINDOW)


def test_distilgpt2_generates_the_same_text():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "distilbert/distilgpt2", attn_implementation="eager"
        )
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    prompt = tokenizer("The history of the printing press begins", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=30, do_sample=False)
    bs.hf.use(model, Pattern.dense(16), backend="native")
    assert tokenizer.decode(
        model.generate(**prompt, max_new_tokens=30, do_sample=False)[0]
    ) == tokenizer.decode(expected[0])
