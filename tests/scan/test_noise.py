"""Noise that Rust makes, or torch on several threads: the loop's numbers bit for bit, and its generator afterwards."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from blocksparse import explain, scan
from blocksparse._native import runtime
from blocksparse._native.scan import fill_with_noise, skip_words, words_between
from blocksparse._runtime import instruction_set
from blocksparse._scan.run import twister

from .compare import native, python_loop


@pytest.fixture
def ways(monkeypatch):
    """Lists how each stretch of more than one step was drawn."""
    taken = []

    def watch(name, steps_of):
        function = getattr(twister, name)

        def watched(*args):
            is_done = function(*args)
            taken.extend([(name, is_done)] * (steps_of(*args) > 1))
            return is_done

        monkeypatch.setattr(twister, name, watched)

    watch("fill_natively", lambda generator, fills, rows: len(rows[0]))
    watch("fill_on_threads", lambda generator, fill, steps, *_: steps)
    return taken


def assert_draws_as_the_loop(draw, steps, earlier=0, generator=torch.default_generator, **options):
    found = []
    for run in (python_loop, native):
        generator.manual_seed(5)
        torch.rand(earlier, generator=generator)
        ys = run(lambda count, _: (count + 1, draw()), torch.zeros(()), steps=steps, **options)[1]
        found.append([*(ys if isinstance(ys, tuple) else [ys]), generator.get_state()])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("instructions", runtime.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1, 17, 312, 3001])
def test_several_draws_in_a_step(size, dtype, instructions, set_threads, ways):
    def draw():
        new = torch.empty(size, dtype=dtype)
        return torch.rand_like(new), torch.empty(3).uniform_(), new.exponential_(0.3), torch.rand(0)

    set_threads(3)
    with instruction_set(instructions):
        assert_draws_as_the_loop(draw, 100)
    assert ways == [("fill_natively", True)]


@pytest.mark.parametrize("earlier", [0, 1, 623, 624, 625])
@pytest.mark.parametrize("size", [156, 624, 625])
def test_from_and_to_the_edge_of_a_block(size, earlier):
    assert_draws_as_the_loop(lambda: torch.rand(size), 4, earlier)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.bool, torch.int64])
@pytest.mark.parametrize("chance", [0, 0.1, 0.5, 1])
def test_bernoulli(chance, dtype):
    assert_draws_as_the_loop(lambda: torch.empty(30, 50, dtype=dtype).T.bernoulli_(chance), 90, reverse=True)


def test_millions_of_logarithms_round_as_torchs(ways):
    assert_draws_as_the_loop(lambda: torch.empty(40_000).exponential_(), 200)
    assert set(ways) == {("fill_natively", True)}


def test_a_generator_of_the_users(ways):
    own, before = torch.Generator(), torch.get_rng_state()
    assert_draws_as_the_loop(lambda: torch.rand(50, generator=own), 30, generator=own)
    assert torch.equal(torch.get_rng_state(), before)
    assert ways == [("fill_natively", True)]


ON_THREADS = {
    "normal numbers in bulk": lambda: torch.randn(4, 256),
    "normal numbers with a ragged end": lambda: torch.randn(5001),
    "doubles": lambda: torch.randn(4100, dtype=torch.float64),
    "a mixture": lambda: (torch.randn(6000), F.dropout(torch.ones(3000), 0.5), torch.randint(7, (3000,))),
    "another range": lambda: torch.empty(2000).uniform_(-1, 2),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("name", ON_THREADS)
def test_threads_share_torchs_own_draws(name, threads, mode, set_threads, ways):
    set_threads(threads)
    with mode():
        assert_draws_as_the_loop(ON_THREADS[name], 131, earlier=7)
    assert ways == [("fill_on_threads", True)]


def test_steps_that_move_the_generator_unequally_are_drawn_in_order(set_threads, ways):
    set_threads(2)
    # A few normal numbers come in pairs, and the odd one waits for the next step.
    assert_draws_as_the_loop(lambda: (torch.randn(3), torch.randn(8000)), 100)
    assert ways == [("fill_on_threads", False)]


def test_a_torch_that_draws_in_another_way_is_left_to_it(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "uniform_", torch.Tensor.exponential_)
    assert not twister._equals_torchs.__wrapped__("uniform_", torch.float32)
    monkeypatch.undo()
    monkeypatch.setattr(twister, "_equals_torchs", lambda *_: False)
    assert_draws_as_the_loop(lambda: torch.rand(50), 30)


def test_numbers_that_another_thread_took_meanwhile_do_not_come_again(monkeypatch):
    generator, taken = torch.Generator(), []

    def interrupted(*args):
        taken.append(torch.rand(5, generator=generator))
        fill_with_noise(*args)

    monkeypatch.setattr(twister, "fill_with_noise", interrupted)
    assert not twister.fill_natively(generator, [("uniform_", ())], [torch.empty(3, 5)])
    assert torch.equal(
        torch.cat([*taken, torch.rand(5, generator=generator)]), torch.rand(10, generator=torch.Generator())
    )


@pytest.mark.parametrize("words", [0, 1, 623, 624, 625, 5000])
def test_skipping_and_counting_words(words):
    start, generator = torch.Generator().get_state(), torch.Generator()
    torch.rand(words, generator=generator)
    skip_words((skipped := start.clone()).numpy(), words)
    assert torch.equal(skipped, generator.get_state())
    assert words_between(start.numpy(), skipped.numpy(), 5000) == words
    with pytest.raises(ValueError, match="not the state"):
        skip_words(skipped[:-1].numpy(), words)


def test_an_error_on_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        runtime.on_threads(4, lambda at: 1 / (at - 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1,), (7,), (3000,), (5, 64), (40, 3)])
@pytest.mark.parametrize("backend", ["native", "parallel"])
def test_samples_with_replacement_are_torchs_own(shape, dtype, backend):
    xs = torch.rand(100, *shape, dtype=dtype)
    xs[..., :-1] *= torch.rand_like(xs[..., :-1]) < 0.7

    def step(count, odds):
        return count + 1, torch.multinomial(odds, 900, replacement=True)

    assert "left to torch" not in str(explain(step, torch.zeros(()), xs, backend="native"))
    found = []
    for run in (python_loop, partial(scan, backend=backend)):
        torch.manual_seed(0)
        found.append([run(step, torch.zeros(()), xs)[1], torch.get_rng_state()])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("bad", [-1.0, 0.0, torch.nan, torch.inf])
def test_bad_odds_late_in_a_scan_raise_torchs_error(bad):
    xs = torch.rand(50, 4)
    xs[40] = bad
    with pytest.raises(RuntimeError, match="invalid multinomial distribution"):
        native(lambda count, odds: (count + 1, torch.multinomial(odds, 3, True)), torch.zeros(()), xs)


@pytest.mark.parametrize(
    ("fill", "arguments"),
    [
        ("bernoulli_", (0.2,)),
        ("cauchy_", (0.5, 2.0)),
        ("exponential_", (3.0,)),
        ("geometric_", (0.2,)),
        ("log_normal_", (0.5, 0.3)),
        ("normal_", (1.0, 2.0)),
        ("random_", (-3, 9)),
        ("uniform_", (-1.0, 2.0)),
    ],
)
def test_every_fill_keeps_its_arguments(fill, arguments):
    assert_draws_as_the_loop(lambda: getattr(torch.empty(4), fill)(*arguments), 50)
