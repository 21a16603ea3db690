import runpy
from pathlib import Path

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "recall.py"))


def test_chosen_blocks_recall_what_a_window_of_as_many_cannot():
    assert example["train"](example["PATTERNS"]["top-k"]) > 0.85
    assert example["train"](example["PATTERNS"]["window"]) < 0.12
