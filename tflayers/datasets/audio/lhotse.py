"""The cuts of lhotse. Each is one sequence, and its supervisions give the transcript."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tflayers.datasets.audio.corpus_entry import CorpusEntry, FileFinder, Segment, seconds_of
from tflayers.errors import Error, show

_CUTS_OF_ONE_RECORDING = ("MonoCut", "MultiCut", "Cut")  # the last is the old name of the first
_ROUNDING_SECONDS = 0.01


def is_lhotse(row: Mapping[Any, Any]) -> bool:
    """A cut, or else a recording or a supervision."""
    return "id" in row and (str(row.get("type")).endswith("Cut") or "sources" in row or "recording_id" in row)


def cut_entry(cut: Mapping[Any, Any], find: FileFinder, place: str, *, with_text: bool) -> CorpusEntry:
    if "type" not in cut:
        raise Error(f"{place}: this is a recording or supervision of lhotse. Join them with `lhotse cut simple`.")
    if cut["type"] not in _CUTS_OF_ONE_RECORDING:
        raise Error(
            f"{place}: the cut type {show(cut['type'])} is not supported. Write the audio with CutSet.save_audios, "
            "and give the cuts that it returns."
        )
    try:
        start, seconds = (seconds_of(cut[name], repr(name), place) for name in ("start", "duration"))
        channels = _listed(cut["channel"])
        file, in_file = _source(cut["recording"], channels, place)
        text = _transcript(cut.get("supervisions") or [], channels, seconds, place) if with_text else None
    except KeyError as error:
        raise Error(f"{place}: the cut lacks the field {show(error.args[0])}.") from None
    except (TypeError, AttributeError, ValueError):
        raise Error(f"{place}: this is not a cut as lhotse writes it.") from None
    return CorpusEntry(
        str(cut["id"]), find(file, place), text, place, seconds, Segment(start, start + seconds, in_file)
    )


def _listed(channel: Any) -> list[Any]:
    return channel if isinstance(channel, list) else [channel]


def _source(recording: Mapping[str, Any], channels: list[Any], place: str) -> tuple[str, tuple[int, ...]]:
    """The file that has these channels of the recording, and their numbers within it."""
    for transform in recording.get("transforms") or ():
        if transform["name"] != "Resample":  # which all audio is anyway
            raise Error(
                f"{place}: the transform {show(transform['name'])} is not supported. Give the cuts from before it. "
                "For other speeds, set the option 'speed_perturbation'."
            )
    source = next((one for one in recording["sources"] if set(channels) <= set(one["channels"])), None)
    if source is None:
        raise Error(f"{place}: no single file of the recording has the channels {show(channels)}. Use MonoCuts.")
    if source["type"] != "file":
        raise Error(
            f"{place}: the source type {show(source['type'])} is not supported, because data never runs code or opens "
            "anything but files. Write the audio with CutSet.save_audios, and give the cuts that it returns."
        )
    return source["source"].strip(), tuple(map(source["channels"].index, channels))


def _transcript(supervisions: list[Any], channels: list[Any], seconds: float, place: str) -> str | None:
    """A supervision's times count from the start of its cut."""
    heard = [one for one in supervisions if set(channels).intersection(_listed(one.get("channel", 0)))]
    for one in heard:
        if one["start"] < -_ROUNDING_SECONDS or one["start"] + one["duration"] > seconds + _ROUNDING_SECONDS:
            raise Error(
                f"{place}: the supervision {show(one.get('id'))} reaches beyond its cut, so the audio lacks some of "
                "its words. Use CutSet.trim_to_supervisions(keep_overlapping=False)."
            )
    texts = [one.get("text") for one in sorted(heard, key=lambda one: one["start"])]
    return " ".join(" ".join(texts).split()) if texts and None not in texts else None
