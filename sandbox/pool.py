"""Sandboxes that are started ahead of need, each for one user only."""

import contextlib
import dataclasses
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Self, Unpack

from . import backends
from .backends import remote
from .backends.jail import PRELOAD_SECONDS, Jail, Spec
from .box import Sandbox
from .errors import SandboxError
from .host import observation
from .options import SandboxOptions
from .result import Result
from .wire.messages import CallEnded, GuestConfig, Stop

_STARTERS = 4
_PING_SECONDS = 1  # Ray takes far longer to report a lost machine
_HEAD_START = 0.05  # a new sandbox's first call goes before the work of replacing it


class Pool:
    """Keeps `size` sandboxes warm, and at most `most` alive, taken ones included.

    `preload` names modules to import ahead. With `ray`, the sandboxes run on the nodes of the Ray cluster
    that this process has joined. Other options are Sandbox's.

    Raises:
        SandboxError: the first sandbox does not start, or a module cannot be preloaded.
    """

    def __init__(
        self,
        size: int = 4,
        *,
        preload: Iterable[str] = (),
        most: int = 256,
        ray: bool = False,
        **options: Unpack[SandboxOptions],
    ) -> None:
        self._preload = [preload] if isinstance(preload, str) else list(preload)
        if not 1 <= size <= most:
            raise ValueError(f"size must be from 1 to most ({most}), not {size}")
        if not all(part.isidentifier() for name in self._preload for part in name.split(".")):
            raise ValueError(f"preload takes the names of modules, not {self._preload}")
        if ray:
            from .backends.cluster import Cluster

            options["launcher"] = Cluster().launch
        self._launcher = options.get("launcher") or backends.launch
        if not remote.is_wanted(options):
            options["launcher"] = self._launch
        self._in_template = self._preload
        self.size, self._most, self._options = size, most, options
        self._changed = threading.Condition()
        self._warm: deque[Sandbox] = deque()
        self._taken: weakref.WeakSet[Sandbox] = weakref.WeakSet()
        self._alive, self._starting, self._closed = 1, 0, False
        self._failure: Exception | None = None
        self._warm.append(self._start_the_first())
        self._starters = [
            threading.Thread(target=self._refill, daemon=True) for _ in range(min(size, _STARTERS))
        ]
        for thread in self._starters:
            thread.start()

    @property
    def warm(self) -> int:
        return len(self._warm)

    @property
    def is_exhausted(self) -> bool:
        """Whether all of its `most` sandboxes are taken, so that `take` would wait for one to be closed."""
        return not self._warm and not self._starting and self._alive >= self._most

    def take(self, timeout: float | None = None) -> Sandbox:
        """A sandbox that nobody has used. Close it when done; it never comes back to the pool.

        Raises:
            SandboxError: the pool is closed, a sandbox did not start, or none was free within `timeout`.
        """
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._warm or self._closed or self._failure, timeout):
                    raise SandboxError(f"No sandbox was free in {timeout} s. Close some, or raise most.")
                if self._closed:
                    raise SandboxError("The pool is closed.")
                self._changed.notify_all()
                if not self._warm:
                    failure, self._failure = self._failure, None
                    raise SandboxError(str(failure)) from failure
                self._taken.add(box := self._warm.popleft())
            if box._guest.is_alive(_PING_SECONDS):
                return box
            box.close()  # it died while it waited, so nothing is lost by taking another

    async def atake(self, timeout: float | None = None) -> Sandbox:
        import asyncio

        # If the caller is cancelled, the sandbox is dropped, and that closes it.
        return await asyncio.to_thread(self.take, timeout)

    def map(
        self, snippets: Iterable[str], *, timeout: float | None = None, progress: bool = True
    ) -> list[Result]:
        """Runs each snippet once, in a sandbox of its own, `size` at a time. Results are in order."""
        return self._map(snippets, timeout, progress, threading.Event())

    async def amap(
        self, snippets: Iterable[str], *, timeout: float | None = None, progress: bool = True
    ) -> list[Result]:
        import asyncio

        cancel = threading.Event()
        try:
            return await asyncio.to_thread(self._map, snippets, timeout, progress, cancel)
        finally:
            cancel.set()

    def close(self) -> None:
        """Closes every sandbox, taken ones too."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._starters:
            thread.join()
        for box in (*self._warm, *self._taken):
            box.close()
        self._warm.clear()
        backends.end_unused_templates()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _map(
        self, snippets: Iterable[str], timeout: float | None, progress: bool, cancel: threading.Event
    ) -> list[Result]:
        from concurrent.futures import ThreadPoolExecutor

        from rich.console import Console
        from rich.progress import Progress

        if isinstance(snippets, str):
            raise TypeError("map takes a list of snippets, not one string.")

        def run(code: str) -> Result:
            if cancel.is_set():
                raise SandboxError("The batch was stopped.")
            with self.take() as box:
                box._guest.channel.is_for_one_call = True
                try:
                    return box.python(code, timeout=timeout, cancel=cancel)
                except SandboxError:
                    if not box.closed:
                        raise
                    return observation.result_of(
                        CallEnded(stop=Stop(cause="lost", state="lost")), box.limits, 0, 0
                    )
                finally:
                    bar.advance(task)

        codes, console = list(snippets), Console(stderr=True)
        bar = Progress(console=console, disable=not (progress and console.is_terminal), redirect_stdout=False)
        task = bar.add_task("Running", total=len(codes))
        with bar, ThreadPoolExecutor(self.size) as workers:
            try:
                return list(workers.map(run, codes))
            finally:
                cancel.set()

    def _launch(self, name: str, spec: Spec) -> tuple[Jail, GuestConfig]:
        return self._launcher(name, dataclasses.replace(spec, preload=self._in_template))

    def _start_the_first(self) -> Sandbox:
        """Also learns which modules each sandbox must import for itself."""
        box = Sandbox(**self._options)
        self._options["backend"] = box.backend  # "auto" would try the others each time
        if self._preload:
            with contextlib.ExitStack() as on_failure:
                on_failure.enter_context(box)
                lacking = box.call_in_session(_not_imported, self._preload)
                if lacking is None and self._in_template:
                    self._in_template = []
                    return self._start_the_first()
                self._import(box, self._preload)  # which the backend may refuse, loaded or not
                self._preload = [name for name in self._preload if lacking is None or name in lacking]
                on_failure.pop_all()
        box._after_close.append(weakref.finalize(box, self._release))
        return box

    def _start(self) -> Sandbox:
        box = Sandbox(**self._options)
        if self._preload:
            self._import(box, self._preload)
        box._after_close.append(weakref.finalize(box, self._release))
        return box

    @staticmethod
    def _import(box: Sandbox, names: list[str]) -> None:
        imports = "".join(f"import {name} as _\ndel _\n" for name in names)
        # The yes is for these imports alone: a shared file may have a module's name, and ask for more.
        result = box.python(imports, timeout=PRELOAD_SECONDS, approve=lambda asked: asked.tool == "python")
        if not result.ok:
            box.close()
            raise SandboxError(f"Cannot preload {', '.join(names)}: {result.observation}")

    def _start_or_try_again(self) -> Sandbox:
        for pause in (0.1, 1):  # a node may have died under it; nothing of a user's has run yet
            with contextlib.suppress(SandboxError):
                return self._start()
            time.sleep(pause)
        return self._start()

    def _release(self) -> None:
        with self._changed:
            self._alive -= 1
            self._changed.notify_all()

    def _is_short(self) -> bool:
        return len(self._warm) + self._starting < self.size and self._alive < self._most and not self._failure

    def _refill(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._is_short())
                if self._closed:
                    return
                self._starting, self._alive = self._starting + 1, self._alive + 1
                self._changed.wait_for(lambda: self._closed or not self._warm, _HEAD_START)
            try:
                self._warm.append(self._start_or_try_again())
            except Exception as error:  # handed to the next taker, who would otherwise wait for ever
                self._failure = error
                self._release()
            with self._changed:
                self._starting -= 1
                self._changed.notify_all()


def _not_imported(names: list[str]) -> list[str] | None:
    """In the sandbox. None if a module that is loaded hides a shared file, which `import` should find."""
    import os
    import sys

    for entry in os.listdir():
        is_module = entry.endswith(".py") or os.path.exists(f"{entry}/__init__.py")
        if is_module and entry.removesuffix(".py") in sys.modules:
            return None
    return [name for name in names if name not in sys.modules]
