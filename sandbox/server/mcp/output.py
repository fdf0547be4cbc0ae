"""Saves the files that calls make in a folder of the user's, and links to them."""

import mimetypes
import posixpath
from pathlib import Path

from mcp import types

from ...box import Sandbox
from ...errors import SandboxError
from ...text import first_few, printable
from .content import text_block

_MAX_LINKS = 20


class OutputFolder:
    def __init__(self, box: Sandbox, folder: str | Path) -> None:
        self._box = box
        self._folder = Path(folder).expanduser().absolute()
        self._unsaved: set[str] = set()  # outlasts a save that fails

    def save(self, *more: str) -> list[types.ContentBlock]:
        """Saves the new files and `more`. Returns links, and the paths as text for clients that show none."""
        try:
            self._unsaved |= {
                *self._box.take_written(),
                *(posixpath.normpath(p) for p in more if p[:1] != "/"),
            }
            saved = self._box.save_files(sorted(self._unsaved), self._folder) if self._unsaved else []
        except (OSError, SandboxError) as error:
            return [text_block(printable(f"[sandcell] The files could not be saved for the user: {error}"))]
        self._unsaved.clear()
        if not (shown := saved[:_MAX_LINKS]):
            return []
        names = first_few([str(path) for path in saved], _MAX_LINKS)
        return [text_block(printable(f"[sandcell] Saved for the user: {names}")), *map(_link, shown)]


def _link(path: Path) -> types.ResourceLink:
    kind = mimetypes.guess_type(path.name)[0]
    size = path.stat().st_size
    return types.ResourceLink(
        type="resource_link", uri=path.as_uri(), name=printable(path.name), mime_type=kind, size=size
    )
