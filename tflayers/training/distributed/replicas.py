"""The devices and workers that take each step together, and what the workers tell each other."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from tflayers.compiler.build_plan import warn_all
from tflayers.config.settings.training import TrainingSettings
from tflayers.errors import Error
from tflayers.lazy import core_count, given_threads, tf
from tflayers.runtime.devices import choose_device
from tflayers.training.signals import Terminated, stop_by

_T = TypeVar("_T")


class Replicas:
    """The devices of a worker that is alone. With several, all must call the same methods in the same order."""

    def __init__(self, strategy: tf.distribute.Strategy | None = None, worker: int = 0, workers: int = 1) -> None:
        self.strategy, self.worker, self.workers = strategy, worker, workers
        self.devices = 1 if strategy is None else len(strategy.extended.worker_devices)  # of each worker
        self.own = range(worker * self.devices, (worker + 1) * self.devices)

    def scope(self) -> AbstractContextManager[object]:
        """Variables made within it are mirrored on this worker's devices."""
        # One device needs no mirror, for which the strategy of several hosts keeps a kernel even after it is gone.
        return self.strategy.scope() if self.strategy and self.devices > 1 else contextlib.nullcontext()

    def gathered(self, value: _T) -> list[_T]:
        """Each worker's `value`, which must be plain JSON data."""
        return [value]

    def copy_from_chief(self, variables: Iterable[tf.Variable]) -> None:
        """Gives every worker's `variables` the values of the chief's."""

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
            self.gathered(["signal", stop.signal if isinstance(stop, Terminated) else signal.SIGINT])
            raise
        return self.gathered(["result", result])[0][1]


ALONE = Replicas()


def own_gpus(gpus: list[_T], count: int | str, neighbours: Sequence[int], worker: int) -> list[_T]:
    """The workers of a host divide its GPUs. If they see too few for that, a scheduler gave each its own."""
    count = count if isinstance(count, int) else len(gpus) // len(neighbours) or len(gpus)
    if count > len(gpus):
        raise Error(f"the setting 'num_devices' is {count}, but the GPUs that TensorFlow finds are {len(gpus)}")
    first = neighbours.index(worker) * count if len(gpus) >= count * len(neighbours) else 0
    return gpus[first : first + count]


def take_gpus(count: int | str, neighbours: Sequence[int], worker: int) -> list[str]:
    """Hides all but this worker's GPUs. Returns their names."""
    if not (gpus := tf.config.get_visible_devices("GPU")):
        return []
    with before_any_op():
        tf.config.set_visible_devices(gpus := own_gpus(gpus, count, neighbours, worker), "GPU")
        for gpu in gpus:  # workers may have to share one
            tf.config.experimental.set_memory_growth(gpu, True)
    return [f"GPU:{index}" for index in range(len(gpus))]


@contextmanager
def before_any_op() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Error(
            f"several workers must start before anything runs a TensorFlow op, the config too: {error}"
        ) from None


def split_cpu(count: int | str, workers: int = 1) -> list[str]:
    """The names of that many devices, where there is no GPU. `workers` share this one's cores, itself included."""
    count = 1 if isinstance(count, str) else count
    if count * workers > 1 and not given_threads():
        with contextlib.suppress(RuntimeError):  # too late if TensorFlow is in use
            # Otherwise each replica would divide each op among all cores, and wait for the others' ops.
            tf.config.threading.set_intra_op_parallelism_threads(max(core_count() // (count * workers), 1))
    if count == 1:
        return ["CPU:0"]
    with contextlib.suppress(RuntimeError):  # too late if TensorFlow is in use
        parts = [tf.config.LogicalDeviceConfiguration() for _ in range(count)]
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    if len(tf.config.list_logical_devices("CPU")) < count:
        raise Error("setting 'num_devices': there is no GPU, and TensorFlow was in use before it could split the CPU")
    warn_all([f"the setting 'num_devices' is {count}, but there is no GPU. The replicas share the CPU."])
    return [f"CPU:{index}" for index in range(count)]


def in_one_process(settings: TrainingSettings) -> Replicas:
    choose_device(settings.device)
    if settings.num_devices == 1:
        return ALONE
    if gpus := tf.config.get_visible_devices("GPU"):
        names, reduction = [f"GPU:{n}" for n in range(len(own_gpus(gpus, settings.num_devices, [0], 0)))], None
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # NCCL listens on a port even within one process
    else:
        names, reduction = split_cpu(settings.num_devices), tf.distribute.ReductionToOneDevice()
    return Replicas(tf.distribute.MirroredStrategy(names, reduction)) if len(names) > 1 else ALONE
