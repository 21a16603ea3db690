import os

import pytest
import torch

# A bug in scan's lowering is then an error, not a fallback.
os.environ["BLOCKSPARSE_STRICT"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded_and_checking():
    # The first `torch.compile` turns these checks off for the whole process.
    torch.distributions.Distribution.set_default_validate_args(True)
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
