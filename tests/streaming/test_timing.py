"""The closed forms of `Pace`, against counting layer by layer."""

from hypothesis import given
from hypothesis import strategies as st

from tflayers.compiler.streaming.timing import INPUT_FRAMES, Timing, common_timing
from tflayers.layers import Reach
from tflayers.tensor.dim import evaluate

SMALL, STEP = st.integers(-3, 4), st.integers(1, 3)
CHAINS = st.lists(
    st.builds(Reach, after=SMALL, extra=SMALL, stride=STEP, factor=STEP, head=st.integers(0, 3))
    | st.builds(Reach, resumes=st.just(True), chunk=st.integers(1, 4)),
    max_size=4,
)


def ready(pace, n):
    if base := pace.base:
        n = min(ready(one, n) for one in base.paces) * base.factor // base.chunk * base.chunk
    return -((pace.lag - n) // pace.stride) if n >= pace.start else 0


def counted(chain, n):
    """The frames that are ready after n, and those there would be if n were all."""
    total = n
    for reach in chain:
        total, exist = (max(0, -((-count * reach.factor - reach.extra) // reach.stride)) for count in (total, n))
        read = sum((j * reach.stride + reach.after) // reach.factor < n for j in range(exist))
        n = read // reach.chunk * reach.chunk if n >= max(reach.head, 1) else 0
    return n, total


@given(st.lists(CHAINS, min_size=1, max_size=3), st.integers(0, 30))
def test_joined_chains_count_as_their_layers_do(chains, n):
    timings = [Timing()] * len(chains)
    for at, chain in enumerate(chains):
        for reach in chain:
            timings[at] = timings[at]._replace(pace=timings[at].pace.in_chunks(reach.chunk)).through(reach)
    joined = common_timing(timings)
    now, total = map(min, zip(*(counted(chain, n) for chain in chains), strict=True))
    assert (ready(joined.pace, n), evaluate(joined.length, {INPUT_FRAMES: n})) == (now, total)
    assert now <= total
    assert ready(joined.pace, (needed := joined.pace.needed(n + 1)) - 1) <= n < ready(joined.pace, needed)
