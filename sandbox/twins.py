"""Starts sandboxes from a saved state: the twins of `fork`, and the one of `load`."""

import contextlib
import dataclasses
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from . import backends, interrupts
from .backends import remote
from .backends.jail import Jail, Spec
from .core import Core
from .errors import SaveFailed
from .host import archive, snapshot
from .host.saved import Blocks, SavedState
from .options import SandboxOptions
from .state.session import Storable
from .wire.messages import GuestConfig

Box = TypeVar("Box", bound=Storable)
Source = Callable[[], tuple[SavedState, Blocks]]
_MAX_AT_ONCE = 8


def check_count(count: object, options: SandboxOptions) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(f"count must be a whole number from 1 up, not {count!r}.")
    if count > 1 and options.get("name") is not None:
        raise ValueError("Several forks cannot have one name. Fork once for each name.")


@contextlib.contextmanager
def state_of(core: Core) -> Iterator[tuple[SavedState, Blocks]]:
    """Saves a session for as long as its twins take to load it. Raises SandboxError."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile())
            blocks: Blocks = archive.Archive(stack.enter_context(zipfile.ZipFile(file, "w")))
            if snapshot.IS_POSSIBLE:
                blocks = stack.enter_context(snapshot.Snapshot(blocks))
            state = core.save(blocks)
        except OSError as error:
            raise SaveFailed(f"The session could not be copied: {error.strerror or error}.") from None
        yield state, blocks


def with_libraries(options: SandboxOptions, libraries: Sequence[str]) -> SandboxOptions:
    """Returns the options with a launcher that asks for a template which has those libraries."""
    if remote.is_wanted(options):
        return options
    launcher = options.get("launcher") or backends.launch

    def launch(name: str, spec: Spec) -> tuple[Jail, GuestConfig]:
        return launcher(name, dataclasses.replace(spec, libraries=libraries))

    return options | {"launcher": launch}


@contextlib.contextmanager
def read_ahead(state: SavedState, blocks: Blocks, options: SandboxOptions) -> Iterator[Source]:
    """Reads the large buffers while a sandbox starts, if that is known to be one which will map them."""
    with contextlib.ExitStack() as stack:
        if options["backend"] in ("bubblewrap", "restricted"):
            reading = ThreadPoolExecutor(1, "sandcell-load")
            ready = reading.submit(stack.enter_context, snapshot.mappable(state, blocks))
            with reading:
                yield ready.result
        else:
            yield lambda: (state, blocks)


def start_all(start: Callable[[], Box], count: int) -> list[Box]:
    """Starts that many, a few at a time. If one fails, or the caller is interrupted, all are closed."""
    started: list[Box] = []
    workers = ThreadPoolExecutor(min(count, 2 * (os.cpu_count() or 1), _MAX_AT_ONCE), "sandcell-fork")
    try:
        for attempt in [workers.submit(lambda: started.append(start())) for _ in range(count)]:
            attempt.result()
        workers.shutdown()
        return started
    except BaseException:
        with interrupts.held_back(), contextlib.ExitStack() as closing:
            workers.shutdown(cancel_futures=True)
            for box in started:
                closing.callback(box.core.close, save=False)
        raise
