"""Holds the open chat's place in the store against other processes, and moves that hold to a branch."""

import contextlib
import dataclasses
import shlex
from collections.abc import Iterator

from sandbox import Store
from sandbox.state.conversation import StoredConversation
from sandbox.state.copying import copy_conversation

from .record import ChatRecord
from .report import CommandError

_MAX_NAME_CHARS = 200


class HeldChat:
    """The lock on one chat, from its making until `release`. Raises CommandError if the chat is open."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self.stored = self._locked(name)

    def read_record(self) -> bytes | None:
        return self.stored.read_record()

    def release(self) -> None:
        _release(self.stored)

    @contextlib.contextmanager
    def branching(self, record: ChatRecord, name: str) -> Iterator[StoredConversation]:
        """Yields a copy of the saved chat under a new name. If the block ends well, the hold moves to it."""
        if not name.isprintable() or name[:1] in ("", "-") or len(name) > _MAX_NAME_CHARS:
            raise CommandError(
                f"a chat's name has 1 to {_MAX_NAME_CHARS} printable characters, and does not start with -"
            )
        if name == record.name:
            raise CommandError(f"this chat is named {name}; a branch needs another name")
        other = self._locked(name)
        try:
            if other.read_record() is not None:
                raise name_taken(name)
            copy_conversation(self.stored, other, dataclasses.replace(record, name=name).to_bytes())
            yield other
            self.stored, other = other, self.stored
        finally:
            _release(other)

    def _locked(self, name: str) -> StoredConversation:
        stored = self._store.conversation(name)
        if stored.is_in_use():
            raise CommandError(f"the chat {name} is open elsewhere")
        stored.lock()
        return stored


def name_taken(name: str) -> CommandError:
    return CommandError(f"there is a chat named {name} already; --resume {shlex.quote(name)} brings it back")


def _release(stored: StoredConversation) -> None:
    try:
        if stored.read_record() is None:  # nothing was said
            stored.delete()
    finally:
        stored.unlock()
