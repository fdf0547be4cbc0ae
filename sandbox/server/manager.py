"""Every session of the server: whose it is, how many there may be, and when each sleeps or expires."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from ..errors import SandboxError
from ..options import SandboxOptions
from ..state.store import Store
from . import records
from .caps import SLEEPERS_FOR_EACH_AWAKE, Caps
from .metrics import Metrics
from .records import Shape
from .refusals import NoSuchSession, Stopping, TooMany
from .session import Session
from .supply import Supply
from .workers import work_in_shifts

_TO_FINISH, _TO_STOP = 3, 5  # seconds that running calls get when the server stops
_SAVED_AT_ONCE = 8
_RETRY_SECONDS = 60
_log = logging.getLogger("sandcell")


class Manager:
    """`options` are those of every sandbox, and the ceilings of what a client may ask for.

    Raises:
        SandboxError: no sandbox starts, or the store cannot be used.
    """

    def __init__(self, options: SandboxOptions, caps: Caps, store: Store) -> None:
        self.caps, self.store, self.metrics = caps, store, Metrics()
        self.lifespans: list[contextlib.AbstractAsyncContextManager[Any]] = []  # the fronts' own
        self.stopping = False
        self.all_saved = True
        self._sessions: dict[str, dict[tuple[str, str], Session]] = {}  # by owner, then by kind and id
        self._awake: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._tended: set[Session] = set()  # on their way to sleep or to their end
        self._saving = asyncio.Semaphore(_SAVED_AT_ONCE)
        self._started = time.time()
        self._claim = store.conversation("server")
        try:
            self._claim.lock()
        except SandboxError:
            raise SandboxError(f"Another server is using the store in {store.folder}.") from None
        store.is_claimed = True
        self._find_sleepers()
        self.supply = Supply(options, caps.sessions)
        self.limits, self.policy = self.supply.limits, self.supply.policy

    async def create(self, owner: str, kind: str, shape: Shape | None = None, start: bool = True) -> Session:
        """Without `start`, it has no sandbox until it is used.

        Raises:
            SandboxError: a Refusal, or no sandbox starts.
        """
        return await self._add(Session(self, owner, kind, str(uuid.uuid4()), shape), start)

    async def named(self, owner: str, kind: str, name: str, start: bool = True) -> Session:
        """The session with this id, which is made if there is none. Otherwise like `create`."""
        with contextlib.suppress(NoSuchSession):
            return self.get(owner, kind, name)
        return await self._add(Session(self, owner, kind, name, None), start)

    def get(self, owner: str, kind: str, id: str) -> Session:
        """Raises NoSuchSession."""
        session = self._sessions.get(owner, {}).get((kind, id))
        if not session or session.ended:
            raise NoSuchSession
        return session

    def list(self, owner: str, kind: str) -> list[Session]:
        return [s for s in self._sessions.get(owner, {}).values() if s.kind == kind and not s.ended]

    async def end(self, session: Session) -> None:
        """Stops its call, and removes it with its variables and files."""
        await asyncio.shield(self._end(session))

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """For work that must outlast the request that began it."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def take_place(self, owner: str) -> None:
        """Counts one more sandbox as awake, in a spared one's place if need be. Raises TooMany."""
        while not self._has_room(owner) and (spared := self._longest_spared(owner)):
            spared.is_spared = False
            with contextlib.suppress(SandboxError):
                await spared.sleep()
        if self._awake[owner] >= (most := self.caps.token_sessions):
            raise TooMany(f"This token has {most} sessions open (--token-sessions). Close one first.")
        if self._awake.total() >= self.caps.sessions:
            cap = self.caps.what_caps_sessions
            raise TooMany(f"The server has all the sessions that it may ({cap}). Try again later.")
        self._awake[owner] += 1

    def give_place_back(self, owner: str) -> None:
        self._awake[owner] -= 1

    def metrics_for(self, owner: str, is_alone: bool) -> bytes:
        self.metrics.sessions.clear()
        for each in self._all():
            self.metrics.sessions.labels(each.owner, each.kind, "asleep" if each.asleep else "awake").inc()
        return self.metrics.text_for(owner, is_alone)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # Each waiting call may hold a thread, and must not keep another session from having one.
        working = asyncio.create_task(work_in_shifts(self.caps.sessions * (self.caps.waiting_calls + 1)))
        tending = asyncio.create_task(self._tend())
        try:
            async with contextlib.AsyncExitStack() as fronts:
                for lifespan in self.lifespans:
                    await fronts.enter_async_context(lifespan)
                yield
                await self.stop_calls()
        finally:
            tending.cancel()
            await asyncio.gather(*map(self._put_away, self._all()))
            await asyncio.to_thread(self.supply.close)
            working.cancel()
            self._claim.unlock()

    async def stop_calls(self) -> None:
        """Refuses new ones, lets those that run finish for a moment, and then interrupts them."""
        if self.stopping:
            return
        self.stopping, began = True, time.monotonic()
        while (busy := [s for s in self._all() if s.busy]) and (
            waited := time.monotonic() - began
        ) < _TO_FINISH + _TO_STOP:
            for session in busy if waited > _TO_FINISH else ():
                session.interrupt()
            await asyncio.sleep(0.02)

    def _all(self) -> "tuple[Session, ...]":
        return tuple(session for owned in self._sessions.values() for session in owned.values())

    def _has_room(self, owner: str) -> bool:
        return self._awake[owner] < self.caps.token_sessions and self._awake.total() < self.caps.sessions

    def _longest_spared(self, owner: str) -> Session | None:
        """Gives the spared session that has been idle longest, of those whose place this token could take."""
        needs_its_own = self._awake[owner] >= self.caps.token_sessions
        spared = (s for s in self._all() if s.is_spared and (s.owner == owner or not needs_its_own))
        return min((s for s in spared if not s.stays_awake), key=lambda s: s.last_used, default=None)

    def _find_sleepers(self) -> None:
        for conversation in self.store.conversations():
            if record := records.read(conversation):
                records.migrate(conversation, record)
                session = Session.asleep_from(self, record)
                self._sessions.setdefault(record.owner, {})[record.kind, record.id] = session

    async def _add(self, session: Session, start: bool) -> Session:
        if self.stopping:
            raise Stopping
        owned = self._sessions.setdefault(session.owner, {})
        if (session.kind, session.id) in owned:
            raise TooMany("A session of this name is just ending. Try again.")
        if len(owned) >= (most := self.caps.token_sessions * (SLEEPERS_FOR_EACH_AWAKE + 1)):
            empty = next((s for s in owned.values() if s.never_used and not s.busy), None)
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
                await self.end(session)
                raise
        return session

    async def _end(self, session: Session) -> None:
        try:
            await session.end(delete=True)
        finally:
            owned, key = self._sessions[session.owner], (session.kind, session.id)
            if owned.get(key) is session:
                del owned[key]

    async def _tend(self) -> None:
        while True:
            await asyncio.sleep(min(1, self.caps.idle_seconds / 4))
            for session in self._all():
                if session not in self._tended and not self.stopping and self._is_due(session):
                    self._tended.add(session)
                    self.spawn(self._retire(session))

    def _has_expired(self, session: Session) -> bool:
        """The time for which the server was down does not count."""
        kept_for = self.caps.idle_seconds + self.caps.keep_hours * 3600
        return not session.busy and time.time() > max(session.last_used, self._started) + kept_for

    def _is_due(self, session: Session) -> bool:
        if session.is_spared:  # until its place is wanted
            return self._has_expired(session)
        due = min(session.last_used + self.caps.idle_seconds, session.sleeps_at or float("inf"))
        may_sleep = not (session.busy or session.asleep or session.stays_awake)
        is_deserted = session.deserted_at is not None and not session.busy
        return self._has_expired(session) or is_deserted or (may_sleep and time.time() >= due)

    async def _retire(self, session: Session) -> None:
        try:
            async with self._saving:
                if self._has_expired(session):
                    await self.end(session)
                elif self._is_due(session):
                    await session.sleep(only_if_exact=self._has_room(session.owner))
        except (SandboxError, OSError) as error:
            _log.warning("A session of %s stays awake, as it cannot be saved: %s", session.owner, error)
            await asyncio.sleep(min(_RETRY_SECONDS, self.caps.idle_seconds))
        finally:
            self._tended.discard(session)

    async def _put_away(self, session: Session) -> None:
        try:
            if self.store.lasting:
                async with self._saving:
                    await session.sleep(for_good=True)
        except (SandboxError, OSError) as error:
            self.all_saved = False
            _log.error("A session of %s is lost, as it cannot be saved: %s", session.owner, error)
        finally:
            await session.end(delete=False)
