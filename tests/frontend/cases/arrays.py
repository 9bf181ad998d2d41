import numpy as np

import tflayers.frontend as rf
from tests.frontend.case import case
from tests.frontend.running import classes, feat, hidden, other_time, time
from tflayers import Dim, batch_dim

_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "replication": "edge", "circular": "wrap"}
two, three = Dim(2, name="two"), Dim(3, name="three")


def _padded(x, mode):
    return np.pad(x, [(2, 3), (1, 0)], mode) if len(x) else np.zeros((5, 5))


@case(lambda x, seq, p: tuple(_padded(x, mode) for mode in _MODES.values()))
def pads(m, x, data):
    return [rf.pad(x, axes=[time, feat], padding=[(2, 3), (1, 0)], mode=mode)[0] for mode in _MODES]


@case(lambda x, seq, p: (np.vstack([x, [p[0]] * 2]), np.vstack([np.full_like(seq["other"], 7), x])))
def pad_by_a_tensor_and_by_a_dim(m, x, data):
    by_tensor, (out,) = rf.pad(x, axes=[time], padding=[(0, 2)], value=m.add(rf.Parameter([feat])))
    assert out == time + 2
    return by_tensor, rf.pad(x, axes=[time], padding=[(other_time, 0)], value=7, out_dims=[Dim(None)])[0]


@case(lambda x, seq, p: (np.vstack([x, seq["other"], x]), np.hstack([x, -x]), np.stack([x, 2 * x], 1)))
def joins(m, x, data):
    joined, dim = rf.concat((x, time), (data["other"], other_time), (x, time))
    assert dim == time + other_time + time
    return joined, rf.concat_features(x, -x), rf.stack([x, 2 * x])[0]


@case(lambda x, seq, p: (np.vstack([x, seq["other"]]), np.pad(x, [(0, 1), (0, 0)]), x.T.ravel()), whole_batch=True)
def whole_batch_dims(m, x, data):
    return (
        rf.concat((x, time), (data["other"], other_time), handle_dynamic_dims=False)[0],
        rf.pad(x, axes=[time], padding=[(0, 1)], handle_dynamic_dims=False)[0],
        rf.merge_dims(x, dims=[feat, time])[0],
    )


def _reshaped(x, seq, p):
    pairs = np.vstack([x, np.zeros((len(x) % 2, 4))]).reshape(-1, 2, 4)
    return x.ravel(), x.reshape(-1, 2, 2), pairs, x, x[:, :1], x[:, 1:], x[:, 2], np.stack([x] * 3, 1), x, x


@case(_reshaped)
def reshapes(m, x, data):
    flat, merged = rf.merge_dims(x, dims=[time, feat])
    assert merged == time * feat
    one = Dim(1)
    return (
        flat,
        rf.reshape(x, [feat], [two, Dim(2)]),
        rf.split_dims(x, axis=time, dims=[Dim(None), two]),
        rf.split_dims(flat, axis=merged, dims=[time, feat]),
        *rf.split(x, axis=feat, out_dims=[one, three]),
        rf.unstack(x, axis=feat)[2],
        rf.expand_dim(x, three),
        rf.squeeze(rf.expand_dims(x, [one]), one),
        rf.replace_dim(rf.replace_dim(x, in_dim=time)[0], in_dim=feat, out_dim=Dim(4))[0],
    )


@case(
    lambda x, seq, p: (
        x[1:-1],
        x[::-2],
        x[-3:],
        x[:, 1::2],
        x[::-1],
        x[len(x) // 2 :],
        np.pad(x, [(0, 4), (0, 0)])[1:4],
    )
)
def slices(m, x, data):
    return (
        rf.slice(x, axis=time, start=1, end=-1)[0],
        rf.slice(x, axis=time, step=-2)[0],
        rf.slice(x, axis=time, start=-3)[0],
        rf.slice(x, axis=feat, start=1, step=2)[0],
        rf.reverse_sequence(x, axis=time),
        rf.slice(x, axis=time, start=time.get_size_tensor() // 2)[0],
        rf.slice(x, axis=time, start=1, size=3)[0],
    )


@case(
    lambda x, seq, p: (
        np.append(9, seq["classes"])[:-1],
        np.vstack([x, np.ones((2, 4))])[2:],
        np.vstack([p[0], x])[:-1],
    )
)
def shifts(m, x, data):
    return (
        rf.shift_right(data["classes"], axis=time, pad_value=9),
        rf.shift_left(x, axis=time, pad_value=1.0, amount=2),
        rf.shift_right(x, axis=time, pad_value=m.add(rf.Parameter([feat]))),
    )


def _gathered(x, seq, p):
    clipped = x[np.minimum(seq["labels"], len(x) - 1)] if len(x) else np.zeros((len(seq["labels"]), 4))
    return clipped, x[np.arange(len(x)), seq["classes"] % 4], p[0][seq["classes"]], x[-1] if len(x) else np.zeros(4)


@case(_gathered)
def gathers(m, x, data):
    return (
        rf.gather(x, indices=data["labels"], axis=time, clip_to_valid=True),
        rf.gather(x, indices=data["classes"] % 4, axis=feat),
        m.add(rf.Embedding(classes, hidden))(data["classes"]),
        rf.gather(x, indices=time.get_size_tensor() - 1, axis=time, clip_to_valid=True),
    )


def _scattered(x, seq, p):
    def each(function, empty):
        return [function(seq["classes"] == n) if n in seq["classes"] else np.full(4, empty) for n in range(5)]

    return (
        each(lambda at: x[at].sum(0), 0),
        each(lambda at: x[at].max(0), -np.inf),
        each(lambda at: x[at].min(0), np.inf),
        each(lambda at: x[at].mean(0), 0),
        each(lambda at: np.log(np.exp(x[at]).sum(0)), -np.inf),
        each(lambda at: np.flatnonzero(at)[x[at].argmax(0)], -1),
        each(lambda at: x[at].max(0), 7),
    )


@case(_scattered)
def scatters(m, x, data):
    modes, where = (
        ("sum", "max", "min", "mean", "logsumexp", "argmax"),
        {"indices": data["classes"], "indices_dim": time},
    )
    return *(rf.scatter(x, mode=mode, **where) for mode in modes), rf.scatter(x, mode="max", fill_value=7, **where)


@case(lambda x, seq, p: (x[x[:, 0] > 0], np.where(x[:, :1] > 0, 2 * x, 0), np.where(x[:, :1] > 0, 2 * x, -x), x[x > 0]))
def selections(m, x, data):
    mask = rf.gather(x, indices=0, axis=feat) > 0
    kept, dim = rf.masked_select(x, mask=mask, dims=[time])
    packed, joined = rf.masked_select(x, mask=mask, dims=[batch_dim, time])
    return (
        kept,
        rf.masked_scatter(2 * kept, mask=mask, dims=[time], in_dim=dim),
        rf.masked_scatter(2 * packed, -x, mask=mask, dims=[batch_dim, time], in_dim=joined),
        rf.masked_select(x, mask=x > 0, dims=[time, feat])[0],
    )


@case(lambda x, seq, p: ((x @ p[0] + p[1])[np.arange(len(x)), seq["classes"]], x))
def packing(m, x, data):
    dims = [batch_dim, time]
    frames, packed = rf.pack_padded(x, dims=dims)
    labels, _ = rf.pack_padded(data["classes"], dims=dims, out_dim=packed)
    picked = rf.gather(m.add(rf.Linear(feat, classes))(frames), indices=labels)
    rows, joined = rf.merge_dims(x, dims=[batch_dim, time])
    return rf.pad_packed(picked, in_dim=packed, dims=dims), rf.split_dims(rows, axis=joined, dims=dims)
