"""What holds for every function of the frontend, on both backends."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.frontend.cases import CASES
from tests.frontend.running import EXTERN_DATA, Compiled, Eager, sequences
from tests.layers import laws
from tflayers import batch_dim
from tflayers.frontend.backends.layer_graph import mapped

assert laws  # it registers the layer class test_poison


def same(got, want, what):
    for row, (own, other) in enumerate(zip(got, want, strict=True)):
        for number, (a, b) in enumerate(zip(own, other, strict=True)):
            place = f"{what}: sequence {row}, result {number}"
            assert a.shape == np.shape(b), place
            np.testing.assert_allclose(a, b, rtol=2e-4, atol=5e-5, equal_nan=False, err_msg=place)


def with_nan_in_the_padding(compiled):
    def poisoned(value):
        return re.sub(r"^((?:base:)*)data(:other)?$", r"\1poisoned\2", value) if isinstance(value, str) else value

    network = mapped(dict(compiled.network), poisoned)
    network |= {f"poisoned{key}": {"class": "test_poison", "from": f"data{key}"} for key in ("", ":other")}
    return tflayers.compile(network, EXTERN_DATA)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_contract(case):
    """One test for all the laws, because each further network costs a trace."""
    compiled, eager, seqs = Compiled(case, **case.options), Eager(case, **case.options), sequences()
    for name, y in compiled.outputs.items():
        inferred = compiled.net.plan.layers[name]
        assert ({batch_dim, *inferred.dims}, inferred.dtype) == ({batch_dim, *y.dims}, y.dtype)
        assert inferred.sparse_dim == y.sparse_dim

    plain, compiled.net = compiled.net, with_nan_in_the_padding(compiled)
    together = compiled.run(seqs)
    same(eager.run(seqs), together, "torch against layers")
    for backend in (compiled, eager):
        alone = [backend.run([seq])[0] for seq in seqs]
        if not case.whole_batch:
            same(alone, together, f"{type(backend).__name__} alone")
    if case.reference:
        values = plain.get_params()
        names = sorted((name for name in compiled.network if name in values), key=lambda name: int(name.split(".")[1]))
        params = [values[name] for name in names[1:]]
        wanted = [case.reference(seq["data"], seq, params) for seq in seqs]
        same(alone, [want if isinstance(want, tuple) else [want] for want in wanted], "the reference")

    if plain.plan.objectives:
        (loss, gradients), (eager_loss, eager_gradients) = plain.gradients(seqs), eager.gradients(seqs)
        assert loss == pytest.approx(eager_loss, rel=2e-4, abs=2e-3)
        assert gradients.keys() == eager_gradients.keys()
        for name, gradient in gradients.items():
            scale = max(1, np.abs(gradient).max())
            np.testing.assert_allclose(
                eager_gradients[name], gradient, atol=1e-3 * scale, equal_nan=False, err_msg=name
            )


def test_every_public_name_is_used_by_a_test():
    text = "".join(path.read_text() for path in Path(__file__).parent.rglob("*.py"))
    assert [name for name in rf.__all__ if not re.search(rf"\brf\.{name}\b", text)] == []


def test_every_case_becomes_a_plan_where_neither_tensorflow_nor_torch_can_be_imported():
    script = """
import sys
sys.modules["tensorflow"] = sys.modules["torch"] = None
import tflayers, tflayers.frontend as rf
from tests.frontend.cases import CASES
from tests.frontend.running import EXTERN_DATA, Model, marking
for case in CASES:
    tflayers.infer(rf.to_network(Model, marking(case), EXTERN_DATA, behavior_version=24), EXTERN_DATA)
print(len(CASES))
"""
    root = Path(__file__).resolve().parents[2]
    done = subprocess.run([sys.executable, "-W", "error", "-c", script], cwd=root, capture_output=True, text=True)
    assert done.stdout.strip() == str(len(CASES)), done.stderr
