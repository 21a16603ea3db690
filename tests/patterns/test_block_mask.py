import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

from blocksparse import BlockPattern2d as P
from pattern_models import patterns, seeded

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def visible(pattern, q_len, kv_len, causal):
    mask = pattern.mask(q_len, kv_len)
    return mask.tril(-1 if causal == "strict" else 0) if causal else mask


def test_eager_flex_attention_sees_the_blocks():
    mask = P.from_pairs(2, [(0, 1), (1, 0)]).to_block_mask(4, causal=False)
    zeros, v = torch.zeros(1, 1, 4, 1), torch.arange(1.0, 5).view(1, 1, 4, 1)
    assert flex_attention(zeros, zeros, v, block_mask=mask).flatten().tolist() == [3.5, 3.5, 1.5, 1.5]


@settings(seeded, max_examples=40)
@given(patterns, st.integers(1, 14), st.integers(1, 14), st.sampled_from([False, True, "strict"]))
def test_mask_mod_gives_the_token_mask(pattern, q_len, kv_len, causal):
    mask = pattern.to_block_mask(q_len, kv_len, causal=causal)
    assert mask.shape == (1, 1, q_len, kv_len)
    assert torch.equal(
        create_mask(mask.mask_mod, 1, 1, q_len, kv_len, "cpu"), visible(pattern, q_len, kv_len, causal)
    )


@pytest.mark.parametrize("causal", [False, True, "strict"])
@pytest.mark.parametrize(("q_len", "kv_len"), [(32, 32), (30, 43), (43, 3)])
def test_tables_are_those_of_create_block_mask(q_len, kv_len, causal):
    pattern = P.window(4, 1, 2) | P.random(4, 2, seed=0)
    tokens = visible(pattern, q_len, kv_len, causal)[0, 0]
    theirs = create_block_mask(lambda b, h, q, k: tokens[q, k], 1, 1, q_len, kv_len, "cpu", BLOCK_SIZE=4)
    ours = pattern.to_block_mask(q_len, kv_len, causal=causal)
    for side in ("kv", "full_kv", "q", "full_q"):
        for table in (f"{side}_num_blocks", f"{side}_indices"):
            torch.testing.assert_close(getattr(ours, table), getattr(theirs, table), check_stride=True)


def test_compiled_flex_attention_agrees_with_dense_attention():
    pattern = P.window(32, 1) | P.columns(32, [0])
    q, k, v = torch.randn(3, 1, 2, 150, 16, generator=torch.Generator().manual_seed(0))
    ours = torch.compile(flex_attention)(q, k, v, block_mask=pattern.to_block_mask(150, causal=True))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible(pattern, 150, 150, True))
    torch.testing.assert_close(ours, expected)


def test_causal_is_checked():
    with pytest.raises(ValueError, match="causal='yes'"):
        P.dense(2).to_block_mask(4, causal="yes")
