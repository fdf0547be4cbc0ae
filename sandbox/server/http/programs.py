"""Queues programs for the judge, and gives each a session that is never stored."""

import asyncio
import contextlib
import dataclasses
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...box import Sandbox
from ...errors import SandboxClosed, SessionLost
from ...judging.cases import Case
from ...judging.judge import Judge, Language
from ...judging.verdicts import CaseStatus, CaseVerdict
from ..calls import USUAL_TOKEN_CALLS
from ..manager import Manager
from ..records import ClientSettings
from ..refusals import RequestRefused, ServerStopping, TooMany
from ..session import ServerSession
from ..workers import in_thread
from .backlog import Backlog
from .transfers import explained

_KIND = "run_code"
_QUEUE_FACTOR = 16  # a token's queue holds so many times --waiting-calls
_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 1  # for a place among the sessions, when no program is about to free one


class Program(NamedTuple):
    code: str
    language: Language
    case: Case
    seconds: float
    memory_mb: int | None
    size: int  # of its request


class _NeedsAnotherSandbox(Exception):
    """The judge has lost its sandbox, and would try again."""


class ProgramRunner:
    """Runs a few of each token's programs at a time. The rest wait in order, and hold no sandbox."""

    def __init__(self, manager: Manager, backlog: Backlog) -> None:
        self._manager = manager
        self._backlog = backlog
        quotas = manager.quotas
        at_once = min(quotas.token_calls or USUAL_TOKEN_CALLS, quotas.token_sessions, quotas.sessions)
        self._places = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(at_once))
        self._queued = Counter[str]()
        self._running = 0
        self._last_end = 0.0

    async def run(self, owner: str, program: Program) -> CaseVerdict:
        """Runs a program within the server's ceilings. Cancelling stops it. Raises SandboxError."""
        with self._in_queue(owner), self._backlog.holding(owner, program.size):
            async with self._places[owner]:
                for _ in range(2):
                    with contextlib.suppress(_NeedsAnotherSandbox):
                        return await self._run_once(owner, program)
        return CaseVerdict(CaseStatus.CRASHED, reason="The sandbox was lost, and again in a second try.")

    @contextlib.contextmanager
    def _in_queue(self, owner: str) -> Iterator[None]:
        if self._queued[owner] >= _QUEUE_FACTOR * self._manager.quotas.waiting_calls:
            refusal = TooMany(
                f"This token's waiting programs fill {_QUEUE_FACTOR} times --waiting-calls. "
                "Let some end first."
            )
            self._manager.metrics.count_refusal(owner, refusal)
            raise refusal
        self._queued[owner] += 1
        try:
            yield
        finally:
            self._queued[owner] -= 1

    async def _run_once(self, owner: str, program: Program) -> CaseVerdict:
        manager = self._manager
        session = await self._new_session(owner, program.memory_mb)
        cancel = threading.Event()
        self._running += 1
        try:
            async with session.use() as box:
                return await in_thread(self._judge, box, program, cancel)
        except (SandboxClosed, _NeedsAnotherSandbox) as error:
            if manager.stopping:
                raise ServerStopping from None
            if session.has_ended or isinstance(error, SandboxClosed):
                raise SessionLost("The program was stopped at the server.") from None
            raise
        finally:
            cancel.set()
            try:
                await manager.end(session)
            finally:
                self._running -= 1
                self._last_end = time.monotonic()

    async def _new_session(self, owner: str, memory_mb: int | None) -> ServerSession:
        """Waits for room among the sessions, as long as other programs are what takes it."""
        manager = self._manager
        limits = manager.limits
        if memory_mb and memory_mb < limits.memory_mb:
            limits = dataclasses.replace(limits, memory_mb=memory_mb)
        settings = ClientSettings(limits=limits, hosts=manager.factory.hosts)
        began = time.monotonic()
        while True:
            try:
                return await manager.create(owner, _KIND, settings, is_stored=False)
            except TooMany:
                if not self._running and time.monotonic() > max(began, self._last_end) + _PATIENCE_SECONDS:
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    def _judge(self, box: Sandbox, program: Program, cancel: threading.Event) -> CaseVerdict:
        unused = [box]

        def take() -> Sandbox:
            if not unused:
                raise _NeedsAnotherSandbox
            return unused.pop()

        case = program.case
        seconds = min(program.seconds, box.limits.timeout)
        judge = Judge(take, program.language, seconds, max_fetched=self._manager.quotas.request_bytes)
        with contextlib.ExitStack() as stack:
            audit = box.core.rules.audit
            if case.files:
                stack.enter_context(explained("files"))
                stack.enter_context(audit.record_transfer(box.backend, "upload", case.files))
            if case.fetch:
                stack.enter_context(audit.record_transfer(box.backend, "download", case.fetch))
            try:
                return judge.run(program.code, [case], cancel).cases[0]
            except ValueError as error:
                raise RequestRefused(str(error)) from None
