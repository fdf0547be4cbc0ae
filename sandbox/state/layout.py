"""The files of a store.

Format 2, where a name is the SHA-256 of a block's bytes, of a conversation's id or of a state's id:

    sandcell-store                         the format's number
    size                                   about how many bytes are in use, and were after the last collection
    blocks/NAME                            pieces of files and variables, and each state's index of them
    conversations/NAME/head                the latest state's id and the name of its index, as JSON
    conversations/NAME/states/NAME         the name of that state's index
    conversations/NAME/unsaved             what has happened since the latest state; see unsaved.py
    conversations/NAME/pins                the blocks of a save or a restore that is under way
    conversations/NAME/copy/               a copy that is being made, before it becomes another conversation
    conversations/NAME/record              whatever the conversation's owner keeps with it
    conversations/NAME/keys                a server's idempotency keys; see server/http/keys.py
    locks/

A block, a head, a state and a record each appear by a rename, after all that they name, so a kill leaves each
state whole or absent. Format 1 had no `unsaved` and one number in `size`, and becomes format 2 as it is.
"""

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from .. import atomic
from ..host import saved

FORMAT = 2
NAME = re.compile("[0-9a-f]{64}")


class Head(NamedTuple):
    """A stored state: its id, and the name of the block that holds its index."""

    state: str
    index_name: str


def read_head(folder: Path) -> Head | None:
    """Gives a conversation's latest state, or None if it has none. Raises StateDamaged or OSError."""
    if (data := read(folder / "head")) is None:
        return None
    with contextlib.suppress(ValueError):
        match json.loads(data):
            case {"state": str(state), "index": str(index_name)}:
                return Head(state, index_name)
    raise saved.damaged("the store's note of its latest state cannot be read")


def write_head(folder: Path, head: Head) -> None:
    atomic.write(folder / "head", json.dumps({"state": head.state, "index": head.index_name}).encode())


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def named(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in os.listdir(folder) if NAME.fullmatch(name)]
    except FileNotFoundError:
        return []


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def overwrite(path: Path, data: bytes) -> None:
    """Writes over the start of a file, which takes no new room on a full disk."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)
    try:
        os.write(descriptor, data)
    finally:
        os.close(descriptor)


def private(path: str, flags: int) -> int:
    """An opener for a file that only its owner may read."""
    return os.open(path, flags, 0o600)
