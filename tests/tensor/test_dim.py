import copy
import pickle

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tflayers import Dim, Error, batch_dim
from tflayers.tensor.dim import evaluate, plain

time, other, feature = Dim(None, name="time"), Dim(None, name="other"), Dim(6, name="feature")

STEPS = {
    "+": (lambda d, n: d + n, lambda t, n: t + n),
    "left+": (lambda d, n: n + d, lambda t, n: t + n),
    "-": (lambda d, n: d - n, lambda t, n: max(0, t - n)),
    "*": (lambda d, n: d * n, lambda t, n: t * n),
    "//": (lambda d, n: d // n, lambda t, n: t // n),
    "ceil": (lambda d, n: d.ceildiv_right(n), lambda t, n: -(-t // n)),
}


def programs(names, operands=None):
    operands = st.integers(1, 4) if operands is None else operands
    return st.lists(st.tuples(st.sampled_from(list(names)), operands), max_size=5)


def run(program, start, side, values=None):
    for name, operand in program:
        start = STEPS[name][side](start, (values or {}).get(operand, operand))
    return start


@given(programs(STEPS))
def test_lengths_follow_from_the_expression(program):
    dim = run(program, time, 0)
    assert [evaluate(dim, {time: t}) for t in range(40)] == [run(program, t, 1) for t in range(40)]
    assert run(program, feature, 0).dimension == run(program, 6, 1)


@given(programs(STEPS, st.sampled_from([1, 2, 3, time, other, feature])), st.integers(1, 9), st.integers(1, 9))
def test_lengths_of_expressions_between_dims(program, t, u):
    program = [(name, operand) for name, operand in program if name != "left+" or isinstance(operand, int)]
    dim, want = run(program, time, 0), run(program, t, 1, {time: t, other: u, feature: 6})
    assert evaluate(dim, {time: t, other: u}) == evaluate(plain(dim), {time: t, other: u}) == want


@given(programs(["+", "left+", "-", "//", "ceil"]), st.data())
def test_dims_are_equal_exactly_when_their_lengths_are(program, data):
    second = data.draw(st.permutations(program) | programs(["+", "-", "ceil"]))
    agree = all(run(program, t, 1) == run(second, t, 1) for t in range(3000))
    assert (run(program, time, 0) == run(second, time, 0)) == agree


@given(programs(STEPS), st.integers(1, 4))
def test_upsampling_then_striding_gives_the_dim_back(program, factor):
    dim = run(program, time, 0)
    assume(dim.dimension is None)
    assert (dim * factor).ceildiv_right(factor) == (dim * factor) // factor == dim


@pytest.mark.parametrize("dim", [time, feature, batch_dim, time + 1])
def test_neutral_steps_return_the_dim_itself(dim):
    assert all(
        result is dim for result in (dim + 0, 0 + dim, dim - 0, dim * 1, 1 * dim, dim // 1, dim.ceildiv_right(1))
    )


def test_folding():
    assert (2 + time) - 2 is time
    assert (time - 2) + 2 != time
    assert 1 + time + 1 == time + 2
    assert time.ceildiv_right(2).ceildiv_right(3) == time.ceildiv_right(6)
    assert (time + 1) + other == 1 + (time + other)
    assert (time + other) - other == time
    assert time + time == 2 * time
    assert (time * feature) // feature == time
    assert plain(feature + time) == time + 6


def test_the_order_between_dims_is_kept():
    assert time + other != other + time
    assert time * feature != feature * time
    assert (time + other) + feature == time + (other + feature)


def test_a_dim_is_an_immutable_value():
    assert Dim(3) != Dim(3)
    assert copy.deepcopy(time) is time
    assert pickle.loads(pickle.dumps(time + feature)) == time + feature
    assert {time + 1: 1}[1 + time] == 1
    with pytest.raises(AttributeError):
        time.dimension = 3


def test_deep_expressions_need_no_recursion():
    dim, want = time, 50
    for _ in range(3000):
        dim, want = (dim + other) // 2, (want + 9) // 2
    assert evaluate(dim, {time: 50, other: 9}) == want


def test_names():
    assert [str(dim) for dim in (time.ceildiv_right(2), (time - 2).ceildiv_right(2), (time - 2) + 2, time + other)] == [
        "ceil(time/2)",
        "ceil((time-2)/2)",
        "max(2,time)",
        "time+other",
    ]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Dim(-1),
        lambda: Dim("time"),
        lambda: time // 0,
        lambda: time * -1,
        lambda: time + 0.5,
        lambda: batch_dim + 1,
    ],
)
def test_mistakes(mistake):
    with pytest.raises(Error):
        mistake()
