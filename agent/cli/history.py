"""A chat's past: keeping it, bringing it back, and going back in it."""

import contextlib
import itertools
import os
import uuid
from argparse import Namespace
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Unpack

from sandbox import Limits, Mark, SandboxError, SandboxOptions

from ..sessions.background import in_background
from ..sessions.store import Store, StoredConversation
from .arguments import LIMITS
from .record import Point, Record, chat_store, newest_first, no_such_chat
from .report import CommandError, describe, note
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
        self.record, self._stored = record, stored
        self._workspace, self._conversation = workspace, conversation
        self._marks: dict[str, Mark] = {}
        self._saving: Future[None] | None = None

    def begin(self) -> None:
        """Brings a kept chat back. Raises SandboxError if its state does not fit the limits."""
        record, missing = self.record, dict[str, str]()
        is_resumed = bool(record.state)
        if self._stored and (found := self._stored.find(record.state)) and self._stored.is_whole(found):
            missing |= self._stored.restore(self._workspace.box, found)
            self._workspace.box.take_written()
        elif is_resumed:
            note("the chat's variables and files are gone from the store; only its messages are back")
            record.sandbox_id, record.shares, record.points = uuid.uuid4().hex, [], []
        self._conversation.go_on_from(record.messages, record.sandbox_id)
        self._tell_of(missing)
        self.keep(with_record=is_resumed)

    @contextlib.contextmanager
    def turn(self, label: str) -> Iterator[None]:
        """Around whatever changes the messages or the sandbox, so that `undo` can take it back."""
        self.wait()
        record = self.record
        point = Point(label, record.state, len(record.messages), len(record.cells), len(record.shares))
        while len(self._marks) >= (_MARKS if self._stored else _MARKS_WITHOUT_STORE):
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
        self.wait()
        if not self.record.points:
            raise CommandError("there is nothing to undo")
        record, point, box = self.record, self.record.points[-1], self._workspace.box
        self._workspace.save()
        missing = self._go_back_to(point.state)
        box.take_written()  # each was saved when it was made
        del record.points[-1], record.cells[point.cells :], record.shares[point.shares :]
        self._conversation.go_on_from(record.messages[: point.messages], record.sandbox_id)
        self._tell_of(missing)
        self.keep()
        return point.label

    def reset(self) -> None:
        self.wait()
        self._workspace.box.reset()
        self._conversation.go_on_from([], self.record.sandbox_id)
        self.record.cells, self.record.points = [], []
        while self._marks:
            self._marks.popitem()[1].release()
        self.keep()

    def move(self, **options: Unpack[SandboxOptions]) -> None:
        """Goes on in a new sandbox with other options. If that fails, the old one stays."""
        self.wait()
        self._workspace.save()
        twin = self._workspace.box.fork(**options)
        twin.take_written()
        self._workspace.lease.renew(twin)
        self._marks.clear()
        self.record.packages = list(options.get("packages", self.record.packages))
        self._conversation.go_on_from(self.record.messages, self.record.sandbox_id)
        self._tell_of(twin.missing)
        self.keep()

    def keep(self, with_record: bool = True) -> None:
        """Saves the chat as it is now, while the person reads and types."""
        self.wait()
        record, box, stored = self.record, self._workspace.box, self._stored
        record.state, record.messages = uuid.uuid4().hex, self._conversation.messages()
        defaults = asdict(Limits())
        record.limits = {name: value for name, value in asdict(box.limits).items() if value != defaults[name]}
        if stored:
            state, data = record.state, record.to_bytes()

            def save() -> None:
                stored.save(box, state)
                if with_record:  # after its state, so that a kill leaves the turn before whole
                    stored.write_record(data)

            self._saving = in_background(save)

    def wait(self) -> None:
        if self._saving and (error := self._saving.exception()):
            note(f"the chat's latest turn was not kept: {describe(error)}")
        self._saving = None

    def _go_back_to(self, state: str) -> Mapping[str, str]:
        if mark := self._marks.pop(state, None):
            try:
                with contextlib.suppress(SandboxError):  # the sandbox was started anew since
                    self._workspace.box.rewind(mark)
                    return {}
            finally:
                mark.release()
        if not (self._stored and (found := self._stored.find(state))):
            raise CommandError("the state before that is no longer kept, so nothing was undone")
        return self._stored.restore(self._workspace.box, found)

    def _tell_of(self, missing: Mapping[str, str]) -> None:
        for name, reason in missing.items():
            note(f"the variable {name} did not come along: {reason}")
        if missing:
            self._conversation.tell_of_lost(missing)
