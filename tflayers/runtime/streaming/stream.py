"""`Stream`: the state of one sequence that arrives in chunks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tflayers.errors import Error, listing
from tflayers.runtime.batch import Array, Signature, make_batch
from tflayers.runtime.streaming.state import Slot


class StepFunction(ABC):
    """From a chunk of each input and a state, to a chunk of each output and the next state. All have a batch of 1."""

    inputs: list[Signature]
    outputs: list[str]
    slots: list[Slot]

    def first_state(self) -> list[Array]:
        return [np.zeros(slot.first_shape, slot.dtype) for slot in self.slots]

    @abstractmethod
    def __call__(
        self, feeds: Sequence[Array], state: Sequence[Any], *, last: bool
    ) -> tuple[list[Array], list[Any]]: ...


class Stream:
    """`Network.stream` makes one. A call that raises an `Error` leaves it as it was."""

    def __init__(self, step: StepFunction, *, by_name: bool) -> None:
        self._step, self._by_name = step, by_name
        self._timed = [one for one in step.inputs if one.dynamic_axes]
        self._state: list[Any] | None = step.first_state()
        self._held: dict[str, Array] = {}

    def push(self, chunk: Any) -> Any:
        """Takes any number of frames, as an array or as a dict by data key, and returns the output's new frames.

        A key without a time axis is given with the first chunk, and holds for the whole stream.
        """
        if not isinstance(chunk, Mapping):
            if len(self._timed) > 1:
                raise Error(f"give the chunk as a dict with the keys {listing(one.name for one in self._timed)}")
            chunk = {self._timed[0].name: chunk}
        feeds = {}
        for one in self._step.inputs:
            if one.name in self._held and one.name not in chunk:
                feeds[one.name] = self._held[one.name]
                continue
            feeds[one.name] = make_batch([one], [chunk], lambda _: "the chunk").arrays[0]
            if one.name in self._held and not np.array_equal(feeds[one.name], self._held[one.name], equal_nan=True):
                raise Error(f"the key {one.name!r} has no time axis, so it cannot change. Start a new stream.")
        counts = {one.name: feeds[one.name].shape[1 + one.dynamic_axes[0]] for one in self._timed}
        if len(set(counts.values())) > 1:
            raise Error(f"the keys of a chunk must have equally many frames, but they have {counts}")
        return self._run(feeds, last=False)

    def finish(self) -> Any:
        """Ends the sequence, and returns the frames that were waiting for what would follow."""
        feeds = {one.name: np.zeros([1, *(size or 0 for size in one.shape)], one.dtype) for one in self._timed}
        feeds |= self._held
        if missing := [one.name for one in self._step.inputs if one.name not in feeds]:
            raise Error(f"the key {missing[0]!r} was never given. Push it with a chunk, which may be empty.")
        return self._run(feeds, last=True)

    @property
    def state_bytes(self) -> int:
        """How much the stream carries from one chunk to the next."""
        return sum(np.asarray(tensor).nbytes for tensor in self._state or [])

    def _run(self, feeds: Mapping[str, Array], *, last: bool) -> Any:
        if self._state is None:
            raise Error("this stream has finished. For another sequence, call stream() again.")
        outputs, state = self._step([feeds[one.name] for one in self._step.inputs], self._state, last=last)
        self._state = None if last else state
        self._held = {one.name: feeds[one.name] for one in self._step.inputs if not one.dynamic_axes}
        frames = [np.array(output[0]) for output in outputs]
        return dict(zip(self._step.outputs, frames, strict=True)) if self._by_name else frames[0]
