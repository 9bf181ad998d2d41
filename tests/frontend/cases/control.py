import numpy as np

import tflayers.frontend as rf
from tests.frontend.case import case
from tests.frontend.running import feat, hidden, other_time, time
from tflayers import Dim, batch_dim

beam = Dim(3, name="beam")


@case(lambda x, seq, p: (x @ p[0] + p[1], 2, -x[1:], np.ones((len(x), 4))))
def branches(m, x, data):
    linear, yes = m.add(rf.Linear(feat, hidden)), rf.reduce_sum(m.add(rf.Parameter([feat])) ** 2, axis=feat) > 0
    first = rf.cond(yes, lambda: {"y": linear(x), "n": 2}, lambda: {"y": -linear(x), "n": 3})
    shorter, _ = rf.cond(~yes, lambda: (x, time), lambda: rf.slice(-x, axis=time, start=1))
    return first["y"], first["n"], shorter, rf.cond(yes, lambda: rf.cond(yes, lambda: x * 0 + 1, lambda: x), lambda: x)


@case(lambda x, seq, p: (x.cumsum(0), x.sum(0), len(x)))
def scan_over_time(m, x, data):
    def body(frame, state):
        return state.total + frame, rf.State(total=state.total + frame, count=state.count + 1)

    template = rf.Tensor("y", [batch_dim, feat], "float32")
    sums, last, dim = rf.scan(spatial_dim=time, initial=rf.State(total=0.0, count=0), xs=x, ys=template, body=body)
    assert dim == time
    return sums, last.total, last.count


@case(lambda x, seq, p: (np.arange(1, min(len(x), 5) + 1), min(len(x), 5), np.arange(1, max(len(x), 1) + 1)))
def scan_until_each_sequence_ends(m, x, data):
    options = {"initial": 0, "cond": lambda _, n: n < time.get_size_tensor(), "body": lambda _, n: (n + 1, n + 1)}
    counts, last, _ = rf.scan(cond_dims=[batch_dim], max_seq_len=5, **options)
    return counts, last, rf.scan(cond_before_body=False, **options)[0]


@case(lambda x, seq, p: (x * 0.5 ** len(x), x.sum(0) * len(seq["other"]) * 3))
def while_loops_that_nest(m, x, data):
    _, halved = rf.while_loop(lambda s: s[0] < time.get_size_tensor(), lambda s: (s[0] + 1, s[1] / 2), (0, x))

    def add_sum(_, total):
        return None, rf.scan(spatial_dim=time, initial=total, xs=x, body=lambda frame, s: (None, s + frame))[1]

    def body(state):
        return [state[0] + 1, rf.scan(spatial_dim=other_time, initial=state[1], body=add_sum)[1]]

    return halved, rf.while_loop(lambda state: state[0] < 3, body, [0, rf.zeros([feat])])[1]


@case(lambda x, seq, p: (x, x.cumsum(0) / np.arange(1, len(x) + 1)[:, None]))
def state_that_grows(m, x, data):
    def body(frame, state):
        history, dim = rf.cum_concat_step(frame, prev_accum=state[0], axis=state[1])
        return rf.reduce_mean(history, axis=dim), (history, dim)

    none = Dim(0, name="history")
    means, (history, _), _ = rf.scan(spatial_dim=time, initial=(rf.zeros([none, feat]), none), xs=x, body=body)
    return history, means


@case(lambda x, seq, p: ([sum(range(min(len(x), n))) for n in range(3)], [min(len(x), n) for n in range(3)]))
def loop_whose_hypotheses_end_apart(m, x, data):
    limit = rf.combine_bc(time.get_size_tensor(), "minimum", rf.range_over_dim(beam))
    steps, _, dim = rf.scan(initial=0, cond=lambda _, n: n < limit, body=lambda _, n: (n, n + 1))
    return rf.reduce_sum(steps, axis=dim), dim.get_size_tensor()


@case(
    lambda x, seq, p: (x if len(x) > 3 else seq["other"], p[0] * (1 if len(x) > 3 else 2), p[0], p[0], x * (len(x) > 3))
)
def masks_on_nested_values(m, x, data):
    mask, shared = time.get_size_tensor() > 3, m.add(rf.Parameter([feat]))
    a, b = ({"x": y, "dim": dim, "w": [shared * n]} for y, dim, n in ((x, time, 1), (data["other"], other_time, 2)))
    chosen = rf.nested.mask_nested(a, mask=mask, mask_value=b)
    assert chosen["dim"] in chosen["x"].dims
    unextended = rf.nested.mask_nested(a["w"], mask=mask, mask_value=b["w"], allow_dim_extension=False)
    return chosen["x"], *chosen["w"], *unextended, *rf.nested.mask_nested((shared, x), mask=mask, mask_value=0)


def _reordered(x, seq, p):
    sums = np.array([x[: len(x) * n // 2].sum(0) for n in range(3)])
    return sums[[2, 2, 1]], sums[[0, 2]], sums * [[2], [1], [2]]


@case(_reordered)
def hypotheses_in_nested_values(m, x, data):
    y, dim = rf.slice(x, axis=time, size=rf.combine_bc(time.get_size_tensor(), "*", rf.range_over_dim(beam)) // 2)
    state, mask = rf.State(y=y, dim=dim), rf.range_over_dim(beam) != 1
    moved = rf.nested.gather_nested(state, indices=rf.convert_to_tensor([2, 2, 1], dims=[Dim(3)], sparse_dim=beam))
    kept, packed, dim_map = rf.nested.masked_select_nested(state, mask=mask, dims=[beam])
    doubled = rf.State(y=2 * kept.y, dim=kept.dim)
    back = rf.nested.masked_scatter_nested(
        doubled, state, mask=mask, dims=[beam], in_dim=packed, masked_select_dim_map=dim_map
    )
    return [rf.reduce_sum(one.y, axis=one.dim) for one in (moved, kept, back)]


@case(lambda x, seq, p: (x * (2 if len(x) > 3 else 1), [x[:n].sum(0) * (2 if n != 1 else 1) for n in range(3)]))
def sequences_and_hypotheses_selected_over_the_batch(m, x, data):
    def doubled(state, mask, dims):
        (y, dim), packed, dim_map = rf.nested.masked_select_nested(state, mask=mask, dims=dims)
        return rf.nested.masked_scatter_nested(
            (2 * y, dim), state, mask=mask, dims=dims, in_dim=packed, masked_select_dim_map=dim_map
        )

    history = rf.slice(x, axis=time, size=rf.combine_bc(time.get_size_tensor(), "minimum", rf.range_over_dim(beam)))
    y, dim = doubled(history, rf.expand_dim(rf.range_over_dim(beam) != 1, batch_dim), [batch_dim, beam])
    sums = rf.reduce_sum(y, axis=dim).copy_transpose([batch_dim, beam, feat])
    return doubled((x, time), time.get_size_tensor() > 3, [batch_dim])[0], sums


def _best_paths(x, seq, p):
    scores, paths = np.array([0, -1e30, -1e30]), [[]] * 3
    for frame in x:
        joined = (scores[:, None] + frame).ravel()
        best = np.argsort(-joined, kind="stable")[:3]
        scores, paths = joined[best], [[*paths[index // 4], index % 4] for index in best]
    return np.array(paths).reshape(3, len(x)).T, scores > -1e29


@case(_best_paths)
def beam_search(m, x, data):
    def body(frame, state):
        scores, (back, label), _ = rf.top_k(rf.combine_bc(state.scores, "+", frame), axis=[beam, feat], k_dim=beam)
        paths, dim = rf.nested.gather_nested((state.paths, state.dim), indices=back)
        paths, dim = rf.cum_concat_step(label, prev_accum=paths, axis=dim)
        return None, rf.State(scores=scores, paths=paths, dim=dim)

    none, scores = Dim(0), rf.where(rf.range_over_dim(beam) == 0, 0.0, -1e30)
    start = rf.State(scores=scores, paths=rf.zeros([beam, none], sparse_dim=feat), dim=none)
    _, last, _ = rf.scan(spatial_dim=time, xs=x, initial=start, body=body)
    return last.paths, last.scores > -1e29
