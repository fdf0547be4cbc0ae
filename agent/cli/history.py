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
from sandbox.host.sharing import project_folder
from sandbox.packages.requirements import merged
from sandbox.state.conversation import StoredConversation
from sandbox.state.layout import Head
from sandbox.state.session import StoredSession

from .arguments import LIMITS
from .changes import changed_on_the_host, forget_lost
from .holding import HeldChat, name_taken
from .record import ChatRecord, UndoPoint, chat_store, newest_first, no_such_chat
from .report import CommandError, note
from .workspace import Workspace

if TYPE_CHECKING:
    from .conversation import Conversation

# A mark is exact, but holds memory and disk within the sandbox's limits. The store serves for the rest.
_MARKS = 1
_MARKS_WITHOUT_STORE = 4


@contextlib.contextmanager
def open_chat(arguments: Namespace) -> Iterator[tuple[ChatRecord, HeldChat | None]]:
    """Opens the chat that the flags name, or a new one, and locks it against other processes."""
    name = arguments.name or f"{datetime.now():%Y-%m-%d-%H%M}"
    store = None if arguments.no_save else _store(arguments)
    if not store:
        yield ChatRecord(name), None
        return
    if arguments.resume:
        latest = (record.name for record in newest_first(store))
        name = next(latest, "") if arguments.resume is True else arguments.resume
        if not name:
            raise CommandError("no chat has been kept yet")
    elif not arguments.name:
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        name = next(n for n in names if not ((c := store.conversation(n)).folder.exists() or c.is_in_use()))
    held = HeldChat(store, name)
    try:
        record = ChatRecord.of(held.stored)
        if record and not arguments.resume:
            raise name_taken(name)
        if arguments.resume and not record:
            raise no_such_chat(name)
        yield record or ChatRecord(name), held
    finally:
        held.release()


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


def restore_options(arguments: Namespace, record: ChatRecord) -> None:
    """Adds a resumed chat's project, mounts, libraries and limits to those that the flags give."""
    for gone in [path for path in record.mounts if not os.path.exists(path)]:
        note(f"{gone} was mounted, and is gone")
        record.mounts.remove(gone)
    mounts = [path and os.path.abspath(os.path.expanduser(path)) for path in arguments.mount]
    record.mounts = arguments.mount = list(dict.fromkeys([*record.mounts, *mounts]))
    record.packages = arguments.packages = merged(record.packages, arguments.packages)
    record.exclude = arguments.exclude = [*record.exclude, *arguments.exclude]
    _restore_project(arguments, record)
    for name in LIMITS.keys() & record.limits.keys() - arguments.limits_given:
        setattr(arguments, name, record.limits[name])


def _restore_project(arguments: Namespace, record: ChatRecord) -> None:
    given = None if arguments.project is None else project_folder(arguments.project)
    if record.state and given not in (None, record.project):
        raise CommandError(f"the chat {record.name} did not begin with that project; start a new one")
    if record.project and not os.path.isdir(record.project):
        note(f"the project {record.project} is gone, so its files are here without its packages")
        record.project = None
    record.project = arguments.project = given or record.project


class ChatHistory:
    """Saves a chat after each turn, resumes it, undoes its turns, and branches it."""

    def __init__(
        self,
        record: ChatRecord,
        held: HeldChat | None,
        workspace: Workspace,
        conversation: "Conversation",
    ) -> None:
        self.record = record
        self._workspace = workspace
        self._conversation = conversation
        self._held = held
        self._session = held and self._session_in(held.stored)
        self._marks: dict[str, Mark] = {}
        self._unwritten: dict[str, bytes] = {}  # the record, by the id of the state that must be saved first
        self._restarts = 0  # of the sandbox, as of the last look at what they cost

    def begin(self) -> None:
        """Brings a kept chat back. Raises SandboxError if that cannot be done now, or within the limits."""
        record = self.record
        session = self._session
        notes = list[str]()
        is_resumed = bool(record.state)
        if session:
            notes = self._resume(session) if is_resumed else []
            if not session.box:
                session.start_anew(self._workspace.box)
        self._conversation.continue_from(record.messages, record.sandbox_id)
        output = self._workspace.folder.resolve()
        if is_resumed and (changed := changed_on_the_host(self._workspace.box, record.shares, output)):
            notes.append(
                "These files have changed on the user's machine since they were shared, and the sandbox has "
                f"them as they were: {listed(changed)}. The user's /add brings in the new ones."
            )
        self._tell(notes)
        self.keep(with_record=is_resumed)

    @contextlib.contextmanager
    def turn(self, label: str) -> Iterator[None]:
        """Wraps a change to the messages or the sandbox, so that `undo` can take it back."""
        record = self.record
        point = UndoPoint(label, record.state, len(record.messages), len(record.cells), len(record.shares))
        while len(self._marks) >= (_MARKS if self._session else _MARKS_WITHOUT_STORE):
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
                    self._workspace.save()  # first, or it would wait for the state's save
                finally:
                    self.keep()
            elif mark := self._marks.pop(point.state, None):
                mark.release()

    def undo(self) -> str:
        """Takes back the last turn, and returns its label."""
        if not self.record.points:
            raise CommandError("there is nothing to undo")
        record = self.record
        point = self.record.points[-1]
        box = self._workspace.box
        self._workspace.save()
        self._go_back_to(point.state)
        box.take_written()  # each was saved when it was made
        del record.points[-1], record.cells[point.cells :], record.shares[point.shares :]
        self._conversation.continue_from(record.messages[: point.messages], record.sandbox_id)
        self.keep()
        return point.label

    def branch(self, name: str) -> None:
        """Goes on in the same sandbox as a new chat with this one's past. If that fails, this one goes on."""
        if not (self._held and self._session):
            raise CommandError("this chat is not being kept, so there would be nothing to go back to")
        if self._held.read_record() is None:
            self.keep()
        self.flush()
        with self._held.branching(self.record, name) as stored:
            self._session.let_go()
            self._session = self._session_in(stored)
            self.record.name = name
        self._session.start_anew(self._workspace.box)
        self.keep()

    def reset(self) -> None:
        self._workspace.box.reset()
        self._conversation.continue_from([], self.record.sandbox_id)
        self.record.cells = []
        self.record.points = []
        while self._marks:
            self._marks.popitem()[1].release()
        self.keep()

    def move(self, **options: Unpack[SandboxOptions]) -> None:
        """Goes on in a new sandbox with other options. If that fails, the old one stays."""
        self._workspace.save()
        self.report_losses()
        twin = self._workspace.box.fork(**options)
        twin.take_written()
        if self._session:
            self._session.move_to(twin)
        self._workspace.lease.renew(twin)
        self._restarts = 0
        self._marks.clear()
        self._conversation.continue_from(self.record.messages, self.record.sandbox_id)
        self.keep()

    def allow_hosts(self, hosts: list[str]) -> None:
        """Adds to the hosts that code may reach. With no gateway of its own to widen, the session moves."""
        core = self._workspace.box.core
        listed = [*(core.options["network"] or ()), *hosts]
        if not core.network.gateway:
            return self.move(network=listed)
        core.network.gateway.allow(hosts)
        core.options["network"] = listed
        self._conversation.continue_from(self._conversation.messages(), self.record.sandbox_id)

    def keep(self, with_record: bool = True) -> None:
        """Saves the chat as it is now, while the person reads and types."""
        self.report_losses()
        record = self.record
        box = self._workspace.box
        record.state = uuid.uuid4().hex
        record.messages = self._conversation.messages()
        record.packages = list(box.core.options["packages"])
        defaults = asdict(Limits())
        record.limits = {name: value for name, value in asdict(box.limits).items() if value != defaults[name]}
        if self._session:
            self._unwritten = {record.state: record.to_bytes()} if with_record else {}
            self._session.name_state(record.state)

    def flush(self) -> None:
        """Waits until the chat is kept. Raises SandboxError if it cannot be."""
        if not ((session := self._session) and session.box):
            return
        with contextlib.suppress(SandboxError):  # then the record is still unwritten, and is tried once more
            session.flush()
        # Whatever a save leaves out, such as a thread, may have changed the rest since.
        if self._unwritten or (not session.is_exact and session.stored.read_record()):
            self.keep()
            session.flush()

    def close(self) -> None:
        """Stops saving, so that the sandbox closes whether or not its state was saved."""
        if self._session:
            self._session.let_go()

    def report_losses(self) -> bool:
        """Tells the person and the model what the sandbox has lost. Returns whether it was started anew."""
        box = self._workspace.box
        self._tell(box.take_notes())
        if self._restarts == box.restarts:
            return False
        self._restarts = box.restarts
        # The shares must be those of the state that came back, or /apply would pass its loss on.
        kept = (
            ChatRecord.of(self._session.stored)
            if self._session and not self._session.has_fallen_back
            else None
        )
        if kept:
            self.record.shares = kept.shares
        forget_lost(box, self.record.shares, only_absent=kept is not None)
        return True

    def _session_in(self, stored: StoredConversation) -> StoredSession[Sandbox]:
        session = StoredSession[Sandbox](stored, falls_back=True, after_save=self._write_record)
        session.watches_helpers = False  # the chat's own helpers change nothing
        return session

    def _resume(self, session: StoredSession[Sandbox]) -> list[str]:
        """Wakes at the chat's state, or at the latest whole one before it. Gives notes on what differs."""
        record = self.record
        stored = session.stored
        head = stored.head_if_readable()
        exact = stored.find(record.state)
        if self._wake(session, exact or session.find(record.state)):
            if not exact:
                forget_lost(self._workspace.box, record.shares)
                return ["The chat ended while it was being saved, so the sandbox may be a step ahead of it."]
            return [] if head in (None, exact) else ["What an unfinished turn did after this one is gone."]
        for count, point in reversed(list(enumerate(record.points))):
            if self._wake(session, stored.find(point.state)):
                del record.points[count:], record.shares[point.shares :]
                forget_lost(self._workspace.box, record.shares)
                return [
                    "The chat's latest state is damaged, so the variables and files are as they were before "
                    f"this turn: {point.label[:200]!r}. What that and later turns did is gone."
                ]
        note("the chat's variables and files are gone from the store; only its messages are back")
        record.sandbox_id = uuid.uuid4().hex
        record.shares = []
        record.points = []
        return []

    def _wake(self, session: StoredSession[Sandbox], state: Head | None) -> bool:
        if not (state and session.stored.is_whole(state)):
            return False
        try:
            session.wake(self._workspace.box, state)
        except StateDamaged:
            self._workspace.lease.renew()
            return False
        self._workspace.box.take_written()
        return True

    def _write_record(self) -> None:
        """Writes the chat's record once its state is saved, so that a kill leaves a whole turn."""
        assert self._session
        unwritten = self._unwritten
        if data := unwritten.get(self._session.state):
            self._session.stored.write_record(data)
            unwritten.clear()

    def _go_back_to(self, state: str) -> None:
        if mark := self._marks.pop(state, None):
            try:
                with contextlib.suppress(SandboxError):  # the sandbox was started anew since
                    return self._workspace.box.rewind(mark)
            finally:
                mark.release()
        if not (self._session and (found := self._session.stored.find(state))):
            raise CommandError("the state before that is no longer kept, so nothing was undone")
        self._session.go_to(found, discards=True)

    def _tell(self, notes: list[str]) -> None:
        for each in notes:
            note(each)
        if notes:
            self._conversation.tell("\n".join(f"[sandcell] {each}" for each in notes))
