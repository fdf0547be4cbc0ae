"""A saved session: an index that the host checks, and blocks that it never opens.

docs/sessions.md has the format. A change to the records' names or fields needs a new VERSION.
"""

import hashlib
import json
import stat
from collections.abc import Mapping, Sequence
from typing import Protocol

from ..errors import LimitExceeded, NewerFormat, RestoreFailed, StateDamaged
from ..limits import Limits
from ..wire.messages import BLOCK_SIZE, TerminalState
from ..wire.records import Record, as_json, checked
from .observation import is_plain_path
from .sharing import disk_cost

VERSION = 3
MAX_INDEX_BYTES = 128 << 20
_LONGEST_PATH = 3000


class Blocks(Protocol):
    """Where blocks are kept. Each has at most 4 MB, and is named by its SHA-256."""

    def has(self, name: str) -> bool: ...

    def put(self, name: str, data: bytes) -> None:
        """Stores a block that is not there yet."""

    def get(self, name: str) -> bytes:
        """Returns a block.

        Raises KeyError or FileNotFoundError if it is not there, and OSError if it cannot be read now.
        """


class SavedBytes(Record):
    size: int
    blocks: Sequence[str]


class SavedEntry(Record):
    path: str  # relative to its folder
    mode: int  # with its kind: a file, a folder or a symbolic link
    modified_ns: int
    content: SavedBytes | None = None
    target: str | None = None
    same_as: str | None = None  # an earlier file, to which this one is a hard link


class SavedState(Record):
    version: int
    entries: Sequence[SavedEntry]
    names: Sequence[str]  # of the variables
    streams: Sequence[SavedBytes]  # the pickles, their plan, then each buffer that they refer to
    missing: Mapping[str, str]
    path: Sequence[str]  # in format 1: what snippets added to sys.path
    terminal: TerminalState
    withheld: Sequence[str]
    memory_mb: int = 0  # the limit that it was saved under, if that is known
    already_missing: Sequence[str] = ()  # those of `missing` that an earlier restore had lost
    left_out: Sequence[str] = ()  # what else the session had and this state lacks, such as "2 threads"
    temporary: Sequence[SavedEntry] = ()  # as `entries`, of /tmp
    shared_memory: Sequence[SavedEntry] = ()  # of /dev/shm
    jobs: Sequence[str] = ()  # the commands that were running as jobs, which no state can hold
    libraries: Sequence[str] = ()  # from format 3: those that a template may import ahead


def is_exact(state: SavedState) -> bool:
    """Says whether the state holds all that the session had when it was saved."""
    return not (state.left_out or state.jobs) and state.missing.keys() <= set(state.already_missing)


def to_bytes(state: SavedState) -> bytes:
    return json.dumps(state, default=as_json, separators=(",", ":")).encode()


def from_bytes(data: bytes) -> SavedState:
    """Reads a state's index. Raises StateDamaged or NewerFormat."""
    try:
        match document := json.loads(data):
            case {"version": int(version)} if version > VERSION:
                raise NewerFormat(
                    f"The saved session has format {version}, newer than {VERSION}. Upgrade Sandcell."
                )
        state: SavedState = checked(document, SavedState)
    except (ValueError, RecursionError):
        raise damaged("its index cannot be read") from None
    check(state)
    return state


def block_names(state: SavedState) -> set[str]:
    return {name for content in contents(state) for name in content.blocks}


def name_of(block: bytes) -> str:
    return hashlib.sha256(block).hexdigest()


def fetch(blocks: Blocks, name: str) -> bytes:
    """Returns a block, checked against its name. Raises StateDamaged, or RestoreFailed if that may pass."""
    try:
        if name_of(data := blocks.get(name)) == name:
            return data
    except (KeyError, FileNotFoundError):
        pass
    except OSError as error:
        raise RestoreFailed(f"The saved session cannot be read now ({error}). Try again.") from None
    raise damaged("a block is missing, or is not what was saved")


def damaged(how: str) -> StateDamaged:
    return StateDamaged(f"The saved session is damaged: {how}.")


def check(state: SavedState) -> None:
    """Raises StateDamaged unless every path stays in its folder, and every size and name is possible."""
    if not 1 <= state.version <= VERSION:
        raise damaged("its format is not known")
    for tree in trees(state):
        _check_tree(tree)
    for content in contents(state):
        if not len(content.blocks) <= content.size <= len(content.blocks) * BLOCK_SIZE:
            raise damaged("a size does not fit its blocks")
    if not all(len(name) == 64 and not name.strip("0123456789abcdef") for name in block_names(state)):
        raise damaged("a block's name is no hash")
    if not all(map(str.isidentifier, [*state.names, *state.missing])) or (state.names and not state.streams):
        raise damaged("its variables are not listed rightly")


def _check_tree(entries: Sequence[SavedEntry]) -> None:
    folders = {""}
    paths = set()
    files: dict[str | None, SavedBytes] = {}
    for entry in entries:
        plain = is_plain_path(entry.path) and len(entry.path) <= _LONGEST_PATH and entry.path not in paths
        if not plain or entry.path.rpartition("/")[0] not in folders:
            raise damaged(f"the path {entry.path[:100]!a} does not lie in the workspace")
        kind = stat.S_IFREG if entry.content else stat.S_IFDIR if entry.target is None else stat.S_IFLNK
        sound = "\0" not in (entry.target or "") and abs(entry.modified_ns) < 1 << 63
        if not (sound and 0 <= entry.mode < 1 << 16 and stat.S_IFMT(entry.mode) == kind):
            raise damaged(f"{entry.path[:100]!a} is no file, folder or link")
        if entry.same_as is not None and (not entry.content or files.get(entry.same_as) != entry.content):
            raise damaged(f"{entry.path[:100]!a} is linked to no file like it")
        if entry.content:
            files[entry.path] = entry.content
        paths.add(entry.path)
        folders.update([entry.path] if kind == stat.S_IFDIR else [])


def require_room(state: SavedState, limits: Limits) -> None:
    disk = sum(disk_cost(entry.content.size if entry.content else 0) for entry in all_entries(state))
    memory = sum(stream.size for stream in state.streams)
    for what, size, name in ("files", disk, "disk_mb"), ("variables", memory, "memory_mb"):
        if size > (limit := getattr(limits, name)) << 20:
            raise LimitExceeded(
                f"The saved session's {what} take {(size >> 20) + 1:,} MB, and {name} is {limit:,}. Raise it."
            )


def trees(state: SavedState) -> list[Sequence[SavedEntry]]:
    """Returns the entries of each writable folder, in the guest's order."""
    return [state.entries, state.temporary, state.shared_memory]


def all_entries(state: SavedState) -> list[SavedEntry]:
    return [entry for tree in trees(state) for entry in tree]


def contents(state: SavedState) -> list[SavedBytes]:
    return [*state.streams, *(entry.content for entry in all_entries(state) if entry.content)]
