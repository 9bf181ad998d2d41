import pytest

from tools.benchmark_streaming import delays


def test_only_the_words_that_both_models_find_have_a_delay():
    found = [("go", 1.3), ("a", 1.5), ("on", 2.2), ("sex", 3.0), ("ten", 5.5)]
    spoken = [("GO", 1.0), ("ON", 2.0), ("SIX", 2.9), ("TEN", 5.0), ("OH", 6.0)]
    assert list(delays(found, spoken)) == pytest.approx([0.3, 0.2, 0.5])
