"""JSON through the C half of `json`.

The Python half is a tenth of a sandbox's start, and in the interpreter a snippet may have patched it.
"""

from _json import encode_basestring_ascii, make_encoder, make_scanner
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

_OPTIONS: Any = SimpleNamespace(
    strict=True,
    object_hook=None,
    object_pairs_hook=None,
    parse_float=float,
    parse_int=int,
    parse_constant=float,
)
_scan = make_scanner(_OPTIONS)


def _refuse(value: object) -> object:
    raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")


def writer(default: Callable[[Any], object] = _refuse, allow_nan: bool = True) -> Callable[[object], str]:
    """Returns a function like `json.dumps`, for which a value that holds itself is a RecursionError."""
    pieces = make_encoder(None, default, encode_basestring_ascii, None, ":", ",", False, False, allow_nan)
    return lambda value: "".join(pieces(value, 0))


def read(text: str) -> Any:
    """Parses JSON that has no space around it. Raises ValueError."""
    try:
        value, end = _scan(text, 0)
    except (StopIteration, RecursionError, SystemError):  # the last, from 3.11 while `json` is not imported
        end = -1
    if end != len(text):
        raise ValueError("not JSON")
    return value
