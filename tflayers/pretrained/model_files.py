"""The files of a pretrained model, in a local folder or on the hub. Each is downloaded when it is first asked for."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from tflayers.checkpoints.safetensors_reader import SafetensorsReader
from tflayers.datasets.text.files import read_text
from tflayers.errors import Error, import_extra, show

HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"\w[\w.-]*\.safetensors")


class ModelFiles:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        """After the first download, `revision` is a commit, so that all files are of the same one."""
        self.is_local = os.path.isdir(name)
        if self.is_local and revision is not None:
            raise Error("it is a local folder, which has no revisions. Leave out --revision.")
        if os.path.isfile(name):
            raise Error("that is a file. Name the folder that holds config.json and the weights.")
        if not self.is_local and not HUB_NAME.fullmatch(name):
            raise Error("there is no such folder, and it is no name on the hub either, as openai/whisper-tiny is.")

    def find(self, name: str) -> str | None:
        path = os.path.join(self._folder_with([name]), name)
        return path if os.path.isfile(path) else None

    def path(self, name: str) -> str:
        if (path := self.find(name)) is None:
            raise Error(
                f"it has no file {name}. Use a model as transformers saves it, with its tokenizer or processor."
            )
        return path

    def json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        if (path := self.find(name) if optional else self.path(name)) is None:
            return {}
        try:
            content = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise Error(f"{name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise Error(f"{name} must hold a dict, not {show(content)}")
        return content

    def feature_extractor(self) -> dict[str, Any] | None:
        given = self.json("processor_config.json", optional=True).get("feature_extractor")
        if isinstance(given, dict):
            return given
        return self.json("preprocessor_config.json") if self.find("preprocessor_config.json") else None

    def weights(self) -> SafetensorsReader:
        if path := self.find(_WEIGHTS):
            return SafetensorsReader([path])
        if not self.find(_INDEX):
            raise Error(
                f"it has no {_WEIGHTS}. Weights in a .bin or .pt file are a pickle, which can run code, so they are "
                "never read. If you trust them, load the model with transformers, write it with save_pretrained(), "
                "and import that folder."
            )
        places = self.json(_INDEX).get("weight_map")
        shards = places.values() if isinstance(places, dict) and places else [None]
        if not all(isinstance(one, str) and _SHARD.fullmatch(one) for one in shards):
            raise Error(f"the 'weight_map' of {_INDEX} must name a .safetensors file beside it for each tensor")
        names = sorted(map(str, set(shards)))
        folder = self._folder_with(names)
        return SafetensorsReader([os.path.join(folder, name) for name in names])

    def _folder_with(self, names: Sequence[str]) -> str:
        """The folder that holds these files, if the model has them."""
        if self.is_local:
            return self.name
        hub, errors, utils = (import_extra(f"huggingface_hub{one}", "pretrained") for one in ("", ".errors", ".utils"))
        wanted = ["config.json", *names]  # the library warns if it finds none
        shows_progress = sys.stderr.isatty() and _SHARD.fullmatch(names[0])
        try:
            with contextlib.nullcontext() if shows_progress else utils.disable_progress_bars():
                folder: str = hub.snapshot_download(self.name, revision=self.revision, allow_patterns=wanted)
        except errors.GatedRepoError:
            raise Error("the model is gated. Accept its terms on the hub, and log in with: hf auth login") from None
        except errors.RevisionNotFoundError:
            raise Error(f"the hub has no revision {show(self.revision)} of it") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise Error(
                "there is no such file or folder, and the hub has no model of that name. If it is a private one, log "
                "in with: hf auth login"
            ) from None
        except Exception as error:  # the HTTP library's errors pass through
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise Error(
                f"there is no such file or folder, and it cannot be downloaded from the hub: {cause}"
            ) from error
        self.revision = os.path.basename(folder)
        return folder
