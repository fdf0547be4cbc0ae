"""Keeps what a snippet has changed in the interpreter from the guest's own work."""

import builtins
import contextlib
import sys
from collections.abc import Iterable, Iterator

BUILTINS: dict[str, object] = globals()["__builtins__"]  # the guest's own, which no snippet has patched
_OWN_DEPTH = 10_000


@contextlib.contextmanager
def without_workspace() -> Iterator[None]:
    """For our own late imports, which a `token.py` among the user's files must not capture."""
    path, sys.path = sys.path, [entry for entry in sys.path if entry]
    try:
        yield
    finally:
        sys.path = path


@contextlib.contextmanager
def with_room() -> Iterator[None]:
    """For our own work, which a snippet's low recursion limit, or its long expression, must not stop."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _OWN_DEPTH))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


@contextlib.contextmanager
def unpatched_builtins(names: Iterable[str] = BUILTINS) -> Iterator[None]:
    """For the libraries that we call, and for `import` itself. `names`: those that may be patched."""
    real = vars(builtins)
    patches = {name: real[name] for name in names if name in real and name in BUILTINS}
    real.update((name, BUILTINS[name]) for name in patches)
    try:
        yield
    finally:
        real.update(patches)
