"""What every route starts from: the caller's own sessions, and the way to change one."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Annotated

from fastapi import Depends, Header, Path, Query
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from ...box import Sandbox
from ..guard import owner_of
from ..losses import LossReader
from ..manager import Manager
from ..names import NAMED
from ..session import ServerSession
from ..workers import in_thread
from . import keys
from .backlog import Backlog
from .errors import KeyReused
from .models import NAME_PATTERN, Reply
from .programs import ProgramRunner
from .runs import KeyedRuns, Run, Work
from .spool import Spool

SESSION = "/v1/sessions/{name}"
KEY_HEADER = "Idempotency-Key"
REPLAYED_HEADER = "Idempotent-Replayed"

Name = Annotated[str, Path(pattern=NAME_PATTERN, description="The session's name.", examples=["alice"])]
After = Annotated[str, Query(description="The `next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=1000, description="The most entries on a page.")]
Key = Annotated[
    str | None,
    Header(
        alias=KEY_HEADER,
        max_length=255,
        description="With one, a repeated request gets the first one's reply, and never runs twice.",
    ),
]


class Services:
    """What this front keeps for the whole server."""

    def __init__(self, manager: Manager) -> None:
        self.manager = manager
        self.backlog = Backlog(manager)
        self.programs = ProgramRunner(manager, self.backlog)
        self.runs: defaultdict[str, KeyedRuns] = defaultdict(KeyedRuns)
        self.spools: defaultdict[str, Spool] = defaultdict(
            lambda: Spool(manager.store.folder, manager.limits.disk_mb)
        )


class HttpClient:
    """The sender of one request. It can reach only its token's sessions."""

    def __init__(self, request: Request) -> None:
        services: Services = request.app.state.services
        self.request = request
        self.manager = services.manager
        self.owner = owner_of(request.scope)
        self.spool = services.spools[self.owner]
        self.programs = services.programs
        self.is_retry = False
        self._backlog = services.backlog
        self._runs = services.runs[self.owner]

    def session(self, name: str) -> ServerSession:
        """Raises NoSuchSession."""
        return self.manager.get(self.owner, NAMED, name)

    async def open(self, name: str) -> ServerSession:
        """Returns the session, which it makes if need be. Raises SandboxError."""
        return await self.manager.named(self.owner, name)

    def losses_of(self, session: ServerSession) -> LossReader:
        return LossReader.of(session, "http")

    def start(
        self,
        session: ServerSession,
        key: str | None,
        body: BaseModel | None,
        work: Work,
        is_atomic: bool = False,
    ) -> Run:
        """Starts the work in the session's turn, or returns the run that this key has started before.

        Raises:
            KeyReused: that run was of another request.
            TooMany: the token's backlog is full.
        """
        # It is stored, so a field that a later release adds must not change it.
        fields = sorted(body.model_dump(exclude_defaults=True).items()) if body else []
        hashed = keys.digest(key.encode()) if key else None
        fingerprint = keys.digest(ascii((self.request.scope["path"], fields)).encode()) if key else b""
        if hashed and (earlier := self._runs.find(session, hashed)):
            if earlier.fingerprint != fingerprint:
                raise KeyReused
            self.is_retry = True
            return earlier
        held = contextlib.ExitStack()
        size = sum(len(value) for _, value in fields if isinstance(value, str))
        held.enter_context(self._backlog.holding(self.owner, size))
        run = Run(hashed, fingerprint, is_atomic)
        runs = self._runs  # and not through `self`, which holds the request
        if hashed:
            runs.add(session, hashed, run)

        async def perform() -> None:
            with held:
                await run.perform(session, work)
            if hashed:
                runs.finish(session, hashed)

        self.manager.spawn(perform())
        return run

    async def change(
        self,
        session: ServerSession,
        key: str | None,
        body: BaseModel | None,
        work: Callable[[Sandbox], Reply],
    ) -> Response:
        """Does blocking work as `start` does, and returns its reply."""
        return await self.reply_of(self.start(session, key, body, lambda box, run: in_thread(work, box)))

    async def reply_of(self, run: Run) -> Response:
        async with self.if_it_leaves(run.leave):
            return self.marked((await run.finished()).response())

    def marked(self, response: Response) -> Response:
        """Adds the header that says so, if the response is to a retry."""
        if self.is_retry:
            response.headers[REPLAYED_HEADER] = "true"
        return response

    @contextlib.asynccontextmanager
    async def if_it_leaves(self, act: Callable[[], object]) -> AsyncIterator[None]:
        """Calls `act` if the connection closes during the block. The body must have been read."""

        async def watch() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            act()

        watching = asyncio.create_task(watch())
        try:
            yield
        finally:
            watching.cancel()


async def _client_of(request: Request) -> HttpClient:  # not the class itself, or FastAPI would use a thread
    return HttpClient(request)


Client = Annotated[HttpClient, Depends(_client_of)]
