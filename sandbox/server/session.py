"""One client's session at the server: a sandbox that sleeps in the store while nobody uses it.

| from           | to                        | when                                                        |
| -------------- | ------------------------- | ----------------------------------------------------------- |
| NEW, ASLEEP    | WAKING, and then AWAKE    | it is used; if no sandbox starts, it goes back              |
| AWAKE, SPARED  | FALLING_ASLEEP            | it is idle, its slot is needed, or the server stops         |
| FALLING_ASLEEP | ASLEEP, SPARED or AWAKE   | the save works, leaves something out, or fails              |
| SPARED         | AWAKE                     | it is used                                                  |
| any            | ENDED                     | its client ends it, it expires, or the server stops         |
"""

import asyncio
import contextlib
import copy
import functools
import json
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..box import Sandbox
from ..errors import SandboxBusy, SandboxError
from ..host.pending import PendingNotes
from ..state.session import StoredSession
from ..state.store import Store
from . import probes, records
from .attachment import SessionAttachment
from .calls import CallGate, CallQueue
from .factory import SandboxFactory
from .metrics import Metrics
from .quotas import Quotas
from .records import ClientSettings, SessionRecord
from .refusals import NoSuchSession, RequestRefused, ServerStopping, TooMany
from .workers import in_thread


class SessionServices(Protocol):
    """The part of the manager that a session uses."""

    quotas: Quotas
    metrics: Metrics
    store: Store
    factory: SandboxFactory
    stopping: bool
    call_queues: dict[str, CallQueue]

    def check_token(self, owner: str) -> None: ...

    async def take_slot(self, owner: str) -> None: ...

    def release_slot(self, owner: str) -> None: ...


class SessionPhase(Enum):
    NEW = auto()  # it has never had a sandbox
    WAKING = auto()  # it is getting a slot and a sandbox, and its state is being restored
    AWAKE = auto()
    SPARED = auto()  # it is idle, and is left awake only because a save would leave something out
    FALLING_ASLEEP = auto()  # it is being saved, and its sandbox is being closed
    ASLEEP = auto()  # only the store has it
    ENDED = auto()


class Loss(NamedTuple):
    """Changes that a session has lost, kept for those of its clients that have not been told."""

    id: str
    notes: list[str]


class ServerSession:
    """A sandbox that belongs to one token, and is started, saved and closed as needed.

    Use it only on the event loop. `owner` is the token's name, and `kind` names the front that made it.
    A session of the kind NAMED belongs to no one front, and its `id` is its name.
    Without `is_stored`, the store never hears of it, so it cannot sleep.
    """

    def __init__(
        self,
        services: SessionServices,
        owner: str,
        kind: str,
        id: str,
        settings: ClientSettings | None,
        is_stored: bool = True,
    ) -> None:
        self._is_stored = is_stored
        self._services = services
        self.owner = owner
        self.kind = kind
        self.id = id
        self.settings = settings
        self.phase = SessionPhase.NEW
        self.attachment = SessionAttachment()
        # A named session also has one for each other front or client that uses it. They store nothing.
        self.shared_attachments: dict[str, SessionAttachment] = {}
        self.on_end: set[Callable[[ServerSession], None]] = set()  # for fronts to drop what they keep of it
        # Held by a front while it changes the sandbox, so that one client's requests can stay together.
        self.turn = asyncio.Lock()
        self.last_loss: Loss | None = None
        self.created = self.last_used = time.time()
        self.meter = probes.SessionMeter()
        self.gate = CallGate(services.call_queues[owner], functools.partial(services.check_token, owner))
        self.is_record_stale = False  # the last server was killed while this session was awake
        self._record: dict[str, Any] | None = {}  # None while only the store has it
        self._box: Sandbox | None = None  # while it has one, it holds one of the manager's slots
        self._written: list[str] = []  # what `take_written` had yet to give when it fell asleep
        self._users = 0
        self._is_deleted = False
        self._writing_record = threading.Lock()  # or an older copy might replace a newer one
        # Held while the session wakes, falls asleep or ends. Locks are taken in this order:
        #   1. a front's own locks and `turn`, or the manager's semaphore for its token's saves;
        #   2. this lock;
        #   3. this lock of a SPARED session, to take its slot. That one is awake, so it waits for no slot;
        #   4. on a worker thread, the locks that state/session.py lists.
        self._phase_lock = asyncio.Lock()
        self._measuring = asyncio.Lock()  # taken before that one
        stored = records.conversation_of(services.store, owner, kind, id)
        self._stored_session = StoredSession[Sandbox](
            stored, falls_back=True, after_save=self._write_awake_record
        )

    @classmethod
    def from_record(cls, services: SessionServices, record: SessionRecord) -> "ServerSession":
        """Makes the sleeping session that an earlier server left in the store."""
        session = cls(services, record.owner, record.kind, record.id, record.shape)
        session.phase = SessionPhase.NEW if record.never_used else SessionPhase.ASLEEP
        session.last_used = record.last_used
        session.meter = probes.SessionMeter(record.cpu_seconds)
        session.created = record.created or record.last_used
        session.is_record_stale = record.outdated
        session._record = record.front if len(json.dumps(record.front)) <= records.SMALL else None
        session._written = record.written
        return session

    @property
    def record(self) -> dict[str, Any]:
        """The JSON that the front keeps across restarts. Raises SandboxError if the store has lost it."""
        if self._record is None:
            if not (stored := records.read(self._stored_session.stored)):
                raise NoSuchSession
            self._record = stored.front
        return self._record

    @property
    def is_asleep(self) -> bool:
        """Whether it has no sandbox and holds no slot."""
        return self.phase in (SessionPhase.NEW, SessionPhase.ASLEEP)

    @property
    def has_ended(self) -> bool:
        return self.phase is SessionPhase.ENDED

    @property
    def folder(self) -> Path:
        """Its folder in the store, which may not exist yet. What a front puts there is deleted with it."""
        return self._stored_session.stored.folder

    @property
    def has_a_state(self) -> bool:
        """Whether the store has anything that it could come back at."""
        return self._stored_session.stored.head_if_readable() is not None

    @property
    def is_busy(self) -> bool:
        return self._users > 0

    @property
    def is_running_a_call(self) -> bool:
        return bool(self._box and self._box.core.connection.running)

    @property
    def keeps_awake(self) -> bool:
        """Whether a job runs, or a client holds something else that a sleep would lose."""
        if self._box and self._box.core.connection.jobs.are_running:
            return True
        return any(each.keeps_awake for each in (self.attachment, *self.shared_attachments.values()))

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator[Sandbox]:
        """Lends the sandbox, and keeps it awake until the block ends. After a sleep it is another object.

        Raises:
            RequestRefused: a quota is met, the session has ended, or the server is stopping.
            SandboxError: no sandbox starts. The session stays asleep.
        """
        self._users += 1
        if self.phase is SessionPhase.SPARED:
            self._enter(SessionPhase.AWAKE)
        try:
            try:
                self.check_room(self._users)
                # A caller that gives up must not leave a sandbox half woken.
                box = self._box if self.phase is SessionPhase.AWAKE else await asyncio.shield(self._wake())
            except RequestRefused as refusal:
                self._services.metrics.count_refusal(self.owner, refusal)
                raise
            assert box
            yield box
        finally:
            self._users -= 1
            self.last_used = time.time()

    def check_room(self, calls: int) -> None:
        """Raises RequestRefused unless the session can take that many running and waiting calls."""
        if self._services.stopping:
            raise ServerStopping
        self._services.check_token(self.owner)
        if self.has_ended:
            raise NoSuchSession
        if calls > (most := self._services.quotas.waiting_calls):
            raise TooMany(f"This session has {most} calls waiting (--waiting-calls). Let some end first.")

    def interrupt(self) -> None:
        if self._box:
            self._box.interrupt()

    async def measure(self) -> probes.SessionReading:
        """Reads what it is using now. That is no use of it, and waits for no call, save or waking."""
        if self.is_asleep:
            return probes.SessionReading(0)
        async with self._measuring:
            if self._phase_lock.locked() or not (box := self._box):
                return probes.SessionReading(None)
            async with self._phase_lock:  # so that the sandbox is not closed meanwhile
                return await in_thread(self.meter.read, box)

    async def kill_jobs(self) -> None:
        async with self._phase_lock:
            if self._box:
                await in_thread(probes.kill_jobs, self._box)

    async def sleep(self, even_if_busy: bool = False, only_if_exact: bool = False) -> None:
        """Saves the session and closes its sandbox.

        Args:
            even_if_busy: the server is stopping, so store it whatever it is doing.
            only_if_exact: if the save leaves something out, leave the session awake, as SPARED.

        Raises:
            SandboxError: it is still awake.
        """
        async with self._phase_lock:
            deserted_at = self.attachment.deserted_at
            is_due = even_if_busy or ((self._box or deserted_at) and not self.is_busy)
            is_only_in_store = self._record is None and not self._box
            if self.has_ended or is_only_in_store or not (is_due and self._is_stored):
                return
            if self._box and only_if_exact and any(a.wants_awake for a in self.shared_attachments.values()):
                self._enter(SessionPhase.SPARED)
            elif self._box:
                await self._fall_asleep(only_if_exact)
            else:
                await in_thread(self._write_record, self._front_record(), is_awake=False)
            # The time differs if the client has been back meanwhile.
            if self.is_asleep and deserted_at and deserted_at == self.attachment.deserted_at:
                self._record = None
                self.detach()

    async def end(self, delete: bool) -> None:
        """Closes the sandbox without saving it. With `delete`, also removes the session from the store."""
        had_ended = self.has_ended
        self._enter(SessionPhase.ENDED)
        async with self._phase_lock:
            await self._close_box()
            # A second time might hit a new session of the same name.
            if delete and self._is_stored and not self._is_deleted:
                await in_thread(self._stored_session.stored.delete, collect_now=False)
                self._is_deleted = True
        if not had_ended:
            self.detach()
            while self.shared_attachments:
                self.shared_attachments.popitem()[1].close()
            while self.on_end:
                self.on_end.pop()(self)

    async def change_settings(self, settings: ClientSettings) -> None:
        """Moves the session to a sandbox with other settings, through the store.

        Raises:
            SandboxError: it is in use, or cannot be moved. It is whole, and has the settings that it had.
        """
        before = self.settings
        async with self._phase_lock:
            if self.is_busy:
                raise SandboxBusy("The session is in use with other options. Try again when it is idle.")
            if self._box:
                await self._fall_asleep(only_if_exact=False)
            self.settings = settings
        try:
            async with self.use():
                pass
        except SandboxError:
            self.settings = before
            raise

    async def store_record(self) -> None:
        """Writes `record` now, and not only with the next save. Call it during `use`."""
        await in_thread(self._write_awake_record)

    def attach(self, attachment: SessionAttachment) -> None:
        """Gives the session a front's state. From now on, that front keeps the record up to date."""
        self.attachment = attachment
        self.is_record_stale = False

    def detach(self) -> None:
        """Closes the front's state, and leaves the session with none."""
        attachment = self.attachment
        self.attachment = SessionAttachment()
        attachment.close()

    def _enter(self, phase: SessionPhase) -> None:
        if not self.has_ended:  # `end` does not wait for the lock to say so
            self.phase = phase

    async def _wake(self) -> Sandbox:
        async with self._phase_lock:
            self.check_room(0)
            if self._box:
                return self._box
            before = self.phase
            self._enter(SessionPhase.WAKING)
            with contextlib.ExitStack() as undo:
                undo.callback(self._enter, before)
                await self._services.take_slot(self.owner)
                undo.callback(self._services.release_slot, self.owner)
                self._box = await in_thread(self._open_box)
                undo.pop_all()
            self._enter(SessionPhase.AWAKE)
            return self._box

    async def _fall_asleep(self, only_if_exact: bool) -> None:
        self._enter(SessionPhase.FALLING_ASLEEP)
        outcome = SessionPhase.AWAKE
        try:
            front = self._front_record()
            if self.attachment.deserted_at and len(json.dumps(front)) > records.SMALL:
                only_if_exact = False  # replies that a vanished client left unread must not stay in memory
            if await in_thread(self._save_and_close, front, only_if_exact):
                outcome = SessionPhase.ASLEEP
                await self._close_box()
            elif not self.is_busy:
                outcome = SessionPhase.SPARED
        finally:
            self._enter(outcome)

    def _front_record(self) -> dict[str, Any]:
        made = self.attachment.make_record()
        return copy.deepcopy(self.record) if made is None else made

    async def _close_box(self) -> None:
        if box := self._box:
            self._box = None
            try:
                await in_thread(box.close, save=False)
            finally:
                self._services.release_slot(self.owner)

    def _open_box(self) -> Sandbox:
        count_call = functools.partial(self._services.metrics.count_call, self.owner, self.kind)
        box = self._services.factory.take(self.settings, self.owner, self.id, count_call)
        box.core.admit = self.gate.admit
        if not self._is_stored:
            return box
        box.core.connection.on_loss.append(self._remember_loss)
        self._stored_session.wake(box)
        try:
            # Before any request, as the record's counts of them are behind from now on.
            self._write_awake_record()
        except BaseException:
            box.close(save=False)
            raise
        box.core.files.written.add(self._written)
        self._written = []
        return box

    def _remember_loss(self, pending: PendingNotes) -> None:
        self.last_loss = Loss(uuid.uuid4().hex, pending.in_words())

    def _save_and_close(self, front: dict[str, Any], only_if_exact: bool) -> bool:
        def write_record() -> None:
            if box := self._box:
                if not box.core.connection.is_down:
                    box.core.files.collect_written()
                    self.meter.read(box)
                self._written = box.core.files.written.peek()
            self._write_record(front, is_awake=False)

        return self._stored_session.sleep(only_if_exact, before_closing=write_record)

    def _write_awake_record(self) -> None:
        """Writes the record by which the next server finds this session, should this one be killed."""
        if self._services.store.lasting:
            # Through JSON, which copies it in one step while the event loop may be changing it.
            with self._writing_record:
                self._write_record(json.loads(json.dumps(self.record)), is_awake=True)

    def _write_record(self, front: dict[str, Any], is_awake: bool) -> None:
        record = SessionRecord(
            owner=self.owner,
            kind=self.kind,
            id=self.id,
            last_used=self.last_used,
            created=self.created,
            cpu_seconds=self.meter.cpu_seconds,
            never_used=self.phase is SessionPhase.NEW,
            shape=self.settings,
            front=front,
            written=self._written,
            outdated=is_awake or self.is_record_stale,
        )
        records.write(self._stored_session.stored, record)
