"""Random stacks under random chunkings: their values, when they come, and what they depend on."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.streaming.chunks import assert_streams, noise, pieces, randomised
from tests.streaming.networks import FEATURES, add, attention, conv
from tflayers.compiler.streaming.receptive_field import Flows

SIZE, STEP, AMOUNT = st.integers(1, 5), st.integers(1, 3), st.integers(0, 3)
PADDING = st.sampled_from(["valid", "same_static", "centered", 1, 3])


def layer(name, **options):
    options = {key: value if isinstance(value, st.SearchStrategy) else st.just(value) for key, value in options.items()}
    return st.fixed_dictionaries({"class": st.just(name), **options})


SIZES = st.tuples(SIZE)
KEEPING_THE_DIM = st.one_of(
    st.builds(lambda size, rate: conv("", size, dilation_rate=rate), SIZE, STEP),
    layer("pool", mode=st.sampled_from(["max", "avg"]), pool_size=SIZES, strides=1, padding="same"),
    layer("shift_axis", axis="T", amount=st.integers(-3, 3), adjust_size_info=False),
    layer("rec", unit=st.sampled_from(["lstm", "gru"]), n_out=4),
    st.builds(lambda history: attention("", history=history), st.none() | SIZE),
    st.builds(
        lambda size, history: attention("", attention_left_only=False, chunk_size=size, history=history),
        SIZE,
        st.none() | SIZE,
    ),
    layer("linear", n_out=4, activation="tanh"),
)
CHANGING_THE_DIM = st.one_of(
    layer("conv", filter_size=SIZES, strides=STEP, dilation_rate=STEP, padding=PADDING, n_out=4),
    layer("pool", mode=st.sampled_from(["max", "avg"]), pool_size=SIZES, strides=STEP, padding=PADDING),
    layer(
        "pad",
        axes="T",
        padding=st.tuples(AMOUNT, AMOUNT),
        mode=st.sampled_from(["constant", "reflect", "symmetric", "replication"]),
    ),
    layer("slice", axis="T", slice_start=AMOUNT, slice_end=st.sampled_from([None, -1, -4]), slice_step=STEP),
    layer("resize", axis="T", factor=STEP, kind=st.sampled_from(["nn", "linear", "fill"])),
    layer(
        "transposed_conv",
        filter_size=SIZES,
        strides=STEP,
        padding=st.sampled_from(["same", "valid", "centered"]),
        remove_padding=st.integers(0, 2),
        n_out=4,
    ),
    st.builds(
        lambda window: {
            "class": "subnetwork",
            "subnetwork": {
                "window": window | {"from": "data"},
                "output": {"class": "reduce", "from": "window", "mode": "mean", "axes": "stag:window"},
            },
        },
        layer("window", window_size=SIZE, stride=STEP, padding=st.sampled_from(["same", "valid"])),
    ),
)
BLOCKS = st.lists(st.tuples(CHANGING_THE_DIM, st.lists(KEEPING_THE_DIM, max_size=2)), min_size=1, max_size=3)
CHUNKING = st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any)


def network_of(blocks):
    """A block is a layer, and branches that are added to it."""
    network, last = {}, "data"
    for i, (first, branches) in enumerate(blocks):
        network[f"first{i}"] = first | {"from": last}
        network |= {f"branch{i}_{j}": branch | {"from": f"first{i}"} for j, branch in enumerate(branches)}
        last = "output" if i == len(blocks) - 1 else f"sum{i}"
        network[last] = add(f"first{i}", *(f"branch{i}_{j}" for j in range(len(branches))))
    return network


@settings(max_examples=8)
@given(BLOCKS, st.lists(CHUNKING, min_size=2, max_size=2), st.integers(0, 8))
def test_streamed_equals_offline_and_the_fields_hold(blocks, chunkings, short):
    net, x = randomised(network_of(blocks), FEATURES), noise(48, 4)
    for frames in (short, 47, 48):
        assert_streams(net, {"data": x[:frames]}, chunkings)

    field = Flows(net.plan).of[net.plan.ports["output"]].field
    arrived = np.cumsum([len(piece) for piece in pieces(net, {"data": x}, [1])[:-1]])
    mirrors = any(first.get("mode") in ("reflect", "symmetric", "replication") for first, _ in blocks)
    starts_early = any(
        first["class"] in ("pad", "transposed_conv") or first.get("padding") in (1, 3) for first, _ in blocks
    )
    if not (mirrors or starts_early):  # frames made of padding wait for the source's first ones
        for j in range(arrived[-1] + 1):
            due = int(j * field.step) + field.look_ahead
            assert due >= len(x) or arrived[due] > j

    changed = x.copy()
    changed[24] += 10
    before, after = (one["output"] for one in net.run([{"data": x}, {"data": changed}]))
    for j in np.flatnonzero(np.abs(before - after).max(1, initial=0) > 1e-4):
        assert mirrors or j * field.step - field.before <= 24 <= j * field.step + field.after
