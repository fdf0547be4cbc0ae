"""Moves files through the channel, in pieces, so that size costs no memory."""

import contextlib
import errno
import functools
import io
import itertools
import logging
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

from ..errors import BadShare, LimitExceeded, SandboxError
from ..text import printable
from ..wire.git_paths import is_in_git
from ..wire.messages import Done, FileData, Message, Piece, ReadFile, WriteFiles
from .observation import is_plain_path
from .sharing import Item, disk_cost

_PIECE = 1 << 20  # small enough to stay in the processor's cache from one copy to the next
_PIECES_A_FRAME = 200
_MAX_REPLACED = 1000
MAX_SAVED = 10_000
_GITS_HEAD = re.compile(rb"ref:|[0-9a-fA-F]{40}")
_UNSAFE_IN_A_NAME = re.compile(r'[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\\:*?"<>|]')


Reply = TypeVar("Reply", bound=Message)


Sized = TypeVar("Sized")


class AskAll(Protocol):
    def __call__(
        self, requests: Iterable[Message], expected: type[Reply], /
    ) -> Iterator[Reply | OSError]: ...


def sound(reply: Reply | OSError) -> Reply:
    if isinstance(reply, OSError):
        raise reply
    return reply


def only(replies: Iterator[Reply | OSError]) -> Reply:
    (reply,) = replies
    return sound(reply)


def framefuls(items: Iterable[Sized], size_of: Callable[[Sized], int]) -> Iterator[list[Sized]]:
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= _PIECE or len(batch) == _PIECES_A_FRAME:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


class Transfer:
    def __init__(self, ask_all: AskAll, disk_mb: int, at_once: bool = False) -> None:
        """`at_once`: what it writes does not wait for the running call."""
        self._ask_all = ask_all
        self._disk_mb = disk_mb
        self._at_once = at_once

    def write(self, path: str, data: bytes) -> None:
        self.write_from(path, io.BytesIO(data))

    def write_from(self, path: str, source: BinaryIO) -> None:
        size = source.seek(0, os.SEEK_END)
        source.seek(0)
        self.send(_pieces(path, source, None), {path: size})

    def copy_in(self, items: list[Item]) -> None:
        def pieces() -> Iterator[tuple[Piece, bytes]]:
            for item in items:
                if item.target is not None:
                    yield _stamped(Piece(path=item.name, target=item.target), item.status), b""
                elif item.is_folder:
                    if not item.status.st_mode & stat.S_IWUSR:  # an earlier copy is read-only too
                        yield Piece(path=item.name, is_folder=True, mode=stat.S_IRWXU), b""
                elif item.name not in item.made:
                    with open(item.source, "rb") as file:
                        yield from _pieces(item.name, file, item.status)
                for name, content in item.made.items():
                    yield from _pieces(name, io.BytesIO(content), None)
            # Folders come last: a file put into one would change its time, and it may be read-only.
            for item in reversed(items):
                if item.is_folder:
                    yield _stamped(Piece(path=item.name, is_folder=True), item.status), b""

        sizes = {item.name: item.size for item in items}
        sizes |= {name: len(content) for item in items for name, content in item.made.items()}
        try:
            self.send(pieces(), sizes)
        except OSError as error:
            raise BadShare(f"Cannot share {error.filename or 'the files'}: {error.strerror}") from None

    def read(self, path: str, head: int | None = None) -> Iterator[bytes]:
        return self._read_on(path, only(self._ask_all([self._request(path, 0, head)], FileData)), head)

    def read_whole(self, path: str, head: int | None = None) -> bytes:
        whole = io.BytesIO()  # it grows in place, where a join would take twice the memory
        whole.writelines(self.read(path, head))
        return whole.getvalue()

    def save(self, paths: Iterable[str], folder: Path) -> list[Path]:
        paths = list(dict.fromkeys(paths))
        if len(paths) > MAX_SAVED:
            raise LimitExceeded(f"At most {MAX_SAVED:,} files are saved at once. Pack them into an archive.")
        if odd := [path for path in paths if not is_plain_path(path)]:
            raise ValueError(f"{odd[0]!r} is not a path relative to the workspace")
        if in_git := list(filter(is_in_git, paths)):
            logging.getLogger("sandcell").warning(
                "Not saved, as nothing in .git is: %s", printable(in_git[0])
            )
            paths = [path for path in paths if not is_in_git(path)]
        saved = []
        room = self._disk_mb << 20
        place_for = functools.cache(functools.partial(_make_folder, folder))
        firsts = self._ask_all((self._request(path, 0) for path in paths), FileData)
        for path, reply in zip(paths, firsts, strict=True):
            try:
                first = next(pieces := self._read_on(path, sound(reply)))
            except OSError as error:  # one bad file must not cost the others
                if error.errno != errno.ENOENT:
                    logging.getLogger("sandcell").warning(
                        "Not saved: %s: %s", printable(path), error.strerror
                    )
                continue
            inner, _, name = _UNSAFE_IN_A_NAME.sub("_", path).rpartition("/")
            if name.upper().rstrip(". ") == "HEAD" and _GITS_HEAD.match(first):
                name = "HEAD.txt"  # or git would take the folder for a repository, and obey its `config`
            target, file = _create(place_for(inner) / name)
            try:
                with file:
                    for piece in itertools.chain([first], pieces):
                        if (room := room - len(piece)) < 0:
                            raise LimitExceeded(f"The files to save exceed disk_mb, {self._disk_mb} MB.")
                        file.write(piece)
            except BaseException:
                target.unlink()  # half a file would pass for the whole
                raise
            saved.append(target)
        return saved

    def send(self, pieces: Iterator[tuple[Piece, bytes]], sizes: dict[str, int]) -> None:
        # Room is checked before the first byte, so that a refusal leaves an older file whole.
        needs = sum(map(disk_cost, sizes.values()))
        replaces = list(sizes) if len(sizes) <= _MAX_REPLACED else []
        frames = (
            self._frame([piece for piece, _ in batch], b"".join(data for _, data in batch))
            for batch in framefuls(pieces, lambda each: len(each[1]))
        )
        if not (first := next(frames, None)):
            return
        first.needs = needs
        first.replaces = replaces
        try:
            only(self._ask_all([first], Done))
            for reply in self._ask_all(frames, Done):
                sound(reply)
        except (OSError, KeyboardInterrupt):
            # Frames may be on their way still, and a read must not see the file change under it.
            with contextlib.suppress(OSError, SandboxError):
                only(self._ask_all([self._frame([], b"")], Done))
            raise

    def _frame(self, pieces: list[Piece], payload: bytes) -> WriteFiles:
        return WriteFiles(pieces=pieces, at_once=self._at_once, payload=payload)

    def _request(self, path: str, offset: int, head: int | None = None) -> ReadFile:
        return ReadFile(path=path, offset=offset, size=min(_PIECE, self._end(head) - offset))

    def _end(self, head: int | None) -> int:
        return self._disk_mb << 20 if head is None else head

    def _read_on(self, path: str, first: FileData, head: int | None = None) -> Iterator[bytes]:
        """Reads up to the first piece that is short, whatever size the sandbox claims."""
        end = self._end(head)
        requests = (self._request(path, offset, head) for offset in range(_PIECE, end, _PIECE))
        replies = itertools.chain([first], map(sound, self._ask_all(requests, FileData)))
        for number, reply in enumerate(replies):
            if head is None and reply.whole_size > end:
                raise OSError(errno.EFBIG, f"Larger than disk_mb, {self._disk_mb} MB", path)
            yield reply.payload[: min(_PIECE, end - number * _PIECE)]
            if len(reply.payload) < _PIECE:
                return


def _pieces(path: str, file: BinaryIO, status: os.stat_result | None) -> Iterator[tuple[Piece, bytes]]:
    """Yields a file's pieces. A file of many pieces is sent at the size that it has when it is begun."""
    data = file.read(_PIECE)
    offset = 0
    whole_size = max(file.seek(0, os.SEEK_END), _PIECE) if len(data) == _PIECE else 0
    while True:
        piece = Piece(path=path, offset=offset, size=len(data))
        if whole_size:
            piece.whole_size = whole_size
        yield _stamped(piece, status) if status else piece, data
        if (offset := offset + len(data)) >= whole_size:
            return
        file.seek(offset)
        if not (data := file.read(min(_PIECE, whole_size - offset))):
            raise OSError(errno.EIO, "It became shorter while it was read", path)


def _stamped(piece: Piece, status: os.stat_result) -> Piece:
    piece.mode = status.st_mode & 0o777
    piece.accessed_ns = status.st_atime_ns
    piece.modified_ns = status.st_mtime_ns
    return piece


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.stem[:60]}-{number}{path.suffix[:15]}")


def _make_folder(folder: Path, inner: str) -> Path:
    """Makes a folder on the host. No link is followed, and no file of the user's is taken for a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for step in filter(None, inner.split("/")):
        fit = (
            p
            for p in _numbered(folder / step)
            if not os.path.lexists(p) or (p.is_dir() and not p.is_symlink())
        )
        folder = next(fit)
        folder.mkdir(exist_ok=True)  # a step at a time, as `parents` recurses
    return folder


def _create(wanted: Path) -> tuple[Path, BinaryIO]:
    """Opens a new file. Nothing of the user's is replaced."""
    target = next(each for each in _numbered(wanted) if not os.path.lexists(each))
    return target, open(target, "xb")
