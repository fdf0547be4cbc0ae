"""Reads, writes and shares the files of a sandbox's workspace."""

import functools
import io
import itertools
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from ..limits import Limits
from ..text import first_few, printable
from ..wire import messages as wire
from . import helpers, mutations, sharing
from .connection import Connection
from .observation import is_output, is_plain_path
from .sharing import HostPath

_MAX_WRITTEN = 1_000_000  # paths that are remembered until someone takes them
_NAMES_LOGGED = 10


class WrittenPaths:
    """The paths that code has made or changed, in order, until someone takes them."""

    def __init__(self) -> None:
        self._paths: dict[str, None] = {}

    def __len__(self) -> int:
        return len(self._paths)

    @property
    def is_full(self) -> bool:
        return len(self._paths) >= _MAX_WRITTEN

    def add(self, paths: Iterable[str]) -> None:
        self._paths.update(dict.fromkeys(filter(is_output, paths)))

    def peek(self) -> list[str]:
        return list(self._paths)

    def take(self, count: int | None = None) -> list[str]:
        """Removes and returns the oldest `count` paths, or all of them."""
        paths = list(itertools.islice(self._paths, count))
        for path in paths:  # one by one, as a call on another thread may be adding to them
            self._paths.pop(path, None)
        return paths


class WorkspaceFiles:
    """The files of one sandbox. The methods of `Sandbox` that use these say what each promises."""

    def __init__(
        self, connection: Connection, limits: Limits, mounted: list[str], selection: sharing.Selection
    ) -> None:
        self._connection = connection
        self._limits = limits
        self._mounted = mounted
        self.selection = selection
        self.written = WrittenPaths()
        self.on_shared: list[Callable[[sharing.Share], object]] = []  # called before the copy is saved

    def write(self, path: HostPath, content: bytes) -> None:
        self.write_from(path, io.BytesIO(content))

    def write_from(self, path: HostPath, source: BinaryIO) -> None:
        """Like `write`, with all of an open file, which is read a piece at a time."""
        connection = self._connection
        with connection.writing(mutations.write(str(path))):
            connection.retrying(lambda: connection.files.write_from(checked_path(path), source))

    def read(self, path: HostPath, head: int | None = None) -> bytes:
        connection = self._connection
        with connection.look():
            return connection.retrying(lambda: connection.files.read_whole(checked_path(path), head))

    def read_into(self, path: HostPath, target: BinaryIO) -> None:
        """Like `read`, into an open file, whose content it replaces."""

        def copy() -> None:
            target.seek(0)
            target.truncate()
            for piece in self._connection.files.read(checked_path(path)):
                target.write(piece)

        with self._connection.look():
            self._connection.retrying(copy)

    def sizes(self) -> dict[str, int]:
        with self._connection.look():
            sizes = self._connection.ask_retrying(wire.ListFiles(), wire.FileList).sizes
        return {path: size for path, size in sizes.items() if is_plain_path(path)}

    def add(self, paths: list[Path], replace: bool) -> list[str]:
        from . import replacing

        disk_mb = self._limits.disk_mb
        share = sharing.plan_copy(paths, disk_mb, self._mounted, self.selection)
        with self._connection.function_access.writing() as needs_no_turn:
            if needs_no_turn and (replace or not any(map(self._has, share.names))):
                return self.copy_in(share)  # comparing with what is there would need a turn
        with self._connection.turn():
            if not replace:
                replacing.refuse_losses(
                    share.items,
                    functools.partial(replacing.look_up, self._call_isolated, disk_mb),
                    replacing.unchanged_copies(self._connection.shared),
                    "Rename one of them, or pass replace=True.",
                )
            replacing.await_a_later_time(share.items)
            return self.copy_in(share)

    def copy_in(self, share: sharing.Share) -> list[str]:
        """Copies the host's files in, over whatever is there. Returns their names."""
        connection = self._connection
        if share.items:
            with connection.writing(mutations.share(share.names)):
                connection.retrying(lambda: connection.files.copy_in(share.items))
                connection.shared += share.items
                for callback in self.on_shared:
                    callback(share)
        copied = {item.name for item in share.items}
        connection.withheld = sorted({*connection.withheld, *share.withheld} - copied)
        # Every repository has one, and gets another in its place, so to name it would only bury the rest.
        if notable := [path for path in share.withheld if not f"/{path}".endswith("/.git/config")]:
            _warn_of_withheld(sorted(notable))
        return share.names

    def copy_out(self, paths: Iterable[HostPath], folder: Path) -> list[Path]:
        wanted = [checked_path(path) for path in paths]
        with self._connection.function_access.writing() as needs_no_turn:
            if needs_no_turn:
                return self._connection.files.save(wanted, folder)
        with self._connection.turn():
            # A death after this raises, as some files would be missing.
            self._connection.ask_retrying(wire.Ping(), wire.Done)
            return self._connection.files.save(wanted, folder)

    def collect_written(self) -> None:
        """Adds to `written` the paths that no call has reported."""
        while not (self._connection.closed or self.written.is_full):
            with self._connection.turn():
                page = self._connection.ask_retrying(wire.TakeUnreported(), wire.Unreported)
                self.written.add(page.paths)
            if not (page.more and page.paths):
                break

    def _call_isolated(self, function: Callable[..., object], *arguments: object) -> object:
        return helpers.run_helper(self._connection, self._limits, function, arguments, in_session=False)

    def _has(self, path: str) -> bool:
        try:
            self.read(path, head=0)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True


def _warn_of_withheld(paths: list[str]) -> None:
    names = printable(first_few(paths, _NAMES_LOGGED))
    logging.getLogger("sandcell").warning("Not shared (secrets, special files, links out): %s", names)


def checked_path(path: HostPath) -> str:
    text = path if isinstance(path, str) else Path(path).as_posix()
    if "\0" in text or len(text) > 4096:
        raise ValueError("The path is too long, or holds a NUL character.")
    try:
        text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise ValueError("The path has a lone surrogate, which no file's name can hold.") from None
    return text
