"""Writing, reading and listing files. Each request is answered by the message after it, Done or Failed."""

from collections.abc import Mapping, Sequence

from ..records import Record
from .base import Message
from .calls import TerminalState

LONGEST_PATH = 3000  # bytes from the root, so that there is room to name what lies just below it


class Piece(Record):
    """A folder, or `size` bytes of a file. With a mode and times, it may replace a read-only file."""

    path: str
    offset: int = 0
    size: int = 0
    whole_size: int = 0  # with one, the file changes only when that many bytes have come
    is_folder: bool = False
    target: str | None = None  # with one, it is a symbolic link
    same_as: str | None = None  # with one, it is a hard link to that path
    root: int = 0  # which of the writable folders the paths start from; the first is the workspace
    mode: int | None = None
    accessed_ns: int = 0
    modified_ns: int = 0


class WriteFiles(Message):
    """Writes pieces, whose bytes are its payload, one after another. With none, it gives up a transfer."""

    pieces: Sequence[Piece]
    at_once: bool = False  # the running call waits for a host function, which is the writer
    needs: int = 0  # the room for the whole transfer, which its first frame claims
    replaces: Sequence[str] = ()


class ReadFile(Message):
    path: str
    offset: int
    size: int


class FileData(Message):
    whole_size: int


class ListFiles(Message):
    pass


class FileList(Message):
    sizes: Mapping[str, int]


class TakeUnreported(Message):
    pass


class Unreported(Message):
    """Changed files that no CallEnded has named."""

    paths: Sequence[str]
    more: bool


class ListTree(Message):
    """Asks for a page of a writable folder's entries, from the path after `after`."""

    after: str
    root: int = 0  # as in a Piece


class TreeEntry(Record):
    path: str
    mode: int
    size: int
    modified_ns: int
    target: str | None = None
    inode: int = 0  # only of a file that has several names
    stamp: str = ""  # while it stays the same, so does the content; empty if that cannot be said


class TreeList(Message):
    entries: Sequence[TreeEntry]
    more: bool
    terminal: TerminalState


class ReadPieces(Message):
    """Reads many pieces at once. Answered by FileData, with their bytes one after another."""

    pieces: Sequence[Piece]
