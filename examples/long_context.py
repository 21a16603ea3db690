"""Gives SmolLM2-135M blocks chosen by content, fine-tunes it on packed text, saves it, loads it and generates.

    python examples/long_context.py [FOLDER]

It needs the `hf` extra, downloads 270 MB, and takes a few minutes on two cores. Without a folder the fine-tuned
model is thrown away.
"""

import itertools
import pydoc_data.topics
import sys
import tempfile

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, StoppingCriteria

from blocksparse import BlockPattern2d, TopKBlocks, hf

MODEL = "HuggingFaceTB/SmolLM2-135M"
PATTERN = TopKBlocks(64, 5, always=BlockPattern2d.window(64, 1) | BlockPattern2d.columns(64, [0]))


def packed(documents, length):
    """Rows of `length` tokens without padding. A position of 0 starts a document, or the rest of one."""
    tokens = (
        (token, index) for index, document in enumerate(itertools.cycle(documents)) for token in document
    )
    while True:
        ids, owners = torch.tensor(list(itertools.islice(tokens, length))).T.contiguous()
        positions = torch.arange(length) - torch.searchsorted(owners, owners)
        # No document predicts the first token of the next.
        yield {
            "input_ids": ids[None],
            "position_ids": positions[None],
            "labels": ids.masked_fill(positions == 0, -100)[None],
        }


def fine_tune(model, documents, steps=8, length=1024, rate=2e-5):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=rate, fused=True), []
    model.train()
    with tqdm(itertools.islice(packed(documents, length), steps), "fine-tuning", steps) as bar:
        for batch in bar:
            # Transformers keeps packed documents apart only when there is no cache and no attention_mask.
            loss = model(**batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            bar.set_postfix(loss=f"{losses[-1]:.3f}")
    model.eval()
    return losses


def load(folder):
    """The patterns come back from the saved config."""
    return hf.use(AutoModelForCausalLM.from_pretrained(folder))


def generate(model, prompt, count):
    """The new tokens, and the cache."""
    cache = hf.new_cache(model)
    with tqdm(desc="generating", total=count) as bar:

        class Progress(StoppingCriteria):
            def __call__(self, input_ids, scores, **_):
                bar.update()
                return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

        options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": count, "do_sample": False}
        tokens = model.generate(prompt, past_key_values=cache, stopping_criteria=[Progress()], **options)
    return tokens[0, prompt.shape[1] :], cache


def main(folder):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = hf.use(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), PATTERN)
    topics = dict(pydoc_data.topics.topics)
    prompt = tokenizer(topics.pop("execmodel"), return_tensors="pt").input_ids[:, :1500]
    fine_tune(model, tokenizer(list(topics.values()), truncation=True, max_length=8192).input_ids)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    tokens, cache = generate(load(folder), prompt, 48)
    print(f"...{tokenizer.decode(prompt[0, -32:])}[{tokenizer.decode(tokens)}]")
    print(f"The cache holds {cache.get_seq_length()} tokens in {cache.nbytes / 1e6:.0f} MB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
