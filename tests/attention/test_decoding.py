"""One query without gradients takes a short way, which must agree with the general one in results and errors."""

import pytest
import torch

import blocksparse as bs
from attention.reference import TOLERANCES, assert_near, random_inputs, reference
from attention.test_random_options import CASES, random_case, random_static
from blocksparse import BlockPattern2d as Pattern
from blocksparse._native import runtime
from blocksparse._runtime import instruction_set


@pytest.mark.parametrize("name", runtime.instruction_sets())
def test_the_short_way_equals_dense_float64(name, monkeypatch):
    monkeypatch.delattr("blocksparse._attention.route.attend")
    with instruction_set(name):
        for seed in range(CASES):
            q, k, v, pattern, options = random_case(seed, [random_static])
            if q.dtype != torch.float64 and isinstance(pattern, Pattern):
                options = {key: options[key] for key in ("causal", "scale", "window") if key in options}
                options |= {"q_offset": k.shape[2] - seed % 7, "kv_offset": seed % 5 - 2}
                got, expected = (f(q[:, :, :1], k, v, pattern, **options) for f in (bs.attention, reference))
                assert got.dtype == q.dtype
                assert_near(got, expected, TOLERANCES[q.dtype], f"seed {seed}")


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: {"k": k[:1]},
        lambda q, k, v: {"k": k[..., :4]},
        lambda q, k, v: {"v": v[:, :, :9]},
        lambda q, k, v: {"k": k[:, :0]},
        lambda q, k, v: {"k": k[0]},
        lambda q, k, v: {"k": k[None]},
        lambda q, k, v: {"k": k.half()},
        lambda q, k, v: {"v": v.to("meta")},
        lambda q, k, v: {"v": v.to_sparse()},
        lambda q, k, v: {"causal": 1},
        lambda q, k, v: {"window": 0},
        lambda q, k, v: {"q_offset": True},
        lambda q, k, v: {"q_offset": 2**61},
        lambda q, k, v: {"kv_offset": 2**70},
        lambda q, k, v: {"scale": "1"},
    ],
)
def test_it_refuses_what_the_general_way_refuses(change):
    q, k, v = random_inputs()
    arguments = {"q": q[:, :, :1], "k": k, "v": v, "pattern": Pattern.full(4), "causal": True} | change(
        q, k, v
    )
    messages = set()
    for backend in ("native", "torch"):
        with pytest.raises((TypeError, ValueError)) as raised:
            bs.attention(**arguments, backend=backend)
        messages.add(str(raised.value))
    assert len(messages) == 1


def test_lazily_negated_keys_and_autocast_are_honoured():
    q, k, v = random_inputs()
    q, negated = q[:, :, :1], torch.complex(k, k).conj().imag
    assert_near(*(f(q, negated, v, Pattern.full(4), causal=False) for f in (bs.attention, reference)), 1e-5)
    with torch.autocast("cpu", torch.bfloat16):
        assert bs.attention(q, k, v, Pattern.full(4), causal=False).dtype == torch.bfloat16
