"""Runs calls with less and less memory left. A process that aborts cannot report it, so each sweep gets its own."""

import contextlib
import inspect
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses RLIMIT_DATA and /proc")


@contextlib.contextmanager
def memory_left(size):
    import resource

    status = Path("/proc/self/status").read_text().splitlines()
    used = 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmData"))
    before = resource.getrlimit(resource.RLIMIT_DATA)
    try:
        # The gaps in the heap are filled first, or a small call would never meet the cap.
        resource.setrlimit(resource.RLIMIT_DATA, (used, before[1]))
        filling = []
        with contextlib.suppress(MemoryError):
            while len(filling) < 20_000:
                filling.append(bytes(16_000))
        resource.setrlimit(resource.RLIMIT_DATA, (used + size, before[1]))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def attempt(call, size):
    """What `call` returns with `size` bytes left, or None if it says that this is too little."""
    try:
        with memory_left(size):
            return call()
    except MemoryError:
        return None
    except RuntimeError as error:  # From torch's allocator.
        if "alloc" not in str(error):
            raise
        return None


def sweep(call, most=64 << 20):
    """`call`, which returns tensors, gives its usual results or runs out of memory at every cap up to `most`."""
    expected, size, outcomes = call(), most, set()
    while size > 20_000:
        got = attempt(call, size)
        outcomes.add(got is None)
        if got is not None:
            torch.testing.assert_close(got, expected)
        size, got = int(size * 0.8), None
    assert outcomes == {False, True}, "the caps must reach from enough to too little"
    torch.testing.assert_close(call(), expected)


def run_apart(function):
    """Calls a test module's function in a new process."""
    # glibc then hands freed memory back at once, so that a cap counts only what is in use.
    settings = {"MALLOC_MMAP_THRESHOLD_": "32768", "MALLOC_TRIM_THRESHOLD_": "32768"}
    command = [sys.executable, __file__, inspect.getfile(function), function.__name__]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"


if __name__ == "__main__":
    torch.manual_seed(0)
    runpy.run_path(sys.argv[1])[sys.argv[2]]()
