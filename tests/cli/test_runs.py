"""Saving, resuming and sampling a run."""

import itertools
import os
import signal
import tarfile
from pathlib import Path

import pytest
import torch

from blocksparse import BlockSparseConfig
from blocksparse._cli import main, runs, train
from blocksparse._cli.trainer import Trainer

TEXT = b"The quick brown fox jumps over the lazy dog. " * 6
SAVED = Path(__file__).parents[1] / "saved" / "runs"


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "_SAMPLE_BYTES", 1)
    monkeypatch.setattr(train, "_tokens_a_second", lambda *_: (1, 1))
    Path("text.txt").write_bytes(TEXT)
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.fixture
def trained(command):
    assert command("train --text text.txt --steps 2 --out run")[0] == 0
    return contents("run")


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).iterdir()}


def test_an_interrupted_run_resumes_to_the_weights_of_an_unbroken_one(command, monkeypatch):
    options = "train --text text.txt --steps 5 --seed 3 --out"
    assert command(f"{options} unbroken")[0] == 0
    backward, handler = Trainer.backward, signal.getsignal(signal.SIGINT)

    def interrupted_within(trainer):
        if trainer.done in (0, 2):
            signal.raise_signal(signal.SIGINT)
        return backward(trainer)

    monkeypatch.setattr(Trainer, "backward", interrupted_within)
    status, _, err = command(f"{options} broken")
    assert status == 130 and "step 1 of 5 is saved" in err
    assert command(f"{options} broken --resume")[0] == 130
    status, out, _ = command("train --out broken --resume")
    assert status == 0 and "resume: from step 3 of 5\n" in out
    torch.testing.assert_close(
        torch.load("broken/weights.pt"), torch.load("unbroken/weights.pt"), rtol=0, atol=0
    )
    assert contents("broken").keys() == contents("unbroken").keys()
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_finished_run_goes_on_to_more_steps_and_says_what_changed(command, trained):
    assert command("train --out run --resume")[0] == 0
    assert contents("run")["weights.pt"] == trained["weights.pt"]
    Path("text.txt").write_bytes(TEXT.upper())
    status, out, _ = command("train --out run --resume --steps 3")
    assert status == 0 and "from step 2 of 3, with another text, with another learning-rate" in out
    assert runs.load_progress(Path("run")).trainer["done"] == 3


def test_earlier_runs_are_moved_aside_and_other_files_stay(command, trained):
    Path("run/notes.txt").write_text("mine")
    for number in (1, 2):
        out = command(f"train --text text.txt --steps 1 --seed {number} --out run")[1]
        assert f"moved the earlier run to {Path(f'run/earlier-{number}')}" in out
    assert contents("run/earlier-1") == trained and Path("run/notes.txt").read_text() == "mine"
    assert [runs.load_progress(Path(name)).seed for name in ("run/earlier-2", "run")] == [1, 2]


@pytest.mark.parametrize("keep_earlier", [False, True])
@pytest.mark.parametrize(("function", "calls"), [("fsync", 3), ("replace", 7)])
def test_a_failed_write_leaves_the_earlier_run_whole(trained, monkeypatch, function, calls, keep_earlier):
    model, progress = runs.load_model(Path("run")), runs.load_progress(Path("run"))
    model.head.bias.data += 1
    real = getattr(os, function)
    for failing in range(calls):

        def fail_once(*arguments, failing=failing, counter=itertools.count()):  # noqa: B008
            if next(counter) == failing:
                raise OSError(28, "No space left on device")
            real(*arguments)

        monkeypatch.setattr(os, function, fail_once)
        with pytest.raises(runs.UsageError, match="No space left"):
            runs.save(Path("run"), model, progress, keep_earlier=keep_earlier)
        assert contents("run") == trained


def test_what_cannot_be_resumed_or_sampled_gives_one_message(command, trained):
    def assert_refused(line, message):
        before = contents("run")
        status, out, err = command(line)
        assert (status, out, err.count("\n")) == (2, "", 1) and message in err
        assert contents("run") == before

    BlockSparseConfig.dense(4, 4).save("other.json")
    assert_refused("train --resume", "needs --out")
    assert_refused("train --resume --out run --steps 1", "has done 2 already")
    assert_refused("train --resume --out run --seed 1", "has seed 0")
    assert_refused("train --resume --out run --config other.json", "differs from")
    assert_refused("sample nowhere", "there is no weights.pt")
    assert_refused("show .", "config.json: cannot read")
    weights = torch.load("run/weights.pt")
    torch.save(weights | {"head.bias": weights["head.bias"] * torch.nan}, "run/weights.pt")
    assert_refused("train --resume --out run", "belongs to other weights")
    assert_refused("sample run", "not finite")
    for name, line in (("training.pt", "train --resume --out run"), ("weights.pt", "sample run")):
        for damaged in (b"", b"text", trained[name][:5000]):
            Path("run", name).write_bytes(damaged)
            assert_refused(line, f"{name}: the file is damaged")


def test_a_sample_continues_the_prompt_and_follows_the_seed(command, trained):
    first, again, other = (
        command(f"sample run --prompt naïve --length 9 --seed {seed}")[1] for seed in "112"
    )
    assert first == again != other and first.startswith("naïve") and len(first) <= len("naïve\n") + 9
    assert command("sample run --length 0") == (0, "\n", "")
    assert command("show run")[1] == command("show run/config.json")[1] != ""


@pytest.mark.parametrize(
    ("name", "start"), [("weights_alone", "the weights alone"), ("resumable", "step 1 of 2")]
)
def test_saved_runs_open(command, name, start):
    """Their weights repeat with a short period, so that the archives are small."""
    with tarfile.open(SAVED / f"{name}.tar.xz") as archive:
        archive.extractall("run", filter="data")
    tokens, logits = torch.load("run/expected.pt")
    torch.testing.assert_close(runs.load_model(Path("run"))(tokens)[0, -1], logits, rtol=1e-4, atol=1e-4)
    assert command("sample run --length 2")[0] == command("show run")[0] == 0
    status, out, _ = command("train --out run --resume --text text.txt --steps 2")
    assert status == 0 and f"resume: from {start}" in out
    assert Path("run/earlier-1").exists() == (name == "weights_alone")
