"""The account of what a session's stored state lacks, from which the next process tells what a kill cost.

It is the file `unsaved` of a conversation: one line of JSON with the fields of `Unsaved`, in format 1. The
file is padded and rewritten in place, so that it needs no new room when the disk is full. If it cannot be
read, what came after the stored state is not known, and that is what is told.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from ..host.pending import Loss, PendingNotes
from ..wire.records import Record, as_json, checked
from . import layout

VERSION = 1
_PADDED = 4096
_MAX_LISTED = 10


class Unsaved(Record):
    version: int = VERSION
    count: int = 0  # of the changes since the stored state; -1 if that is not known
    changes: Sequence[str] = ()  # the first of them, each in a few words
    state: str = ""  # the latest id that was handed out, for which the stored state stands in after a kill
    # What an earlier restore lost, and no result has told yet:
    loss: Loss = "none"
    notes: Sequence[str] = ()
    missing: Mapping[str, str] = MappingProxyType({})

    def add_change(self, label: str) -> None:
        if label in self.changes[-1:] and self.count == len(self.changes):
            return
        self.count += 1
        if len(self.changes) < _MAX_LISTED:
            self.changes = [*self.changes, label]

    def pending(self) -> PendingNotes:
        return PendingNotes(self.loss, list(self.notes), dict(self.missing))

    def describe_changes(self) -> str:
        """Says which changes are gone, for a session that has come back without them."""
        if self.count < 0:
            return "Any change after it is gone."
        if not self.count:
            return "No finished change came after it."
        listed = "; ".join(self.changes)
        if self.count > len(self.changes):
            listed += f"; and the {self.count - len(self.changes):,} after those"
        return f"What came after it is gone: {listed}."


def read(folder: Path) -> Unsaved:
    """Reads a conversation's account. Raises OSError."""
    try:
        account: Unsaved = checked(json.loads((folder / "unsaved").read_bytes().split(b"\n")[0]), Unsaved)
    except FileNotFoundError:
        return Unsaved()
    except ValueError:
        return Unsaved(count=-1)
    return account


def write(folder: Path, account: Unsaved) -> None:
    """Writes the account, and never raises.

    A session must go on when its disk is full, and an empty file still tells of a loss.
    """
    data = json.dumps(as_json(account) | {"version": VERSION}).encode() + b"\n"
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        layout.overwrite(folder / "unsaved", data.ljust(_PADDED))
