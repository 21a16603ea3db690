import runpy
from pathlib import Path


def test_fine_tuning_wins_back_what_pruning_lost():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "prune_mlp.py"))
    accuracy = example["main"](width=96, block=8, density=0.2, steps=150)
    assert accuracy["dense"] > 0.95 and accuracy["fine-tuned"] > 0.95
    assert accuracy["pruned"] < accuracy["fine-tuned"]
