"""One module of cases for each part of the frontend. Importing them fills `CASES`."""

import importlib
import pkgutil

from tests.frontend.case import CASES

__all__ = ["CASES"]

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
