import pytest

from .random_steps import check


@pytest.mark.parametrize("seed", range(300))
def test_random_step_equals_the_loop(seed):
    check(seed)
