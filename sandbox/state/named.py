"""What `Sandbox(name=, store=)` adds to the life cycle: one opener at a time, and `files=` on a reopening.

Its record is one JSON object, in format 1: {"named_session": 1, "id": ID, "shared": {NAME: STAMP}}. A name is
that of a shared file or folder in the workspace, and its stamp changes with the host's sizes and times.
It may also have "installed": the requirements that `install` added and that the saved state has no copy of.
"""

import contextlib
import dataclasses
import json
import os
import stat
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from ..errors import SandboxBusy, SandboxError, UsageError
from ..host.connection import Connection
from ..host.pending import PendingNotes
from ..host.sharing import HostPath, Share
from ..packages import requirements
from ..plan import Plan
from . import layout
from .session import Storable, StoredSession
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
            raise ValueError(
                "name= and store= go together: a session is kept under its name in that folder. "
                "With url= in place of store=, the server keeps it."
            )
        if not isinstance(name, str) or not name:
            raise ValueError(f"name must be text that is not empty, not {name!r}.")
        self.name = name
        self.store = store if isinstance(store, Store) else Store(store)
        self.stored = self.store.conversation(name)
        try:
            self.stored.lock()
        except SandboxBusy:
            raise SandboxBusy(
                f"The session {name!r} in {self.store.folder} is open elsewhere. Close it there first."
            ) from None
        try:
            self.had_a_state = self.stored.head_if_readable() is not None
            self._record = self._read_record()
        except BaseException:
            self.release()
            raise
        self.existed = self.had_a_state or bool(self._record)
        self.id = str(self._record.get("id") or os.urandom(16).hex())
        self._stamps: dict[str, str] = dict(self._record.get("shared", {}))
        self._installed: list[str] = list(self._record.get("installed", ()))
        self._unsaved_stamps: dict[int, dict[str, str]] = {}  # by the sandbox's restarts, as each loses them

    def with_installed(self, plan: Plan) -> Plan:
        """Returns the plan with the packages that were installed into the session. Raises ValueError."""
        if not self._installed:
            return plan
        packages = requirements.merged(requirements.checked(self._installed), plan.spec.packages)
        spec = dataclasses.replace(plan.spec, packages=packages)
        return dataclasses.replace(plan, spec=spec, options=plan.options | {"packages": packages})

    def taken(self) -> SandboxError:
        return UsageError(f"There is a session named {self.name!r} already. Delete it first.")

    def release(self) -> None:
        self.stored.unlock()

    def wake(self, box: Storable, share: Share) -> None:
        """Brings the session back in `box`, and leaves in `share` only the files that are new to it."""
        connection = box.core.connection
        connection.live_packages.installed = list(self._installed)
        files = box.core.files
        files.on_shared.append(lambda share: self._note_shared(share, connection.restarts))
        session = StoredSession[Storable](
            self.stored, falls_back=False, after_save=lambda: self._write_record(connection)
        )
        session.wake(box)
        if not self.existed:  # so that it is found again, with its id, even if it never changes
            self._write_record(connection)
        if share.items:
            self._stamps |= narrow(share, files.sizes(), self._stamps, connection)

    def _note_shared(self, share: Share, restarts: int) -> None:
        self._unsaved_stamps.setdefault(restarts, {}).update(stamps_of(share))

    def _write_record(self, connection: Connection) -> None:
        """Stores the id, the stamps and what was installed.

        Call it after a save, so that no stamp stands for files that a kill has lost.
        """
        self._stamps |= self._unsaved_stamps.get(connection.restarts, {})
        self._unsaved_stamps.clear()
        record = {_VERSION_KEY: VERSION, "id": self.id, "shared": dict(self._stamps)}
        if installed := connection.live_packages.built_in():
            record["installed"] = installed
        if record != self._record or self.stored.read_record() is None:
            self.stored.write_record(json.dumps(record).encode())
            self._record = record

    def _read_record(self) -> dict[str, Any]:
        if (data := self.stored.read_record()) is None:
            return {}
        with contextlib.suppress(ValueError):
            match json.loads(data):
                case {"named_session": int(version), "shared": dict()} as record if version == VERSION:
                    return dict(record)
                case dict():
                    raise UsageError(
                        f"{self.name!r} in {self.store.folder} is a chat, or is from a newer Sandcell."
                    )
        return {}  # it is damaged, and only told which files had been shared


def require_free(name: str, store: Store | HostPath) -> None:
    """Raises UsageError if the store has a session of that name."""
    session = NamedSession(name, store)
    session.release()
    if session.had_a_state:
        raise session.taken()


def narrow(
    share: Share, present: Collection[str], known: Mapping[str, str], connection: Connection
) -> dict[str, str]:
    """Leaves in `share` only what the session has never had. What it has changed or deleted stays so.

    `present` is the paths in the workspace, and `known` the stored stamps. The next result names what the
    host has changed since. Returns the new stamps of those, to be stored so that this is told once.
    """
    stamps = stamps_of(share)
    had = {path.partition("/")[0] for path in present} | known.keys()
    changed = {name: stamp for name, stamp in stamps.items() if known.get(name, stamp) != stamp}
    share.names = [name for name in share.names if name not in had]
    share.items = [item for item in share.items if item.name.partition("/")[0] not in had]
    if changed:
        note = "These have changed on the host since they were shared: " + ", ".join(sorted(changed))
        connection.pending.add(PendingNotes(notes=[note[:1000]]))
    return changed


def stamps_of(share: Share) -> dict[str, str]:
    facts: defaultdict[str, list[object]] = defaultdict(list)
    for item in share.items:
        is_folder = stat.S_ISDIR(item.status.st_mode)
        fact = item.name if is_folder else (item.name, item.status.st_size, item.status.st_mtime_ns)
        facts[item.name.partition("/")[0]].append(fact)
    return {name: layout.digest(ascii(sorted(each, key=str)))[:16] for name, each in facts.items()}
