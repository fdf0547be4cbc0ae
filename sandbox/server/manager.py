"""Owns the server's sessions: whose each is, how many there may be, and when each sleeps or expires."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from ..errors import SandboxBusy, SandboxError
from ..options import SandboxOptions
from ..state.shares import StoreShares, kept_for_others, share_of
from ..state.store import Store
from . import records
from .calls import USUAL_TOKEN_CALLS, CallQueue
from .factory import SandboxFactory
from .metrics import Metrics
from .names import NAMED, check_name
from .quotas import ASLEEP_FOR_EACH_AWAKE, Quotas
from .records import ClientSettings
from .refusals import NoSuchSession, RequestRefused, ServerStopping, TokenRevoked, TooMany
from .session import ServerSession, SessionPhase
from .tokens import Tokens
from .workers import allow_threads, in_thread, keep_trimming_heap

_FINISH_SECONDS = 3  # that running calls get when the server stops
_INTERRUPT_SECONDS = 5  # that they then get to answer an interrupt
_SAVED_AT_ONCE = 8  # for each token, as a snippet can make its own save slow
_RETRY_SECONDS = 60
_log = logging.getLogger("sandcell")


class Manager:
    """Makes, finds and ends sessions, and puts idle ones to sleep.

    Every sandbox gets `options`, which are also the most that a client may ask for.

    Raises:
        SandboxError: no sandbox starts, or the store cannot be used.
    """

    def __init__(
        self,
        options: SandboxOptions,
        quotas: Quotas,
        store: Store,
        tokens: Tokens,
        allows_projects: bool = False,
    ) -> None:
        self.quotas = quotas
        self.store = store
        self.tokens = tokens
        self.revoking: Counter[str] = Counter()  # the names whose old token's work is being stopped
        self.on_revoke: list[Callable[[str], None]] = []  # each is given the token's name
        self.call_queues: dict[str, CallQueue] = defaultdict(lambda: CallQueue(self._max_running_calls))
        self.metrics = Metrics()
        self.lifespans: list[contextlib.AbstractAsyncContextManager[Any]] = []  # the fronts' own
        self.stopping = False
        self.all_saved = True
        self._sessions: dict[str, dict[tuple[str, str], ServerSession]] = {}  # by owner, then by kind and id
        self._awake: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._retiring: set[ServerSession] = set()  # on their way to sleep or to their end
        # Taken before a session's own lock; session.py has the whole order.
        self.saving: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_SAVED_AT_ONCE))
        self._started = time.time()
        self._store_claim = store.conversation("server")
        try:
            self._store_claim.lock()
        except SandboxError:
            raise SandboxBusy(f"Another server is using the store in {store.folder}.") from None
        store.is_claimed = True
        store.place = "at the server"
        store.shares = StoreShares(lambda: tokens.names)
        self._load_sessions()
        self.factory = SandboxFactory(options, quotas.sessions, allows_projects)
        self.limits = self.factory.limits
        self.policy = self.factory.policy

    async def create(
        self,
        owner: str,
        kind: str,
        settings: ClientSettings | None = None,
        start: bool = True,
        is_stored: bool = True,
    ) -> ServerSession:
        """Makes a session with a new id. Without `start`, it has no sandbox until it is used.

        Without `is_stored`, it is never saved and never sleeps, and the caller must end it.

        Raises:
            SandboxError: the request is refused, or no sandbox starts.
        """
        session = ServerSession(self, owner, kind, str(uuid.uuid4()), settings, is_stored)
        return await self._add(session, start)

    async def named(
        self, owner: str, name: str, settings: ClientSettings | None = None, start: bool = True
    ) -> ServerSession:
        """Returns the token's session of this name. If there is none, makes it as `create` does."""
        check_name(name)
        while session := self._sessions.get(owner, {}).get((NAMED, name)):
            if not session.has_ended:
                return session
            await self.end(session)  # its place in the store must be free first
        if name in (".", ".."):  # one that is stored already still opens
            raise RequestRefused("A sandbox's name cannot be `.` or `..`, which no address can hold.")
        return await self._add(ServerSession(self, owner, NAMED, name, settings), start)

    def get(self, owner: str, kind: str, id: str) -> ServerSession:
        """Returns one of this token's sessions. Raises NoSuchSession."""
        session = self._sessions.get(owner, {}).get((kind, id))
        if not session or session.has_ended:
            raise NoSuchSession
        return session

    def list(self, owner: str, kind: str) -> list[ServerSession]:
        return [s for s in self._sessions.get(owner, {}).values() if s.kind == kind and not s.has_ended]

    def all_sessions(self, owner: str | None = None) -> "tuple[ServerSession, ...]":
        """Returns one token's sessions of every kind, or else every token's."""
        return tuple(s for s in self._all() if owner in (None, s.owner) and not s.has_ended)

    def check_token(self, owner: str) -> None:
        """Raises TokenRevoked if a request that was let in earlier must not go on. Any thread may ask."""
        if self.revoking[owner] or owner not in self.tokens.names:
            raise TokenRevoked

    async def end(self, session: ServerSession) -> None:
        """Stops a session's call, and removes the session with its variables and files."""
        await asyncio.shield(self._end(session))

    def expiry_of(self, session: ServerSession) -> float:
        """Gives when it is deleted if unused. The time that the server was down is not counted."""
        kept_for = self.quotas.idle_seconds + self.quotas.keep_hours * 3600
        return max(session.last_used, self._started) + kept_for

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Starts a task that outlasts the request that began it."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def take_slot(self, owner: str) -> None:
        """Counts one more sandbox as awake, and puts a spared one to sleep if need be. Raises TooMany."""
        while not (self._has_room(owner) and self._is_fair(owner)) and (
            spared := self._longest_spared(owner)
        ):
            with contextlib.suppress(SandboxError):
                await spared.sleep()
        if self._awake[owner] >= (most := self.quotas.token_sessions):
            raise TooMany(f"This token has {most} sessions open (--token-sessions). Close one first.")
        if self._awake.total() >= self.quotas.sessions:
            limit = self.quotas.session_limit_name
            raise TooMany(f"The server has all the sessions that it may ({limit}). Try again later.")
        if not self._is_fair(owner):
            limit = self.quotas.session_limit_name
            raise TooMany(
                f"The rest of the server's sessions ({limit}) are kept for other tokens. Close one first."
            )
        self._awake[owner] += 1

    def release_slot(self, owner: str) -> None:
        self._awake[owner] -= 1

    def metrics_for(self, owner: str, is_only_token: bool) -> bytes:
        self.metrics.sessions.clear()
        for each in self._all():
            self.metrics.sessions.labels(each.owner, each.kind, "asleep" if each.is_asleep else "awake").inc()
        return self.metrics.text_for(owner, is_only_token)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # Each waiting call may hold a thread, and must not keep another session from having one.
        allow_threads(self.quotas.sessions * (self.quotas.waiting_calls + 1))
        trimming = asyncio.create_task(keep_trimming_heap())
        retiring = asyncio.create_task(self._retire_idle_sessions())
        try:
            async with contextlib.AsyncExitStack() as fronts:
                for lifespan in self.lifespans:
                    await fronts.enter_async_context(lifespan)
                yield
                await self.stop_calls()
        finally:
            retiring.cancel()
            await asyncio.gather(*map(self._save_and_end, self._all()))
            await in_thread(self.factory.close)
            trimming.cancel()
            self._store_claim.unlock()

    async def stop_calls(self) -> None:
        """Refuses new calls, lets those that run finish for a moment, and then interrupts them."""
        if self.stopping:
            return
        self.stopping = True
        interrupt_at = time.monotonic() + _FINISH_SECONDS
        while time.monotonic() < interrupt_at + _INTERRUPT_SECONDS:
            busy = [session for session in self._all() if session.is_busy]
            if not busy:
                return
            if time.monotonic() > interrupt_at:
                for session in busy:
                    session.interrupt()
            await asyncio.sleep(0.02)

    def _all(self) -> "tuple[ServerSession, ...]":
        return tuple(session for owned in self._sessions.values() for session in owned.values())

    def _has_room(self, owner: str) -> bool:
        return self._awake[owner] < self.quotas.token_sessions and self._awake.total() < self.quotas.sessions

    def _is_fair(self, owner: str) -> bool:
        """Whether one more of this token's sessions would leave each other token its share."""
        kept = kept_for_others(self.quotas.sessions, self.tokens.names, self._awake, owner, 1)
        return self._awake.total() + kept < self.quotas.sessions

    def _max_running_calls(self) -> int | None:
        return self.quotas.token_calls or (USUAL_TOKEN_CALLS if len(self.tokens) > 1 else None)

    def _longest_spared(self, owner: str) -> ServerSession | None:
        """Gives the spared session that has been idle longest, of those whose slot this token could take."""
        share = share_of(self.quotas.sessions, self.tokens.names)
        givers = {owner}
        if self._awake[owner] < self.quotas.token_sessions:
            givers |= {
                other for other, count in self._awake.items() if count > share or self._awake[owner] < share
            }
        spared = (s for s in self._all() if s.phase is SessionPhase.SPARED and s.owner in givers)
        return min((s for s in spared if not s.keeps_awake), key=lambda s: s.last_used, default=None)

    def _load_sessions(self) -> None:
        for conversation in self.store.conversations():
            if record := records.read(conversation):
                records.migrate(conversation, record)
                session = ServerSession.from_record(self, record)
                self._sessions.setdefault(record.owner, {})[record.kind, record.id] = session

    async def _add(self, session: ServerSession, start: bool) -> ServerSession:
        if self.stopping:
            raise ServerStopping
        self.check_token(session.owner)
        owned = self._sessions.setdefault(session.owner, {})
        if len(owned) >= (most := self.quotas.token_sessions * (ASLEEP_FOR_EACH_AWAKE + 1)):
            empty = next((s for s in owned.values() if s.phase is SessionPhase.NEW and not s.is_busy), None)
            if not empty:
                refusal = TooMany(f"This token has {most} sessions, awake or asleep. Close one first.")
                self.metrics.count_refusal(session.owner, refusal)
                raise refusal
            del owned[empty.kind, empty.id]
            self.spawn(self._end(empty))
        owned[session.kind, session.id] = session
        if start:
            try:
                async with session.use():
                    pass
            except BaseException:
                if not session.is_busy:  # or another client has come for the same name
                    await self.end(session)
                raise
        return session

    async def _end(self, session: ServerSession) -> None:
        try:
            await session.end(delete=True)
        finally:
            owned = self._sessions[session.owner]
            key = (session.kind, session.id)
            if owned.get(key) is session:
                del owned[key]

    async def _retire_idle_sessions(self) -> None:
        while True:
            await asyncio.sleep(min(1, self.quotas.idle_seconds / 4))
            for session in self._all():
                if session not in self._retiring and not self.stopping and self._is_due(session):
                    self._retiring.add(session)
                    self.spawn(self._retire(session))

    def _has_expired(self, session: ServerSession) -> bool:
        return not session.is_busy and time.time() > self.expiry_of(session)

    def _is_due(self, session: ServerSession) -> bool:
        if session.phase is SessionPhase.SPARED:  # until its slot is needed
            return self._has_expired(session)
        due = min(session.last_used + self.quotas.idle_seconds, session.attachment.sleeps_at or float("inf"))
        may_sleep = not (session.is_busy or session.is_asleep or session.keeps_awake)
        is_deserted = session.attachment.deserted_at is not None and not session.is_busy
        return self._has_expired(session) or is_deserted or (may_sleep and time.time() >= due)

    async def _retire(self, session: ServerSession) -> None:
        try:
            async with self.saving[session.owner]:
                if self._has_expired(session):
                    await self.end(session)
                elif self._is_due(session):
                    await session.sleep(only_if_exact=self._has_room(session.owner))
        except (SandboxError, OSError) as error:
            _log.warning("A session of %s stays awake, as it cannot be saved: %s", session.owner, error)
            await asyncio.sleep(min(_RETRY_SECONDS, self.quotas.idle_seconds))
        finally:
            self._retiring.discard(session)

    async def _save_and_end(self, session: ServerSession) -> None:
        try:
            if self.store.lasting:
                async with self.saving[session.owner]:
                    await session.sleep(even_if_busy=True)
        except (SandboxError, OSError) as error:
            self.all_saved = False
            _log.error("A session of %s is lost, as it cannot be saved: %s", session.owner, error)
        finally:
            await session.end(delete=False)
