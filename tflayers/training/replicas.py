"""The devices and workers that take each step together, and what the workers tell each other."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np

from tflayers.compiler.infer import warn_all
from tflayers.config.training_settings import TrainingSettings
from tflayers.errors import Error
from tflayers.lazy import tf
from tflayers.runtime.program import cause_of, is_from_a_peer
from tflayers.training.cluster import Cluster
from tflayers.training.stopping import Terminated, handling, stop_by

_T = TypeVar("_T")
_WORDS = 64  # of 8 bytes, from each worker in one exchange. A collective op takes one shape only.


class Replicas:
    """Every worker must call the methods that exchange something, and in the same order."""

    def __init__(self, strategy: tf.distribute.Strategy | None = None, worker: int = 0, workers: int = 1) -> None:
        self.strategy, self.worker, self.workers = strategy, worker, workers
        self.devices = 1 if strategy is None else len(strategy.extended.worker_devices)  # of each worker
        self.own = range(worker * self.devices, (worker + 1) * self.devices)
        self._sum = _summing(strategy, (workers, _WORDS)) if workers > 1 else None

    def scope(self) -> AbstractContextManager[object]:
        """Variables made within it are mirrored, and start from the chief's values."""
        return contextlib.nullcontext() if self.strategy is None else self.strategy.scope()

    def gathered(self, value: _T) -> list[_T]:
        """Each worker's `value`, which must be plain JSON data."""
        if self._sum is None:
            return [value]
        text, received = json.dumps(value).encode(), [b""] * self.workers
        while True:
            block = np.zeros((self.workers, _WORDS * 8), np.uint8)
            part, text = text[: _WORDS * 8], text[_WORDS * 8 :]
            block[self.worker, : len(part)] = list(part)
            parts = [row.tobytes().rstrip(b"\0") for row in self._sum(tf.constant(block.view(np.int64))).numpy()]
            received = [before + new for before, new in zip(received, parts, strict=True)]
            if max(map(len, parts)) < _WORDS * 8:
                return list(map(json.loads, received))

    def by_chief(self, work: Callable[[], Any]) -> Any:
        """The chief does `work` while the others wait. All get its result, as plain JSON data, or all stop."""
        if self.worker:
            nothing: list[Any] = []
            kind, result = self.gathered(nothing)[0]
            if kind == "error":
                raise Error(f"worker {self.worker} stops, because worker 0 did: {result}")
            if kind == "signal":
                stop_by(result)
            return result
        try:
            result = work()
        except Error as error:
            self.gathered(["error", str(error)])
            raise
        except (KeyboardInterrupt, Terminated) as stop:
            self.gathered(["signal", signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT])
            raise
        return self.gathered(["result", result])[0][1]

    def copy_from_chief(self, variables: Iterable[tf.Variable]) -> None:
        for variable in variables if self.workers > 1 else ():
            with self.scope():
                chiefs = tf.Variable(variable.numpy(), trainable=False)
            variable.assign(chiefs.numpy())


ALONE = Replicas()


def _summing(strategy: tf.distribute.Strategy, shape: tuple[int, ...]) -> Any:
    def summed(block: tf.Tensor) -> tf.Tensor:
        devices = len(strategy.extended.worker_devices)
        once = strategy.experimental_distribute_values_from_function(
            lambda place: block * int(place.replica_id_in_sync_group % devices == 0)
        )
        return strategy.reduce("sum", strategy.run(tf.identity, (once,)), axis=None)

    return tf.function(summed, autograph=False).get_concrete_function(tf.TensorSpec(shape, tf.int64))


def choose_device(device: str | None) -> None:
    if device == "cpu" and tf.config.get_visible_devices("GPU"):
        with contextlib.suppress(RuntimeError):  # too late if the caller's own code has used TensorFlow
            tf.config.set_visible_devices([], "GPU")
    if device == "gpu" and not tf.config.get_visible_devices("GPU"):
        warn_all(["the setting 'device' is 'gpu', but TensorFlow finds none. The CPU is used."])


@contextmanager
def replicas_of(settings: TrainingSettings, cluster: Cluster) -> Iterator[Replicas]:
    """Waits for the other workers. Within it, the loss of one is an `Error`."""
    choose_device(settings.device)
    if cluster.size == 1:
        yield _mirrored(settings.num_devices)
        return
    try:
        yield _joined(settings, cluster)
    except tf.errors.OpError as error:
        if not is_from_a_peer(error):
            raise
        raise Error(
            f"worker {cluster.worker} has lost another worker, which died or cannot be reached. Every checkpoint is "
            "whole: start all workers again to continue."
        ) from error


def _mirrored(count: int | str) -> Replicas:
    if count == 1:
        return ALONE
    if gpus := tf.config.get_visible_devices("GPU"):
        names = [f"GPU:{index}" for index in range(len(own_gpus(gpus, count, Cluster())))]
        return Replicas(tf.distribute.MirroredStrategy(names)) if len(names) > 1 else ALONE
    if isinstance(count, str):
        return ALONE
    with contextlib.suppress(RuntimeError):  # too late if TensorFlow is in use
        parts = [tf.config.LogicalDeviceConfiguration() for _ in range(count)]
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    if len(cpus := tf.config.list_logical_devices("CPU")) < count:
        raise Error("setting 'num_devices': there is no GPU, and TensorFlow was in use before it could split the CPU")
    warn_all([f"the setting 'num_devices' is {count}, but there is no GPU. The replicas share the CPU."])
    return Replicas(tf.distribute.MirroredStrategy(cpus[:count], tf.distribute.ReductionToOneDevice()))


def own_gpus(gpus: list[_T], count: int | str, cluster: Cluster) -> list[_T]:
    """Workers on one host divide its GPUs. If they see too few for that, a scheduler gave each its own."""
    neighbours = cluster.on_this_host
    count = count if isinstance(count, int) else len(gpus) // len(neighbours) or len(gpus)
    if count > len(gpus):
        raise Error(f"the setting 'num_devices' is {count}, but the GPUs that TensorFlow finds are {len(gpus)}")
    first = neighbours.index(cluster.worker) * count if len(gpus) >= count * len(neighbours) else 0
    return gpus[first : first + count]


def _joined(settings: TrainingSettings, cluster: Cluster) -> Replicas:
    gpus, own = tf.config.get_visible_devices("GPU"), cluster.addresses[cluster.worker]
    if not gpus and settings.num_devices not in (1, "all"):
        raise Error("setting 'num_devices': without a GPU each worker has one device. Start more workers instead.")
    # gRPC would otherwise send the workers' traffic to a proxy that is meant for the internet.
    hosts = dict.fromkeys(address.rpartition(":")[0] for address in cluster.addresses)
    os.environ.setdefault("no_grpc_proxy", ",".join(filter(None, (*hosts, os.environ.get("no_proxy")))))
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(cluster.addresses)}), task_type="worker", task_id=cluster.worker
    )
    try:
        with _giving_up_after(settings.worker_timeout_seconds, cluster):
            if gpus:
                tf.config.set_visible_devices(gpus := own_gpus(gpus, settings.num_devices, cluster), "GPU")
            for gpu in gpus:  # workers may have to share one
                tf.config.experimental.set_memory_growth(gpu, True)
            strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except RuntimeError as error:
        raise Error(
            f"several workers must start before anything runs a TensorFlow op, the config too: {error}"
        ) from None
    except tf.errors.OpError as error:
        raise Error(f"worker {cluster.worker} cannot start at {own}. Is the port free? {cause_of(error)}") from error
    return Replicas(strategy, cluster.worker, cluster.size)


@contextmanager
def _giving_up_after(seconds: float, cluster: Cluster) -> Iterator[None]:
    """TensorFlow waits for the others in C++, which no exception can leave. So this ends the process."""

    def give_up() -> None:
        print(
            f"error: worker {cluster.worker} has waited {seconds:g} s (worker_timeout_seconds) for the others. Start "
            f"the same command for each of {', '.join(cluster.addresses)}, and look for an error there.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(2)

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), give_up)
    timer.start()
    try:
        with handling(signal.SIG_DFL):
            yield
    finally:
        timer.cancel()
