"""Imports that belong to an extra."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Imports an optional module. Raises ImportError, with the install command, if it is missing."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is not installed. In Sandcell's folder, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
