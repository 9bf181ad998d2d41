"""What the text of `++key value` means."""

from __future__ import annotations

import ast
import os
from collections.abc import Mapping
from typing import Any

from tflayers.config.settings.schema import Settings
from tflayers.errors import Error, located, show
from tflayers.options import convert_option, field_types
from tflayers.users_code import describe_failure

_WORDS = {"true": True, "false": False}
_DATASETS = ("train", "dev", "eval")


def override_value(key: str, text: Any, names: Mapping[str, Any]) -> Any:
    """Text stays text where the config or the setting has text. Anything else is Python, and may use `names`."""
    if not isinstance(text, str):  # given in Python
        return text
    is_setting, own = key in Settings.fields, names.get(key)
    if text == "None" and is_setting:
        return None
    if isinstance(own, str | os.PathLike) and not text.startswith("{"):
        return text
    if not is_setting and key not in names:
        return _literal(text)
    if key == "optimizer" and isinstance(names.get(text), bool):  # the class, and not the flag of that name
        return text
    if is_setting and field_types(Settings)[key] is not Any and _takes(key, text):
        if _takes(key, literal := _literal(text)):
            return literal
        if own is None and not text.startswith(("{", "[", "(")):
            return text
    try:
        return eval(text, dict(names))
    except Exception as error:
        is_code = text.startswith(("{", "[", "("))
        if text.isidentifier() or not is_setting or (not is_code and key not in _DATASETS and _takes(key, text)):
            return _WORDS.get(text.lower(), text)
        if not is_code and "," in text and _takes(key, text.split(",")):
            return text.split(",")
        like = " A dataset is a dict, as in \"{'class': 'HDFDataset', 'files': ['a.hdf']}\"." * (key in _DATASETS)
        with located(f"++{key}"):
            raise Error(f"{show(text)} is no Python value: {describe_failure(error)}.{like}") from None


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return _WORDS.get(text.lower(), text)


def _takes(key: str, value: object) -> bool:
    try:
        convert_option(key, value, field_types(Settings)[key])
    except Error:
        return False
    return True
