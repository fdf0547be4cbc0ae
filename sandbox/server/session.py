"""One client's sandbox, which sleeps in the store while nobody uses it."""

import asyncio
import contextlib
import copy
import json
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

from ..box import Sandbox
from ..state.session import StoredSession
from ..state.store import Store
from . import records
from .caps import Caps
from .metrics import Metrics
from .records import SessionRecord, Shape
from .refusals import NoSuchSession, Refusal, Stopping, TooMany
from .supply import Supply


class Keeper(Protocol):
    """What a session needs of its manager."""

    caps: Caps
    metrics: Metrics
    store: Store
    supply: Supply
    stopping: bool

    async def take_place(self, owner: str) -> None: ...

    def give_place_back(self, owner: str) -> None: ...


class Session:
    """Use it on the event loop."""

    def __init__(self, keeper: Keeper, owner: str, kind: str, id: str, shape: Shape | None) -> None:
        self._keeper, self.owner, self.kind, self.id, self.shape = keeper, owner, kind, id, shape
        self._record: dict[str, Any] | None = {}  # None while only the store has it
        self.attachment: Any = None  # the front's, in memory
        self.make_record: Callable[[], dict[str, Any]] | None = None  # for a front that leaves `record` alone
        self.on_end: list[Callable[[], object]] = []  # the attachment's
        self.last_used = time.time()
        self.sleeps_at: float | None = None  # a front's own time for it, if sooner than the usual
        # When its client was given up. It sleeps, its attachment ends, and only the store has its record.
        self.deserted_at: float | None = None
        self.stays_awake = False  # however idle it is, until it expires
        self.is_spared = False  # it is idle, and awake only because its save leaves something out
        self.was_killed = False  # the last server ended while it was awake, so its record may be behind
        self.ended = False
        self.never_used = True  # so it has had no sandbox
        self._box: Sandbox | None = None  # while it has one, it holds a place
        self._written: list[str] = []  # what `take_written` had yet to give when it fell asleep
        self._users = 0
        self._moving = asyncio.Lock()  # between awake, asleep and ended
        self._stored = keeper.store.conversation(f"server\0{owner}\0{kind}\0{id}")
        self._life = StoredSession[Sandbox](self._stored, falls_back=True, after_save=self._note_awake)

    @classmethod
    def asleep_from(cls, keeper: Keeper, record: SessionRecord) -> "Session":
        session = cls(keeper, record.owner, record.kind, record.id, record.shape)
        session._record = record.front if len(json.dumps(record.front)) <= records.SMALL else None
        session.last_used, session.was_killed = record.last_used, record.outdated
        session.never_used, session._written = record.never_used, record.written
        return session

    @property
    def record(self) -> dict[str, Any]:
        """The front's, as JSON; it survives a restart. Raises SandboxError if the store has lost it."""
        if self._record is None:
            if not (stored := records.read(self._stored)):
                raise NoSuchSession
            self._record = stored.front
        return self._record

    @property
    def asleep(self) -> bool:
        """Not while its sandbox starts or closes, as it then holds a place."""
        return self._box is None and not self._moving.locked()

    @property
    def has_a_state(self) -> bool:
        """Whether the store has anything that it could come back at."""
        return self._stored.head_if_readable() is not None

    @property
    def busy(self) -> bool:
        return self._users > 0

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[Sandbox]:
        """The sandbox, awake until the block ends. Do not keep it: after a sleep it is another.

        Raises:
            Refusal: a cap is met, the session has ended, or the server is stopping.
            SandboxError: no sandbox starts. The session sleeps on.
        """
        self._users += 1
        self.is_spared = False
        try:
            try:
                self.check_room(self._users)
                # A caller that gives up must not leave a sandbox half woken.
                box = self._box if self._is_ready() else await asyncio.shield(self._wake())
            except Refusal as refusal:
                self._keeper.metrics.count_refusal(self.owner, refusal)
                raise
            assert box
            yield box
        finally:
            self._users -= 1
            self.last_used = time.time()

    def check_room(self, calls: int) -> None:
        """Raises a Refusal unless that many calls may wait."""
        if self._keeper.stopping:
            raise Stopping
        if self.ended:
            raise NoSuchSession
        if calls > (most := self._keeper.caps.waiting_calls):
            raise TooMany(f"This session has {most} calls waiting (--waiting-calls). Let some end first.")

    def interrupt(self) -> None:
        if self._box:
            self._box.interrupt()

    async def sleep(self, for_good: bool = False, only_if_exact: bool = False) -> None:
        """Saves it and closes its sandbox, unless it is in use and the server is not stopping `for_good`.

        Raises:
            SandboxError: it is still awake.
        """
        async with self._moving:
            deserted_at = self.deserted_at
            is_due = for_good or ((self._box or deserted_at) and not self.busy)
            if self.ended or not is_due or (self._record is None and not self._box):
                return
            front = self.make_record() if self.make_record else copy.deepcopy(self.record)
            # Replies that a vanished client has left unread must not stay in memory.
            only_if_exact = only_if_exact and not (deserted_at and len(json.dumps(front)) > records.SMALL)
            if not await asyncio.to_thread(self._put_away, front, only_if_exact):
                self.is_spared = not self.busy
                return
            await self._close_box()
            if deserted_at and deserted_at == self.deserted_at:  # or its client has been back meanwhile
                self._record = self.deserted_at = None
                self.detach()

    async def end(self, delete: bool) -> None:
        was_ended, self.ended = self.ended, True
        async with self._moving:
            await self._close_box()
            if delete:
                await asyncio.to_thread(self._stored.delete, collect_now=False)
        if not was_ended:
            self.detach()

    def detach(self) -> None:
        """Ends what a front keeps of it in memory."""
        while self.on_end:
            self.on_end.pop()()
        self.attachment = self.make_record = None

    def _is_ready(self) -> bool:
        return self._box is not None and not self._moving.locked()

    async def _wake(self) -> Sandbox:
        async with self._moving:
            self.check_room(0)
            if not self._box:
                await self._keeper.take_place(self.owner)
                try:
                    self._box = await asyncio.to_thread(self._open_box)
                except BaseException:
                    self._keeper.give_place_back(self.owner)
                    raise
                self.never_used = False
            return self._box

    async def _close_box(self) -> None:
        if box := self._box:
            self._box, self.is_spared = None, False
            try:
                await asyncio.to_thread(box.close, save=False)
            finally:
                self._keeper.give_place_back(self.owner)

    def _open_box(self) -> Sandbox:
        metrics, owner, kind = self._keeper.metrics, self.owner, self.kind
        box = self._keeper.supply.take(
            self.shape, owner, lambda status, seconds: metrics.count_call(owner, kind, status, seconds)
        )
        self._life.wake(box)
        try:
            self._note_awake()  # before any request, as the record's counts of them are behind from now on
        except BaseException:
            box.close(save=False)
            raise
        box.core.files.written.add(self._written)
        self._written = []
        return box

    def _put_away(self, front: dict[str, Any], only_if_exact: bool) -> bool:
        def write_record() -> None:
            if box := self._box:
                if not box.core.connection.is_down:
                    box.core.files.collect_written()
                self._written = box.core.files.written.peek()
            self._write_record(front, is_awake=False)

        if self._box:
            return self._life.sleep(only_if_exact, before_closing=write_record)
        write_record()
        return True

    def _note_awake(self) -> None:
        """Writes the record by which the next server finds this session, should this one be killed."""
        if self._keeper.store.lasting:
            # Through JSON, which copies it in one step while the event loop may be changing it.
            self._write_record(json.loads(json.dumps(self.record)), is_awake=True)

    def _write_record(self, front: dict[str, Any], is_awake: bool) -> None:
        record = SessionRecord(
            owner=self.owner,
            kind=self.kind,
            id=self.id,
            last_used=self.last_used,
            never_used=self.never_used and not is_awake,
            shape=self.shape,
            front=front,
            written=self._written,
            outdated=is_awake or (self.was_killed and not self.attachment),
        )
        records.write(self._stored, record)
