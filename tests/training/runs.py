"""Reading what a run has left, and starting one as a process."""

import json
import os
import sys
from pathlib import Path

from tflayers.lazy import tf

TF_TRAIN = [sys.executable, "-c", "import sys; from tflayers.cli.main import train_main; sys.exit(train_main())"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}


def stored(prefix):
    reader = tf.train.load_checkpoint(os.path.abspath(prefix))
    return {name: reader.get_tensor(name).tolist() for name in reader.get_variable_to_shape_map()}


def scores(model="out/net"):
    return json.loads(Path(f"{model}.scores.json").read_text())["epochs"]


def checkpoints(folder="out"):
    return sorted(path.stem for path in Path(folder).glob("[!.]*.index"))


def logged(model="out/net"):
    return list(map(json.loads, Path(f"{model}.log.jsonl").read_text().splitlines()))
