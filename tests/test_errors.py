import pickle

import pytest

import tflayers
from tests.networks import EXTERN_DATA, conv
from tflayers.errors import Error, ErrorList, Placeholder, in_option, located


def error_of(layer):
    with pytest.raises(Error) as caught:
        tflayers.infer({"output": layer}, EXTERN_DATA)
    return caught.value


def test_an_error_knows_its_layer_and_its_option():
    error = error_of(conv("nowhere"))
    assert (error.places, error.option, error.parts) == (("layer 'output' (conv)", "option 'from'"), "from", (error,))


def test_each_wrong_option_is_a_part_that_can_stand_alone():
    error = error_of(conv("data", padding="full", strides="wide"))
    assert {part.option for part in error.parts} == {"padding", "strides"}
    assert str(error).startswith("layer 'output' (conv): 2 problems:\n  - option ")
    assert all(str(part).startswith(f"layer 'output' (conv): option '{part.option}' must") for part in error.parts)


def test_an_error_survives_pickling_whatever_value_it_is_about():
    error = error_of(conv("data", padding=lambda: 0, strides="wide"))
    again = pickle.loads(pickle.dumps(error))
    assert [(str(part), part.option) for part in again.parts] == [(str(part), part.option) for part in error.parts]


def test_nested_lists_become_one_and_a_message_of_two_lines_stays_one_error():
    outer, inner = ErrorList(), ErrorList()
    inner.add("a", "b\nc", "a")
    with outer.collecting("outer"), in_option("x"), located("inner"):
        inner.raise_any()
    assert [*outer.errors] == ["outer: option 'x': inner: a", "outer: option 'x': inner: b\nc"]
    assert [error.option for error in outer.errors.values()] == ["x", "x"]


def test_an_error_about_a_placeholder_shows_only_if_there_is_no_other():
    errors = ErrorList()
    errors.add(Error("follows", value={"key": [Placeholder()]}))
    with pytest.raises(Error, match=r"^follows$"):
        errors.raise_any()
    errors.add("causes")
    with pytest.raises(Error, match=r"^causes$"):
        errors.raise_any()
