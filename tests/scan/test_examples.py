"""The examples learn, and natively: a fallback's warning is an error here."""

import copy
import pickle
import runpy
from pathlib import Path

import torch

from blocksparse.demo import _Recurrence

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_stochastic_model_raises_its_bound():
    bounds = runpy.run_path(str(EXAMPLES / "latent_dynamics.py"))["main"](150)
    assert bounds[0] < -20 and bounds[-1] > -2


def test_the_decoder_writes_the_words_that_it_was_taught():
    example = runpy.run_path(str(EXAMPLES / "sampling_decoder.py"))
    assert set(example["main"]()) <= set(example["WORDS"])


def test_a_demo_model_pickled_without_its_scan_layer():
    layer, x = _Recurrence("native"), torch.randn(2, 9, 128)
    old = copy.deepcopy(layer)
    del old.scan
    old.backend = "native"
    assert torch.equal(pickle.loads(pickle.dumps(old))(x), layer(x))
