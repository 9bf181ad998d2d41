"""Exports conformance cases, and has another process run them."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tflayers import Error
from tflayers.compiler.build_plan import make_plans
from tflayers.compiler.plan import Plan
from tflayers.export.formats import FORMATS
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.layers.core.layer import LAYERS
from tflayers.runtime.network import CompiledNetwork


@dataclass(frozen=True)
class Case:
    name: str
    spec: Any
    plans: tuple[Plan, Plan]

    @property
    def classes(self) -> set[str]:
        """Those of the layers that its outputs need."""
        plan = self.plans[self.spec["search"]]
        nodes = [plan.nodes[index] for index in plan.needed(map(plan.port, self.spec["outputs"]))]
        found = {plan.classes.get(node.path, node.layer.class_name) for node in nodes if node.layer}
        return {name for name in found if name in LAYERS} | {"rec" for node in nodes if node.loop}


def read_cases(folder: Path) -> list[Case]:
    cases = []
    for path in sorted(folder.glob("*/*.json")):
        spec = json.loads(path.read_text(encoding="utf-8"))
        plans = make_plans(spec["network"], spec["extern_data"], spec["behavior_version"])
        cases.append(Case(f"{path.parent.name}/{path.stem}", spec, plans))
    return cases


def problems_of(format_name: str, cases: Iterable[Case], folder: Path) -> dict[str, str]:
    """For each case that does not give its stored results: the refusal, or what went wrong."""
    form, problems, written = FORMATS[format_name], {}, []
    with tempfile.TemporaryDirectory() as exports:
        for case in cases:
            with np.load(folder / f"{case.name}.npz") as stored:
                params = {key.removeprefix("param/"): stored[key] for key in stored if key.startswith("param/")}
            net, path = CompiledNetwork(*case.plans, seed=1, params=params), Path(exports, case.name)
            path.parent.mkdir(exist_ok=True)
            try:
                form.write(
                    freeze(net, ExportRequest(case.spec["outputs"], case.spec["search"]), form.target), str(path)
                )
                written.append(case.name)
            except Error as error:
                problems[case.name] = f"is refused: {str(error).partition('. ')[0]}"
        command = [sys.executable, str(Path(__file__).with_name("client.py")), format_name, exports, str(folder)]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Error(f"the client for {format_name} ended with status {done.returncode}: {done.stderr[-2000:]}")
    results = json.loads(done.stdout)
    return dict(sorted((problems | {name: results[name] for name in written if results[name]}).items()))
