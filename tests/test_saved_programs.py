"""Exported programs and pickles that a release wrote still give its results."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from blocksparse.demo import ByteModel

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


def test_a_pickled_model_and_explanation_of_the_first_release():
    saved = torch.load(SAVED / "scan/objects_v1.pt", weights_only=False)
    # It was saved without weights, to keep the file small.
    old, tokens = saved["model"], torch.randint(256, (2, 40))
    new = ByteModel(old.config)
    old.load_state_dict(new.state_dict(), assign=True)
    assert_close(old.to("cpu")(tokens), new(tokens))
    assert saved["explanation"].backend == "native" and saved["explanation"].kernels == {}


def test_a_pickled_scan_layer():
    saved = torch.load(SAVED / "scan/layer.pt", weights_only=False)
    assert_close(saved["layer"](*saved["inputs"]), saved["y"])


def test_an_exported_program_with_chosen_blocks_and_linear_attention():
    expected = torch.load(SAVED / "exported/forms_expected.pt")
    if torch.__version__ < expected["torch"].split("+")[0]:
        pytest.skip("torch does not read the programs of a later torch")
    assert_close(torch.export.load(SAVED / "exported/forms.pt2").module()(expected["x"]), expected["y"])
