"""`tflayers transcribe`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tflayers.api.load import is_export, open_export
from tflayers.checkpoints.io import load_network
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.cli.common import trained_model
from tflayers.cli.decoding_arguments import add_decoding, read_decoding
from tflayers.cli.transcribe_stream import add_stream_arguments, check_stream_arguments, print_stream
from tflayers.config.settings.decoding import flag
from tflayers.datasets.audio.manifests import AUDIO_ENDINGS
from tflayers.errors import Error, located
from tflayers.export.frozen_model import FrozenModel
from tflayers.export.streaming_model import StreamingModel
from tflayers.files import commit, scratch_prefix, write_text
from tflayers.inference.fusion import Fusion
from tflayers.inference.outputs import searched_layer
from tflayers.inference.transcription.audio_input import with_audio
from tflayers.inference.transcription.formats import TRANSCRIPT_FORMATS, ctm_name, stem_of
from tflayers.inference.transcription.live import SpeechStep, WordStream
from tflayers.inference.transcription.network_recognizer import recognizer_of
from tflayers.inference.transcription.recognizer import Recognizer
from tflayers.inference.transcription.transcriber import DEFAULT_WINDOW, AudioSource, Transcriber, WindowSeconds
from tflayers.options import convert_option
from tflayers.pretrained.cache import model_path
from tflayers.reporting.display import Display, clock, print_if_possible
from tflayers.training.protected_files import file_identity, never_reading, refuse_overwriting_any

_FORMAT_BY_ENDING = {one.ending: name for name, one in TRANSCRIPT_FORMATS.items()} | {".jsonl": "json"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a config, a model folder, an export or a name on the hub")
    # With nargs="*", argparse would take no file that comes after an option.
    files = parser.add_argument("files", nargs="+", metavar="FILE", help="recordings of any length and sample rate")
    files.required = False
    parser.add_argument("--format", choices=list(TRANSCRIPT_FORMATS), help="default: as OUT ends, or text")
    parser.add_argument("-o", "--output", metavar="OUT", help="a file for all, or a FOLDER/ for one file each")
    parser.add_argument(
        "--language", metavar="L", help="a code or a name, for a multilingual model (default: detect it)"
    )
    parser.add_argument("--translate", action="store_true", help="into English, with a multilingual model")
    longest = f"the most that is decoded at once (default: {DEFAULT_WINDOW:g}, or the model's own)"
    parser.add_argument("--window", type=float, metavar="SECONDS", help=longest)
    add_decoding(parser)
    add_stream_arguments(parser)
    parser.add_argument("--layer", metavar="NAME", help="default: the setting search_output_layer")
    parser.add_argument("--epoch", type=int, metavar="N", help="default: the best by dev score")
    parser.add_argument("--checkpoint", metavar="PREFIX", help="any other checkpoint, such as an average")


def run(args: Namespace) -> int:
    check_stream_arguments(args)
    if args.stream:
        with _model(args, []) as model:
            return print_stream(args, _word_streams(args, model))
    window = convert_option("--window", args.window, WindowSeconds | None)
    name = args.format or _FORMAT_BY_ENDING.get(os.path.splitext(args.output or "")[1].lower(), "text")
    own_outputs = _own_outputs(args.files, args.output, name)
    outputs = own_outputs or [args.output] * (args.output is not None)
    _refuse_replacing(outputs, [args.model, *args.files, *read_decoding(args).values()])
    status = 0
    with _model(args, outputs) as model:
        recognizer = _recognizer(args, model)
        transcriber = Transcriber(recognizer, window, args.language, translate=args.translate)
        if name != "text" and recognizer.lacks_times:
            raise Error(f"the format {name} needs the words' times, but {recognizer.lacks_times}. Text needs none.")
        sources = map(AudioSource.of_file, args.files)
        results = transcriber.run(sources, lambda seconds: _show_progress(f"Transcribed {clock(seconds)} of speech"))
        with _writer(args.output, own_outputs) as write, contextlib.closing(results):
            for index, result in enumerate(results):
                _show_progress("")
                if isinstance(result, Error):
                    print_if_possible(f"error: {result}", sys.stderr)
                    status = 2
                else:
                    write(index, TRANSCRIPT_FORMATS[name].write(args.files[index], result))
    return status


def _own_outputs(files: Sequence[str], output: str | None, format_name: str) -> list[str]:
    """One for each file if `output` is a folder, and else none."""
    if output == "":
        raise Error("-o is empty. Name a file or a folder.")
    is_folder = output is not None and (os.path.isdir(output) or output.endswith(("/", os.sep)))
    if format_name == "srt" and len(files) > 1 and not is_folder:
        raise Error("an SRT file holds one recording. For several, name a folder, as in -o subtitles/")
    if format_name == "ctm":
        _refuse_same_names(files, ctm_name)
    if output is None or not is_folder:
        return []
    _refuse_same_names(files, lambda file: stem_of(file).casefold())
    return [os.path.join(output, stem_of(file) + TRANSCRIPT_FORMATS[format_name].ending) for file in files]


def _refuse_same_names(files: Sequence[str], name_of: Callable[[str], str]) -> None:
    seen: dict[str, str] = {}
    for file in files:
        if (name := name_of(file)) in seen:
            raise Error(f"{seen[name]} and {file} would have the same name in the output. Transcribe them separately.")
        seen[name] = file


def _refuse_replacing(outputs: Sequence[str], inputs: Sequence[object]) -> None:
    paths = [path for path in inputs if isinstance(path, str)] if outputs else []
    for folder in list(filter(os.path.isdir, paths)):  # a SavedModel or a model folder, which may hold transcripts too
        paths += [str(one) for one in Path(folder).glob("*") if one.suffix not in _FORMAT_BY_ENDING]
    read = {file_identity(path): path for path in paths}
    for path in outputs:
        if file_identity(path) in read:
            raise Error(f"{path} is the input {read[file_identity(path)]}. Write to another name.")
        if path.lower().endswith(AUDIO_ENDINGS):  # as in `-o *.wav`
            raise Error(f"{path} has the name of a recording. Write to another name.")
        if os.path.isdir(path):
            raise Error(f"{path} cannot be written: it is a folder")


@contextmanager
def _model(args: Namespace, outputs: Sequence[str]) -> Iterator[SelectedCheckpoint | FrozenModel | StreamingModel]:
    if args.model.lower().endswith(AUDIO_ENDINGS):
        raise Error(f"{args.model} is a recording. The model comes first: tflayers transcribe MODEL FILE...")
    if not is_export(path := model_path(args.model)):
        named = Namespace(config=[path], overrides=args.overrides, epoch=args.epoch, checkpoint=args.checkpoint)
        with never_reading(args.output or ""), trained_model(named) as model:
            refuse_overwriting_any(model.config, outputs, args.checkpoint)
            yield replace(model, data=with_audio(model.config, model.data))
        return
    flags = [f"--{name}" for name in ("epoch", "checkpoint") if vars(args)[name] is not None]
    if flags := flags + [f"++{key}" for key in args.overrides]:
        raise Error(f"{args.model} is an export, which has no config and no epochs. Leave out {flags[0]}.")
    export = open_export(args.model)
    flags = [*map(flag, read_decoding(args)), *["--layer"] * (args.layer is not None)]
    if isinstance(export, StreamingModel) and flags:
        raise Error(f"{args.model} is a step with its search built in, so {flags[0]} cannot change it.")
    yield export


def _recognizer(args: Namespace, model: SelectedCheckpoint | FrozenModel | StreamingModel) -> Recognizer:
    if isinstance(model, SelectedCheckpoint):
        load = functools.partial(load_network, model.config, model.checkpoint)
        fusion = Fusion(model.config, model.data, args.layer or searched_layer(model.config), read_decoding(args))
        return recognizer_of(model.config, model.data, fusion, load)
    with located(args.model):
        return (
            model.recognizer(args.layer, read_decoding(args)) if isinstance(model, FrozenModel) else model.recognizer()
        )


def _word_streams(
    args: Namespace, model: SelectedCheckpoint | FrozenModel | StreamingModel
) -> Callable[..., WordStream]:
    if isinstance(model, FrozenModel):
        raise Error(f"{args.model} takes whole recordings. For --stream, export with --streaming --search.")
    if isinstance(model, StreamingModel):
        return model.stream_words
    step = SpeechStep(model.config, model.data, args.layer or searched_layer(model.config))
    if model.config.settings.decoding.given():
        Display().warn("--stream searches greedily, without the setting 'decoding'.")
    return functools.partial(step.words, load_network(model.config, model.checkpoint))


@contextmanager
def _writer(output: str | None, own_outputs: Sequence[str]) -> Iterator[Callable[[int, str], object]]:
    """Gives a function that takes a recording's number and its text."""
    if output is None:
        yield lambda _, text: print(text, end="", flush=True)
    elif own_outputs:
        with scratch_prefix(own_outputs[0]) as probe:  # an unwritable folder should not cost the work
            open(probe, "wb").close()
        yield lambda index, text: write_text(own_outputs[index], text.encode(errors="backslashreplace").decode())
    else:
        with scratch_prefix(output) as scratch:
            with open(scratch, "w", encoding="utf-8", errors="backslashreplace") as file:
                counts: list[int] = []
                yield lambda _, text: counts.append(file.write(text))
            if counts:  # if every recording was bad, an earlier output stays
                commit(scratch, output)


def _show_progress(text: str) -> None:
    """In one line that the next call erases. Elsewhere than on a terminal, stderr only names the bad files."""
    if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
