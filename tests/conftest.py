import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

# A bug in scan's lowering is then an error, not a fallback.
os.environ["BLOCKSPARSE_STRICT"] = "1"


def _other_threads():
    """The state of each by its id, or `None` if one ended while they were read."""
    own = str(threading.get_native_id())
    try:
        tasks = [task for task in Path("/proc/self/task").iterdir() if task.name != own]
        return {task.name: (task / "stat").read_text().rpartition(")")[2].split()[0] for task in tasks}
    except OSError:
        return None


def _wait_until_other_threads_sleep():
    """Torch's threads end some time after their number is lowered, or after the thread that started them.

    Each takes a lock in MKL as it ends. A child that is forked just then hangs in its first product, with or
    without blocksparse.
    """
    before, deadline = None, time.monotonic() + 10
    while time.monotonic() < deadline:
        now = _other_threads()
        if now is not None and now == before and set(now.values()) <= {"S"}:
            return
        before = now
        time.sleep(0.05)


if sys.platform == "linux":
    os.register_at_fork(before=_wait_until_other_threads_sleep)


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
