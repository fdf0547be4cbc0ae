"""Opens the store in which an agent's conversations sleep. In an event loop, that is put off."""

import asyncio
import threading

from sandbox import Store, forks
from sandbox.host.sharing import HostPath
from sandbox.state.conversation import StoredConversation


class Storage:
    """The user's store, or else a temporary one.

    Raises:
        SandboxError, ValueError: the folder cannot be used. Made in an event loop, it raises at `open`.
    """

    def __init__(self, given: Store | HostPath | None) -> None:
        self._given = given
        self._store = given if isinstance(given, Store) else None
        self._opening = threading.Lock()
        if given is not None and not _is_in_event_loop():
            self.open()
        forks.renew_in_children(self)

    def after_fork(self) -> None:
        """Leaves a temporary store to the parent."""
        self._opening = threading.Lock()
        if self._store and not self._store.lasting:
            self._store = self._given = None

    @property
    def is_open(self) -> bool:
        return self._store is not None

    def open(self) -> Store:
        with self._opening:
            if self._store is None:
                assert not isinstance(self._given, Store)
                self._store = Store.temporary() if self._given is None else Store(self._given)
            return self._store

    def conversation(self, thread: str) -> StoredConversation:
        return self.open().conversation(thread)

    def delete(self, thread: str) -> None:
        """Deletes a conversation. Raises SandboxBusy while another worker has it."""
        if self.is_open or self._given is not None:
            with (stored := self.conversation(thread)).locked():
                stored.delete()

    def discard(self, thread: str | None) -> None:
        """Removes one conversation or all, unless the store is a lasting one."""
        if self._store and not self._store.lasting:
            for stored in self._store.conversations() if thread is None else [self.conversation(thread)]:
                stored.delete()


class SharedStorage(Storage):
    """One kind of agent's part of a temporary store that lasts as long as the process."""

    _whole = Storage(None)

    def __init__(self, kind: str) -> None:
        super().__init__(None)
        self._kind = kind
        self._threads: set[str] = set()

    def open(self) -> Store:
        self._store = self._whole.open()
        return self._store

    def conversation(self, thread: str) -> StoredConversation:
        self._threads.add(thread)
        return super().conversation(f"{self._kind}\0{thread}")

    def delete(self, thread: str) -> None:
        self.open()
        super().delete(thread)

    def discard(self, thread: str | None) -> None:
        for each in list(self._threads) if thread is None else [thread]:
            self.conversation(each).delete()


def _is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
