"""What holds for every function of the frontend, on both backends."""

import ast
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.frontend.cases import CASES
from tests.frontend.running import BACKENDS, EXTERN_DATA, Compiled, Eager, Model, marking, sequences
from tests.layers import laws
from tests.test_imports import imports_that_run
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


# They choose the backend, begin a step, or are only types to derive from. tests/frontend/running.py uses most of them.
_NOT_FOR_A_CASE = {
    *"feed to_network select_backend select_backend_torch set_random_seed is_executing_eagerly".split(),
    *"init_train_step_run_ctx init_forward_step_run_ctx Module SelfAttentionBase TensorDict hooks init".split(),
    *"select_backend_returnn_layers_tf get_selected_backend Dim RunCtx base".split(),
}


def public_objects(module=rf):
    for name in set(module.__all__) - _NOT_FOR_A_CASE:
        value = getattr(module, name)
        yield from public_objects(value) if inspect.ismodule(value) else [(name, value)]


def used_by(run):
    """The code of the functions that the cases call themselves, and the classes whose objects are called or made."""
    used, cases = set(), os.path.dirname(inspect.getfile(CASES[0].function))

    def note(frame, event, _):
        if event == "call":
            if frame.f_back.f_code.co_filename.startswith(cases):
                used.add(frame.f_code)
            if frame.f_code.co_name in ("__init__", "__call__"):
                used.add((type(frame.f_locals.get("self")), frame.f_code.co_name))

    sys.setprofile(note)
    try:
        for case in CASES:
            run(case)
    finally:
        sys.setprofile(None)
    return used


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_cases_call_every_public_function_and_module(backend):
    def run(case):
        if backend == "torch":
            Eager(case, **case.options).run(sequences())
        else:
            rf.to_network(Model, marking(case), EXTERN_DATA, behavior_version=24)

    def sign_of_use(value):
        if not inspect.isclass(value):
            return value.__code__
        is_called = any("__call__" in vars(base) for base in value.__mro__ if base is not rf.Module)
        return value, "__call__" if is_called else "__init__"

    used = used_by(run)
    assert sorted(name for name, value in public_objects() if sign_of_use(value) not in used) == []


def test_imports_run_from_nn_over_ops_to_core():
    def parts_imported_by(folder):
        trees = [ast.parse(path.read_text()) for path in Path(rf.__file__).with_name(folder).glob("*.py")]
        return {name.split(".")[2] for tree in trees for name in imports_that_run(tree) if ".frontend." in name}

    assert parts_imported_by("core") == {"core"}
    assert "core" in parts_imported_by("ops") and "nn" not in parts_imported_by("ops")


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
