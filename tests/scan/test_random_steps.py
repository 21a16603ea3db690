import pytest

from .random_steps import check, check_effects, check_errors, check_picks, check_samples


@pytest.mark.parametrize("seed", [*range(300), 3057, 3324])
def test_random_step_equals_the_loop(seed):
    check(seed)


@pytest.mark.parametrize("seed", [*range(100), 1211, 2582])
def test_random_step_with_effects_leaves_what_the_loop_leaves(seed):
    check_effects(seed)


@pytest.mark.parametrize("seed", [*range(40), 1797, 1835, 1956])
def test_random_step_that_catches_errors(seed):
    check_errors(seed)


@pytest.mark.parametrize("seed", range(60))
def test_random_step_with_samples_and_complex_sequences(seed):
    check_samples(seed)


@pytest.mark.parametrize("seed", range(60))
def test_random_step_that_reads_and_writes_at_moving_places(seed):
    check_picks(seed)
