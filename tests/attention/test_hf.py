import copy
import pickle
import sys

import pytest
import torch

import blocksparse as bs
from attention.reference import assert_near
from blocksparse import BlockPattern2d as Pattern

transformers = pytest.importorskip("transformers")

WINDOW = Pattern.window(2, 1) | Pattern.columns(2, [0])
SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.3,
}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 3},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},  # Sinks.
    "llama4_text": {"attention_chunk_size": 4, "num_local_experts": 2, "intermediate_size_mlp": 48},
}
PROMPTS = {
    "input_ids": torch.tensor([[5, 9, 12, 7, 30], [0, 0, 41, 8, 19]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]),
}
REAL = PROMPTS["attention_mask"].bool()


def eager(kind="llama", auto="AutoModelForCausalLM", sizes=SMALL, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | DECODERS.get(kind, {}) | options)
    return getattr(transformers, auto).from_config(config, attn_implementation="eager").eval()


def ours(model, pattern, backend="native"):
    return bs.hf.use(copy.deepcopy(model), pattern, backend=backend)


def generated_logits(model, prompts, **options):
    options |= {
        "max_new_tokens": 8,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return torch.stack(model.generate(**prompts, **options).logits, 1)


@pytest.mark.parametrize(("kind", "backend"), [("llama", "torch"), *((kind, "native") for kind in DECODERS)])
def test_dense_equals_eager_with_left_padding_and_every_cache(kind, backend):
    model = eager(kind)
    changed = ours(model, Pattern.dense(2), backend)
    assert_near(changed(**PROMPTS).logits[REAL], model(**PROMPTS).logits[REAL], 1e-5)
    for options in ({"use_cache": False}, {}, {"cache_implementation": "static"}):
        assert_near(
            generated_logits(changed, PROMPTS, **options), generated_logits(model, PROMPTS, **options), 1e-4
        )


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_under_a_window_a_padded_prompt_gives_what_it_gives_alone(kind):
    model = ours(eager(kind), WINDOW)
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


def test_encoders_and_cross_attention_equal_eager():
    bert = eager("bert", "AutoModel")
    assert_near(ours(bert, Pattern.full(2))(**PROMPTS)[0][REAL], bert(**PROMPTS)[0][REAL], 1e-5)
    bart_sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 16)]
    }
    for kind, sizes in {
        "bart": bart_sizes,
        "t5": {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2},
    }.items():
        model = eager(
            kind,
            "AutoModelForSeq2SeqLM",
            {"vocab_size": 50, "d_model": 16, "decoder_start_token_id": 1} | sizes,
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
    with pytest.raises(bs.UnsupportedError, match="softcap=50"):
        ours(eager("gemma2"), WINDOW)(**PROMPTS)
    with pytest.raises(bs.UnsupportedError, match="output_attentions"):
        model(**PROMPTS, output_attentions=True)
    with pytest.raises(bs.UnsupportedError, match=r"attention_mask of shape \(2, 1, 5, 5\)"):
        model(PROMPTS["input_ids"], attention_mask=torch.zeros(2, 1, 5, 5))
    with pytest.raises(bs.UnsupportedError, match="or_masks"):
        transformers.masking_utils.create_causal_mask(
            model.config, torch.zeros(1, 5, 32), None, None, or_mask_function=lambda b, h, p, j: j == 0
        )
    with pytest.raises(bs.UnsupportedError, match="share a config"):
        transformers.LlamaForCausalLM(model.config)(**PROMPTS)


def test_a_refused_use_changes_nothing():
    model = eager()
    with pytest.raises(TypeError, match=r"pattern\(1\) is None"):
        bs.hf.use(model, {0: WINDOW}.get)
    assert model.config._attn_implementation == "eager"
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
