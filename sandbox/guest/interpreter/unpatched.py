"""Lets the guest's own code work whatever a snippet did to the path, builtins or recursion limit."""

import builtins
import contextlib
import sys
from collections.abc import Iterable, Iterator

BUILTINS: dict[str, object] = globals()["__builtins__"]  # the guest's own, which no snippet has patched
_OWN_DEPTH = 10_000


@contextlib.contextmanager
def without_workspace() -> Iterator[None]:
    """Takes the workspace off `sys.path`, so that a user's `token.py` cannot capture our own imports."""
    path = sys.path
    sys.path = [entry for entry in sys.path if entry]
    try:
        yield
    finally:
        sys.path = path


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    """Raises the recursion limit, so that a snippet's low limit or long expression cannot stop our work."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _OWN_DEPTH))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


@contextlib.contextmanager
def unpatched_builtins(names: Iterable[str] = BUILTINS) -> Iterator[None]:
    """Puts the real builtins back, for `import` and the libraries that we call. `names` may be patched."""
    real = vars(builtins)
    patches = {name: real[name] for name in names if name in real and name in BUILTINS}
    real.update((name, BUILTINS[name]) for name in patches)
    try:
        yield
    finally:
        real.update(patches)
