"""Hands the guest's code to the bare Python that a backend has started."""

import contextlib
import functools
import itertools
import marshal
import os
import sys
import time
from importlib.machinery import SourceFileLoader

from ..errors import CannotStart, SandboxError
from ..wire.frames import FrameError, FrameReader
from ..wire.messages import Booted, Message, SourcesWanted
from .jail import START_SECONDS, Jail


@functools.cache
def _loaders() -> dict[str, SourceFileLoader]:
    top = os.path.dirname(os.path.dirname(__file__))
    walks = itertools.chain(*(os.walk(os.path.join(top, part)) for part in ("guest", "wire")))
    paths = (
        os.path.join(folder, file) for folder, _, files in walks for file in files if file.endswith(".py")
    )
    names = {path[len(top) + 1 : -3].replace(os.sep, "."): path for path in paths}
    return {name: SourceFileLoader(name, path) for name, path in names.items() if "__init__" not in name}


def _source(name: str) -> str:
    loader = _loaders()[name]
    return loader.get_data(loader.path).decode()


@functools.cache
def sources() -> dict[str, str]:
    return {name: _source(name) for name in _loaders()}


@functools.cache
def _first_words() -> tuple[str, dict[str, bytes], str]:
    """The boot code, and bytecode that saves compiling when the guest's Python is like ours."""
    bytecode = {name: marshal.dumps(loader.get_code(name)) for name, loader in _loaders().items()}
    return _source("guest.boot"), bytecode, sys.implementation.cache_tag


def boot(jail: Jail, earlier: bytes = b"") -> bytes:
    """Returns when the guest waits for its configuration. Raises SandboxError, with the jail closed.

    It gives whatever the guest had to compile, which another with the same Python can take as `earlier`.
    """
    try:
        answer = _hand_over(jail, (_source("guest.boot"), {}, "", earlier) if earlier else _first_words())
        if isinstance(answer, SourcesWanted):
            answer = _hand_over(jail, sources())
        if not isinstance(answer, Booted):
            raise FrameError(f"it answered with {type(answer).__name__}")
    except BaseException as error:
        with contextlib.suppress(SandboxError):
            jail.close()
        if isinstance(error, OSError | EOFError | FrameError):
            raise CannotStart(f"The sandbox did not start: {jail.error_output() or error}") from None
        raise
    return answer.payload


def await_message(jail: Jail, seconds: float) -> Message:
    """Reads one message from a guest that then waits for an answer.

    Raises OSError, EOFError or FrameError.
    """
    reader = FrameReader()
    deadline = time.monotonic() + seconds
    while (message := reader.pop()) is None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"it was not ready in {seconds} s")
        with contextlib.suppress(TimeoutError):
            reader.feed(jail.receive(1))
    return message


def _hand_over(jail: Jail, code: object) -> Message:
    data = marshal.dumps(code, 4)  # type: ignore[arg-type]
    with contextlib.suppress(OSError):  # reading tells more of why
        jail.send(b"%d\n%b" % (len(data), data), START_SECONDS)
    return await_message(jail, START_SECONDS)
