import pytest
import torch

import blocksparse
from blocksparse._cli import check, main


@pytest.fixture(autouse=True)
def _one_timed_run(monkeypatch):
    monkeypatch.setattr(check, "_TIMED_RUNS", 1)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"blocksparse {blocksparse.__version__}\n"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sound_machine_passes(capsys, device):
    assert main(["check", "--device", device]) == 0
    out = capsys.readouterr().out
    assert out.count("x  ok\n") >= 4
    assert all(
        fact in out for fact in (blocksparse.__version__, torch.__version__, "instruction set", "threads")
    )


def test_wrong_values_wrong_gradients_and_errors_fail(capsys, monkeypatch):
    x = torch.rand(5, requires_grad=True)
    faults = {
        "_gated": lambda: x * torch.nan,
        "_gru": lambda: x + 0.01 * (x - x.detach()),
        "_attention": lambda: 1 / 0,
        "_linear": lambda: x + 0,
    }
    for name, ours in faults.items():
        monkeypatch.setattr(check, name, lambda *_, ours=ours, **__: check.Comparison(ours, x.clone, [x]))
    assert main(["check"]) == 1
    out, err = capsys.readouterr()
    assert (out.count("DIFFERS"), out.count("FAILED: ZeroDivisionError"), out.count("  ok")) == (2, 1, 1)
    assert "a GRU" in err and "BlockSparseLinear" not in err


def test_a_missing_device_gives_status_2(capsys):
    assert main(["check", "--device", "cuda:99"]) == 2
    assert "--device cuda:99" in capsys.readouterr().err
