"""Other people's steps run natively, unchanged, and leave everything as the loop does."""

from functools import partial

import pytest
import torch

from .compare import assert_leaves_the_same
from .zoo import MAKERS

# These compute in a narrower dtype than some of their results have.
TOLERANCES = {"autocast_gru": 3e-2, "ncps_ltc": 1e-5, "ncps_wired_cfc": 1e-5}
# snntorch's spikes are float32, and these multiply them by weights.
IN_SINGLE = ("snntorch_init_hidden", "snntorch_recurrent")


@pytest.mark.parametrize("name", MAKERS)
def test_a_step_trains_as_its_loop_does(name):
    # In float64, rounding puts no sample and no spike on the other side of a threshold.
    torch.set_default_dtype(torch.float32 if name in IN_SINGLE else torch.float64)
    try:
        # The second model is recalled where it can be.
        for length in 21, 13:
            assert_leaves_the_same(partial(MAKERS[name][1], length), tolerance=TOLERANCES.get(name))
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_zoo_is_broad():
    assert len(MAKERS) >= 50
    assert len({field for field, _ in MAKERS.values()}) >= 10
