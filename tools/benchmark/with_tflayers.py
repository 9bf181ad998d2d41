"""The workloads in tflayers. It takes unpadded sequences, so padding the batch counts too."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from tflayers import Trainer, compile, load_frozen
from tflayers.config.settings.training import TrainingSettings
from tflayers.export.formats import FORMATS
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.lazy import import_tensorflow
from tflayers.runtime.batch import check_sequences, make_batch
from tflayers.runtime.network import CompiledNetwork
from tflayers.training.distributed.replicas import in_one_process
from tools.benchmark.networks import extern_data_of, network_of
from tools.benchmark.workload import LEARNING_RATE, Array, Batch, Inference, Training, Weights, Workload

import_tensorflow()  # now, as the peers do: the time to the first step leaves imports out
PACKAGES = ("tensorflow",)


def training(workload: Workload, weights: Weights) -> Training:
    replicas = in_one_process(TrainingSettings(device="cpu", num_devices=workload.replicas))
    with replicas.scope():
        net = _network(workload, weights)
    trainer = Trainer(net, {"class": "adam"}, LEARNING_RATE, replicas=replicas)

    def on_replicas(seqs: list[dict[str, Array]]) -> float:
        parts = [list[dict[str, Array]]() for _ in range(workload.replicas)]
        for seq in sorted(seqs, key=lambda seq: -len(seq["data"])):
            min(parts, key=lambda part: sum(len(one["data"]) for one in part)).append(seq)
        batches = [make_batch(trainer.program.inputs, check_sequences(part)) for part in parts]
        return trainer.step_on_devices(batches, batches[0])[0]

    def prepare(batch: Batch) -> Callable[[], float]:
        rows = zip(batch.features, batch.lengths, *batch.targets(workload.name), strict=True)
        seqs = [{"data": frames[:length], "classes": labels[:count]} for frames, length, labels, count in rows]
        return functools.partial(on_replicas if 1 < workload.replicas <= len(seqs) else trainer.step, seqs)

    return Training(_count(net), prepare, lambda: net.set_params(weights))


def inference(workload: Workload, weights: Weights) -> Inference:
    """The frozen graph, loaded from its file. In the workload `search` it holds the whole search."""
    net, form = _network(workload, weights), FORMATS["frozen"]
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "frozen.pb"))
        form.write(freeze(net, ExportRequest(["output"], search=workload.name == "search"), form.target), path)
        model = load_frozen(path)

    def prepare(batch: Batch) -> Callable[[], list[Array]]:
        seqs = [{"data": frames[:length]} for frames, length in zip(batch.features, batch.lengths, strict=True)]
        return lambda: [result["output"] for result in model.run(seqs)]

    return Inference(_count(net), prepare)


def _network(workload: Workload, weights: Weights) -> CompiledNetwork:
    net = compile(network_of(workload), extern_data_of(workload), disabled_optimizations=workload.disabled)
    net.set_params(weights)
    return net


def _count(net: CompiledNetwork) -> int:
    return sum(variable.shape.num_elements() for variable in net.variables.values())
