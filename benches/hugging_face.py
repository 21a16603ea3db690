"""SmolLM2-135M through `hf.use`, without fine-tuning: `python benches/hugging_face.py [perplexity|prefill|decoding]`.

Each part takes a minute or two on two cores.
"""

import copy
import pydoc_data.topics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from blocksparse import BlockPattern2d, TopKBlocks, hf
from harness import race

MODEL, LONG = "HuggingFaceTB/SmolLM2-135M", 8192
SINK = BlockPattern2d.columns(64, [0])
# Each query sees 8 blocks of 64.
PATTERNS = {
    "window": BlockPattern2d.window(64, 6) | SINK,
    "top-k": TopKBlocks(64, 5, BlockPattern2d.window(64, 1) | SINK),
}


def perplexity(models, ids):
    texts = {"2048 tokens": ids[:, :2048], "1024 tokens, twice": ids[:, :1024].repeat(1, 2)}
    for label, text in texts.items():
        found = {
            name: float(model(text, labels=text, use_cache=False).loss.exp())
            for name, model in models.items()
        }
        print(
            f"perplexity, {label}:",
            "  ".join(f"{name} {value:.2f}" for name, value in found.items()),
            flush=True,
        )


def prefill(models, ids):
    for name, model in models.items():
        model(ids[:, :256], logits_to_keep=1)
        start = time.perf_counter()
        model(ids, logits_to_keep=1)
        print(f"prefill of {LONG} tokens, {name}: {time.perf_counter() - start:.1f} s", flush=True)


def decoding(models, ids):
    # The time does not depend on which model's keys fill the cache, so the quickest makes them for all.
    filled = models["window"](ids, logits_to_keep=1).past_key_values
    caches = {
        name: DynamicCache() if name == "SDPA" else hf.new_cache(model) for name, model in models.items()
    }
    for name, cache in caches.items():
        for index, layer in enumerate(filled.layers):
            cache.update(layer.keys, layer.values, index)
        for _ in range(20):
            models[name](ids[:, -1:], past_key_values=cache)
    steps = {
        name: lambda m=model, c=caches[name]: m(ids[:, -1:], past_key_values=c)
        for name, model in models.items()
    }
    for name, taken in race(steps, seconds=2).items():
        size = sum(layer.keys.nbytes + layer.values.nbytes for layer in caches[name].layers)
        size = getattr(caches[name], "nbytes", size)
        print(f"a token after {LONG}, {name}: {taken:.1f} ms, with a cache of {size / 1e6:.0f} MB")


@torch.inference_mode()
def main(parts):
    text = pydoc_data.topics.topics["specialnames"]
    ids = AutoTokenizer.from_pretrained(MODEL)(
        text, return_tensors="pt", truncation=True, max_length=LONG
    ).input_ids
    models = {
        "SDPA": AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="sdpa", dtype=torch.float32)
    }
    models |= {name: hf.use(copy.deepcopy(models["SDPA"]), pattern) for name, pattern in PATTERNS.items()}
    for part in (perplexity, prefill, decoding):
        if not parts or part.__name__ in parts:
            part(models, ids)


if __name__ == "__main__":
    main(sys.argv[1:])
