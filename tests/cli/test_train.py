import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from blocksparse import BlockPattern1d as L
from blocksparse import BlockPattern2d as P
from blocksparse import BlockSparseConfig, TopKBlocks
from blocksparse._cli import main, train
from blocksparse._cli.baseline import plain_copy
from blocksparse._cli.corpus import LEAST_BYTES, Corpus, read_text
from blocksparse._cli.trainer import BATCH, Trainer, held_out_loss, next_byte_loss
from blocksparse.demo import ByteModel

TEXT = ("The quick brown fox jumps over the lazy dog, naïvely. " * 12).encode()

CONFIGS = {
    "default": BlockSparseConfig.load(train.DEFAULT_CONFIG),
    "odd blocks": BlockSparseConfig(L.from_blocks(7, [0, 3, 146, 999]), P.random(5, 2, 0) | P.strided(5, 4)),
    "nothing on": BlockSparseConfig(L.from_blocks(4, []), P.from_pairs(1, [])),
    "top k": BlockSparseConfig(L.dense(64), TopKBlocks(16, 2, P.columns(16, [0]))),
    "neighborhood": BlockSparseConfig(L.dense(64), P.neighborhood(4, (8, 8), (3, 3))),
    "huge blocks": BlockSparseConfig.dense(2**64 - 1, 2**64 - 1),
}


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "_SAMPLE_BYTES", 8)
    Path("text.txt").write_bytes(TEXT)
    return lambda *options: (main(["train", "--text", "text.txt", *options]), *capsys.readouterr())


def seeded_model(config, backend="auto"):
    torch.manual_seed(0)
    return ByteModel(config, backend=backend)


def loss_and_gradients(model, windows):
    loss = next_byte_loss(model, windows)
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("name", CONFIGS)
def test_native_torch_and_dense_masks_agree_in_loss_and_gradients(name):
    windows = torch.randint(256, (2, 201), generator=torch.Generator().manual_seed(0))
    native, plain = (seeded_model(CONFIGS[name], backend).double() for backend in ("native", "torch"))
    expected = loss_and_gradients(plain_copy(plain, 200), windows)
    for model in (native, plain):
        torch.testing.assert_close(loss_and_gradients(model, windows), expected, rtol=1e-8, atol=1e-11)


def test_the_model_cannot_see_the_future():
    model, tokens = seeded_model(BlockSparseConfig(L.dense(8), P.full(16))), torch.arange(100)[None]
    torch.testing.assert_close(model(tokens)[:, :70], model(tokens[:, :70]))


def test_training_lowers_the_loss_and_writes_files_that_load(run):
    status, out, err = run("--steps", "15", "--backend", "native", "--out", "runs/first")
    assert status == 0 and "15/15" in err and "sample:" in out and out.count("tokens/s") == 2
    before, after = map(float, re.search(r"held-out loss: (\S+) before, (\S+) after", out).groups())
    assert after < before / 2

    assert sorted(os.listdir("runs/first")) == ["config.json", "training.pt", "weights.pt"]
    model = ByteModel(BlockSparseConfig.load("runs/first/config.json"))
    model.load_state_dict(torch.load("runs/first/weights.pt"))
    assert held_out_loss(model, Corpus(TEXT)) == pytest.approx(after, abs=1e-3)


@pytest.mark.parametrize("name", CONFIGS)
def test_any_config_trains_on_the_shortest_text(run, name):
    CONFIGS[name].save("config.json")
    Path("text.txt").write_bytes(TEXT[:LEAST_BYTES])
    status, out, _ = run("--config", "config.json", "--steps", "2")
    assert status == 0 and "nan" not in out
    assert ("past the end" in out) == (name == "odd blocks")


def test_the_seed_fixes_the_run(run):
    first, again, other = (run("--steps", "1", "--seed", seed)[1].split("speed")[0] for seed in "112")
    assert first == again != other


def test_texts(tmp_path):
    (tmp_path / "windows.txt").write_text(TEXT.decode(), encoding="utf-16")
    assert read_text(tmp_path / "windows.txt") == TEXT
    paragraphs = read_text(None).split(b"\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--text", "missing.txt"], "--text missing.txt: cannot read"),
        (["--text", "."], "--text .: cannot read"),
        (["--text", "empty.txt"], "is empty"),
        (["--text", "short.txt"], "too short, with 5 bytes"),
        (["--config", "missing.json"], "missing.json: cannot read"),
        (["--config", "text.txt"], "text.txt: line 1, column 1"),
        (["--device", "abacus"], "--device abacus"),
        (["--device", "meta"], "--device meta"),
        (["--device", "cuda:99"], "--device cuda:99"),
        (["--out", "text.txt"], "--out text.txt"),
        (["--resume"], "result: there is no weights.pt"),
    ],
)
def test_bad_input_gives_one_message_and_status_2(run, options, message):
    Path("empty.txt").touch()
    Path("short.txt").write_text("short")
    status, out, err = run("--out", "result", *options)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert not Path("result").exists()


@pytest.mark.parametrize(
    "options", [["--steps", "0"], ["--seed", "-1"], ["--steps", "x"], ["--backend", "c"]]
)
def test_bad_options(run, options):
    with pytest.raises(SystemExit, match="2"):
        run(*options)


def test_weights_of_the_first_release_still_fit():
    saved = Path(__file__).parents[1] / "saved" / "patterns" / "demo_weight_shapes.txt"
    weights = ByteModel(CONFIGS["default"]).state_dict()
    assert [
        f"{name} {list(tensor.shape)}" for name, tensor in weights.items()
    ] == saved.read_text().splitlines()


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, *launcher, f"--master-port={port}", *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


needs_gloo = pytest.mark.skipif(
    os.name != "posix" or not torch.distributed.is_available(), reason="needs gloo"
)


@needs_gloo
def test_two_processes_get_the_gradients_of_the_joined_batch(tmp_path):
    torchrun(Path(__file__).with_name("one_of_two.py"), tmp_path)
    for name in ("default", "nothing on"):
        model = seeded_model(CONFIGS[name]).double()
        trainer = Trainer(model, Corpus(TEXT), steps=2, seed=3, batch=2 * BATCH)
        trainer.step()
        trainer.backward()
        expected = [weight.grad for weight in model.parameters()]
        for rank in range(2):
            torch.testing.assert_close(
                torch.load(tmp_path / f"{name} {rank}.pt"), expected, rtol=1e-6, atol=1e-9
            )


@needs_gloo
def test_the_command_under_torchrun_reports_once(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT)
    out = torchrun(
        "-m", "blocksparse", "train", "--text", tmp_path / "text.txt", "--steps", 3, "--out", tmp_path
    )
    assert out.count("held-out loss") == 1 and "in each of 2 processes" in out
    assert (tmp_path / "weights.pt").exists()
