"""Exported programs and pickled loops that the first release wrote still give its results."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import blocksparse  # noqa: F401 (it registers the operators)

SAVED = Path(__file__).parent / "saved"


@pytest.mark.parametrize("name", ["attention", "linear", "loop", "scan"])
def test_exported_programs_run(name):
    expected = torch.load(SAVED / "exported/expected.pt")
    if torch.__version__ < expected["torch"].split("+")[0]:
        pytest.skip("torch does not read the programs of a later torch")
    program = torch.export.load(SAVED / f"exported/{name}.pt2")
    assert_close(program.module()(expected["x"]), expected["y"][name])


def test_pickled_loops_run():
    saved = torch.load(SAVED / "loop/objects.pt", weights_only=False)
    saved["tagger"].load_state_dict(saved["state_dict"])
    assert_close(saved["tagger"]({"x": saved["x"]}, stack=["y"]).stacked["y"], saved["y"])
    decoded = saved["decoder"](stack=["logits"], max_seq_len=5)
    assert_close((decoded.stacked["logits"], decoded.lengths), (saved["logits"], saved["lengths"]))
