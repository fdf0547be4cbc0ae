"""A folder that keeps the states of any number of sessions, for any number of processes."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

from ..errors import StoreUnusable, UsageError
from ..host.sharing import HostPath
from . import layout, unsaved
from .blocks import BlockStore
from .conversation import StoredConversation


class Store(BlockStore):
    """A folder of saved sessions. When it is full the oldest states go, but no session's latest.

    Raises:
        SandboxError: the folder cannot be used, or holds a store of a newer format.
    """

    def __init__(self, folder: HostPath, max_mb: float = 4096) -> None:
        if not max_mb > 0:
            raise ValueError(f"max_mb must be above 0, and is {max_mb!r}.")
        if folder == "":  # a variable that is not set must not mean the current folder
            raise ValueError("The store's folder is an empty path.")
        super().__init__(Path(folder).expanduser().absolute(), max_mb)
        try:
            self.prepare()
        except OSError as error:
            raise StoreUnusable(f"Cannot keep a store in {self.folder}: {error.strerror}.") from None

    @classmethod
    def temporary(cls) -> "Store":
        """Makes one that goes with this object or the process. Once full, it drops the oldest sessions."""
        store = cls(tempfile.mkdtemp(prefix="sandcell-store-"))
        store.lasting = store.keeps_latest = False
        weakref.finalize(store, _remove_if_ours, store.folder, os.getpid())
        return store

    def conversation(self, name: object) -> StoredConversation:
        return StoredConversation(self, self.folder / "conversations" / layout.digest(str(name)))

    def conversations(self) -> list[StoredConversation]:
        return [StoredConversation(self, path) for path in layout.named(self.folder / "conversations")]

    def delete(self, name: object) -> None:
        """Removes a session, by its name or its `thread_id`. Raises SandboxBusy while it is open."""
        conversation = self.conversation(name)
        with conversation.locked():
            conversation.delete()

    def revert(self, name: object, older_state: str) -> None:
        """Makes the state that a StateDamaged offered the session's latest. Its next result says so.

        Raises:
            SandboxError: the session is open, or has no whole state of that name.
        """
        conversation = self.conversation(name)
        with conversation.locked():
            older = next((each for each in conversation.whole_states() if each.name == older_state), None)
            if not older:
                raise UsageError(f"The session {str(name)!r} has no whole state named {older_state!r}.")
            unsaved.write(conversation.folder, unsaved.Unsaved(loss="some", notes=[older.note()]))
            conversation.move_head(older.head)


def _remove_if_ours(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker must not remove its parent's
        shutil.rmtree(folder, ignore_errors=True)
