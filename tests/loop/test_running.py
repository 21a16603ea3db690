import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

from blocksparse import Loop


@pytest.fixture(params=["native", "torch"])
def backend(request):
    torch.manual_seed(0)
    return request.param


def counter(start, stop, include_eos, step=lambda count: count + 1):
    loop = Loop()
    count = loop.layer("count", step, loop.prev("count", initial=torch.tensor(start)))
    loop.end(loop.layer("done", lambda count: count >= stop, count), include_eos=include_eos)
    return loop


@pytest.mark.parametrize(
    ("include_eos", "max_seq_len", "lengths", "last", "stacked"),
    [
        (True, 10, [3, 1], [3, 3], [[1, 3], [2, 0], [3, 0]]),
        (False, 10, [2, 0], [2, 2], [[1, 0], [2, 0]]),
        (True, 2, [2, 1], [2, 3], [[1, 3], [2, 0]]),
        (True, 0, [0, 0], [0, 2], []),
        (True, 10**12, [3, 1], [3, 3], [[1, 3], [2, 0], [3, 0]]),
    ],
)
def test_a_counter_that_ends(backend, include_eos, max_seq_len, lengths, last, stacked):
    out = counter([0, 2], 3, include_eos)(
        stack=["count"], last=["count"], max_seq_len=max_seq_len, backend=backend
    )
    assert out.lengths.tolist() == lengths and out.last["count"].tolist() == last
    assert out.stacked["count"].tolist() == stacked


def test_no_layer_runs_after_every_row_has_ended():
    calls = []
    loop = counter([0, 2], 3, True, lambda count: calls.append(0) or count + 1)
    loop(last=["count", "done"], max_seq_len=100, backend="torch")
    assert len(calls) == 3


def test_ended_rows_and_steps_past_the_end_never_index_out_of_range(backend):
    table, loop = torch.arange(1, 71), Loop()
    place = loop.layer("place", lambda place: table[place], loop.prev("place", initial=torch.tensor([0, 60])))
    loop.layer("time", lambda t: table[t], loop.step)
    loop.end(loop.layer("done", lambda place: place == 70, place), include_eos=True)
    out = loop(last=["place", "time", "step"], max_seq_len=1000, backend=backend)
    assert out.lengths.tolist() == out.last["time"].tolist() == [70, 10]
    assert out.last["step"].tolist() == [69, 9]


def test_references_advance_together_and_chain(backend):
    loop = Loop()
    a, b = loop.prev("a", initial=torch.tensor([1.0])), loop.prev("b", initial=torch.tensor([2.0]))
    loop.layer("a", lambda value: value, b)
    loop.layer("b", lambda value: value, a)
    one_back = loop.prev("fibonacci", initial=torch.tensor([1]))
    loop.layer("fibonacci", torch.add, one_back, other=loop.prev(one_back, initial=torch.tensor([0])))
    out = loop(stack=["a", "fibonacci", loop.step], max_seq_len=41, backend=backend)
    assert out.stacked["a"].flatten().tolist() == [2, 1] * 20 + [2]
    assert out.stacked["fibonacci"][:6].flatten().tolist() == [1, 2, 3, 5, 8, 13]
    assert out.stacked["step"].tolist() == list(range(41)) and out.lengths.tolist() == [41]


@pytest.mark.parametrize("lengths", [None, [40, 7, 23]])
def test_an_lstm_cell_equals_a_packed_lstm(backend, lengths):
    cell, lstm = nn.LSTMCell(3, 4).double(), nn.LSTM(3, 4).double()
    lstm.load_state_dict({f"{name}_l0": value for name, value in cell.state_dict().items()})
    xs = torch.randn(45, 3, 3, dtype=torch.float64, requires_grad=True)
    h0, c0 = (nn.Parameter(torch.randn(3, 4, dtype=torch.float64)) for _ in range(2))
    loop = Loop()
    state = loop.layer("state", cell, loop.input("x"), loop.prev("state", initial=(h0, c0)))
    loop.layer("h", lambda state: state[0], state)
    out = loop({"x": xs}, stack=["h"], last=["state", "h"], lengths=lengths, backend=backend)

    packed = pack_padded_sequence(xs, lengths or [45] * 3, enforce_sorted=False)
    hs, (h, c) = lstm(packed, (h0[None], c0[None]))
    found = out.stacked["h"], out.last["h"], *out.last["state"]
    expected = pad_packed_sequence(hs)[0], h[0], h[0], c[0]
    cotangents = [torch.randn_like(value) for value in expected]
    assert_close(found, expected)
    assert_close(
        torch.autograd.grad(found, [xs, h0, c0, *cell.parameters()], cotangents),
        torch.autograd.grad(expected, [xs, h0, c0, *lstm.parameters()], cotangents),
    )


def test_a_greedy_decoder_stops_at_the_end_token(backend):
    embed, cell, head = (part.double() for part in (nn.Embedding(9, 6), nn.GRUCell(6, 8), nn.Linear(8, 9)))
    h0, start = 3 * torch.randn(16, 8, dtype=torch.float64), torch.randint(9, (16,))

    def decode(token, h, eos):
        tokens = []
        while len(tokens) < 50 and eos not in tokens:
            h = cell(embed(token), h)
            token = head(h).argmax()
            tokens.append(int(token))
        return tokens

    eos = decode(start[0], h0[0], None)[3]
    loop = Loop()
    word = loop.layer("word", embed, loop.prev("token", initial=start))
    logits = loop.layer("logits", head, loop.layer("h", cell, word, loop.prev("h", initial=h0)))
    token = loop.layer("token", lambda logits: logits.argmax(-1), logits)
    loop.end(loop.layer("done", lambda token: token == eos, token), include_eos=True)
    out = loop(stack=[token], max_seq_len=50, backend=backend)
    found = [row[:length].tolist() for row, length in zip(out.stacked["token"].T, out.lengths, strict=True)]
    assert found == [decode(start[row], h0[row], eos) for row in range(16)]
    assert len(set(out.lengths.tolist())) > 1


def row_by_row(xs, weight, h0, lengths, stop, include_eos, uses_step):
    """Each row alone, in a plain loop that never sees padding."""
    rows = []
    for row, length in enumerate(lengths):
        h, frames = h0[row], []
        for t in range(length):
            new = h + weight * xs[t, row].log() + 0.01 * t * uses_step
            ends = stop is not None and bool(new > stop)
            if include_eos or not ends:
                h = new
                frames.append(h.sin())
            if ends:
                break
        rows.append((h, frames))
    stacked = xs.new_zeros(max(len(frames) for _, frames in rows), len(rows))
    last_y = xs.new_zeros(len(rows))
    for row, (_, frames) in enumerate(rows):
        for t, frame in enumerate(frames):
            stacked[t, row] = last_y[row] = frame
    return [stacked, torch.stack([h for h, _ in rows]), last_y], [len(frames) for _, frames in rows]


@pytest.mark.parametrize("seed", range(40))
def test_random_mixes_of_lengths_ends_and_limits_equal_each_row_alone(backend, seed):
    draw = random.Random(seed)
    steps, rows, most = draw.choice([1, 5, 60]), draw.choice([1, 4]), draw.choice([None, None, 3, 50])
    lengths = draw.choice([None, [draw.choice([0, draw.randint(0, steps + 2)]) for _ in range(rows)]])
    stop, include_eos, uses_step = (
        draw.choice([None, 0.0, 2.0, 15.0]),
        draw.random() < 0.5,
        draw.random() < 0.5,
    )
    limits = [min(steps, most or steps, length) for length in lengths or [steps] * rows]
    xs = 1 + 2 * torch.rand(steps, rows, dtype=torch.float64)
    xs[torch.arange(steps)[:, None] >= torch.tensor(limits)] = torch.nan
    leaves = [leaf.double().requires_grad_() for leaf in (xs, torch.tensor(0.7), torch.randn(rows))]
    xs, weight, h0 = leaves

    loop = Loop()
    sources = [loop.prev("h", initial=h0), loop.input("x")] + [loop.step] * uses_step
    h = loop.layer("h", lambda h, x, *t: h + weight * x.log() + sum(0.01 * t.double() for t in t), *sources)
    loop.layer("y", torch.sin, h)
    if stop is not None:
        loop.end(loop.layer("done", lambda h: h > stop, h), include_eos=include_eos)
    out = loop({"x": xs}, stack="y", last=["h", "y"], lengths=lengths, max_seq_len=most, backend=backend)

    found = [out.stacked["y"], out.last["h"], out.last["y"]]
    expected, counts = row_by_row(*leaves, limits, stop, include_eos, uses_step)
    assert out.lengths.tolist() == counts
    assert_close(found, expected)
    losses = [sum((value + 1).square().sum() for value in values) for values in (found, expected)]
    assert_close(*(torch.autograd.grad(loss, leaves, materialize_grads=True) for loss in losses))


def test_last_continues_a_stream(backend):
    loop, xs = Loop(), torch.randn(80, 3)
    one_back = loop.prev("h", initial=torch.zeros(3))
    two_back = loop.prev(one_back, initial=torch.ones(3))
    loop.layer("h", lambda x, past: (x + past[0] - past[1] / 2).tanh(), loop.input("x"), (one_back, two_back))
    loop.layer("y", torch.neg, "h")
    options = {"stack": "y", "last": ["h", one_back, "y"], "backend": backend}
    whole, first = loop({"x": xs}, **options), loop({"x": xs[:40]}, **options)
    idle = loop({"x": xs}, lengths=[0, 0, 0], initial=first.last, **options)
    second = loop({"x": xs[40:]}, initial=idle.last, **options)
    assert_close(idle.last, first.last)
    assert_close(torch.cat([first.stacked["y"], second.stacked["y"]]), whole.stacked["y"])
    by_reference = {one_back: first.last["h"], two_back: first.last["prev:h"]}
    assert_close(loop({"x": xs[40:]}, initial=by_reference, **options).last, whole.last)


def test_trees_shared_inputs_and_loops_without_state(backend):
    loop, xs = Loop(), torch.randn(40, 2, 3)
    loop.layer(
        "y", lambda x, gain: {"scaled": x["a"] * gain, "none": None}, loop.input("x"), loop.input("gain")
    )
    inputs = {"x": {"a": xs}, "gain": torch.arange(40.0)}
    for lengths in (None, [40, 2]):
        out = loop(inputs, last="y", lengths=lengths, backend=backend)
        assert_close(
            out.last["y"]["scaled"], torch.stack([39 * xs[39, 0], xs[1, 1] if lengths else 39 * xs[39, 1]])
        )
        assert out.last["y"]["none"] is None


def test_rows_known_only_from_the_end_or_not_at_all(backend):
    loop, limits = Loop(), torch.tensor([[2], [40]])
    loop.end(loop.layer("done", lambda t: t >= limits, loop.step), include_eos=False)
    assert loop(max_seq_len=99, backend=backend).lengths.tolist() == [2, 40]
    out = counter(0, 40, True)(stack="count", last="done", max_seq_len=99, backend=backend)
    assert out.lengths.tolist() == len(out.stacked["count"]) == 40 and out.last["done"].tolist() is True


def test_no_rows(backend):
    out = counter([], 3, True)(stack=["count", "step"], last="done", max_seq_len=9, backend=backend)
    assert out.stacked["count"].shape == (0, 0) and out.last["done"].shape == out.lengths.shape == (0,)


def test_meta_tensors_give_shapes():
    out = counter([0, 2], 3, True).to("meta")(stack="count", last="done", max_seq_len=4, lengths=[3, 1])
    assert out.stacked["count"].shape == (3, 2) and out.last["done"].is_meta


@pytest.mark.gpu
def test_on_a_gpu():
    out = counter([0, 2], 3, True).cuda()(stack="count", last="done", max_seq_len=9, lengths=[2, 9])
    assert out.stacked["count"].tolist() == [[1, 3], [2, 0]] and out.last["done"].tolist() == [False, True]


@pytest.mark.parametrize("ends", [False, True])
def test_a_compiled_model_may_hold_a_loop(ends):
    torch.compiler.reset()
    loop, xs = Loop(), torch.randn(40, 2, 3)
    loop.layer("h", nn.RNNCell(3, 4), loop.input("x"), loop.prev("h", initial=torch.zeros(2, 4)))
    if ends:
        loop.end(loop.layer("done", lambda x: x[:, 0] > 1, "x"), include_eos=True)

    def model(xs):
        return loop({"x": 2 * xs}, stack="h", backend="native").stacked["h"].sin()

    assert_close(torch.compile(model, backend="eager")(xs), model(xs))


def test_a_steps_values_go_without_the_garbage_collector():
    loop, made = Loop(), []

    def noted(x):
        made.append(weakref.ref(doubled := 2 * x))
        return doubled

    loop.layer("y", torch.neg, loop.layer("doubled", noted, loop.input("x")))
    gc.disable()
    try:
        loop({"x": torch.randn(5, 2)}, stack="y", backend="torch")
        assert [each() for each in made] == [None] * 5
    finally:
        gc.enable()


@pytest.mark.parametrize("lengths", [None, [9, 0, 4]])
@pytest.mark.parametrize("ends", [False, True])
def test_autocast_may_change_the_dtype_of_a_state(backend, ends, lengths):
    cell, xs, initial = nn.RNNCell(4, 4), torch.randn(9, 3, 4), torch.randn(3, 4)
    loop = Loop()
    state = loop.layer("h", cell, loop.input("x"), loop.prev("h", initial=initial))
    if ends:
        loop.end(loop.layer("done", lambda h: h[:, 0] > 2, state), include_eos=True)
    with torch.autocast("cpu"):
        out, h = loop({"x": xs}, stack=["h"], last=["h"], lengths=lengths, backend=backend), initial
        expected = torch.stack([h := cell(x, h) for x in xs])
    assert out.last["h"].dtype == h.dtype
    expected = expected * (torch.arange(9)[:, None] < torch.tensor(lengths or [9] * 3))[..., None]
    assert_close(out.stacked["h"], expected, rtol=0.02, atol=0.02)
    found, wanted = (torch.autograd.grad(each.sum(), cell.weight_hh) for each in (out.stacked["h"], expected))
    assert_close(found, wanted, rtol=0.05, atol=0.1)
