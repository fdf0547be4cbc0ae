"""Packages that were copied into a running guest, as its read-only folders cannot gain any.

They lie in its temporary folder, so a saved state has them too, and opening one needs no fetch.
"""

import copy
import os
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING

from ..guest.libraries import ADDED, LIVE
from ..packages.requirements import name_of
from ..wire.messages import FileData, Piece, ReadPieces
from .observation import is_plain_path
from .transfer import AskAll, Transfer

if TYPE_CHECKING:
    from .saved import SavedState

_TEMPORARY = 1  # the number of that writable folder
_MARKERS = f"{LIVE}/.for"  # holds a folder for each package that was asked for by name
_PIECE = 1 << 20


class Bundle:
    """The files that one `install` added, from a zip that a sandbox made. Raises OSError or BadZipFile."""

    def __init__(self, requirements: Sequence[str], file: IO[bytes]) -> None:
        import zipfile

        self.names = set(map(name_of, requirements))
        self._archive = zipfile.ZipFile(file)
        self._entries = [each for each in self._archive.infolist() if is_plain_path(each.filename)]
        if any(each.compress_type != zipfile.ZIP_STORED for each in self._entries):
            raise zipfile.BadZipFile("it is compressed, and so could be of any size")
        self.markers = [f"{_MARKERS}/{name}/{os.urandom(8).hex()}" for name in self.names]
        lines = (
            self._archive.read(ADDED).decode(errors="replace") if ADDED in self._archive.namelist() else ""
        )
        self.versions = dict(line.partition(" ")[::2] for line in lines.splitlines())

    def copy_in(self, files: Transfer) -> None:
        """Writes the files into the guest. Raises OSError if there is no room, before any is written."""
        sizes = {f"/{_TEMPORARY}/{LIVE}/{each.filename}": each.file_size for each in self._entries}
        files.send(self._pieces(), sizes)

    def _pieces(self) -> Iterator[tuple[Piece, bytes]]:
        for entry in self._entries:
            path = f"{LIVE}/{entry.filename}"
            offset = 0
            with self._archive.open(entry) as file:
                while data := file.read(_PIECE):
                    yield Piece(path=path, root=_TEMPORARY, offset=offset, size=len(data)), data
                    offset += len(data)
            yield Piece(path=path, root=_TEMPORARY, offset=offset, mode=0o755), b""
        for marker in self.markers:
            yield Piece(path=marker, root=_TEMPORARY), b""


class LivePackages:
    """Keeps one sandbox's bundles, to copy them in again whenever its files go back to an earlier time."""

    def __init__(self) -> None:
        self.bundles: list[Bundle] = []
        self.installed: list[str] = []  # every requirement that `install` has added, by a copy or a move
        self._built_in: set[str] = set()

    def note_start(self, packages: Sequence[str]) -> None:
        """Forgets the bundles that a new guest, which has these packages read-only, has no use for."""
        self._built_in = set(map(name_of, packages))
        if all(bundle.names <= self._built_in for bundle in self.bundles):
            self.bundles = []

    def built_in(self) -> list[str]:
        """Returns the installed requirements that the guest has read-only, and a saved state thus lacks."""
        return [each for each in self.installed if name_of(each) in self._built_in]

    def versions(self) -> dict[str, str]:
        return {name: version for bundle in self.bundles for name, version in bundle.versions.items()}

    def put_back(self, ask_all: AskAll, files: Transfer) -> None:
        """Copies in each bundle that the guest lacks. Raises OSError."""
        for bundle in self.bundles:
            request = ReadPieces(pieces=[Piece(path=bundle.markers[-1], root=_TEMPORARY)])
            (reply,) = ask_all([request], FileData)
            if isinstance(reply, OSError):
                bundle.copy_in(files)

    def without_copies(self, state: "SavedState") -> "SavedState":
        """Returns the state without its copies of packages, if the guest has all of those read-only."""
        steps = (each.path.split("/") for each in state.temporary if each.path.startswith(f"{_MARKERS}/"))
        names = {each[2] for each in steps}
        if not names or not names <= self._built_in:
            return state
        lighter = copy.copy(state)
        lighter.temporary = [each for each in state.temporary if each.path.partition("/")[0] != LIVE]
        return lighter
