"""Moves files through the channel, in pieces, so that size costs no memory."""

import errno
import io
import itertools
import logging
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import SandboxError
from ..guest.frames import Message
from ..text import printable
from .observation import is_plain_path
from .sharing import Item, disk_cost

_PIECE = 4 << 20
_PIECES_A_FRAME = 1000
MOST_SAVED = 10_000
_UNSAFE_IN_A_NAME = re.compile(r'[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\\:*?"<>|]')


class Transfer:
    def __init__(self, ask: Callable[[Message, bytes], Message], disk_mb: int) -> None:
        self._ask, self._disk_mb = ask, disk_mb

    def write(self, path: str, data: bytes) -> None:
        self._send(_pieces(path, io.BytesIO(data), {}), {path: len(data)})

    def copy_in(self, items: list[Item]) -> None:
        def pieces() -> Iterator[tuple[Message, bytes]]:
            # Folders come last: a file put into one would change its time, and it may be read-only.
            folders = [item for item in items if stat.S_ISDIR(item.status.st_mode)]
            for item in [item for item in items if not stat.S_ISDIR(item.status.st_mode)] + folders[::-1]:
                status = item.status
                last = {"mode": status.st_mode & 0o777, "times": [status.st_atime_ns, status.st_mtime_ns]}
                if stat.S_ISDIR(status.st_mode):
                    yield {"path": item.name, "offset": 0, "size": 0, "folder": True, **last}, b""
                else:
                    with open(item.source, "rb") as file:
                        yield from _pieces(item.name, file, last)

        try:
            self._send(pieces(), {item.name: item.status.st_size for item in items})
        except OSError as error:
            raise SandboxError(f"Cannot share {error.filename or 'the files'}: {error.strerror}") from None

    def read(self, path: str, head: int | None = None) -> Iterator[bytes]:
        offset = 0
        end = self._disk_mb << 20 if head is None else head
        while True:
            wanted = min(_PIECE, end - offset)
            reply = self._request({"op": "read", "path": path, "offset": offset, "size": wanted})
            if head is None and not (isinstance(size := reply.get("size"), int) and size <= end):
                raise OSError(errno.EFBIG, f"Larger than disk_mb, {self._disk_mb} MB", path)
            yield reply["payload"][:wanted]
            offset += wanted
            if len(reply["payload"]) < wanted or offset >= end:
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
            with file:
                for piece in itertools.chain([first], pieces):
                    if (room := room - len(piece)) < 0:
                        raise SandboxError(f"The files to save are larger than disk_mb, {self._disk_mb} MB.")
                    file.write(piece)
            saved.append(target)
        return saved

    def _send(self, pieces: Iterator[tuple[Message, bytes]], sizes: dict[str, int]) -> None:
        # Room is checked before the first byte, so that a refusal leaves an older file whole.
        request: Message = {"op": "write", "needs": sum(map(disk_cost, sizes.values())), "pieces": []}
        request["replaces"] = list(sizes) if len(sizes) <= _PIECES_A_FRAME else []
        payload = bytearray()
        for piece, data in pieces:
            request["pieces"].append(piece)
            payload += data
            if len(payload) >= _PIECE or len(request["pieces"]) >= _PIECES_A_FRAME:
                self._request(request, bytes(payload))
                request, payload = {"op": "write", "needs": 0, "replaces": [], "pieces": []}, bytearray()
        if request["pieces"]:
            self._request(request, bytes(payload))

    def _request(self, message: Message, payload: bytes = b"") -> Message:
        reply = self._ask(message, payload)
        if "errno" not in reply:
            return reply
        number = reply["errno"] if type(reply["errno"]) is int else errno.EIO
        reason = printable(str(reply.get("strerror"))[:200])
        if number == errno.ENOSPC:
            reason = f"No room within the workspace's {self._disk_mb} MB; raise disk_mb (--disk-mb)"
        raise OSError(number, reason, printable(str(reply.get("path") or "")[:500]) or None)


def _pieces(path: str, file: BinaryIO, last: Message) -> Iterator[tuple[Message, bytes]]:
    for offset in itertools.count(0, _PIECE):
        data = file.read(_PIECE)
        yield (
            {"path": path, "offset": offset, "size": len(data), **(last if len(data) < _PIECE else {})},
            data,
        )
        if len(data) < _PIECE:
            return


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
