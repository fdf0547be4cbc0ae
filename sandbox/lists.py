"""The one reading of every option that takes a list."""

import os
from collections.abc import Iterable, Mapping
from typing import Any


def as_list(option: str, given: object, *kinds: type) -> list[Any]:
    """Returns an option's items. A bare text, path, function or tool is one item.

    Raises:
        TypeError: it is a mapping, whose values would be lost, or an item is of none of the `kinds`.
    """
    if isinstance(given, Mapping):
        raise TypeError(f"{option} takes a list, not a {type(given).__name__}.")
    # A LangChain tool can be iterated, and gives its fields.
    is_one = isinstance(given, str | bytes | os.PathLike) or hasattr(given, "invoke")
    items = list(given) if isinstance(given, Iterable) and not is_one else [given]
    for item in items:
        if kinds and not isinstance(item, kinds):
            names = " or ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"{option} takes a list of {names}, and holds {item!r:.100}.")
    return items


def module_names(option: str, given: object) -> list[str]:
    """Like `as_list`. Raises ValueError for what cannot be a module's name, such as "a, b"."""
    names: list[str] = as_list(option, given, str)
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"{option} takes the names of modules, one to an item, not {name!r}.")
    return names
