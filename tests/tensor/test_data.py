import pytest

from tflayers import Data, Dim, Error, batch_dim
from tflayers.tensor.axes import find_axes

time, bins, feature = Dim(None, name="audio_time"), Dim(5, name="bins"), Dim(3, name="feature")
x = Data("x", [batch_dim, time, bins, feature])


def test_defaults():
    assert (x.dtype, x.dim, x.sparse, x.shape, x.time_dim) == ("float32", 3, False, (None, 5, 3), time)
    labels = Data("labels", [batch_dim, time], sparse_dim=bins)
    assert (labels.dtype, labels.dim, labels.sparse, labels.feature_dim) == ("int32", 5, True, None)


@pytest.mark.parametrize(
    ("axes", "dims"),
    [
        ("T", [time]),
        ("f", [feature]),
        ("bt", [batch_dim, time]),
        ("T?", [time]),
        ("T+1", [bins]),
        ("static", [bins, feature]),
        ("static:-2", [bins]),
        ("spatial", [time, bins]),
        ("s:1", [bins]),
        ("except_batch", [time, bins, feature]),
        ("except_time", [bins, feature]),
        ("stag:audio", [time]),
        ("dim:5", [bins]),
        (-1, [feature]),
        (("F", bins, 1), [feature, bins, time]),
        (None, []),
    ],
)
def test_axis_descriptions(axes, dims):
    assert list(find_axes(x, axes)) == dims


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ("statik", "Did you mean 'static'"),
        ("dim:7", r"no axis 'dim:7' in \[batch, audio_time, 5, 3\]. Its axes are 'T', 'dim:5', 'F'"),
        (4, "no axis 4"),
        ("s:2", "no axis 's:2'"),
        (("T", 1), "twice"),
        (Dim(5), "no axis"),
    ],
)
def test_unknown_axes(axes, message):
    with pytest.raises(Error, match=message):
        find_axes(x, axes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dims": [batch_dim, bins, bins]}, "twice"),
        ({"dims": [batch_dim, 3]}, "list of Dim"),
        ({"dims": [bins], "dtype": "flaot32"}, "Did you mean 'float32'"),
        ({"dims": [time], "sparse_dim": bins, "dtype": "float32"}, "class indices"),
        ({"dims": [time], "feature_dim": bins}, "must be one of the dims"),
    ],
)
def test_bad_templates(arguments, message):
    with pytest.raises(Error, match=message):
        Data("x", **arguments)
