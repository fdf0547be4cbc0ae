"""Moves files through the channel, in pieces, so that size costs no memory."""

import errno
import io
import itertools
import logging
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

from ..errors import SandboxError
from ..text import printable
from ..wire.messages import Done, FileData, Message, Piece, ReadFile, WriteFiles
from .observation import is_plain_path
from .sharing import Item, disk_cost

_PIECE = 4 << 20
_PIECES_A_FRAME = 1000
MOST_SAVED = 10_000
_UNSAFE_IN_A_NAME = re.compile(r'[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\\:*?"<>|]')


Reply = TypeVar("Reply", bound=Message)


class Ask(Protocol):
    def __call__(self, request: Message, expected: type[Reply], /) -> Reply: ...


class Transfer:
    def __init__(self, ask: Ask, disk_mb: int) -> None:
        self._ask, self._disk_mb = ask, disk_mb

    def write(self, path: str, data: bytes) -> None:
        self.send(_pieces(path, io.BytesIO(data), None), {path: len(data)})

    def copy_in(self, items: list[Item]) -> None:
        def pieces() -> Iterator[tuple[Piece, bytes]]:
            # Folders come last: a file put into one would change its time, and it may be read-only.
            folders = [item for item in items if stat.S_ISDIR(item.status.st_mode)]
            for item in [item for item in items if not stat.S_ISDIR(item.status.st_mode)] + folders[::-1]:
                if stat.S_ISDIR(item.status.st_mode):
                    yield _stamped(Piece(path=item.name, is_folder=True), item.status), b""
                else:
                    with open(item.source, "rb") as file:
                        yield from _pieces(item.name, file, item.status)

        try:
            self.send(pieces(), {item.name: item.status.st_size for item in items})
        except OSError as error:
            raise SandboxError(f"Cannot share {error.filename or 'the files'}: {error.strerror}") from None

    def read(self, path: str, head: int | None = None) -> Iterator[bytes]:
        offset = 0
        end = self._disk_mb << 20 if head is None else head
        while True:
            wanted = min(_PIECE, end - offset)
            reply = self._ask(ReadFile(path=path, offset=offset, size=wanted), FileData)
            if head is None and reply.whole_size > end:
                raise OSError(errno.EFBIG, f"Larger than disk_mb, {self._disk_mb} MB", path)
            yield reply.payload[:wanted]
            offset += wanted
            if len(reply.payload) < wanted or offset >= end:
                return

    def save(self, paths: Iterable[str], folder: Path) -> list[Path]:
        paths = list(dict.fromkeys(paths))
        if len(paths) > MOST_SAVED:
            raise SandboxError(f"At most {MOST_SAVED:,} files are saved at once. Pack them into an archive.")
        if odd := [path for path in paths if not is_plain_path(path)]:
            raise ValueError(f"{odd[0]!r} is not a path relative to the workspace")
        saved, room = [], self._disk_mb << 20
        for path in paths:
            pieces = self.read(path)
            try:
                first = next(pieces)
            except OSError as error:  # one bad file must not cost the others
                if error.errno != errno.ENOENT:
                    logging.getLogger("sandcell").warning(
                        "Not saved: %s: %s", printable(path), error.strerror
                    )
                continue
            target, file = _create(folder, path)
            try:
                with file:
                    for piece in itertools.chain([first], pieces):
                        if (room := room - len(piece)) < 0:
                            raise SandboxError(f"The files to save exceed disk_mb, {self._disk_mb} MB.")
                        file.write(piece)
            except BaseException:
                target.unlink()  # half a file would pass for the whole
                raise
            saved.append(target)
        return saved

    def send(self, pieces: Iterator[tuple[Piece, bytes]], sizes: dict[str, int]) -> None:
        # Room is checked before the first byte, so that a refusal leaves an older file whole.
        needs = sum(map(disk_cost, sizes.values()))
        replaces = list(sizes) if len(sizes) <= _PIECES_A_FRAME else []
        while True:
            batch, payload = [], bytearray()
            for piece, data in itertools.islice(pieces, _PIECES_A_FRAME):
                batch.append(piece)
                payload += data
                if len(payload) >= _PIECE:
                    break
            if not batch:
                return
            self._ask(WriteFiles(pieces=batch, needs=needs, replaces=replaces, payload=bytes(payload)), Done)
            needs, replaces = 0, []


def _pieces(path: str, file: BinaryIO, status: os.stat_result | None) -> Iterator[tuple[Piece, bytes]]:
    for offset in itertools.count(0, _PIECE):
        data = file.read(_PIECE)
        piece = Piece(path=path, offset=offset, size=len(data))
        if len(data) < _PIECE:
            yield _stamped(piece, status) if status else piece, data
            return
        yield piece, data


def _stamped(piece: Piece, status: os.stat_result) -> Piece:
    piece.mode = status.st_mode & 0o777
    piece.accessed_ns, piece.modified_ns = status.st_atime_ns, status.st_mtime_ns
    return piece


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.stem[:60]}-{number}{path.suffix[:15]}")


def _create(folder: Path, path: str) -> tuple[Path, BinaryIO]:
    """A new file. Nothing of the user's is replaced, and no link is followed."""
    *steps, name = (_UNSAFE_IN_A_NAME.sub("_", step) for step in path.split("/"))
    for step in steps:
        fit = (
            p
            for p in _numbered(folder / step)
            if not os.path.lexists(p) or (p.is_dir() and not p.is_symlink())
        )
        folder = next(fit)
    folder.mkdir(parents=True, exist_ok=True)
    target = next(each for each in _numbered(folder / name) if not os.path.lexists(each))
    return target, open(target, "xb")
