"""Compares `hf.use` with eager attention on every architecture of the installed transformers.

    PYTHONPATH=tests python -m hf.sweep [KIND ...]

It takes about ten minutes on one core. It prints a line for each architecture and then the counts, and fails if any
is wrong.
"""

import collections
import copy
import sys
import warnings

import torch
import transformers

import blocksparse as bs
from blocksparse import BlockPattern2d as Pattern
from hf import tiny

CALLS = [(9, None), (9, "left"), (10, "right"), (37, "left")]
WINDOW = Pattern.window(2, 1) | Pattern.columns(2, [0])
TOLERANCE = 2e-4


class Wrong(Exception):
    pass


def results(model, inputs):
    """The main outputs, less those at padding."""
    torch.manual_seed(0)
    output = model(**inputs)
    values = output.values() if isinstance(output, dict) else output
    found = [x for x in values if isinstance(x, torch.Tensor) and x.is_floating_point()]
    mask = inputs.get("attention_mask", torch.empty(0))
    if mask.numel() and model.main_input_name in ("input_features", "input_values") and not mask.all():
        # Frames are not tokens, but no padding reaches the first half of them.
        return [x[:, : x.shape[1] // 2] for x in found if x.dim() > 2]
    kept = [x[mask.bool()] if x.dim() > 2 and x.shape[:2] == mask.shape else x for x in found]
    if "decoder_input_ids" in inputs:
        return found[:1] + kept[1:]
    # What is pooled from a row's first token is of padding too.
    return (
        kept
        if mask.numel() == 0 or mask[:, 0].all()
        else [y for x, y in zip(found, kept, strict=True) if y is not x]
    )


def generated(model, inputs, **options):
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    options |= {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "do_sample": False,
        "num_beams": 1,
        "pad_token_id": 0,
    }
    return [
        torch.stack(
            model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits
        )
    ]


def distance(got, expected):
    errors = [
        torch.where((x == y) | (x.isnan() & y.isnan()), 0, x - y).abs().max()
        / y.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-9)
        for x, y in zip(got, expected, strict=True)
        if y.numel()
    ]
    return float(torch.stack(errors).max()) if errors else 0.0


def expect(what, got, expected):
    if not (error := distance(got, expected)) < TOLERANCE:
        raise Wrong(f"{what} is off by {error:.2g}")


def attempt(function, *arguments, **options):
    """What the unchanged model gives, or None if it cannot do this."""
    try:
        return function(*arguments, **options)
    except Exception:
        return None


def compare(eager, caught):
    """The outcome for a model that is right, and a note. Raises for any other."""

    def has_warned(words):
        return any(words in str(each.message) for each in caught)

    ours = bs.hf.use(copy.deepcopy(eager), Pattern.full(4), backend="native")
    for length, side in CALLS:
        inputs = tiny.inputs(eager, length, side)
        if (expected := attempt(results, eager, inputs)) is not None:
            expect(f"{length} tokens, padding {side}", results(ours, inputs), expected)

    # For a decoder, the lower triangle of tiles hides nothing either.
    inputs = tiny.inputs(eager, 9, "right")
    expected, got = results(eager, inputs), results(bs.hf.use(ours, Pattern.dense(2)), inputs)
    if not has_warned("above the diagonal"):
        expect("dense", got, expected)
    got, is_partial = (
        results(bs.hf.use(ours, Pattern.window(1, 0)), inputs),
        has_warned("cannot take the pattern"),
    )
    if not is_partial and distance(got, expected) < 1e-5:
        raise Wrong("the pattern changes nothing, and there is no warning")
    return "equal, with a warning" if is_partial else "equal", compare_generation(eager, ours)


def compare_generation(eager, ours):
    inputs = tiny.inputs(eager, 21, "left")
    if not eager.can_generate() or (expected := attempt(generated, eager, inputs)) is None:
        return ""
    expect("generate", generated(bs.hf.use(ours, Pattern.full(4)), inputs), expected)
    # Some models insist on a cache of their own, and some differ from themselves without one.
    usual = transformers.DynamicCache(config=eager.config)
    if eager.config.is_encoder_decoder:
        usual = transformers.EncoderDecoderCache(usual, transformers.DynamicCache())
    for options in ({"past_key_values": usual}, {"use_cache": False}):
        other = attempt(generated, eager, inputs, **options)
        if other is None or not distance(other, expected) < TOLERANCE:
            return ""
    cache = bs.hf.new_cache(bs.hf.use(ours, bs.TopKBlocks(4, 99)))
    expect("new_cache", generated(ours, inputs, past_key_values=cache), expected)
    cache = bs.hf.new_cache(bs.hf.use(ours, WINDOW))
    expect(
        "a window", generated(ours, inputs, past_key_values=cache), generated(ours, inputs, use_cache=False)
    )
    slots = [
        each._slots
        for each in getattr(cache, "self_attention_cache", cache).layers
        if hasattr(each, "_slots")
    ]
    return "evicts" if any(each.has_dropped() for each in slots) else "generates"


@torch.no_grad()
def check(kind, **changes):
    """The outcome and a note."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        eager = tiny.build(kind, **changes)
        if eager is None:
            return "not built", ""
        try:
            return compare(eager, caught)
        except bs.UnsupportedError as error:
            return "refused", str(error)


def main(kinds):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter()
    for kind in kinds or tiny.KINDS:
        try:
            outcome, note = check(kind)
        except Exception as error:
            outcome, note = "WRONG", f"{type(error).__name__}: {error}"
        counts[f"{outcome} ({note})" if note and outcome.startswith("equal") else outcome] += 1
        print(f"{kind:<31} {outcome:<24}{note:.200}", flush=True)
    print(f"transformers {transformers.__version__}:", dict(sorted(counts.items())))
    return int("WRONG" in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
