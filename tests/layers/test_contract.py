import subprocess
import sys
from pathlib import Path

import pytest

from tests.layers.cases import CASES
from tests.layers.laws import LAWS
from tflayers.layers.core.layer import LAYERS, is_builtin


def test_every_layer_has_a_case():
    nested = {
        "choice",
        "cum_concat",
        "rec_unstack",
        "constrain_labels",
    }  # they have a meaning inside a loop only, and tests of their own
    nested |= {"choice_get_beam_scores", "choice_get_src_beams", "decide_keep_beam"}  # or after one that searches
    assert {case.layer["class"] for case in CASES} | nested == {name for name, cls in LAYERS.items() if is_builtin(cls)}


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("law", LAWS, ids=lambda law: law.__name__)
def test_contract(law, case, request):
    if reason := case.known_gaps.get(law.__name__):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    law(case)


def test_every_case_infers_where_tensorflow_cannot_be_imported():
    script = """
import sys
sys.modules["tensorflow"] = None
import tflayers
from tests.layers.cases import CASES
for case in CASES:
    tflayers.infer(case.network, case.extern_data, behavior_version=case.behavior_version)
print(len(CASES))
"""
    root = Path(__file__).resolve().parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.stdout.strip() == str(len(CASES)), done.stderr
