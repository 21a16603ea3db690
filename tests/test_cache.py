import multiprocessing
import sys
import threading

import pytest

from blocksparse._cache import Cache


def test_the_least_recently_used_items_go_first():
    cache = Cache(3, most_size=10)
    for key in "abc":
        cache.put(key, key.upper(), size=2)
    assert cache.get("a") == "A"
    cache.put("d", "D")
    assert list(cache.items) == ["c", "a", "d"]
    cache.put("d", "large", size=8)
    assert (cache.items, cache.size) == ({"a": "A", "d": "large"}, 10)
    cache.put("e", "too large", size=11)
    assert cache.get("e") is None
    assert cache.size == 10


@pytest.mark.skipif(sys.platform != "linux", reason="uses fork")
def test_a_child_forked_while_another_thread_holds_the_lock_can_use_the_cache():
    cache, holding, done = Cache(2), threading.Event(), threading.Event()

    def hold():
        with cache._lock:
            holding.set()
            done.wait()

    threading.Thread(target=hold).start()
    holding.wait()
    child = multiprocessing.get_context("fork").Process(target=cache.put, args=("a", 1))
    child.start()
    done.set()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
