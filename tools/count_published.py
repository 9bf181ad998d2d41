"""Counts the TensorFlow configs of rwth-i6/returnn-experiments that infer, and those that also run.

Run `python -m tools.count_published FOLDER GIT_DIR [--step] [PATTERN ...]`. The configs are other people's programs.
FOLDER has `load_config.py`, which runs each in a child process, with inert stand-ins for files and processes.

A config *infers* if its network does for training and, if it has a choice, for search. It *runs* if, besides, no needed
layer, loss or function is refused later. With --step, it must also take a training step on random data, and search.
"""

from __future__ import annotations

import argparse
import ast
import enum
import functools
import gc
import importlib
import os
import re
import signal
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import tflayers
from tflayers.api.network import Network
from tflayers.compiler.build_plan import make_plan, make_plans
from tflayers.compiler.plan import Plan
from tflayers.config.layer_errors import has_unrunnable
from tflayers.config.returnn import modules
from tflayers.config.returnn.import_hook import Imports
from tflayers.config.returnn.source_files import SourceFile
from tflayers.config.returnn.unsupported_imports import in_functions_of
from tflayers.layers.formula.scope import CONFIGS
from tflayers.layers.formula.tf_names import TensorFlowNames
from tflayers.lazy import import_tensorflow
from tools.step_published import random_sequence, shrunk

_MAX_CPU_SECONDS = 600  # for each config
_MODULES = (
    "TFUtil TFCompat returnn.tf.util.basic returnn.tf.util.data returnn.tf.compat "
    "returnn.extern.HawkAaronWarpTransducer"
).split()
# These stay inert, so that the same configs are left out for holding RETURNN's own objects.
_DIMS = ("Dim", "DimensionTag", "SpatialDim", "FeatureDim", "batch_dim", "single_step_dim")
# The changes that the manual gives.
_CHANGES = {
    r"(custom_score_combine.: )targetb_recomb_recog": r"\1'merge_equal'",
    r"(control_dependencies_on_output.: )search_checks": r"\1None",
    r'"class": "gather_nd",(?= "from": "base:enc)': r'\g<0> "clip_to_valid": True,',
}


class Verdict(enum.IntEnum):
    RUNS = 0
    RUNS_AFTER_A_CHANGE = 10
    ONLY_INFERS = 11
    REFUSED = 12
    FAILED_STEP = 13
    LEFT_OUT = 14  # it does not load without its cluster, or its network holds RETURNN's own objects


@functools.cache
def _source_file(text: str) -> SourceFile:
    return SourceFile(ast.parse(text))


class Experiment:
    """A config as it is for one task."""

    def __init__(self, loader: Any, text: str, path: str, task: str) -> None:
        self.task, self._source = task, {path: _source_file(text)}
        text = re.sub(r"""config.value\(["']task["'], *["']train["']\)""", repr(task), text)
        self.names = loader.run_config(text, path, self._modules(loader, self._source[path].tensorflow_version))
        if not self.names["use_tensorflow"] or "load_config.Stub" in repr(self.names["network"]):
            raise LookupError
        self.network = {name: layer for name, layer in self.names["network"].items() if not name.startswith("#")}
        self.extern_data = {
            key: {name: value for name, value in entry.items() if name not in ("vocab", "same_dim_tags_as")}
            for key, entry in loader.extern_data_of(self.names).items()
        }
        self._version, self._target = self.names.get("behavior_version") or 0, self.names.get("target", "classes")

    def _modules(self, loader: Any, tensorflow_version: int) -> dict[str, Any]:
        found: dict[str, Any] = {"tensorflow": TensorFlowNames(tensorflow_version)}
        for name in _MODULES:
            module: Any = modules.find(name)
            found[name] = loader.Stub(name, **{one: getattr(module, one) for one in module.__all__ if one not in _DIMS})
        labels = SimpleNamespace(labels=[f"{number}@@" for number in range(2000)])  # the real ones are in a file
        vocabulary = loader.Stub("vocabulary", Vocabulary=SimpleNamespace(create_vocab=lambda **_: labels))
        found |= dict.fromkeys(("GeneratingDataset", "returnn.datasets.generating"), vocabulary)
        return found | {old: found[new] for old, new in modules.MOVED.items()}

    def plan(self) -> Plan:
        search = self.task == "search"
        return make_plan(self.network, self.extern_data, self._version, search=search, default_target=self._target)

    def later_refusal(self, plan: Plan) -> str | None:
        needed = [node.layer for node in plan.nodes if node.path in plan.layers]
        texts = in_functions_of(needed, Imports(self._source), self.names)
        return "a layer or a loss needs RASR" if has_unrunnable(plan) else next(iter(texts), None)

    def step(self) -> str:
        kept = {
            entry["dim"] + n
            for entry in self.extern_data.values()
            if entry.get("sparse") and entry.get("dim")
            for n in (-1, 0, 1)
        }
        network, extern_data = (shrunk(one, kept=kept) for one in (self.network, self.extern_data))
        net = Network(*make_plans(network, extern_data, self._version, self._target, self.task), 0)
        CONFIGS.append(SimpleNamespace(typed_dict=self.names, typed_value=self.names.get))
        plan = net.search_plan if self.task == "search" else net.plan
        seqs = [random_sequence(plan, frames, np.random.default_rng(frames)) for frames in (72, 48)]
        if self.task == "train":
            return f"loss {tflayers.Trainer(net).step(seqs):.1f}"
        layer = self.names.get("search_output_layer", "output")
        return f"searched to the lengths {[len(result[layer]) for result in net.run(seqs, [layer], search=True)]}"


def verdict_of(loader: Any, text: str, path: str, *, step: bool) -> tuple[Verdict, str]:
    changed, worst, notes = text, Verdict.RUNS, []
    for pattern, replacement in _CHANGES.items():
        changed = re.sub(pattern, replacement, changed)
    for task in ("train", "search") if re.search("""["']choice["']""", text) else ("train",):
        try:
            experiment = Experiment(loader, text, path, task)
        except BaseException:
            return Verdict.LEFT_OUT, ""
        try:
            refusal = experiment.later_refusal(experiment.plan())
        except tflayers.Error as error:
            return Verdict.REFUSED, str(error)
        if refusal and changed != text:
            experiment, worst = Experiment(loader, changed, path, task), max(worst, Verdict.RUNS_AFTER_A_CHANGE)
            refusal = experiment.later_refusal(experiment.plan())
        if refusal:
            worst = Verdict.ONLY_INFERS
            notes.append(refusal)
        elif step:
            try:
                notes.append(experiment.step())
            except tflayers.Error as error:
                return Verdict.FAILED_STEP, f"{task}: {error}"
    return worst, ", ".join(notes)


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.count_published", description=__doc__)
    parser.add_argument("folder", type=Path, help="it holds load_config.py")
    parser.add_argument("git_dir", help="a copy of the repository")
    parser.add_argument("--step", action="store_true", help="also take a training step, and search")
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="part of a config's path")
    args, counts = parser.parse_intermixed_args(), Counter[Verdict]()
    sys.path.append(str(args.folder))
    loader, git = importlib.import_module("load_config"), ["git", f"--git-dir={args.git_dir}"]
    warnings.simplefilter("ignore")
    # What is loaded here need not be loaded by each child.
    tflayers.infer({"output": {"class": "rec", "unit": {"output": {"class": "linear", "n_out": 1}}}}, {"data": (1, 2)})
    if args.step:
        import_tensorflow()  # a child may not load libraries
    listed = [*git, "grep", "-l", "use_tensorflow", loader.COMMIT, "--", "*.config", "*.py"]
    for name in subprocess.check_output(listed, text=True).splitlines():
        if any(pattern in name for pattern in args.patterns or [""]):
            text, path = subprocess.check_output([*git, "show", name]).decode(errors="replace"), name.partition(":")[2]
            if (child := os.fork()) == 0:
                gc.disable()  # collecting would copy all of the parent's memory
                signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_SECONDS)
                sys.addaudithook(loader.deny_side_effects)
                verdict, note = verdict_of(loader, text, path, step=args.step)
                if note or verdict == Verdict.RUNS_AFTER_A_CHANGE:
                    print(f"{path}: {verdict.name}: {' '.join(note.split())[:300]}", flush=True)
                os._exit(verdict)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if status not in list(Verdict):
                print(f"{path}: it ended with the status {status}", flush=True)
                status = Verdict.FAILED_STEP if args.step else Verdict.REFUSED
            counts[Verdict(status)] += 1
    total = counts.total() - counts[Verdict.LEFT_OUT]
    print(
        f"Of {total} configs, {total - counts[Verdict.REFUSED]} infer. {counts[Verdict.RUNS]} run as they are, and "
        f"{counts[Verdict.RUNS_AFTER_A_CHANGE]} more after the manual's changes."
    )
    return int(counts[Verdict.FAILED_STEP] > 0)


if __name__ == "__main__":
    sys.exit(main())
