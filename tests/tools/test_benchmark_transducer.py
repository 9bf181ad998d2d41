import numpy as np
import pytest

from tests.layers.transducer_reference import over_all_paths
from tools.benchmark_transducer import Result, Sizes, measure, report, workload


def test_it_measures_the_loss_of_its_workload():
    seqs, weights = workload(sizes := Sizes(frames=4, labels=2, classes=3, width=2))
    sums = ((seq["data"] @ weights["encoder"])[:, None] + seq["predictor"] @ weights["predictor"] for seq in seqs)
    losses = [
        over_all_paths(np.tanh(x) @ weights["output"], seq["classes"])[0] for x, seq in zip(sums, seqs, strict=True)
    ]
    assert measure("tflayers, full", sizes, 1).loss == pytest.approx(sum(losses), 1e-5)


def test_only_the_pruned_loss_may_differ_from_the_first():
    results = {"peer": Result(10, 2, 0.4, 8_000_000), "pruned": Result(15, 3, 0.1, 2_000_000)}
    assert report(results).endswith("| pruned | 100 ms | 2 MB | 4.0 | 0.25 |")
    with pytest.raises(SystemExit, match="full gives the loss"):
        report(results | {"full": results["pruned"]})
