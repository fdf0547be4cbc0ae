"""What `Sandbox(name=, store=)` adds to the life cycle: one opener at a time, and `files=` on a reopening.

Its record is one JSON object, in format 1: {"named_session": 1, "shared": {NAME: STAMP}}. A name is that of a
shared file or folder in the workspace, and its stamp changes with the sizes and times of the host's files.
"""

import contextlib
import json
import stat
from collections import defaultdict
from collections.abc import Collection

from ..errors import SandboxBusy, SandboxError
from ..host.sharing import HostPath, Share
from . import layout
from .store import Store

VERSION = 1
_VERSION_KEY = "named_session"


class NamedSession:
    """Holds the session's lock until `release`.

    Raises:
        SandboxBusy: it is open elsewhere.
        SandboxError, TypeError, ValueError: the name or the store cannot be used.
    """

    def __init__(self, name: str | None, store: Store | HostPath | None) -> None:
        if name is None or store is None:
            raise ValueError("name= and store= go together: a session is kept under its name in that folder.")
        if not isinstance(name, str) or not name:
            raise ValueError(f"name must be text that is not empty, not {name!r}.")
        self.name, self.store = name, store if isinstance(store, Store) else Store(store)
        self.stored = self.store.conversation(name)
        try:
            self.stored.lock()
        except SandboxBusy:
            raise SandboxBusy(
                f"The session {name!r} in {self.store.folder} is open elsewhere. Close it there first."
            ) from None
        try:
            self.had_a_state = self.stored.head_if_readable() is not None
            self._stamps = self._read_stamps()
        except BaseException:
            self.release()
            raise
        self._written = dict(self._stamps)

    def release(self) -> None:
        self.stored.unlock()

    def narrow(self, share: Share, present: Collection[str]) -> list[str]:
        """Leaves in `share` only what the session has never had. Gives the names that the host has changed.

        `present` is the paths in the workspace. What the session has changed or deleted stays so.
        """
        stamps = _stamps_of(share)
        had = {path.partition("/")[0] for path in present} | self._stamps.keys()
        changed = [
            name for name in stamps.keys() & had if self._stamps.get(name, stamps[name]) != stamps[name]
        ]
        share.names = [name for name in share.names if name not in had]
        share.items = [item for item in share.items if item.name.partition("/")[0] not in had]
        self._stamps |= stamps
        return sorted(changed)

    def write_record(self) -> None:
        """Call it after a save, so that no stamp stands for files that a kill has lost."""
        if self._stamps != self._written:
            self.stored.write_record(json.dumps({_VERSION_KEY: VERSION, "shared": self._stamps}).encode())
            self._written = dict(self._stamps)

    def _read_stamps(self) -> dict[str, str]:
        if (data := self.stored.read_record()) is None:
            return {}
        with contextlib.suppress(ValueError):
            match json.loads(data):
                case {"named_session": int(version), "shared": dict(stamps)} if version == VERSION:
                    return stamps
                case dict():
                    raise SandboxError(
                        f"{self.name!r} in {self.store.folder} is a chat, or is from a newer Sandcell."
                    )
        return {}  # it is damaged, and only told which files had been shared


def _stamps_of(share: Share) -> dict[str, str]:
    facts: defaultdict[str, list[object]] = defaultdict(list)
    for item in share.items:
        is_folder = stat.S_ISDIR(item.status.st_mode)
        fact = item.name if is_folder else (item.name, item.status.st_size, item.status.st_mtime_ns)
        facts[item.name.partition("/")[0]].append(fact)
    return {name: layout.digest(ascii(sorted(each, key=str)))[:16] for name, each in facts.items()}
