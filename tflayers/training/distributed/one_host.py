"""The workers of one host. TensorFlow's server cannot be kept off the network, so they sum over a private channel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from tflayers.config.settings.training import TrainingSettings
from tflayers.errors import Error
from tflayers.lazy import own_cores, tf
from tflayers.runtime.devices import choose_device
from tflayers.training.distributed.channel import Channel
from tflayers.training.distributed.cluster import Cluster
from tflayers.training.distributed.rendezvous import private_channel
from tflayers.training.distributed.replicas import Replicas, split_cpu, take_gpus

_T = TypeVar("_T")


@contextmanager
def on_one_host(settings: TrainingSettings, cluster: Cluster) -> Iterator[Replicas]:
    with private_channel(cluster, settings.worker_timeout_seconds) as channel:
        choose_device(settings.device)
        count, sharing = settings.num_devices, channel.gathered(own_cores()).count(own_cores())
        devices = take_gpus(count, range(cluster.size), cluster.worker) or split_cpu(count, sharing)
        if len(set(counts := channel.gathered(len(devices)))) > 1:
            raise Error(f"every worker needs the same number of devices, but they have {counts}. Set 'num_devices'.")
        try:
            yield _ChannelReplicas(devices, channel)
        except Error as error:
            if channel.failure is None or channel.failure is error:
                raise
            raise channel.failure from error  # within a step, it has come out as a failed op


class _ChannelReplicas(Replicas):
    def __init__(self, devices: Sequence[str], channel: Channel) -> None:
        strategy = tf.distribute.MirroredStrategy(devices, _summing_over(channel))
        super().__init__(strategy, channel.worker, channel.workers)
        self._channel = channel

    def gathered(self, value: _T) -> list[_T]:
        return self._channel.gathered(value)

    def copy_from_chief(self, variables: Iterable[tf.Variable]) -> None:
        for variable in variables:
            variable.assign(self._channel.chiefs(np.asarray(variable.numpy()), "variable"))


def _summing_over(channel: Channel) -> tf.distribute.CrossDeviceOps:
    """Makes a replica's `all_reduce`, and so its gradient, a sum over the devices of all workers."""
    labels = itertools.count()

    def summed(value: Any) -> tf.Tensor:
        own = tf.add_n(tf.distribute.get_strategy().experimental_local_results(value))
        # Stateful ops run in the order in which they were traced, so all workers come to the same sum next.
        exchange = functools.partial(channel.summed, label=next(labels))
        return tf.ensure_shape(tf.numpy_function(exchange, [own], own.dtype, stateful=True), own.shape)

    class Sums(tf.distribute.CrossDeviceOps):  # type: ignore[misc]
        def batch_reduce(self, reduce_op: Any, value_destination_pairs: Any, options: Any = None) -> list[tf.Tensor]:
            assert reduce_op == tf.distribute.ReduceOp.SUM
            return [summed(value) for value, _ in value_destination_pairs]

    return Sums()
