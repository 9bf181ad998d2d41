import pytest

from tools.benchmark import with_tflayers, workload


def test_tflayers_and_keras_compute_the_same_network():
    with_keras = pytest.importorskip("tools.benchmark.with_keras")
    whole = workload.make_batch("ragged")
    batch = workload.Batch(whole.features[:3, :20], whole.labels[:3, :20], (whole.lengths[:3] % 15 + 5))
    batch.lengths[0] = 20
    for row, length in enumerate(batch.lengths):
        batch.features[row, length:] = 0
    ours, theirs = (system.build(workload.make_weights()) for system in (with_tflayers, with_keras))
    assert ours.parameters == theirs.parameters == 1_492_606
    assert ours.prepare(batch)() == pytest.approx(theirs.prepare(batch)(), rel=1e-5)
