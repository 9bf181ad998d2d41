"""Workers on several hosts, which TensorFlow's servers connect. Those are open to the network."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from tflayers.config.settings.training import TrainingSettings
from tflayers.errors import Error
from tflayers.lazy import tf
from tflayers.runtime.devices import choose_device
from tflayers.runtime.program import cause_of, is_from_a_peer
from tflayers.training.distributed.channel import lost_worker
from tflayers.training.distributed.cluster import Cluster
from tflayers.training.distributed.rendezvous import waited_too_long, with_ports
from tflayers.training.distributed.replicas import Replicas, before_any_op, take_gpus
from tflayers.training.signals import handling

_T = TypeVar("_T")
_WORDS = 64  # of 8 bytes, from each worker in one exchange. A collective op takes one shape only.
_BLOCK_WORDS = 2**17  # in one exchange of variables


@contextmanager
def on_several_hosts(settings: TrainingSettings, cluster: Cluster) -> Iterator[Replicas]:
    with with_ports(cluster, settings.worker_timeout_seconds) as cluster:
        choose_device(settings.device)
        try:
            yield _ServerReplicas(_strategy(settings, cluster), cluster)
        except tf.errors.OpError as error:
            if not is_from_a_peer(error):
                raise
            raise lost_worker(cluster.worker) from error


class _ServerReplicas(Replicas):
    def __init__(self, strategy: tf.distribute.Strategy, cluster: Cluster) -> None:
        super().__init__(strategy, cluster.worker, cluster.size)
        self._sum = _summing(strategy, (cluster.size, _WORDS))
        self._sum_block = _summing(strategy, (_BLOCK_WORDS,))

    def gathered(self, value: _T) -> list[_T]:
        text, received = json.dumps(value).encode(), [b""] * self.workers
        while True:
            block = np.zeros((self.workers, _WORDS * 8), np.uint8)
            part, text = text[: _WORDS * 8], text[_WORDS * 8 :]
            block[self.worker, : len(part)] = list(part)
            parts = [row.tobytes().rstrip(b"\0") for row in self._sum(tf.constant(block.view(np.int64))).numpy()]
            received = [before + new for before, new in zip(received, parts, strict=True)]
            if max(map(len, parts)) < _WORDS * 8:
                return list(map(json.loads, received))

    def copy_from_chief(self, variables: Iterable[tf.Variable]) -> None:
        """Adds zeros to the chief's bytes. TensorFlow's own broadcast would keep a new kernel for each variable."""
        arrays = [(variable, np.asarray(variable.numpy())) for variable in variables]
        ends = np.cumsum([0, *(array.nbytes for _, array in arrays)])
        blocks = np.zeros((-(-ends[-1] // (8 * _BLOCK_WORDS)), _BLOCK_WORDS), np.int64)
        parts = np.split(blocks.reshape(-1).view(np.uint8), ends[1:])[:-1]
        for (_, array), part in () if self.worker else zip(arrays, parts, strict=True):
            part[:] = array.reshape(-1).view(np.uint8)
        for block in blocks:
            block[:] = self._sum_block(tf.constant(block)).numpy()
        for (variable, array), part in zip(arrays, parts, strict=True):
            variable.assign(part.copy().view(array.dtype).reshape(array.shape))


def _summing(strategy: tf.distribute.Strategy, shape: tuple[int, ...]) -> Any:
    def summed(block: tf.Tensor) -> tf.Tensor:
        devices = len(strategy.extended.worker_devices)
        once = strategy.experimental_distribute_values_from_function(
            lambda place: block * int(place.replica_id_in_sync_group % devices == 0)
        )
        return strategy.reduce("sum", strategy.run(tf.identity, (once,)), axis=None)

    return tf.function(summed, autograph=False).get_concrete_function(tf.TensorSpec(shape, tf.int64))


def _strategy(settings: TrainingSettings, cluster: Cluster) -> tf.distribute.Strategy:
    count = settings.num_devices
    if not take_gpus(count, cluster.on_this_host, cluster.worker) and count not in (1, "all"):
        raise Error("setting 'num_devices': without a GPU each worker has one device. Start more workers instead.")
    # gRPC would otherwise send the workers' traffic to a proxy that is meant for the internet.
    direct = (*dict.fromkeys(cluster.hosts), os.environ.get("no_proxy"))
    os.environ.setdefault("no_grpc_proxy", ",".join(filter(None, direct)))
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(cluster.addresses)}), task_type="worker", task_id=cluster.worker
    )
    try:
        with before_any_op(), _giving_up_after(settings.worker_timeout_seconds, cluster):
            return tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except tf.errors.OpError as error:
        own = cluster.addresses[cluster.worker]
        raise Error(f"worker {cluster.worker} cannot start at {own}. Is the port free? {cause_of(error)}") from error


@contextmanager
def _giving_up_after(seconds: float, cluster: Cluster) -> Iterator[None]:
    """TensorFlow waits for the others in C++, which no exception can leave. So this ends the process."""

    def give_up() -> None:
        try:
            print(f"error: {waited_too_long(cluster, seconds)}", file=sys.stderr, flush=True)
        finally:
            os._exit(2)

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), give_up)
    timer.start()
    try:
        with handling(signal.SIG_DFL):
            yield
    finally:
        timer.cancel()
