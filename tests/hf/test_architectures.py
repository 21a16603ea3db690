"""A few dozen architectures of the sweep, chosen for what they do with their masks and caches."""

import pytest

from blocksparse import BlockPattern2d, hf

transformers = pytest.importorskip("transformers")

from hf import sweep, tiny  # noqa: E402
from hf.support import needs_the_interface, skip_if_earlier  # noqa: E402

EVICTING = "llama mistral qwen3_moe gemma2 gemma3 gemma3n_text gpt2 gpt_oss llama4_text opt falcon lfm2 llava"
OTHERS = "bert modernbert layoutlm vit clip wav2vec2 whisper bart t5 switch_transformers doge deepseek_v3 inkling2_text"
PARTLY = "bigbird_pegasus longt5 deepseek_v32 deepseek_v4"
# What early 5.x releases lack.
LATE_TO_THE_INTERFACE = ("falcon", "modernbert", "t5", "switch_transformers", "longt5")
LATE_TO_EVICT = {
    "opt": "it makes a 4-D mask itself",
    "gemma3n_text": "a cache finds no layers in a config with num_kv_shared_layers=0",
}


def outcome(kind, **changes):
    skip_if_earlier(kind not in tiny.KINDS, f"there is no {kind}")
    if kind in LATE_TO_THE_INTERFACE:
        needs_the_interface(kind)
    return sweep.check(kind, **changes)


@pytest.mark.parametrize("kind", EVICTING.split())
def test_a_decoder_equals_eager_and_evicts(kind):
    result = outcome(kind)
    if kind in LATE_TO_EVICT:
        skip_if_earlier(result == ("equal", "generates"), f"{kind} keeps every key: {LATE_TO_EVICT[kind]}")
    assert result == ("equal", "evicts")


@pytest.mark.parametrize("kind", OTHERS.split())
def test_a_model_equals_eager(kind):
    assert outcome(kind)[0] == "equal"


def test_a_model_that_adds_alibi_to_its_mask_equals_eager():
    assert outcome("falcon", alibi=True)[0] == "equal"


@pytest.mark.parametrize("kind", PARTLY.split())
def test_a_model_with_attention_of_its_own_warns_and_equals_eager(kind):
    result, note = outcome(kind)
    skip_if_earlier("asks for indices" in note, f"{kind} leaves its choice of keys out of the mask")
    assert result == "equal, with a warning"


@pytest.mark.parametrize(
    ("kind", "words"), [("bloom", "AttentionInterface"), ("nemotron_asr_streaming_encoder", "as booleans")]
)
def test_a_refusal_gives_its_cause(kind, words):
    result, cause = outcome(kind)
    assert result == "refused"
    assert words in cause


@pytest.mark.parametrize("kind", ["layoutlm", "switch_transformers"])
def test_a_model_that_is_given_no_mask_equals_eager(kind):
    needs_the_interface(kind)
    model = tiny.build(kind)
    inputs = {name: value for name, value in tiny.inputs(model, 9).items() if name != "attention_mask"}
    expected = sweep.results(model, inputs)
    sweep.expect(kind, sweep.results(hf.use(model, BlockPattern2d.full(4)), inputs), expected)
