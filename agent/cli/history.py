"""A chat's past: keeping it, bringing it back, and going back in it."""

import contextlib
import itertools
import os
import uuid
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Unpack

from sandbox import Limits, Mark, Sandbox, SandboxError, SandboxOptions, StateDamaged, Store
from sandbox.descriptions.names import listed
from sandbox.state.conversation import StoredConversation
from sandbox.state.layout import Head
from sandbox.state.session import StoredSession

from .arguments import LIMITS
from .changes import changed_on_the_host, forget_lost
from .record import Point, Record, chat_store, newest_first, no_such_chat
from .report import CommandError, note
from .workspace import Workspace

if TYPE_CHECKING:
    from .conversation import Conversation

# A mark is exact, but holds memory and disk within the sandbox's limits. The store serves for the rest.
_MARKS, _MARKS_WITHOUT_STORE = 1, 4


@contextlib.contextmanager
def opened(arguments: Namespace) -> Iterator[tuple[Record, StoredConversation | None]]:
    """The chat that the flags name, or a new one, which no other process can open meanwhile."""
    name = arguments.name or f"{datetime.now():%Y-%m-%d-%H%M}"
    store = None if arguments.no_save else _store(arguments)
    if not store:
        yield Record(name), None
        return
    if arguments.resume:
        latest = (record.name for record in newest_first(store))
        name = next(latest, "") if arguments.resume is True else arguments.resume
        if not name:
            raise CommandError("no chat has been kept yet")
    elif not arguments.name:
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        name = next(n for n in names if not ((c := store.conversation(n)).folder.exists() or c.is_in_use()))
    stored = store.conversation(name)
    if stored.is_in_use():
        raise CommandError(f"the chat {name} is open elsewhere")
    with stored.locked():
        record = Record.of(stored)
        if record and not arguments.resume:
            raise CommandError(f"there is a chat named {name} already; --resume {name} brings it back")
        if arguments.resume and not record:
            raise no_such_chat(name)
        try:
            yield record or Record(name), stored
        finally:
            if stored.read_record() is None:  # nothing was said
                stored.delete()


def _store(arguments: Namespace) -> Store | None:
    try:
        return chat_store(arguments.store_mb)
    except (
        SandboxError,
        RuntimeError,
    ) as error:  # A home that is missing or read-only, as in many containers.
        if arguments.resume:
            raise CommandError(error) from None
        note(f"this chat will not be kept: {error}")
        return None


def settle_options(arguments: Namespace, record: Record) -> None:
    """A resumed chat has its mounts, libraries and limits again, beside what the flags add or change."""
    for gone in [path for path in record.mounts if not os.path.exists(path)]:
        note(f"{gone} was mounted, and is gone")
        record.mounts.remove(gone)
    mounts = [path and os.path.abspath(os.path.expanduser(path)) for path in arguments.mount]
    record.mounts = arguments.mount = list(dict.fromkeys([*record.mounts, *mounts]))
    record.packages = arguments.packages = merged(record.packages, arguments.packages)
    for name in LIMITS.keys() & record.limits.keys() - arguments.limits_given:
        setattr(arguments, name, record.limits[name])


def merged(packages: list[str], more: list[str]) -> list[str]:
    return list(dict.fromkeys([*packages, *more]))


class History:
    def __init__(
        self,
        record: Record,
        stored: StoredConversation | None,
        workspace: Workspace,
        conversation: "Conversation",
    ) -> None:
        self.record = record
        self._workspace, self._conversation = workspace, conversation
        self._life = stored and StoredSession[Sandbox](stored, falls_back=True, after_save=self._write_record)
        self._marks: dict[str, Mark] = {}
        self._unwritten: dict[str, bytes] = {}  # the record, by the id of the state that must be saved first
        self._restarts = 0  # of the sandbox, as of the last look at what they cost

    def begin(self) -> None:
        """Brings a kept chat back. Raises SandboxError if that cannot be done now, or within the limits."""
        record, life, notes = self.record, self._life, list[str]()
        is_resumed = bool(record.state)
        if life:
            life.watches_helpers = False  # the chat's own only look
            notes = self._resume(life) if is_resumed else []
            if not life.box:
                life.start_anew(self._workspace.box)
        self._conversation.go_on_from(record.messages, record.sandbox_id)
        disk_mb, output = self._workspace.box.limits.disk_mb, self._workspace.folder.resolve()
        if is_resumed and (changed := changed_on_the_host(record.shares, disk_mb, output)):
            notes.append(
                "These files have changed on the user's machine since they were shared, and the sandbox has "
                f"them as they were: {listed(changed)}. The user's /add brings in the new ones."
            )
        self._tell(notes)
        self.keep(with_record=is_resumed)

    @contextlib.contextmanager
    def turn(self, label: str) -> Iterator[None]:
        """Around whatever changes the messages or the sandbox, so that `undo` can take it back."""
        record = self.record
        point = Point(label, record.state, len(record.messages), len(record.cells), len(record.shares))
        while len(self._marks) >= (_MARKS if self._life else _MARKS_WITHOUT_STORE):
            self._marks.pop(next(iter(self._marks))).release()
        with contextlib.suppress(SandboxError):  # no room for one
            self._marks[point.state] = self._workspace.box.checkpoint()
        revision = self._workspace.box.revision
        try:
            yield
        finally:
            said_more = len(self._conversation.messages()) != point.messages
            if not self._workspace.box.closed and (said_more or self._workspace.box.revision != revision):
                record.points.append(point)
                try:
                    self._workspace.save()  # first, or it would wait for the other
                finally:
                    self.keep()
            elif mark := self._marks.pop(point.state, None):
                mark.release()

    def undo(self) -> str:
        """Gives the label of what was taken back."""
        if not self.record.points:
            raise CommandError("there is nothing to undo")
        record, point, box = self.record, self.record.points[-1], self._workspace.box
        self._workspace.save()
        self._go_back_to(point.state)
        box.take_written()  # each was saved when it was made
        del record.points[-1], record.cells[point.cells :], record.shares[point.shares :]
        self._conversation.go_on_from(record.messages[: point.messages], record.sandbox_id)
        self.keep()
        return point.label

    def reset(self) -> None:
        self._workspace.box.reset()
        self._conversation.go_on_from([], self.record.sandbox_id)
        self.record.cells, self.record.points = [], []
        while self._marks:
            self._marks.popitem()[1].release()
        self.keep()

    def move(self, **options: Unpack[SandboxOptions]) -> None:
        """Goes on in a new sandbox with other options. If that fails, the old one stays."""
        self._workspace.save()
        self.tell_of_losses()
        twin = self._workspace.box.fork(**options)
        twin.take_written()
        if self._life:
            self._life.move_to(twin)
        self._workspace.lease.renew(twin)
        self._restarts = 0
        self._marks.clear()
        self.record.packages = list(options.get("packages", self.record.packages))
        self._conversation.go_on_from(self.record.messages, self.record.sandbox_id)
        self.keep()

    def keep(self, with_record: bool = True) -> None:
        """Saves the chat as it is now, while the person reads and types."""
        self.tell_of_losses()
        record, box = self.record, self._workspace.box
        record.state, record.messages = uuid.uuid4().hex, self._conversation.messages()
        defaults = asdict(Limits())
        record.limits = {name: value for name, value in asdict(box.limits).items() if value != defaults[name]}
        if self._life:
            self._unwritten = {record.state: record.to_bytes()} if with_record else {}
            self._life.name_state(record.state)

    def flush(self) -> None:
        """Waits until the chat is kept. Raises SandboxError if it cannot be."""
        if not ((life := self._life) and life.box):
            return
        with contextlib.suppress(SandboxError):  # then the record is still unwritten, and is tried once more
            life.flush()
        # Whatever a save leaves out, such as a thread, may have changed the rest since.
        if self._unwritten or (not life.is_exact and life.stored.read_record()):
            self.keep()
            life.flush()

    def close(self) -> None:
        """Ends the keeping, so that the sandbox closes whether or not its state was saved."""
        if self._life:
            self._life.let_go()

    def tell_of_losses(self) -> bool:
        """Tells the person and the model what the sandbox has lost. Returns whether it was started anew."""
        box = self._workspace.box
        self._tell(box.take_notes())
        if self._restarts == box.restarts:
            return False
        self._restarts = box.restarts
        # The shares must be those of the state that came back, or /apply would pass its loss on.
        kept = Record.of(self._life.stored) if self._life and not self._life.has_fallen_back else None
        if kept:
            self.record.shares = kept.shares
        forget_lost(box, self.record.shares, only_absent=kept is not None)
        return True

    def _resume(self, life: StoredSession[Sandbox]) -> list[str]:
        """Wakes at the chat's state, or at the latest whole one before it. Gives notes on what differs."""
        record, stored = self.record, life.stored
        head, exact = stored.head_if_readable(), stored.find(record.state)
        if self._wake(life, exact or life.find(record.state)):
            if not exact:
                forget_lost(self._workspace.box, record.shares)
                return ["The chat ended while it was being saved, so the sandbox may be a step ahead of it."]
            return [] if head in (None, exact) else ["What an unfinished turn did after this one is gone."]
        for count, point in reversed(list(enumerate(record.points))):
            if self._wake(life, stored.find(point.state)):
                del record.points[count:], record.shares[point.shares :]
                forget_lost(self._workspace.box, record.shares)
                return [
                    "The chat's latest state is damaged, so the variables and files are as they were before "
                    f"this turn: {point.label[:200]!r}. What that and later turns did is gone."
                ]
        note("the chat's variables and files are gone from the store; only its messages are back")
        record.sandbox_id, record.shares, record.points = uuid.uuid4().hex, [], []
        return []

    def _wake(self, life: StoredSession[Sandbox], state: Head | None) -> bool:
        if not (state and life.stored.is_whole(state)):
            return False
        try:
            life.wake(self._workspace.box, state)
        except StateDamaged:
            self._workspace.lease.renew()
            return False
        self._workspace.box.take_written()
        return True

    def _write_record(self) -> None:
        """Runs after each save, so that a kill leaves the turn before whole."""
        assert self._life
        unwritten = self._unwritten
        if data := unwritten.get(self._life.state):
            self._life.stored.write_record(data)
            unwritten.clear()

    def _go_back_to(self, state: str) -> None:
        if mark := self._marks.pop(state, None):
            try:
                with contextlib.suppress(SandboxError):  # the sandbox was started anew since
                    return self._workspace.box.rewind(mark)
            finally:
                mark.release()
        if not (self._life and (found := self._life.stored.find(state))):
            raise CommandError("the state before that is no longer kept, so nothing was undone")
        self._life.go_to(found, discards=True)

    def _tell(self, notes: list[str]) -> None:
        for each in notes:
            note(each)
        if notes:
            self._conversation.tell("\n".join(f"[sandcell] {each}" for each in notes))
