import itertools
import threading

import pytest

from tflayers.datasets.prefetch import prefetched


@pytest.mark.parametrize("depth", [1, 4])
def test_items_arrive_in_order_from_another_thread(depth):
    with prefetched(((i, threading.get_ident()) for i in range(50)), tuple, depth=depth) as items:
        numbers, threads = zip(*items, strict=True)
    assert numbers == tuple(range(50))
    assert threading.get_ident() not in threads


def test_the_producers_exception_follows_its_items():
    seen = []
    with pytest.raises(ZeroDivisionError), prefetched((6 // n for n in (3, 2, 0, 1)), int) as items:
        seen.extend(items)
    assert seen == [2, 3]


def test_leaving_early_stops_the_producer():
    produced, ahead, closed = [], threading.Event(), threading.Event()

    def endless():
        try:
            for i in itertools.count():
                produced.append(i)
                if i == 3:
                    ahead.set()
                yield i
        finally:
            closed.set()

    with prefetched(endless(), int, depth=3) as items:
        assert next(items) == 0
        assert ahead.wait(60)
    assert closed.is_set()
    assert produced == [0, 1, 2, 3]
    assert "tflayers-prefetch" not in [thread.name for thread in threading.enumerate()]


def test_threads_join_while_the_consumer_waits_and_keep_the_order():
    two_at_once, threads = threading.Barrier(2, timeout=60), set()

    def prepare(number):
        threads.add(threading.get_ident())
        if number in (1, 2):
            two_at_once.wait()
        return 60 // (40 - number)

    seen = []
    with pytest.raises(ZeroDivisionError), prefetched(range(50), prepare, max_threads=3) as items:
        seen.extend(items)
    assert seen == [60 // (40 - number) for number in range(40)]
    assert 2 <= len(threads) <= 3
    assert "tflayers-prefetch" not in [thread.name for thread in threading.enumerate()]


def test_no_thread_joins_while_the_consumer_need_not_wait():
    begun = [threading.Event() for _ in range(20)]
    with prefetched(begun, threading.Event.set, max_threads=3) as items:
        for number in range(15):
            assert begun[number + 1].wait(60)  # so the one before it is ready
            next(items)
        assert [thread.name for thread in threading.enumerate()].count("tflayers-prefetch") == 1
