"""distilgpt2 on 1024 tokens of Python's documentation: perplexity and speed, by kind of attention."""

import copy
import pydoc_data.topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from blocksparse import BlockPattern2d, hf
from harness import race

MODEL, LENGTH = "distilbert/distilgpt2", 1024


@torch.inference_mode()
def main():
    text = " ".join(pydoc_data.topics.topics["execmodel"].split())
    ids = AutoTokenizer.from_pretrained(MODEL)(
        text, return_tensors="pt", truncation=True, max_length=LENGTH
    ).input_ids
    models = {
        kind: AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=kind)
        for kind in ("eager", "sdpa")
    }
    patterns = {
        "dense": BlockPattern2d.dense(64),
        "4 blocks and block 0": BlockPattern2d.window(64, 3) | BlockPattern2d.columns(64, [0]),
        "4 blocks alone": BlockPattern2d.window(64, 3),
    }
    models |= {name: hf.use(copy.deepcopy(models["eager"]), pattern) for name, pattern in patterns.items()}

    def next_token(model):
        cache = model(ids[:, :-1], logits_to_keep=1).past_key_values

        def step():
            model(ids[:, -1:], past_key_values=cache)
            cache.crop(-1)

        return step

    prompts = race(
        {name: lambda m=model: m(ids, logits_to_keep=1) for name, model in models.items()}, seconds=2
    )
    tokens = race({name: next_token(model) for name, model in models.items()}, seconds=0.5)
    print(f"{ids.shape[1]} tokens{'perplexity':>22}{'prompt ms':>12}{'token ms':>12}")
    for name, model in models.items():
        perplexity = float(model(ids, labels=ids).loss.exp())
        print(f"{name:<22}{perplexity:11.2f}{prompts[name]:12.0f}{tokens[name]:12.1f}")


if __name__ == "__main__":
    main()
