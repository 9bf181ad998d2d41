import itertools
import threading

import pytest

from tflayers.datasets.prefetch import prefetched


@pytest.mark.parametrize("depth", [1, 4])
def test_items_arrive_in_order_from_another_thread(depth):
    with prefetched(((i, threading.get_ident()) for i in range(50)), depth) as items:
        numbers, threads = zip(*items, strict=True)
    assert numbers == tuple(range(50))
    assert threading.get_ident() not in threads


def test_the_producers_exception_follows_its_items():
    seen = []
    with pytest.raises(ZeroDivisionError), prefetched(6 // n for n in (3, 2, 0, 1)) as items:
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

    with prefetched(endless(), depth=3) as items:
        assert next(items) == 0
        assert ahead.wait(60)
    assert closed.is_set()
    assert produced == [0, 1, 2, 3]
    assert "tflayers-prefetch" not in [thread.name for thread in threading.enumerate()]
