"""One client's sandbox, which sleeps in the store while nobody uses it."""

import asyncio
import contextlib
import copy
import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from sandbox import Sandbox
from sandbox.text import printable

from ..sessions.store import Store
from . import records
from .caps import Caps
from .metrics import Metrics
from .records import SessionRecord, Shape
from .refusals import NoSuchSession, Refusal, Stopping, TooMany
from .supply import Supply

_STATE = "asleep"  # its id in the store


@dataclass(frozen=True)
class Waking:
    """What did not come back from the store."""

    missing: dict[str, str]
    lost: bool  # every variable and file

    @property
    def note(self) -> str:
        if self.lost:
            return (
                "The session ended while it was idle, and was started anew. Its variables and files are gone."
            )
        names = printable(", ".join(list(self.missing)[:20]))[:500]
        return f"The session slept while it was idle, and these did not come back. Make them again: {names}"


class Keeper(Protocol):
    """What a session needs of its manager."""

    caps: Caps
    metrics: Metrics
    store: Store
    supply: Supply
    stopping: bool

    def take_place(self, owner: str) -> None: ...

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
        self.ended = False
        self.never_used = True  # so it has had no sandbox
        self._box: Sandbox | None = None
        self._is_stored = False
        self._waking: Waking | None = None
        self._written: list[str] = []  # what `take_written` had yet to give when it fell asleep
        self._users = 0
        self._moving = asyncio.Lock()  # between awake, asleep and ended
        self._stored = keeper.store.conversation(f"server\0{owner}\0{kind}\0{id}")

    @classmethod
    def asleep_from(cls, keeper: Keeper, record: SessionRecord) -> "Session":
        session = cls(keeper, record.owner, record.kind, record.id, record.shape)
        session._record = record.front if len(json.dumps(record.front)) <= records.SMALL else None
        session.last_used, session._is_stored = record.last_used, True
        session.never_used, session._written = record.never_used, record.written
        session._lose(record.missing, record.lost)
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

    def take_waking(self) -> Waking | None:
        waking, self._waking = self._waking, None
        return waking

    async def sleep(self, for_good: bool = False) -> None:
        """`for_good`: the server is stopping. Raises SandboxError or OSError, and is then still awake."""
        async with self._moving:
            deserted_at = self.deserted_at
            is_due = for_good or ((self._box or deserted_at) and not self.busy)
            if self.ended or not is_due or (self._record is None and not self._box):
                return
            front = self.make_record() if self.make_record else copy.deepcopy(self.record)
            await asyncio.to_thread(self._save, self._box, front)
            await self._close_box()
            if deserted_at and deserted_at == self.deserted_at:  # or its client has been back meanwhile
                self._record = self.deserted_at = None
                self._detach()

    async def end(self, delete: bool) -> None:
        was_ended, self.ended = self.ended, True
        async with self._moving:
            await self._close_box()
            if delete and self._is_stored:
                self._is_stored = False
                await asyncio.to_thread(self._stored.delete)
        if not was_ended:
            self._detach()

    def _detach(self) -> None:
        while self.on_end:
            self.on_end.pop()()
        self.attachment = self.make_record = None

    def _is_ready(self) -> bool:
        return self._box is not None and not self._box.closed and not self._moving.locked()

    async def _wake(self) -> Sandbox:
        async with self._moving:
            self.check_room(0)
            if self._box and self._box.closed:  # it ended, and could not be started again
                await self._close_box()
                self._lose({}, lost=True)
            if not self._box:
                self._keeper.take_place(self.owner)
                try:
                    self._box = await asyncio.to_thread(self._open_box)
                except BaseException:
                    self._keeper.give_place_back(self.owner)
                    raise
                self.never_used = False
            return self._box

    async def _close_box(self) -> None:
        if box := self._box:
            self._box = None
            try:
                await asyncio.to_thread(box.close)
            finally:
                self._keeper.give_place_back(self.owner)

    def _open_box(self) -> Sandbox:
        metrics, owner, kind = self._keeper.metrics, self.owner, self.kind
        box = self._keeper.supply.take(
            self.shape, owner, lambda status, seconds: metrics.count_call(owner, kind, status, seconds)
        )
        try:
            if self._is_stored:
                self._restore(box)
        except BaseException:
            box.close()
            raise
        return box

    def _restore(self, box: Sandbox) -> None:
        with self._stored.locked():
            record, head = records.read(self._stored), self._stored.head()
            if record and not record.outdated and head and self._stored.is_whole(head):
                self._lose(dict(self._stored.restore(box, head)), lost=False)
                box._written.update(dict.fromkeys(self._written))
            elif not self.never_used:
                self._lose({}, lost=True)
            if record:
                record.outdated = True  # or, after a kill, this state would pass for the latest
                records.write(self._stored, record)
        self._written = []

    def _save(self, box: Sandbox | None, front: dict[str, Any]) -> None:
        with self._stored.locked():
            self._is_stored = True
            if box and box._guest.is_alive() and not box._guest.loss_is_untold:
                self._stored.save(box, _STATE)
                self._written = box.take_written()
            elif box or ((earlier := records.read(self._stored)) and earlier.outdated):
                self._stored.delete()  # so that waking tells of the loss
            waking = self._waking or Waking({}, lost=False)
            record = SessionRecord(
                owner=self.owner,
                kind=self.kind,
                id=self.id,
                last_used=self.last_used,
                never_used=self.never_used,
                shape=self.shape,
                front=front,
                written=self._written,
                missing=waking.missing,
                lost=waking.lost,
            )
            records.write(self._stored, record)

    def _lose(self, missing: dict[str, str], lost: bool) -> None:
        if missing or lost:
            earlier = self._waking or Waking({}, lost=False)
            self._waking = Waking(earlier.missing | missing, earlier.lost or lost)
