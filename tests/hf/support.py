"""Tiny models and prompts for the tests of `blocksparse.hf`."""

import copy
import importlib

import pytest
import torch

import blocksparse as bs
from blocksparse import BlockPattern2d as Pattern
from blocksparse import TopKBlocks

transformers = pytest.importorskip("transformers")

# Every test runs in full from this release on.
IS_EARLIER = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
WINDOW = Pattern.window(2, 1) | Pattern.columns(2, [0])
TOP = TopKBlocks(2, 2, Pattern.columns(2, [0]))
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
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},  # Sinks.
    "llama4_text": {"attention_chunk_size": 4, "num_local_experts": 2, "intermediate_size_mlp": 48},
}
PROMPTS = {
    "input_ids": torch.tensor([[5, 9, 12, 7, 30], [0, 0, 41, 8, 19]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]),
}
REAL = PROMPTS["attention_mask"].bool()


def skip_if_earlier(condition, reason):
    if IS_EARLIER and condition:
        pytest.skip(f"in transformers {transformers.__version__}, {reason}")


def needs_the_interface(kind):
    source = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    skip_if_earlier(not hasattr(source, "ALL_ATTENTION_FUNCTIONS"), f"{kind} does not use AttentionInterface")


def eager(kind="llama", auto="AutoModelForCausalLM", sizes=SMALL, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | DECODERS.get(kind, {}) | options)
    return getattr(transformers, auto).from_config(config, attn_implementation="eager").eval()


def ours(model, pattern, backend="native"):
    return bs.hf.use(copy.deepcopy(model), pattern, backend=backend)


def generated_logits(model, prompts, **options):
    options |= {
        "max_new_tokens": options.get("max_new_tokens", 8),
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return torch.stack(model.generate(**prompts, **options).logits, 1)


def llava():
    torch.manual_seed(0)
    vision = transformers.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=16,
        patch_size=4,
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**SMALL), image_token_index=49
    )
    inputs = {"input_ids": torch.tensor([[5, *[49] * 16, 7, 9]]), "pixel_values": torch.randn(1, 3, 16, 16)}
    return transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    ).eval(), inputs


def additive(visible):
    return torch.zeros(visible.shape).masked_fill(~visible, torch.finfo(torch.float32).min)
