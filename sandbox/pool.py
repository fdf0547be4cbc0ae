"""Sandboxes that are started ahead of need, each for one user only."""

import dataclasses
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Self, Unpack

from . import backends, batches
from .backends import remote
from .backends.jail import PRELOAD_SECONDS, Jail, Spec
from .box import Sandbox
from .errors import CannotStart, SandboxError, UsageError
from .host import observation
from .judging.cases import Cases
from .judging.judge import Compare, Judge, Language
from .judging.verdicts import ProgramVerdict
from .lists import module_names
from .options import SandboxOptions, reusable
from .reserve import Reserve
from .result import Result
from .wire.messages import CallEnded, GuestConfig, Stop


class Pool:
    """Keeps `size` sandboxes warm, and at most `most` alive, taken ones included.

    `preload` names modules to import ahead. With `ray`, the sandboxes run on the nodes of the Ray cluster
    that this process has joined. Other options are Sandbox's. Each fork of the host gets its own sandboxes.
    A pool that is dropped closes those that nobody has taken.

    Raises:
        CannotStart: the first sandbox does not start, or a module cannot be preloaded.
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
        modules = module_names("preload", preload)
        if not 1 <= size <= most:
            raise ValueError(f"size must be from 1 to most ({most}), not {size}")
        self._ray_process = os.getpid() if ray else None
        if ray:
            from .backends.ray.cluster import Cluster

            options["launcher"] = Cluster().launch
        self.size = size
        self._maker = _Maker(reusable(options), modules)
        self._reserve = Reserve(self._maker.start, size, most)
        weakref.finalize(self, self._reserve.abandon)
        try:
            self._maker.start_the_first(self._reserve)
            self._reserve.fill()
        except BaseException:
            self.close()
            raise

    @property
    def warm(self) -> int:
        """How many sandboxes are ready to be taken."""
        return len(self._own_reserve().warm)

    @property
    def is_exhausted(self) -> bool:
        """Whether all of its `most` sandboxes are taken, so that `take` would wait for one to be closed."""
        return self._reserve.is_exhausted

    def take(self, timeout: float | None = None) -> Sandbox:
        """Takes a sandbox that nobody has used. Close it when done; it never comes back to the pool.

        Raises:
            PoolExhausted: none was free within `timeout`.
            CannotStart: a sandbox did not start.
            SandboxClosed: the pool is closed.
        """
        return self._own_reserve().take(timeout)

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
        return await batches.on_a_thread(lambda cancel: self._map(snippets, timeout, progress, cancel))

    def judge(
        self,
        programs: Iterable[str],
        cases: Cases,
        *,
        timeout: float | None = None,
        compare: Compare | None = None,
        stop_early: bool = False,
        language: Language = "python",
        progress: bool = True,
    ) -> list[ProgramVerdict]:
        """Runs each program as a script against each of its cases. Returns their verdicts, in order.

        Each program has a sandbox of its own, `size` at a time, and each case a clean interpreter and folder.

        Args:
            cases: `(stdin, expected)` pairs and `Case` objects for all programs, or a list of them for each.
            timeout: a case's seconds of processor time and sleep together. The default is the sandboxes'.
            compare: given the output and the expected output, says whether to accept it. It runs on the host,
                on several threads. Without it, only white space at the ends of lines may differ.
            stop_early: skip a program's other cases once one has not passed.

        Raises:
            TypeError, ValueError: an argument is wrong.
            CannotStart, SandboxClosed: as for `take`.
        """
        judge = Judge(self.take, language, timeout, compare, stop_early)
        return self._judge(judge, programs, cases, progress, threading.Event())

    async def ajudge(
        self,
        programs: Iterable[str],
        cases: Cases,
        *,
        timeout: float | None = None,
        compare: Compare | None = None,
        stop_early: bool = False,
        language: Language = "python",
        progress: bool = True,
    ) -> list[ProgramVerdict]:
        """Like `judge`. Cancelling it stops the programs that are running, and starts no more."""
        judge = Judge(self.take, language, timeout, compare, stop_early)
        return await batches.on_a_thread(lambda cancel: self._judge(judge, programs, cases, progress, cancel))

    def close(self) -> None:
        """Closes every sandbox, taken ones too. In a fork of the host, those are the fork's own.

        Raises:
            SaveFailed: a stored one could not be saved. It is still open, and all the others are closed.
        """
        self._reserve.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _own_reserve(self) -> Reserve:
        """Returns this process's reserve. In a fork of the host, the first use starts to fill it."""
        if self._ray_process not in (None, os.getpid()):
            raise UsageError(
                "Ray does not work in a forked process. Join it and make the Pool after the fork."
            )
        self._reserve.fill()
        return self._reserve

    def _map(
        self, snippets: Iterable[str], timeout: float | None, progress: bool, cancel: threading.Event
    ) -> list[Result]:
        def run(code: str) -> Result:
            box = self.take()
            try:
                box.core.connection.channel.is_for_one_call = True
                return box.python(code, timeout=timeout, cancel=cancel)
            except SandboxError:
                if not box.closed:
                    raise
                lost = CallEnded(stop=Stop(cause="lost", state="lost"))
                return observation.result_of(lost, box.limits, 0, 0)
            finally:
                close(box)

        if isinstance(snippets, str | bytes):
            raise TypeError("map takes a list of snippets, not one string.")
        with batches.closing_behind(self.size) as close:
            return batches.run_all(run, list(snippets), self.size, "Running" if progress else None, cancel)

    def _judge(
        self, judge: Judge, programs: Iterable[str], cases: Cases, progress: bool, cancel: threading.Event
    ) -> list[ProgramVerdict]:
        work = judge.pair_up(programs, cases)
        title = "Judging" if progress else None
        self._maker.judged_batches.add(cancel)
        try:
            with batches.closing_behind(self.size) as close:
                judge = dataclasses.replace(judge, close=close)
                return batches.run_all(lambda each: judge.run(*each, cancel), work, self.size, title, cancel)
        finally:
            self._maker.judged_batches.discard(cancel)


class _Maker:
    """Starts sandboxes with a pool's options and modules. Its methods raise SandboxError."""

    def __init__(self, options: SandboxOptions, preload: list[str]) -> None:
        self._options = options
        self._in_template = self.in_each = preload
        self.judged_batches: set[object] = set()  # while there is one, new sandboxes are likely to be its
        self._launcher = options.get("launcher") or backends.launch
        if not remote.is_wanted(options):
            options["launcher"] = self._launch

    def _launch(self, name: str, spec: Spec) -> tuple[Jail, GuestConfig]:
        jail, config = self._launcher(name, dataclasses.replace(spec, preload=self._in_template))
        config.defers_interpreter = bool(self.judged_batches)
        return jail, config

    def start_the_first(self, reserve: Reserve) -> None:
        """Starts the first sandbox, and learns which modules each must import for itself."""
        box = Sandbox(**self._options)
        try:
            self._options["backend"] = box.backend  # "auto" would try the others each time
            if self.in_each:
                lacking = box.call_in_session(_not_imported, self.in_each)
                if lacking is None and self._in_template:
                    self._in_template = []
                    box.close()
                    return self.start_the_first(reserve)
                self._import(box, self.in_each)  # which the backend may refuse, loaded or not
                self.in_each = [name for name in self.in_each if lacking is None or name in lacking]
            reserve.add(box)
        except BaseException:
            box.close()
            raise

    def start(self) -> Sandbox:
        box = Sandbox(**self._options)
        if self.in_each:
            self._import(box, self.in_each)
        return box

    @staticmethod
    def _import(box: Sandbox, names: list[str]) -> None:
        imports = "".join(f"import {name} as _\ndel _\n" for name in names)
        # The yes is for these imports alone: a shared file may have a module's name, and ask for more.
        result = box.python(imports, timeout=PRELOAD_SECONDS, approve=lambda asked: asked.tool == "python")
        if not result.ok:
            box.close()
            raise CannotStart(f"Cannot preload {', '.join(names)}: {result.observation}")


def _not_imported(names: list[str]) -> list[str] | None:
    """Runs in the sandbox, and returns the modules that are not loaded.

    Returns None if a module that is loaded hides a shared file, which `import` should find.
    """
    import os
    import sys

    for entry in os.listdir():
        is_module = entry.endswith(".py") or os.path.exists(f"{entry}/__init__.py")
        if is_module and entry.removesuffix(".py") in sys.modules:
            return None
    return [name for name in names if name not in sys.modules]
