# mypy: disable-error-code="import-not-found, import-untyped"
"""The workloads in RETURNN on TensorFlow: the same dicts, its own updater, and a session for each network."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from returnn.config import Config, global_config_ctx
from returnn.log import log
from returnn.tf.network import TFNetwork
from returnn.tf.updater import Updater
from returnn.util.basic import BehaviorVersion

from tools.benchmark.networks import extern_data_of, network_of
from tools.benchmark.workload import LEARNING_RATE, Array, Batch, Inference, Training, Weights, Workload

PACKAGES = ("returnn", "tensorflow")
log.initialize(verbosity=[0])
BehaviorVersion.set(24)


def training(workload: Workload, weights: Weights) -> Training:
    with _constructed(workload, train_flag=True) as (config, net, session):
        reset = _loader(net, session, weights)
        reset()
        updater = Updater(config=config, network=net, initial_learning_rate=LEARNING_RATE)
        updater.set_trainable_vars(net.get_trainable_params())
        updater.init_optimizer_vars(session)
        updater.set_learning_rate(LEARNING_RATE, session)
        fetches = net.get_objective(), updater.get_optim_op()

    def prepare(batch: Batch) -> Callable[[], float]:
        feed = _feed(net, data=(batch.features, batch.lengths), classes=batch.targets(workload.name))
        return lambda: float(session.run(fetches, feed)[0])

    return Training(int(net.get_num_params()), prepare, reset)


def inference(workload: Workload, weights: Weights) -> Inference:
    with _constructed(workload, train_flag=False, search_flag=workload.name == "search") as (_, net, session):
        _loader(net, session, weights)()
        output = net.get_layer("output").output.copy_as_batch_major()
        fetches = output.placeholder, output.get_sequence_lengths()

    def prepare(batch: Batch) -> Callable[[], list[Array]]:
        feed = _feed(net, data=(batch.features, batch.lengths))
        return lambda: [row[:length] for row, length in zip(*session.run(fetches, feed), strict=True)]

    return Inference(int(net.get_num_params()), prepare)


@contextmanager
def _constructed(workload: Workload, **flags: bool) -> Iterator[tuple[Any, Any, Any]]:
    extern_data = extern_data_of(workload)
    extern_data["classes"]["available_for_inference"] = False
    config = Config({"extern_data": extern_data, "device": "cpu", "optimizer": {"class": "adam"}})
    with tf.Graph().as_default(), global_config_ctx(config):
        net, session = TFNetwork(config=config, **flags), tf.compat.v1.Session()
        net.construct_from_dict(network_of(workload))
        net.initialize_params(session)
        yield config, net, session


def _loader(net: Any, session: Any, weights: Weights) -> Callable[[], object]:
    """Feeding the initializers adds nothing to the graph."""
    assignments = {variable.op.name: variable.initializer for variable in net.get_params_list()}
    feed = {assign.inputs[1]: weights[name] for name, assign in assignments.items()}
    return lambda: session.run(list(assignments.values()), feed)


def _feed(net: Any, **padded: tuple[Array, Array]) -> dict[Any, Any]:
    feed: dict[Any, Any] = {net.extern_data.get_batch_info().dim: len(padded["data"][1])}
    for key, (values, lengths) in padded.items():
        data = net.extern_data.data[key]
        feed |= {data.placeholder: values, data.size_placeholder[0]: lengths}
    return feed
