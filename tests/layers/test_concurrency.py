from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from layers.support import Results, all_kernels


@pytest.fixture(scope="module")
def results():
    return Results()


def test_eight_threads_repeat_one_threads_results_bit_for_bit(results):
    expected = [results[index] for index in range(len(results))]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda index: results[index % len(results)], range(16 * len(results))))
    assert_close(found, expected * 16, rtol=0, atol=0)


def test_any_number_of_threads(results, set_threads):
    expected = [all_kernels(*case) for case in results.cases]
    for threads in (1, 3, 7):
        set_threads(threads)
        assert_close([all_kernels(*case) for case in results.cases], expected, rtol=1e-4, atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*torch.multiprocessing.get_all_start_methods()})
)
def test_data_loader_workers(results, method):
    expected = [results[index] for index in range(len(results))]
    loader = DataLoader(results, batch_size=None, num_workers=1, multiprocessing_context=method, timeout=120)
    assert_close(list(loader), expected, rtol=1e-4, atol=1e-3)
