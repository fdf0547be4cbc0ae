"""A project's files, as far as they are shared. What they name can lead to no other file of the host's."""

import codecs
import posixpath
import tomllib
from collections.abc import Mapping
from typing import Any

from ...errors import PackageError
from ...text import printable

_LARGEST = 32 << 20


class BadProject(PackageError):
    def __init__(self, where: str, reason: object) -> None:
        super().__init__(printable(f"Cannot read the project's {where}: {str(reason)[:300]}"))


class ProjectFiles:
    """A project's files, by their paths from its top, which is ".". Its methods raise BadProject."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        """Takes the host's path of each file."""
        self._sources = sources

    def __contains__(self, path: str) -> bool:
        return posixpath.normpath(path) in self._sources

    def names(self) -> list[str]:
        return sorted(self._sources)

    def text(self, path: str) -> str:
        """Returns a file's text, which is empty if there is no such file."""
        if path not in self:
            return ""
        try:
            with open(self._sources[posixpath.normpath(path)], "rb") as file:
                data = file.read(_LARGEST)
        except OSError as error:
            raise BadProject(path, error.strerror) from None
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's `>` writes
        return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")

    def toml(self, path: str) -> dict[str, Any]:
        return parse_toml(self.text(path), posixpath.normpath(path))


def parse_toml(text: str, where: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadProject(where, error) from None


def table(document: object, *keys: str) -> dict[str, Any]:
    """The table under these keys, or an empty one."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def texts(value: object, where: str) -> list[str]:
    """A list of strings that may be absent."""
    if value is None:
        return []
    if not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
        raise BadProject(where, f"{value!r} is not a list of strings")
    return value
